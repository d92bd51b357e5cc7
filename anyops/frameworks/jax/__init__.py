"""The JAX primitive, its rules and its lowering."""
