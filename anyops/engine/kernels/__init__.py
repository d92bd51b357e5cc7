"""Algorithms on the IR, each written once for every schedule, and the lowering of programs."""
