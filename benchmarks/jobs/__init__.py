"""Whole jobs written with `vectorize`, beside the same jobs in other libraries."""
