"""Reads the config dataclasses as a schema: types, limits, origins, plug-ins and identity."""
