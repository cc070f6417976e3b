"""Causal self-attention, with grouped-query attention (GQA), rotary position embeddings and a sliding window."""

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
    """The features of a family's attention that have no key in `model_cfg`."""

    gated: bool = False
    """Whether each query head is followed by as many gate features, whose sigmoid multiplies its output."""
    sinks: bool = False
    """Whether each head has an attention sink: a learned score that joins its softmax, and has no value."""
    out_bias: bool = False
    zero_centred_norms: bool = False
    whole_norms: bool = False
    """Whether `qk_norm` normalises all queries as one vector and all keys as another, and not head by head."""


_PLAIN = AttentionStyle()


def window_of(cfg: MegatronPPModelConfig, layer: int | None) -> int | None:
    """Returns a layer's sliding window, or None if it has full attention."""
    return cfg.sliding_window if layer is None or cfg.layer_type(layer) == "sliding_attention" else None


def query_scale(cfg: MegatronPPModelConfig) -> float:
    """Returns the factor on the queries that gives the model's softmax scale, as kernels divide by sqrt(head_dim)."""
    return math.sqrt(cfg.sizes.head_dim / (cfg.attention_scalar or cfg.sizes.head_dim))


class Attention(DescribedModule):
    """Self-attention, with one fused projection for its queries, keys and values."""

    SUPPORTS = EVERY_FEATURE

    def __init__(self, cfg: MegatronPPModelConfig, layer: int | None = None, style: AttentionStyle = _PLAIN) -> None:
        """Builds it for `cfg`. Given a `layer`, it uses `sliding_window` only if `layer_types` says so."""
        super().__init__()
        sizes = cfg.sizes
        self.heads, self.groups, self.head_dim = sizes.heads, sizes.groups, sizes.head_dim
        self.is_gated = style.gated
        self.has_whole_norms = style.whole_norms
        self.query_scale = query_scale(cfg)
        queries, keys = sizes.heads * sizes.head_dim, sizes.groups * sizes.head_dim
        queries_and_gates = 2 * queries if style.gated else queries
        self.qkv = Linear(sizes.hidden, (queries_and_gates, keys, keys), bias=cfg.qkv_bias, split="columns")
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
        width_with_gate = 2 * self.head_dim if self.is_gated else self.head_dim
        q, *gate = q.unflatten(-1, (-1, width_with_gate)).split(self.head_dim, dim=-1)
        k, v = (part.unflatten(-1, (-1, self.head_dim)) for part in self.own_groups(k, v))
        if not self.has_whole_norms:
            q, k = self.q_norm(q), self.k_norm(k)
        if self.query_scale != 1:
            q = q * self.query_scale
        q, k = rotate(q, pack.rotation), rotate(k, pack.rotation)
        # As a view, v would keep the queries and keys from before their rotation alive until the backward.
        mixed = self.core(q, k, v.contiguous(), pack, self.sinks)
        return self.out((mixed * gate[0].sigmoid() if self.is_gated else mixed).flatten(-2), pack.seeds(2))

    def cost(self, setting: CostSetting) -> ModuleCost:
        queries, qkv = self.out.in_features, self.qkv.out_features
        kept = 0
        if self.is_gated or not isinstance(self.q_norm, nn.Identity):
            kept += qkv
        if self.is_gated:
            kept += queries
        return self.core.cost(setting) + ModuleCost(
            multiplications=self.qkv.in_features * (qkv + queries),
            kept_bytes=kept * setting.element_bytes,
            moves=3 * qkv,
        )
