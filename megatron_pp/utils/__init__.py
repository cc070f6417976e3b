"""This package holds small helpers that know nothing of models or training."""
