"""The part of a gated delta net that mixes tokens: a short causal convolution, and then the gated delta rule."""

import math
from typing import NamedTuple

import torch
from torch import Tensor, nn

from megatron_pp.kernels.delta_rule.chunked import continue_from
from megatron_pp.kernels.delta_rule.gated_delta_rule import convolve, default_rule
from megatron_pp.kernels.problem import DeltaSizes
from megatron_pp.model.mixers.attention_core import head_parts
from megatron_pp.model.modules.described import CostSetting, ModuleCost
from megatron_pp.model.modules.pack import Pack


class DeltaWeights(NamedTuple):
    """The parameters that `DeltaCore` reads. They belong to the mixer around it."""

    filters: Tensor
    """The convolution's filters, of [the features of q, k and v, conv_width]."""
    log_rate: Tensor
    """The logarithm of the rate at which each value head's state decays."""
    step_bias: Tensor
    """Each value head's bias on the step size of that decay."""


def context_parts(value_heads: int, cp: int) -> tuple[int, int]:
    """Returns into how many parts context parallelism divides a rank's value heads, and then each head's columns."""
    parts = head_parts(value_heads, cp)
    return parts, cp // parts


class DeltaCore(nn.Module):
    """Applies the convolution and the delta rule to q, k and v, which are [batch, seq, heads, width].

    For each token and value head, `b` sets how much is written into the state, and `a` how fast the state decays.
    """

    keeps_its_inputs = True
    """Whether its backward reads the q, k and v that it was given, and not copies."""

    def __init__(self, sizes: DeltaSizes) -> None:
        """Takes the `sizes` of the whole model, before any parallelism divides them."""
        super().__init__()
        self.sizes = sizes
        self.kernel = default_rule

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, b: Tensor, a: Tensor, weights: DeltaWeights, pack: Pack
    ) -> Tensor:
        log_decay = -weights.log_rate.float().exp() * nn.functional.softplus(a.float() + weights.step_bias)
        beta = b.float().sigmoid()
        if pack.cache is None:
            return self.kernel(q, k, v, log_decay, beta, weights.filters, pack.documents)
        # In generation, the cache holds the convolution's most recent inputs and the recurrent state.
        qkv = [q, k, v]
        new_tokens = v.shape[1]
        recent, state = pack.cache.get(self, (None, None))
        if recent is not None:
            qkv = [torch.cat(pair, dim=1) for pair in zip(recent, qkv, strict=True)]
        is_start = v.new_zeros(qkv[0].shape[:2], dtype=torch.bool)
        convolved = [each[:, -new_tokens:] for each in convolve(qkv, weights.filters, is_start)]
        output, state = continue_from(state, [*convolved, log_decay, beta])
        pack.cache[self] = [each[:, -self.sizes.conv_width :].clone() for each in qkv], state
        return output

    def sizes_of_rank(self, tp: int, cp: int) -> DeltaSizes:
        """Returns the sizes that one rank's kernel is given. A key head that several ranks need is replicated."""
        sizes = self.sizes
        parts, column_parts = context_parts(sizes.value_heads // tp, cp)
        return sizes._replace(
            key_heads=math.lcm(sizes.key_heads // tp, parts) // parts,
            value_heads=sizes.value_heads // tp // parts,
            value_dim=sizes.value_dim // column_parts,
        )

    def cost(self, setting: CostSetting) -> ModuleCost:
        sizes = self.sizes
        ranks = setting.tp * setting.cp
        own = self.sizes_of_rank(setting.tp, setting.cp)
        values = sizes.value_heads * sizes.value_dim
        inputs = ranks * own.channels
        gates = ranks * 2 * own.value_heads
        return ModuleCost(
            # For each token, the state is read by a key, written, and read by a query. The chunked kernels do more
            # arithmetic to save time, which is not counted.
            multiplications=3 * sizes.key_dim * values + sizes.channels * sizes.conv_width,
            kept_bytes=(inputs + gates) * setting.element_bytes,
            moves=4 * inputs + 2 * values,
            context_communication=inputs + gates + values,
        )
