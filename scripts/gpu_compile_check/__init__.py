"""Runs a training step as an H100 would, on a machine with no GPU. See docs/reference/gpu_compile_check.md."""
