"""Causal self-attention with grouped queries and rotary positions."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from megatron_pp.config.model import MegatronPPModelConfig
from megatron_pp.model.mixers.attention_core import AttentionCore, Heads
from megatron_pp.model.modules.described import EVERY_FEATURE, CostSetting, DescribedModule, ModuleCost
from megatron_pp.model.modules.layers import Linear, OwnGroups, ProjectionNorm, RMSNorm
from megatron_pp.model.modules.pack import Pack
from megatron_pp.model.modules.rope import rotate


class AttentionStyle(NamedTuple):
    """What a family's attention has beyond `model_cfg`'s keys."""

    gated: bool = False
    """Each query head is followed by as many features again, whose sigmoid multiplies that head's output."""
    sinks: bool = False
    """Each head has a learned score that takes a share of its softmax, and adds no value."""
    out_bias: bool = False
    zero_centred_norms: bool = False
    whole_norms: bool = False
    """`qk_norm` normalises all queries as one vector, and all keys as another."""


_PLAIN = AttentionStyle()


def window_of(cfg: MegatronPPModelConfig, layer: int | None) -> int | None:
    return cfg.sliding_window if layer is None or cfg.layer_type(layer) == "sliding_attention" else None


def query_scale(cfg: MegatronPPModelConfig) -> float:
    """The kernels divide scores by the square root of `head_dim`. Any other scale goes into the queries."""
    return math.sqrt(cfg.sizes.head_dim / (cfg.attention_scalar or cfg.sizes.head_dim))


class Attention(DescribedModule):
    SUPPORTS = EVERY_FEATURE

    def __init__(self, cfg: MegatronPPModelConfig, layer: int | None = None, style: AttentionStyle = _PLAIN) -> None:
        """With a `layer`, it has `sliding_window` only if `layer_types` says so."""
        super().__init__()
        sizes = cfg.sizes
        self.heads, self.groups, self.head_dim = sizes.heads, sizes.groups, sizes.head_dim
        self.is_gated, self.has_whole_norms, self.query_scale = style.gated, style.whole_norms, query_scale(cfg)
        queries, keys = sizes.heads * sizes.head_dim, sizes.groups * sizes.head_dim
        self.qkv = Linear(sizes.hidden, (queries * (1 + style.gated), keys, keys), bias=cfg.qkv_bias, split="columns")
        if style.gated:
            self.qkv.interleave(sizes.head_dim, sizes.head_dim)
        self.q_norm, self.k_norm = (self._norm(cfg, width, style) for width in (queries, keys))
        self.own_groups = OwnGroups(sizes.groups)
        self.core = AttentionCore(
            Heads(sizes.heads, sizes.groups, sizes.head_dim, sizes.head_dim), window_of(cfg, layer), style.sinks
        )
        self.out = Linear(queries, sizes.hidden, bias=style.out_bias, split="rows", start="residual")
        self.sinks = nn.Parameter(torch.empty(sizes.heads)) if style.sinks else None
        if style.sinks:
            self.declare("sinks", start=0.0, split_dim=0)
        self.split_widths = {"num_attention_heads": sizes.heads, "num_query_groups times head_dim": keys}

    def _norm(self, cfg: MegatronPPModelConfig, width: int, style: AttentionStyle) -> nn.Module:
        if not cfg.qk_norm:
            return nn.Identity()
        if style.whole_norms:
            return ProjectionNorm(width, cfg.norm_eps)
        return RMSNorm(self.head_dim, cfg.norm_eps, zero_centred=style.zero_centred_norms)

    def forward(self, x: Tensor, pack: Pack) -> Tensor:
        assert pack.rotation is not None
        q, k, v = self.qkv.parts(self.qkv(x, pack.seeds(1)))
        if self.has_whole_norms:
            q, k = self.q_norm(q), self.k_norm(k)
        # [batch, seq, heads, head_dim]
        q, *gate = q.unflatten(-1, (-1, (1 + self.is_gated) * self.head_dim)).split(self.head_dim, dim=-1)
        k, v = (part.unflatten(-1, (-1, self.head_dim)) for part in self.own_groups(k, v))
        if not self.has_whole_norms:
            q, k = self.q_norm(q), self.k_norm(k)
        q, k = rotate(q if self.query_scale == 1 else q * self.query_scale, pack.rotation), rotate(k, pack.rotation)
        # As a view, v would keep the queries and keys from before their rotation alive until the backward.
        mixed = self.core(q, k, v.contiguous(), pack, self.sinks)
        return self.out((mixed * gate[0].sigmoid() if gate else mixed).flatten(-2), pack.seeds(2))

    def cost(self, setting: CostSetting) -> ModuleCost:
        queries, qkv = self.out.in_features, self.qkv.out_features
        kept = qkv * (self.is_gated or not isinstance(self.q_norm, nn.Identity)) + queries * self.is_gated
        return self.core.cost(setting) + ModuleCost(
            multiplications=self.qkv.in_features * (qkv + queries),
            kept_bytes=kept * setting.element_bytes,
            moves=3 * qkv,
        )
