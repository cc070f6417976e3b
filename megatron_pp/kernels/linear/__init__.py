"""The matmuls of linear layers and LoRA, with weight gradients that accumulate in fp32 outside autograd."""
