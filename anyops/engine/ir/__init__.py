"""A small SIMD intermediate representation, which each target prints."""
