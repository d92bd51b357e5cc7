"""Finding the backend of a call. It names the adapters, and imports none of them."""
