"""Scores a checkpoint: its loss on held-out data, and the tasks of lm-eval."""
