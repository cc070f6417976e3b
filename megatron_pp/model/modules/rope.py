"""Rotary positions, pairing feature i of a head's rotated part with feature i + half of it, as Hugging Face does."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from megatron_pp.config.model import MegatronPPModelConfig
from megatron_pp.config.rope import RopeScalingConfig
from megatron_pp.kernels.attention.rope import apply_rope

Rotation = tuple[Tensor, Tensor]


class Rotary(NamedTuple):
    frequencies: Tensor
    magnitude: float = 1.0
    """Multiplies the rotated features."""

    @staticmethod
    def of(cfg: MegatronPPModelConfig, is_sliding: bool = False) -> "Rotary":
        theta, scaling = cfg.rope_theta, cfg.rope_scaling
        if is_sliding and cfg.sliding_rope_theta:
            theta, scaling = cfg.sliding_rope_theta, None
        width = rotary_width(cfg)
        frequencies = 1 / theta ** (torch.arange(0, width, 2, device="cpu", dtype=torch.float32) / width)
        if scaling is None:
            return Rotary(frequencies)
        slowed = frequencies / scaling.factor
        if scaling.kind == "linear":
            return Rotary(slowed)
        if scaling.kind == "yarn":
            return Rotary(torch.lerp(frequencies, slowed, _yarn_ramp(scaling, theta, width)), yarn_magnitude(scaling))
        turns = scaling.original_length * frequencies / (2 * math.pi)
        kept = (turns - scaling.low_freq_factor) / (scaling.high_freq_factor - scaling.low_freq_factor)
        return Rotary(torch.lerp(slowed, frequencies, kept.clamp(0, 1)))

    def to(self, device: torch.device) -> "Rotary":
        return self._replace(frequencies=self.frequencies.to(device))

    def at(self, positions: Tensor) -> Rotation:
        # bf16 cannot tell position 257 from 256
        angles = positions.float()[..., None, None] * self.frequencies  # [batch, seq, 1, width / 2]
        cos, sin = angles.cos(), angles.sin()
        return (cos, sin) if self.magnitude == 1 else (cos * self.magnitude, sin * self.magnitude)


def rotary_width(cfg: MegatronPPModelConfig) -> int:
    if cfg.latent_attention:
        return cfg.latent_attention.rotary_head_dim
    return int(cfg.sizes.head_dim * (cfg.rotary_fraction or 1))


def yarn_sharpening(scaling: RopeScalingConfig, strength: float) -> float:
    """Makes up for the flatter softmax of a longer context."""
    return 1 + 0.1 * strength * math.log(max(scaling.factor, 1))


def yarn_magnitude(scaling: RopeScalingConfig) -> float:
    if scaling.attention_factor:
        return scaling.attention_factor
    if scaling.mscale and scaling.mscale_all_dim:
        return yarn_sharpening(scaling, scaling.mscale) / yarn_sharpening(scaling, scaling.mscale_all_dim)
    return yarn_sharpening(scaling, 1)


def _yarn_ramp(scaling: RopeScalingConfig, theta: float, width: int) -> Tensor:
    """How much of the slowing each frequency gets."""
    # The indices of the frequencies that turn this often within the original length.
    first, last = (
        width / 2 * math.log(scaling.original_length / (2 * math.pi * turns), theta)
        for turns in (scaling.beta_fast, scaling.beta_slow)
    )
    if scaling.truncate:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, width - 1)
    indices = torch.arange((width + 1) // 2, device="cpu", dtype=torch.float32)
    return ((indices - first) / (last - first or 1e-3)).clamp(0, 1)


def rotate(x: Tensor, rotation: Rotation) -> Tensor:
    """x is [batch, seq, heads, head_dim]. Features beyond those that the rotation covers stay as they are."""
    width = 2 * rotation[0].shape[-1]
    if width == x.shape[-1]:
        return apply_rope(x, *rotation)
    turned, rest = x.split([width, x.shape[-1] - width], dim=-1)
    return torch.cat([apply_rope(turned, *rotation), rest], dim=-1)
