"""Causal self-attention with grouped queries and rotary positions."""

from torch import Tensor, nn

from megatron_pp.config.model import MegatronPPModelConfig
from megatron_pp.model.attention_core import AttentionCore, Heads
from megatron_pp.model.costs import CostSetting, ModuleCost
from megatron_pp.model.described import EVERY_FEATURE, DescribedModule
from megatron_pp.model.layers import Linear, RMSNorm
from megatron_pp.model.pack import Pack
from megatron_pp.model.rotary import rotate


class Attention(DescribedModule):
    SUPPORTS = EVERY_FEATURE

    def __init__(self, cfg: MegatronPPModelConfig) -> None:
        super().__init__()
        sizes = cfg.sizes
        self.heads, self.groups, self.head_dim = sizes.heads, sizes.groups, sizes.head_dim
        queries, keys = sizes.heads * sizes.head_dim, sizes.groups * sizes.head_dim
        self.qkv = Linear(sizes.hidden, (queries, keys, keys), bias=cfg.qkv_bias, split="columns")
        self.q_norm = RMSNorm(sizes.head_dim, cfg.norm_eps) if cfg.qk_norm else nn.Identity()
        self.k_norm = RMSNorm(sizes.head_dim, cfg.norm_eps) if cfg.qk_norm else nn.Identity()
        self.core = AttentionCore(Heads(sizes.heads, sizes.groups, sizes.head_dim, sizes.head_dim), cfg.sliding_window)
        self.out = Linear(queries, sizes.hidden, split="rows", start="residual")
        self.split_widths = {"num_query_groups": sizes.groups}

    def forward(self, x: Tensor, pack: Pack) -> Tensor:
        assert pack.rotation is not None
        parts = self.qkv.parts(self.qkv(x, pack.seeds(1)))
        q, k, v = (part.unflatten(-1, (-1, self.head_dim)) for part in parts)  # [batch, seq, heads, head_dim]
        q, k = rotate(self.q_norm(q), pack.rotation), rotate(self.k_norm(k), pack.rotation)
        # As a view, v would keep the queries and keys from before their rotation alive until the backward.
        return self.out(self.core(q, k, v.contiguous(), pack).flatten(-2), pack.seeds(2))

    def cost(self, setting: CostSetting) -> ModuleCost:
        queries, qkv = self.out.in_features, self.qkv.out_features
        return self.core.cost(setting) + ModuleCost(
            multiplications=self.qkv.in_features * (qkv + queries),
            kept_bytes=qkv * isinstance(self.q_norm, RMSNorm) * setting.element_bytes,
            moves=3 * qkv,
        )
