"""This package implements attention over packed documents, with FlashAttention, cuDNN and CPU kernels."""
