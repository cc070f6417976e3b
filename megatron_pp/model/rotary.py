"""Rotary positions, pairing element i of a head with element i + head_dim / 2 as Hugging Face does."""

import math

import torch
from torch import Tensor

from megatron_pp.config.model import MegatronPPModelConfig
from megatron_pp.kernels.rotation import turn_pairs

Rotation = tuple[Tensor, Tensor]


def rotary_frequencies(cfg: MegatronPPModelConfig) -> Tensor:
    head_dim = cfg.sizes.head_dim
    frequencies = 1 / cfg.rope_theta ** (torch.arange(0, head_dim, 2, device="cpu", dtype=torch.float32) / head_dim)
    scaling = cfg.rope_scaling
    if scaling is None:
        return frequencies
    slowed = frequencies / scaling.factor
    if scaling.kind == "linear":
        return slowed
    turns = scaling.original_length * frequencies / (2 * math.pi)
    kept = (turns - scaling.low_freq_factor) / (scaling.high_freq_factor - scaling.low_freq_factor)
    return torch.lerp(slowed, frequencies, kept.clamp(0, 1))


def rotation_at(positions: Tensor, frequencies: Tensor) -> Rotation:
    # bf16 cannot tell position 257 from 256
    angles = positions.float()[..., None, None] * frequencies  # [batch, seq, 1, head_dim / 2]
    return angles.cos(), angles.sin()


def rotate(x: Tensor, rotation: Rotation) -> Tensor:
    return turn_pairs(x, *rotation)
