"""Applies the `key=value` overrides of a command line to a config."""
