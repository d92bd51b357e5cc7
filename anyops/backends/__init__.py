"""Backends compute; what an operator means is in `anyops.ops`."""
