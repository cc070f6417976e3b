"""The callback interface, and the built-in callbacks."""
