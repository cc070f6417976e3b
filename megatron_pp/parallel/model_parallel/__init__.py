"""Tensor, sequence, context and expert parallelism, applied to a one-device model from outside."""
