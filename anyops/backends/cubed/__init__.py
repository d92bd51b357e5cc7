"""Cubed: lazy arrays whose chunks are stored between the operations of a plan."""
