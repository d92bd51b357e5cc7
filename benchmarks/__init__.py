"""Timings of anyops against its peers. Run `python -m benchmarks --help`."""
