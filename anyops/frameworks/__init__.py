"""A task as one opaque call under a framework's compiler, batching and derivatives."""
