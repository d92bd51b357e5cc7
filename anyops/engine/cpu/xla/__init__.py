"""Handlers through which XLA's compiled programs call the CPU engine."""
