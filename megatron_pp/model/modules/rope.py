"""Rotary position embeddings (RoPE), with linear, YaRN and Llama 3 scaling for long contexts.

As in Hugging Face's models, feature i of a head's rotated part is paired with feature i + width / 2.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from megatron_pp.config.model import MegatronPPModelConfig
from megatron_pp.config.rope import RopeScalingConfig
from megatron_pp.kernels.attention.rope import apply_rope

Rotation = tuple[Tensor, Tensor]
"""The cosines and sines of the angles, each of [batch, seq, 1, width / 2]."""


class Rotary(NamedTuple):
    """The frequencies of RoPE, after any scaling."""

    frequencies: Tensor
    magnitude: float = 1.0
    """The factor on the rotated features."""

    @staticmethod
    def of(cfg: MegatronPPModelConfig, is_sliding: bool = False) -> "Rotary":
        """Computes the model's frequencies, or with `is_sliding` those of its sliding-window layers."""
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
        # Llama 3's scaling keeps the high frequencies, slows the low ones, and interpolates between the two.
        turns = scaling.original_length * frequencies / (2 * math.pi)
        kept = (turns - scaling.low_freq_factor) / (scaling.high_freq_factor - scaling.low_freq_factor)
        return Rotary(torch.lerp(slowed, frequencies, kept.clamp(0, 1)))

    def to(self, device: torch.device) -> "Rotary":
        return self._replace(frequencies=self.frequencies.to(device))

    def at(self, positions: Tensor) -> Rotation:
        # Angles are in fp32, since bf16 cannot tell position 257 from 256.
        angles = positions.float()[..., None, None] * self.frequencies  # [batch, seq, 1, width / 2]
        cos, sin = angles.cos(), angles.sin()
        return (cos, sin) if self.magnitude == 1 else (cos * self.magnitude, sin * self.magnitude)


def rotary_width(cfg: MegatronPPModelConfig) -> int:
    """Returns how many of a head's features are rotated."""
    if cfg.latent_attention:
        return cfg.latent_attention.rotary_head_dim
    return int(cfg.sizes.head_dim * (cfg.rotary_fraction or 1))


def yarn_sharpening(scaling: RopeScalingConfig, strength: float) -> float:
    """Returns YaRN's attention factor (mscale), which makes up for the flatter softmax of a longer context."""
    return 1 + 0.1 * strength * math.log(max(scaling.factor, 1))


def yarn_magnitude(scaling: RopeScalingConfig) -> float:
    if scaling.attention_factor:
        return scaling.attention_factor
    if scaling.mscale and scaling.mscale_all_dim:
        return yarn_sharpening(scaling, scaling.mscale) / yarn_sharpening(scaling, scaling.mscale_all_dim)
    return yarn_sharpening(scaling, 1)


def _yarn_ramp(scaling: RopeScalingConfig, theta: float, width: int) -> Tensor:
    """Returns, for each frequency, how much of the scaling it gets, from 0 to 1."""
    # These are the indices of the frequencies that make beta_fast and beta_slow turns within the original length.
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
    """Applies RoPE to `x`, of [batch, seq, heads, head_dim]. Features beyond the rotation's width stay as they are."""
    width = 2 * rotation[0].shape[-1]
    if width == x.shape[-1]:
        return apply_rope(x, *rotation)
    rotated, rest = x.split([width, x.shape[-1] - width], dim=-1)
    return torch.cat([apply_rope(rotated, *rotation), rest], dim=-1)
