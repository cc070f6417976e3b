"""The part of attention that has no projections: scores, their softmax, and the mix of values."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from megatron_pp.kernels.attention.packed_attention import decoding_attention, default_attention
from megatron_pp.kernels.attention.striped import visits
from megatron_pp.kernels.problem import AttentionShape
from megatron_pp.model.modules.described import CostSetting, ModuleCost
from megatron_pp.model.modules.pack import Pack


def head_parts(queries: int, cp: int) -> int:
    """Context ranks divide a tensor rank's query heads into this many parts. Those of one part divide its tokens."""
    return math.gcd(queries, cp)


class Heads(NamedTuple):
    queries: int
    groups: int
    """Key and value heads."""
    key_dim: int
    """The width of a query or a key."""
    value_dim: int

    def of_tensor_rank(self, tp: int) -> "Heads":
        """Ranks that outnumber the groups hold copies of keys and values."""
        return self._replace(queries=self.queries // tp, groups=math.lcm(self.groups, tp) // tp)

    def of_rank(self, tp: int, cp: int) -> "Heads":
        """Those that one rank's kernel is given."""
        return self.of_tensor_rank(tp * head_parts(self.queries // tp, cp))


class AttentionCore(nn.Module):
    """Mixes values by the scores of queries and keys, over sqrt(key_dim). All are [batch, seq, heads, width]."""

    def __init__(self, heads: Heads, window: int | None, has_sinks: bool = False) -> None:
        """`heads` are those before any split."""
        super().__init__()
        self.heads, self.window, self.has_sinks = heads, window, has_sinks
        self.kernel: Callable[..., Tensor] = default_attention

    def shape_on(self, tp: int, cp: int) -> AttentionShape:
        """Returns what its kernel is given in a layout."""
        return AttentionShape(*self.heads.of_rank(tp, cp), self.window, self.has_sinks)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, pack: Pack, sinks: Tensor | None = None) -> Tensor:
        """`sinks` is [query heads]: one more logit in each head's softmax, which has no value."""
        if pack.cache is not None:
            if self in pack.cache:
                k, v = (torch.cat(pair, dim=1) for pair in zip(pack.cache[self], (k, v), strict=True))
            pack.cache[self] = k, v
            return decoding_attention(q, k, v, self.window, sinks)
        if sinks is None:
            return self.kernel(q, k, v, pack.documents, self.window)
        return self.kernel(q, k, v, pack.documents, self.window, sinks)

    def cost(self, setting: CostSetting) -> ModuleCost:
        heads, tp, cp = self.heads, setting.tp, setting.cp
        parts = head_parts(heads.queries // tp, cp)
        groups = heads.of_rank(tp, cp).groups * tp * parts  # with their copies
        features = (heads.queries + groups) * (heads.key_dim + heads.value_dim)  # queries, keys, values and the output
        kept = features + heads.queries * heads.value_dim * (cp > 1)
        # Keys and values visit the other stripes once in the forward, and with their gradients twice in the backward.
        # The planner takes both passes' traffic as equal, and one part in `cp` of it as staying on its rank.
        visiting = 1.5 * visits(cp // parts, self.window) * groups * (heads.key_dim + heads.value_dim)
        return ModuleCost(
            kept_bytes=kept * setting.element_bytes + 4 * heads.queries,  # and each head's log-sum-exp
            score_multiplications=heads.queries * (heads.key_dim + heads.value_dim),
            window=self.window or 0,
            context_communication=features + visiting * cp / max(1, cp - 1),
        )
