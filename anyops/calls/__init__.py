"""From an operator's declaration to a validated call, its `infer` and its `vjp`."""
