"""Gated DeltaNet: linear attention, in which each head keeps a recurrent state of a fixed size in place of all keys."""

import torch
from torch import Tensor, nn

from megatron_pp.config.mixers import LinearAttentionConfig
from megatron_pp.config.parallel import ParallelConfig
from megatron_pp.config.schema.keys import divisors, one_of
from megatron_pp.errors import ConfigError
from megatron_pp.kernels.problem import DeltaSizes
from megatron_pp.model.mixers.delta_core import DeltaCore, DeltaWeights
from megatron_pp.model.modules.activation_checkpointing import recomputed
from megatron_pp.model.modules.described import EVERY_FEATURE, CostSetting, DescribedModule, ModuleCost
from megatron_pp.model.modules.layers import Linear, RMSNorm, split_in_proportion
from megatron_pp.model.modules.pack import Pack


class Filters(DescribedModule):
    """The weight of a causal convolution with one filter for each feature, shaped as `nn.Conv1d` has it."""

    def __init__(self, widths: tuple[int, ...], conv_width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(sum(widths), 1, conv_width))
        self.declare("weight", start="normal", split_dim=0, fused=widths)


class GatedDeltaNet(DescribedModule):
    """A linear-attention mixer. It projects to q, k, v, an output gate z, and the delta rule's gates b and a."""

    SUPPORTS = EVERY_FEATURE

    def __init__(self, hidden: int, cfg: LinearAttentionConfig, eps: float, interleaved: bool = False) -> None:
        """Builds it. With `interleaved`, the rows of `qkvz` and `ba` are grouped by key head, as in Qwen3-Next."""
        super().__init__()
        heads = cfg.num_value_heads
        keys, values = cfg.num_key_heads * cfg.key_head_dim, heads * cfg.value_head_dim
        self.widths = (keys, keys, values, values)
        self.interleaved = interleaved
        self.qkvz = Linear(hidden, sum(self.widths) if interleaved else self.widths, split="columns")
        # `ba` stays out of FP8: it is narrow, and an error in a decay compounds over the tokens that follow.
        self.ba = Linear(hidden, 2 * heads if interleaved else (heads, heads), split="columns", takes_fp8=False)
        if interleaved:
            self.qkvz.interleave(*(width // cfg.num_key_heads for width in self.widths))
            self.ba.interleave(heads // cfg.num_key_heads, heads // cfg.num_key_heads)
        self.conv = Filters(self.widths[:3], cfg.conv_width)
        self.A_log = nn.Parameter(torch.empty(heads))
        self.dt_bias = nn.Parameter(torch.empty(heads))
        self.declare("A_log", start="log_decay_rate", split_dim=0)
        self.declare("dt_bias", start=1.0, split_dim=0)
        self.core = DeltaCore(
            DeltaSizes(cfg.num_key_heads, heads, cfg.key_head_dim, cfg.value_head_dim, cfg.conv_width)
        )
        self.norm = RMSNorm(cfg.value_head_dim, eps)
        self.out = Linear(values, hidden, split="rows", start="residual")
        self.split_widths = {"linear_attention.num_key_heads": cfg.num_key_heads}

    def forward(self, x: Tensor, pack: Pack) -> Tensor:
        sizes = self.core.sizes
        q, k, v, z = self._parts(self.qkvz(x, pack.seeds(1)), self.widths)
        b, a = self._parts(self.ba(x, pack.seeds(2)), (sizes.value_heads, sizes.value_heads))
        q, k = (each.unflatten(-1, (-1, sizes.key_dim)) for each in (q, k))  # [batch, seq, heads, width]
        v, z = (each.unflatten(-1, (-1, sizes.value_dim)) for each in (v, z))
        if not self.core.keeps_its_inputs:  # as a view, z would keep them alive until the backward
            z = z.contiguous()
        mixed = self.core(q, k, v, b, a, DeltaWeights(self.conv.weight[:, 0], self.A_log, self.dt_bias), pack)
        # This is always recomputed. The compiler would otherwise save it, since it lies so far from the graph's inputs.
        gated = recomputed(True, lambda mixed: self.norm(mixed) * nn.functional.silu(z), mixed)
        return self.out(gated.flatten(-2), pack.seeds(3))

    def _parts(self, y: Tensor, widths: tuple[int, ...]) -> list[Tensor]:
        """Divides a fused projection's output into parts of these relative widths, undoing any interleaving."""
        group_width = sum(widths) // self.core.sizes.key_heads if self.interleaved else y.shape[-1]
        return [part.flatten(-2) for part in split_in_proportion(y.unflatten(-1, (-1, group_width)), widths)]

    def check_split(self, parallel: ParallelConfig) -> None:
        sizes = self.core.sizes
        heads = sizes.value_heads // parallel.tp
        if (columns := heads * sizes.value_dim) % parallel.cp:
            raise ConfigError(
                f"model_cfg.parallel.cp={parallel.cp} does not divide the {columns} value features that a "
                f"tensor-parallel rank has in linear attention ({heads} heads of "
                f"linear_attention.value_head_dim={sizes.value_dim})",
                advice=f"use cp={one_of(divisors(columns)[:8])}",
            )

    def cost(self, setting: CostSetting) -> ModuleCost:
        hidden, values = self.out.out_features, self.out.in_features
        return self.core.cost(setting) + ModuleCost(
            multiplications=hidden * (self.qkvz.out_features + self.ba.out_features + values),
            kept_bytes=2 * values * setting.element_bytes,  # the core's output and its gate
            moves=3 * values,
        )
