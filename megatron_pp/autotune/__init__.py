"""This package implements kernel autotuning. It chooses a kernel for each hot operation, shape and direction."""
