"""Adapters as modules. Each computes `alpha / rank * B(A(dropout(x)))`, with B starting at zero."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from megatron_pp.config.lora import LoRAConfig
from megatron_pp.kernels.dropout import salted
from megatron_pp.kernels.routes import Groups, regroup
from megatron_pp.model.layers import Dropout, GroupedLinear, Linear, LinearSplit, Projection, split_in_proportion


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
        """`gates` scale each row."""
        if groups is None:
            return self.lora_B(self.lora_A(self.dropout(x, seeds)) * self.scale)
        if groups.takes_tokens and seeds is not None and self.dropout.probability:  # each row has a mask of its own
            x, groups = regroup(x, groups._replace(gives_tokens=False)), groups._replace(takes_tokens=False)
        inner = self.lora_A(self.dropout(x, seeds), groups._replace(gives_tokens=False))
        scale = self.scale if gates is None else self.scale * gates[:, None]
        return self.lora_B(inner * scale, groups._replace(takes_tokens=False))


class ProjectionAdapters(nn.ModuleDict):
    """The adapters of one linear, which may stack several projections. Each has its own pair."""

    def __init__(self, adapters: dict[str, LoRA], widths: dict[str, int]) -> None:
        super().__init__(adapters)
        self.widths = widths

    def forward(self, x: Tensor, y: Tensor, seeds: Tensor | None, *groups: Groups) -> Tensor:
        if len(self.widths) == 1:
            return y + next(iter(self.values()))(x, seeds, *groups)
        parts = split_in_proportion(y, list(self.widths.values()))
        terms = [
            self[name](x, salted(seeds, index), *groups) if name in self else None
            for index, name in enumerate(self.widths)
        ]
        if groups:  # experts run outside the compiled graphs, where nothing would fuse the sums with the join
            return _AddToParts.apply(y, [part.shape[-1] for part in parts], *terms)
        return torch.cat([part if term is None else part + term for part, term in zip(parts, terms, strict=True)], -1)


class _AddToParts(torch.autograd.Function):
    """Adds a term, or None, to each run of columns. It writes the result once, and the backward copies nothing."""

    @staticmethod
    def forward(ctx: Any, y: Tensor, widths: list[int], *terms: Tensor | None) -> Tensor:
        ctx.widths, total = widths, torch.empty_like(y)
        for part, term, out in zip(y.split(widths, -1), terms, total.split(widths, -1), strict=True):
            if term is None:
                out.copy_(part)
            else:
                torch.add(part, term, out=out)
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        parts = zip(grad.split(ctx.widths, -1), ctx.needs_input_grad[2:], strict=True)
        return grad, None, *(part if is_needed else None for part, is_needed in parts)


class MultiLoRAPERFTE(LoRA):
    """PErFT-E (arXiv 2411.08212): one bypass around each expert, following the block's own routing.

    A is [experts, rank, hidden] and B is [experts, hidden, rank]. Each named adapter has one of these in
    every MoE layer, over the same frozen experts.
    """

    def __init__(self, cfg: LoRAConfig, hidden: int, experts: int) -> None:
        super().__init__(cfg, hidden, hidden, experts)
