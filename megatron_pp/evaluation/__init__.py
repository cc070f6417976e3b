"""This package evaluates a checkpoint: its loss on held-out data, and benchmarks through lm-evaluation-harness."""
