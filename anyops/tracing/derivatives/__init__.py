"""Derivatives of programs. Complex gradients follow the convention of PyTorch."""
