"""Autotuning: chooses a kernel for each hot operation, shape and direction, and remembers the choice."""
