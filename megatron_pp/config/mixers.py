"""The types of mixer that a layer can have, and the sizes of those that are not plain attention."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from megatron_pp.config.schema.keys import divisors, one_of
from megatron_pp.config.schema.limits import ConvolutionWidth, Heads, HeadWidth, Width
from megatron_pp.config.schema.origins import Section
from megatron_pp.errors import ConfigError

LayerType = Literal["full_attention", "sliding_attention", "linear_attention"]


def shortest_pattern(types: Sequence[LayerType]) -> list[LayerType]:
    """The shortest start of `types` that gives all of them when it is repeated."""
    period = next(size for size in range(1, len(types) + 1) if types[size:] == types[: len(types) - size])
    return list(types[:period])


@dataclass(kw_only=True)
class LinearAttentionConfig(Section):
    """The gated delta rule, in the layers whose type is linear_attention."""

    num_key_heads: Heads = 16
    """Query and key heads."""
    num_value_heads: Heads = 32
    """Value heads, each with a state of its own. They are a multiple of the key heads."""
    key_head_dim: HeadWidth = 128
    """Width of a query or key head."""
    value_head_dim: HeadWidth = 128
    """Width of a value head."""
    conv_width: ConvolutionWidth = 4
    """Tokens that the convolution before the rule sees."""

    def validate(self) -> None:
        if self.num_value_heads % self.num_key_heads:
            raise ConfigError(
                f"model_cfg.linear_attention.num_key_heads={self.num_key_heads} does not divide "
                f"num_value_heads={self.num_value_heads}",
                advice=f"use {one_of(divisors(self.num_value_heads))}",
            )


@dataclass(kw_only=True)
class LatentAttentionConfig(Section):
    """Queries, keys and values come from narrow latents. model_cfg.head_dim is the width of a query or a key."""

    query_rank: Width | None = 1536
    """Width of the queries' latent. None projects the queries directly."""
    key_value_rank: Width = 512
    """Width of the keys' and values' latent."""
    rotary_head_dim: HeadWidth = 64
    """The last features of a query or key, which carry its position. All heads share that part of a key."""
    value_head_dim: HeadWidth = 128
    """Width of a value head."""
    interleaved_rotary: bool = True
    """Rotate neighbouring features as pairs, and not those that are half of the rotary width apart."""
