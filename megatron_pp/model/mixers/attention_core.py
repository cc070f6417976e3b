"""Core attention, the part between the projections: the scores, their softmax, and the weighted sum of values."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from megatron_pp.kernels.attention.packed_attention import decoding_attention, default_attention
from megatron_pp.kernels.attention.striped import other_stripes_seen
from megatron_pp.kernels.problem import AttentionShape
from megatron_pp.model.modules.described import CostSetting, ModuleCost
from megatron_pp.model.modules.pack import Pack


def head_parts(heads: int, cp: int) -> int:
    """Returns into how many parts context parallelism divides a tensor-parallel rank's `heads`.

    The ranks that get the same part divide it further: in attention by tokens, and in the delta rule by columns.
    """
    return math.gcd(heads, cp)


class Heads(NamedTuple):
    """The numbers and widths of attention's heads."""

    queries: int
    groups: int
    """The number of key and value heads."""
    key_dim: int
    """The width of a query or a key."""
    value_dim: int

    def of_tensor_rank(self, tp: int) -> "Heads":
        """Returns one tensor-parallel rank's heads. With more ranks than groups, keys and values are replicated."""
        return self._replace(queries=self.queries // tp, groups=math.lcm(self.groups, tp) // tp)

    def of_rank(self, tp: int, cp: int) -> "Heads":
        """Returns the heads that one rank's kernel is given under tensor and context parallelism."""
        return self.of_tensor_rank(tp * head_parts(self.queries // tp, cp))


class AttentionCore(nn.Module):
    """Computes softmax(q k^T / sqrt(key_dim)) v, causally. All tensors are [batch, seq, heads, width]."""

    def __init__(self, heads: Heads, window: int | None, has_sinks: bool = False) -> None:
        """Takes the `heads` of the whole model, before any parallelism divides them."""
        super().__init__()
        self.heads, self.window, self.has_sinks = heads, window, has_sinks
        self.kernel: Callable[..., Tensor] = default_attention

    def shape_on(self, tp: int, cp: int) -> AttentionShape:
        """Returns the shape that its kernel is given under this tensor and context parallelism."""
        return AttentionShape(*self.heads.of_rank(tp, cp), self.window, self.has_sinks)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, pack: Pack, sinks: Tensor | None = None) -> Tensor:
        """Returns the attention output. `sinks` gives each query head one more softmax logit, which has no value."""
        if pack.cache is not None:
            if self in pack.cache:
                k, v = (torch.cat(pair, dim=1) for pair in zip(pack.cache[self], (k, v), strict=True))
            pack.cache[self] = k, v
            return decoding_attention(q, k, v, self.window, sinks)
        if sinks is None:
            return self.kernel(q, k, v, pack.documents, self.window)
        return self.kernel(q, k, v, pack.documents, self.window, sinks)

    def cost(self, setting: CostSetting) -> ModuleCost:
        heads = self.heads
        tp, cp = setting.tp, setting.cp
        parts = head_parts(heads.queries // tp, cp)
        groups = heads.of_rank(tp, cp).groups * tp * parts  # counting the replicated ones
        features = (heads.queries + groups) * (heads.key_dim + heads.value_dim)  # queries, keys, values and the output
        kept = features
        if cp > 1:
            kept += heads.queries * heads.value_dim
        # Striped attention sends keys and values to the other ranks once in the forward, and twice in the backward,
        # counting their gradients. The planner takes both passes' communication as equal, and 1 / cp of it as local.
        sent = 1.5 * other_stripes_seen(cp // parts, self.window) * groups * (heads.key_dim + heads.value_dim)
        return ModuleCost(
            kept_bytes=kept * setting.element_bytes + 4 * heads.queries,  # and each head's log-sum-exp
            score_multiplications=heads.queries * (heads.key_dim + heads.value_dim),
            window=self.window or 0,
            context_communication=features + sent * cp / max(1, cp - 1),
        )
