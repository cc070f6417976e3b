"""Adapters as modules. Each computes `alpha / rank * B(A(dropout(x)))`, with B starting at zero."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from megatron_pp.config.lora import LoRAConfig
from megatron_pp.kernels.dropout import salted
from megatron_pp.kernels.linear.deferred_gradients import WeightGradientHooks
from megatron_pp.kernels.linear.lora import Columns, add_stacked_term, stacked_inner
from megatron_pp.kernels.moe.grouped_linear import GroupedAdapters
from megatron_pp.kernels.moe.routes import Groups, regroup
from megatron_pp.model.modules.layers import Dropout, GroupedLinear, Linear, LinearSplit, Projection


class LoRA(nn.Module):
    def __init__(
        self,
        cfg: LoRAConfig,
        in_features: int,
        out_features: int | Sequence[int],
        experts: int | None = None,
        split: LinearSplit | None = None,
    ) -> None:
        """With `experts`, each has its own A and B, and a call takes the `Groups` of their rows.

        `split` is the adapted linear's. The one of A and B that touches the split features is split alike.
        """
        super().__init__()
        self.scale, self.dropout = cfg.scale, Dropout(cfg.dropout, has_split_features=split == "rows")
        self.lora_A: Projection
        self.lora_B: Projection
        if experts is None:
            self.lora_A = Linear(in_features, cfg.rank, split=split if split == "rows" else None, start="fan_in")
            self.lora_B = Linear(cfg.rank, out_features, split=split if split == "columns" else None, start=0.0)
        else:
            self.lora_A = GroupedLinear(experts, in_features, cfg.rank, start="fan_in")
            self.lora_B = GroupedLinear(experts, cfg.rank, out_features, start=0.0)
        for side in (self.lora_A, self.lora_B):
            side.declarations["weight"] = replace(side.declarations["weight"], is_adapter=True)

    def forward(
        self, x: Tensor, seeds: Tensor | None, groups: Groups | None = None, gates: Tensor | None = None
    ) -> Tensor:
        """Returns its term alone, as a bypass needs it. `gates` scale each row."""
        if groups is None:
            return self.lora_B(self.lora_A(self.dropout(x, seeds)) * self.scale)
        scale = self.scale if gates is None else self.scale * gates[:, None]
        x, by_row = self.rows_to_drop(x, seeds, groups)
        return self.lora_B(self.lora_A(self.dropout(x, seeds), by_row) * scale, groups._replace(takes_tokens=False))

    def drops(self, seeds: Tensor | None) -> bool:
        return seeds is not None and self.dropout.probability > 0

    def rows_to_drop(self, x: Tensor, seeds: Tensor | None, groups: Groups) -> tuple[Tensor, Groups]:
        """Returns the input and the groups of an expert's A. With dropout each row has a mask, so tokens are copied."""
        by_row = groups._replace(gives_tokens=False)
        if groups.takes_tokens and self.drops(seeds):
            return regroup(x, by_row), by_row._replace(takes_tokens=False)
        return x, by_row


class ProjectionAdapters(nn.ModuleDict):
    """The adapters of one linear, which may fuse several projections. Each has its own pair of matrices.

    They are multiplied as one stack; see kernels/linear/lora.py. With dropout only the B matrices are, since each A reads
    the input through a mask of its own.
    """

    def __init__(self, adapters: dict[str, LoRA], widths: dict[str, int]) -> None:
        """`widths` has the output features of each of the linear's projections, adapted or not."""
        super().__init__(adapters)
        starts = dict(zip(widths, itertools.accumulate(widths.values(), initial=0), strict=False))
        self._columns = tuple((starts[name], starts[name] + widths[name]) for name in adapters)
        self._salts = tuple(list(widths).index(name) if len(widths) > 1 else None for name in adapters)

    def forward(self, x: Tensor, y: Tensor, seeds: Tensor | None) -> Tensor:
        """Adds their terms to the output `y` of a dense linear or a router."""
        adapters = self._adapters()
        first = adapters[0]
        if y.dtype != first.lora_B.weight.dtype:  # a router's logits are fp32
            return y + first(x, seeds)
        if first.drops(seeds):
            masked = (each.dropout(x, own) for each, own in zip(adapters, self._seeds(seeds), strict=True))
            inner = torch.cat([_dense_inner([each], own) for each, own in zip(adapters, masked, strict=True)], dim=-1)
        else:
            inner = _dense_inner(adapters, x)
        inner, sides = first.lora_A.summed(inner), [each.lora_B for each in adapters]
        rows = _as_rows(y), _as_rows(first.lora_B.gathered(inner)), _as_rows(inner)
        stack = [side.weight for side in sides], _taps_of(sides), self._own_columns(first)
        return add_stacked_term(*rows, *stack, first.scale).view(y.shape)

    def of_experts(self, with_a: bool = True) -> GroupedAdapters:
        adapters = self._adapters()
        a = tuple(each.lora_A.matrices for each in adapters) if with_a else ()
        b = tuple(each.lora_B.matrices for each in adapters)
        return GroupedAdapters(a, b, self._columns, adapters[0].scale if with_a else 1.0)

    def dropped_inner(self, x: Tensor, seeds: Tensor | None, groups: Groups) -> Tensor | None:
        """Returns the rows that the experts' B matrices multiply, or None if there is no dropout to apply."""
        adapters = self._adapters()
        if not adapters[0].drops(seeds):
            return None
        x, by_row = adapters[0].rows_to_drop(x, seeds, groups)
        pairs = zip(adapters, self._seeds(seeds), strict=True)
        return torch.cat([each.lora_A(each.dropout(x, own), by_row) for each, own in pairs], dim=-1) * adapters[0].scale

    def _adapters(self) -> list[Any]:
        """Their matrices are all `Linear`, or all `GroupedLinear`."""
        return list(self.values())

    def _seeds(self, seeds: Tensor | None) -> list[Tensor | None]:
        return [seeds if salt is None else salted(seeds, salt) for salt in self._salts]

    def _own_columns(self, first: LoRA) -> Columns:
        """A tensor rank has the same share of each projection."""
        parts = first.lora_B.out_features // first.lora_B.weight.shape[0]
        return tuple((start // parts, stop // parts) for start, stop in self._columns)


def _dense_inner(adapters: Sequence[Any], x: Tensor) -> Tensor:
    sides = [each.lora_A for each in adapters]
    stack = [side.weight for side in sides], _taps_of(sides)
    return stacked_inner(_as_rows(x), *stack, sides[0].matmuls, adapters[0].scale).view(*x.shape[:-1], -1)


def _taps_of(sides: Sequence[Linear]) -> list[WeightGradientHooks]:
    return [side.gradient_hooks for side in sides if side.gradient_hooks is not None]


def _as_rows(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1, tensor.shape[-1])


class MultiLoRAPERFTE(LoRA):
    """PErFT-E (arXiv 2411.08212): one bypass around each expert, following the block's own routing.

    A is [experts, rank, hidden] and B is [experts, hidden, rank]. Each named adapter has one of these in
    every MoE layer, over the same frozen experts.
    """

    def __init__(self, cfg: LoRAConfig, hidden: int, experts: int) -> None:
        super().__init__(cfg, hidden, hidden, experts)
