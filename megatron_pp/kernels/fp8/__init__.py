"""This package implements FP8 training: the casts and matmuls of dense layers and of experts."""
