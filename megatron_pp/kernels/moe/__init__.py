"""The kernels of a mixture of experts: routing indices, grouped GEMMs and fused activations."""
