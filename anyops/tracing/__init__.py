"""Recording array code on one item as a `Program`."""
