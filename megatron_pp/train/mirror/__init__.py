"""Keeps a copy of a run's checkpoints in an object store, and restores a run from it."""
