"""Applies rotary position embeddings (RoPE): rotates elements i and i + head_dim / 2 of a head as a pair."""

import torch
from torch import Tensor


def apply_rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotates x, which is [batch, seq, heads, head_dim]. cos and sin are fp32 [batch, seq, 1, head_dim / 2]."""
    return (by_halves if x.is_cpu else by_flipping)(x, cos, sin)


def by_halves(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotates by concatenating the two rotated halves of each head, which is the faster form on a CPU."""
    first, second = x.float().chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1).to(x.dtype)


def by_flipping(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotates without a concatenation, so that a GPU writes the result straight to where it is needed."""
    halves = x.unflatten(-1, (2, -1)).float()  # [batch, seq, heads, 2, head_dim / 2]
    signs = torch.arange(-1, 2, 2, device=x.device)[:, None]
    return (halves * cos[..., None, :] + halves.flip(-2) * (sin[..., None, :] * signs)).to(x.dtype).flatten(-2)
