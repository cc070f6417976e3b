"""Implements RMSNorm in PyTorch. The statistics are in fp32, and the result is in the weight's dtype."""

import torch
from torch import Tensor


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    if x.is_cpu or x.dtype != weight.dtype:
        return torch.nn.functional.rms_norm(x.float(), weight.shape, weight.float(), eps).to(weight.dtype)
    return torch.nn.functional.rms_norm(x, weight.shape, weight, eps)  # a GPU's kernel converts as it reads


def plain_rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Applies RMSNorm with elementwise operations, as a fallback for the fused kernel."""
    x = x.float()
    return (x * (x.square().mean(-1, keepdim=True) + eps).rsqrt() * weight).to(weight.dtype)
