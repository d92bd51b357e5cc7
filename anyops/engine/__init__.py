"""Execution of tasks on host memory and on devices, independent of any operator."""
