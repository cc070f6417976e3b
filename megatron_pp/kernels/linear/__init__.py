"""This package holds the matmuls of linears and LoRA, whose weight gradients accumulate in fp32 outside autograd."""
