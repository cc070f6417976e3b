"""This package holds the kernels of a mixture of experts: token permutation, grouped GEMMs and fused activations."""
