"""Implements stateless dropout, whose mask is a hash of a seed and each element's position.

So the mask is the same under every parallel layout, and no random-number state needs to be saved.
"""

import torch
from torch import Tensor

_LOW_32 = 0xFFFFFFFF


def mix(seeds: Tensor, salt: Tensor | int) -> Tensor:
    """Hashes `seeds` with `salt` into new 32-bit seeds, held in int64 so that no product overflows."""
    bits = (seeds ^ (salt * 0x2545F491)) & _LOW_32
    for multiplier in (0x7FEB352D, 0x45D9F3B):
        bits = ((bits ^ (bits >> 16)) * multiplier) & _LOW_32
    return bits ^ (bits >> 16)


def salted(seeds: Tensor | None, salt: int) -> Tensor | None:
    """Derives new seeds from `seeds` and `salt`, or returns None if there are no seeds."""
    return None if seeds is None else mix(seeds, salt)


def token_seeds(row_seeds: Tensor, length: int, part: int) -> Tensor:
    """Derives a seed for each token, [batch] -> [batch, length], for the positions from `part * length` on."""
    return mix(row_seeds[:, None], torch.arange(part * length, (part + 1) * length, device=row_seeds.device))


def dropout(x: Tensor, probability: float, seeds: Tensor | None, seq_part: int = 0, width_part: int = 0) -> Tensor:
    """Applies dropout with a mask that follows from `seeds`. Without seeds, nothing is dropped.

    x is [batch, seq, width] or [rows, width], and `seeds` is [batch] or [rows]. Where ranks shard the sequence or the
    width, `seq_part` and `width_part` say which shard `x` is.
    """
    if seeds is None or not probability:
        return x
    if x.ndim == 3:
        seeds = token_seeds(seeds, x.shape[1], seq_part)
    width = x.shape[-1]
    bits = mix(seeds[..., None], torch.arange(width_part * width, (width_part + 1) * width, device=x.device))
    return x * (bits >= int(probability * 2**32)) / (1 - probability)
