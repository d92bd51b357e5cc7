"""Execution on the CPU: threads, slicing, LAPACK and compiled kernels."""
