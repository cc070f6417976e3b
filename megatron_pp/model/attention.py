"""Causal self-attention with grouped queries and rotary positions."""

import math

import torch
from torch import Tensor, nn

from megatron_pp.config.model import MegatronPPModelConfig
from megatron_pp.config.parallel import ParallelConfig
from megatron_pp.config.schema import divisors, one_of
from megatron_pp.errors import ConfigError
from megatron_pp.kernels.attention import default_attention
from megatron_pp.model.costs import CostSetting, ModuleCost
from megatron_pp.model.described import EVERY_FEATURE, DescribedModule
from megatron_pp.model.layers import Linear, RMSNorm
from megatron_pp.model.pack import Pack
from megatron_pp.model.rotary import rotate


class AttentionCore(nn.Module):
    """Mixes values by the scores of queries and keys. All are [batch, seq, heads, head_dim]."""

    def __init__(self, window: int | None) -> None:
        super().__init__()
        self.window, self.kernel = window, default_attention

    def forward(self, q: Tensor, k: Tensor, v: Tensor, pack: Pack) -> Tensor:
        if pack.cache is None:
            return self.kernel(q, k, v, pack.documents, self.window)
        new = torch.stack([k, v])
        k, v = pack.cache[self] = torch.cat([pack.cache[self], new], dim=2) if self in pack.cache else new
        keys = torch.arange(k.shape[1], device=k.device)
        distance = keys[-q.shape[1] :, None] - keys  # [query, key]
        visible = (distance >= 0) & (distance < (self.window or len(keys)))
        q, k, v = (tensor.transpose(1, 2) for tensor in (q, k, v))
        return nn.functional.scaled_dot_product_attention(q, k, v, visible, enable_gqa=True).transpose(1, 2)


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
        self.core = AttentionCore(cfg.sliding_window)
        self.out = Linear(queries, sizes.hidden, split="rows", start="residual")
        self.split_widths = {"num_query_groups": sizes.groups}

    def forward(self, x: Tensor, pack: Pack) -> Tensor:
        assert pack.rotation is not None
        parts = self.qkv.parts(self.qkv(x, pack.seeds(1)))
        q, k, v = (part.unflatten(-1, (-1, self.head_dim)) for part in parts)  # [batch, seq, heads, head_dim]
        q, k = rotate(self.q_norm(q), pack.rotation), rotate(self.k_norm(k), pack.rotation)
        # As a view, v would keep the queries and keys from before their rotation alive until the backward.
        return self.out(self.core(q, k, v.contiguous(), pack).flatten(-2), pack.seeds(2))

    def check_split(self, parallel: ParallelConfig) -> None:
        tp, cp = parallel.tp, parallel.cp
        if self.heads // tp % cp:
            heads = f"num_attention_heads={self.heads}"
            among = heads if tp == 1 else f"the {self.heads // tp} heads that tp={tp} leaves of {heads}"
            raise ConfigError(
                f"model_cfg.parallel.cp={cp} does not divide {among}; use cp={one_of(divisors(self.heads // tp))}"
            )

    def cost(self, setting: CostSetting) -> ModuleCost:
        queries, qkv = self.out.in_features, self.qkv.out_features
        # Context ranks that outnumber the query groups hold copies of keys and values.
        keys = setting.tp * math.lcm(self.groups // setting.tp, setting.cp) * self.head_dim
        kept = 2 * queries + 2 * keys + queries * (setting.cp > 1) + qkv * isinstance(self.q_norm, RMSNorm)
        return ModuleCost(
            multiplications=self.qkv.in_features * (qkv + queries),
            kept_bytes=kept * setting.element_bytes + 4 * self.heads,  # and each head's log-sum-exp
            moves=3 * qkv,
            score_multiplications=2 * queries,  # the score, and its share of the output
            window=self.core.window or 0,
            context_traffic=2 * (queries + keys),
        )
