"""The default backend, which needs only the Array API, and which every other one extends."""
