"""Drivers for BLAS and LAPACK routines."""
