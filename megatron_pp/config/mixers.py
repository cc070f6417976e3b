"""Configures the mixers other than plain attention: linear attention and multi-head latent attention (MLA).

A mixer is the part of a block that mixes information between tokens.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from megatron_pp.config.schema.keys import divisors, one_of
from megatron_pp.config.schema.limits import ConvolutionWidth, Heads, HeadWidth, Width
from megatron_pp.config.schema.origins import Section
from megatron_pp.errors import ConfigError

LayerType = Literal["full_attention", "sliding_attention", "linear_attention"]


def shortest_pattern(types: Sequence[LayerType]) -> list[LayerType]:
    """Returns the shortest prefix of `types` that gives all of them when it is repeated."""
    period = next(size for size in range(1, len(types) + 1) if types[size:] == types[: len(types) - size])
    return list(types[:period])


@dataclass(kw_only=True)
class LinearAttentionConfig(Section):
    """These are the sizes of Gated DeltaNet, the mixer of the layers whose type is linear_attention."""

    num_key_heads: Heads = 16
    """The number of query and key heads."""
    num_value_heads: Heads = 32
    """The number of value heads, each with a recurrent state of its own. It must be a multiple of the key heads."""
    key_head_dim: HeadWidth = 128
    """The width of a query or key head."""
    value_head_dim: HeadWidth = 128
    """The width of a value head."""
    conv_width: ConvolutionWidth = 4
    """The kernel size, in tokens, of the causal convolution before the delta rule."""

    def validate(self) -> None:
        if self.num_value_heads % self.num_key_heads:
            raise ConfigError(
                f"model_cfg.linear_attention.num_key_heads={self.num_key_heads} does not divide "
                f"num_value_heads={self.num_value_heads}",
                advice=f"use {one_of(divisors(self.num_value_heads))}",
            )


@dataclass(kw_only=True)
class LatentAttentionConfig(Section):
    """These are the sizes of multi-head latent attention (MLA), whose queries, keys and values are low-rank.

    `model_cfg.head_dim` is the width of a query or key head.
    """

    query_rank: Width | None = 1536
    """The width of the queries' latent. None projects the queries directly."""
    key_value_rank: Width = 512
    """The width of the latent that keys and values share."""
    rotary_head_dim: HeadWidth = 64
    """The number of features, at the end of a query or key head, that get RoPE. All heads share that part of a key."""
    value_head_dim: HeadWidth = 128
    """The width of a value head."""
    interleaved_rotary: bool = True
    """Makes RoPE rotate neighbouring features together, instead of those that are half of the rotary width apart."""
