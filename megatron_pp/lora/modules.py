"""The LoRA modules. An adapter adds `alpha / rank * B(A(dropout(x)))` to a linear's output, and B starts at zero."""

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
    """One adapter: its matrices A and B, its dropout and its scale."""

    def __init__(
        self,
        cfg: LoRAConfig,
        in_features: int,
        out_features: int | Sequence[int],
        experts: int | None = None,
        split: LinearSplit | None = None,
    ) -> None:
        """Builds it. With `experts`, each expert has its own A and B, and a call takes the `Groups` of their rows.

        `split` is that of the adapted linear. Whichever of A and B touches the sharded features is sharded likewise.
        """
        super().__init__()
        self.scale = cfg.scale
        self.dropout = Dropout(cfg.dropout, has_split_features=split == "rows")
        self.lora_A: Projection
        self.lora_B: Projection
        if experts is None:
            self.lora_A = Linear(in_features, cfg.rank, split=split if split == "rows" else None, start="fan_in")
            self.lora_B = Linear(cfg.rank, out_features, split=split if split == "columns" else None, start=0.0)
        else:
            self.lora_A = GroupedLinear(experts, in_features, cfg.rank, start="fan_in")
            self.lora_B = GroupedLinear(experts, cfg.rank, out_features, start=0.0)
        for matrix in (self.lora_A, self.lora_B):
            matrix.declarations["weight"] = replace(matrix.declarations["weight"], is_adapter=True)

    def forward(
        self, x: Tensor, seeds: Tensor | None, groups: Groups | None = None, gates: Tensor | None = None
    ) -> Tensor:
        """Returns the adapter's term alone, which is how a PErFT bypass uses it. `gates` scale each row."""
        if groups is None:
            return self.lora_B(self.lora_A(self.dropout(x, seeds)) * self.scale)
        scale = self.scale if gates is None else self.scale * gates[:, None]
        x, by_row = self.rows_to_drop(x, seeds, groups)
        return self.lora_B(self.lora_A(self.dropout(x, seeds), by_row) * scale, groups._replace(takes_tokens=False))

    def drops(self, seeds: Tensor | None) -> bool:
        """Returns whether this call applies dropout."""
        return seeds is not None and self.dropout.probability > 0

    def rows_to_drop(self, x: Tensor, seeds: Tensor | None, groups: Groups) -> tuple[Tensor, Groups]:
        """Returns the input and the groups for the experts' A matrices.

        With dropout each row has its own mask, so a token is first copied for each of its experts.
        """
        by_row = groups._replace(gives_tokens=False)
        if groups.takes_tokens and self.drops(seeds):
            return regroup(x, by_row), by_row._replace(takes_tokens=False)
        return x, by_row


class ProjectionAdapters(nn.ModuleDict):
    """The adapters of one linear, which may fuse several projections. Each projection has its own A and B.

    The A matrices are stacked into one matmul, and so are the B matrices; see kernels/linear/lora.py. With dropout only
    the B matrices are stacked, since each A reads the input through a mask of its own.
    """

    def __init__(self, adapters: dict[str, LoRA], widths: dict[str, int]) -> None:
        """Builds it. `widths` has the output features of each of the linear's projections, adapted or not."""
        super().__init__(adapters)
        starts = dict(zip(widths, itertools.accumulate(widths.values(), initial=0), strict=False))
        self._columns = tuple((starts[name], starts[name] + widths[name]) for name in adapters)
        self._salts = tuple(list(widths).index(name) if len(widths) > 1 else None for name in adapters)

    def forward(self, x: Tensor, y: Tensor, seeds: Tensor | None) -> Tensor:
        """Adds the adapters' terms to the output `y` of a dense linear or a router."""
        adapters = self._adapters()
        first = adapters[0]
        if y.dtype != first.lora_B.weight.dtype:  # a router's logits are fp32
            return y + first(x, seeds)
        if first.drops(seeds):
            seeded = zip(adapters, self._seeds(seeds), strict=True)
            inner = torch.cat([_dense_inner([lora], lora.dropout(x, own_seeds)) for lora, own_seeds in seeded], dim=-1)
        else:
            inner = _dense_inner(adapters, x)
        inner = first.lora_A.summed(inner)
        b_matrices = [lora.lora_B for lora in adapters]
        return add_stacked_term(
            _as_rows(y),
            _as_rows(first.lora_B.gathered(inner)),
            _as_rows(inner),
            [matrix.weight for matrix in b_matrices],
            _gradient_hooks_of(b_matrices),
            self._own_columns(first),
            first.scale,
        ).view(y.shape)

    def of_experts(self, with_a: bool = True) -> GroupedAdapters:
        """Returns the experts' adapters as kernels take them. `with_a=False` is for use after `dropped_inner`."""
        adapters = self._adapters()
        a = tuple(lora.lora_A.matrices for lora in adapters) if with_a else ()
        b = tuple(lora.lora_B.matrices for lora in adapters)
        return GroupedAdapters(a, b, self._columns, adapters[0].scale if with_a else 1.0)

    def dropped_inner(self, x: Tensor, seeds: Tensor | None, groups: Groups) -> Tensor | None:
        """Returns the rows that the experts' B matrices multiply, or None if there is no dropout to apply."""
        adapters = self._adapters()
        if not adapters[0].drops(seeds):
            return None
        x, by_row = adapters[0].rows_to_drop(x, seeds, groups)
        seeded = zip(adapters, self._seeds(seeds), strict=True)
        inner = torch.cat([lora.lora_A(lora.dropout(x, own_seeds), by_row) for lora, own_seeds in seeded], dim=-1)
        return inner * adapters[0].scale

    def _adapters(self) -> list[Any]:
        """Returns the `LoRA` modules. Their matrices are all `Linear`, or all `GroupedLinear`."""
        return list(self.values())

    def _seeds(self, seeds: Tensor | None) -> list[Tensor | None]:
        return [seeds if salt is None else salted(seeds, salt) for salt in self._salts]

    def _own_columns(self, first: LoRA) -> Columns:
        """Returns each adapter's columns in this rank's output, which has the same fraction of every projection."""
        parts = first.lora_B.out_features // first.lora_B.weight.shape[0]
        return tuple((start // parts, stop // parts) for start, stop in self._columns)


def _dense_inner(adapters: Sequence[Any], x: Tensor) -> Tensor:
    """Returns the scaled outputs of the adapters' A matrices, side by side."""
    a_matrices = [lora.lora_A for lora in adapters]
    weights = [matrix.weight for matrix in a_matrices]
    inner = stacked_inner(
        _as_rows(x), weights, _gradient_hooks_of(a_matrices), a_matrices[0].matmuls, adapters[0].scale
    )
    return inner.view(*x.shape[:-1], -1)


def _gradient_hooks_of(matrices: Sequence[Linear]) -> list[WeightGradientHooks]:
    return [matrix.gradient_hooks for matrix in matrices if matrix.gradient_hooks is not None]


def _as_rows(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1, tensor.shape[-1])


class MultiLoRAPERFTE(LoRA):
    """A PErFT-E adapter (arXiv 2411.08212): a bypass around each expert, which follows the layer's own routing.

    A is [experts, rank, hidden] and B is [experts, hidden, rank]. Each named adapter has one of these in every MoE
    layer, over the same frozen experts.
    """

    def __init__(self, cfg: LoRAConfig, hidden: int, experts: int) -> None:
        super().__init__(cfg, hidden, hidden, experts)
