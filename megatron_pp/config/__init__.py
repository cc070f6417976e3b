"""This package holds the config dataclasses, their validation, and the command line's overrides."""
