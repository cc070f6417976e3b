"""Attention over packed documents: FlashAttention, cuDNN and the CPU kernels behind one custom op."""
