"""Chooses a kernel for each hot operation, the same on all ranks, and remembers the choice."""
