"""Runs the three products of every linear layer, at its real size, on factors whose product is known.

Each factor is an outer product of two vectors, so the answer is one too, and the host works it out in fp64. Signs are
chosen so that no sum cancels. Rounding then moves each element by a small share of itself, in whatever order the
terms are added, while a flipped exponent bit at least halves or doubles it.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from megatron_pp.kernels.cross_entropy import chunk_tokens
from megatron_pp.kernels.device import to_device
from megatron_pp.kernels.matmul import compute_dtype
from megatron_pp.kernels.routes import Routes
from megatron_pp.model.layers import GroupedLinear, Projection
from megatron_pp.parallel.rank_model import RankModel
from megatron_pp.seeds import derive_seed
from megatron_pp.train.replay.lending import lent, spare_rows_of

_TOLERANCES = {torch.float32: 2**-7, torch.bfloat16: 2**-4}  # fp32 may be multiplied as TF32
_FP8_TOLERANCE = 2**-2
_ROWS_MULTIPLE = 16  # an expert's rows, as every kernel takes them without padding
_ELEMENTS_AT_ONCE = 1 << 24


@torch.no_grad()
def wrong_product(model: RankModel, tokens: tuple[int, int], seed: int, device: torch.device) -> str | None:
    """Describes the first that is wrong. `tokens` is [batch, seq] of this rank's residual stream."""
    alike: defaultdict[object, list[tuple[str, Projection]]] = defaultdict(list)
    for decoder in model.decoders.values():
        for name, linear in decoder.named_modules():
            if isinstance(linear, Projection):
                kind = linear.weight.shape, getattr(linear, "split", None), linear.declarations["weight"].role
                alike[*kind, linear.weight.dtype].append((name, linear))
    errors: list[tuple[str, float, Tensor]] = []
    for number, linears in enumerate(alike.values()):
        problem = _Problem(linears[0][1], model, tokens, derive_seed(seed, number), device)
        for name, linear in linears:
            tolerance = _FP8_TOLERANCE if linear.products.convert else _TOLERANCES[linear.weight.dtype]
            errors += [(f"{product} of {name}", tolerance, error) for product, error in problem.errors_of(linear)]
    found = torch.stack([error for *_, error in errors]).tolist() if errors else []
    for (what, tolerance, _), error in zip(errors, found, strict=True):
        if not error <= tolerance:
            return f"{what} missed a known answer by {error:.3g} of its value, where rounding allows {tolerance:.2g}"
    return None


class _Problem:
    """The factors for all linears of one shape."""

    def __init__(
        self, like: Projection, model: RankModel, tokens: tuple[int, int], seed: int, device: torch.device
    ) -> None:
        cfg, (batch, run), dtype = model.outline.cfg, tokens, like.weight.dtype
        self._device, self._generator = device, torch.Generator().manual_seed(seed)
        self._split = getattr(like, "split", None)
        self._copies = cfg.parallel.tp if self._split else 1
        """How often a row's tokens repeat: as the runs of the tensor ranks, or for each expert."""
        self._groups: tuple[Any, ...] = ()
        if isinstance(like, GroupedLinear):
            assert cfg.moe is not None
            self._copies = experts = len(like.weight)
            batch, run = 1, -(-batch * run * cfg.moe.top_k // (experts * _ROWS_MULTIPLE)) * _ROWS_MULTIPLE
            chosen = torch.arange(experts * run, device=device)[:, None] // run
            self._groups = (Routes.of(chosen, experts).from_tokens,)
        elif like.declarations["weight"].role == "embedding":  # a head's logits are made a chunk at a time
            batch, run = 1, max(1, min(batch * run, chunk_tokens(len(like.weight), device)) // self._copies)
        outputs, inputs = like.weight.shape[-2] + spare_rows_of(like), like.weight.shape[-1]
        token_signs, output_signs = self._signs(batch, run), self._signs(outputs)
        self._x_of_run, grad_of_run = (self._sizes(batch, run) * token_signs for _ in range(2))
        self._x_rows, self._grad_rows = (each.repeat(1, self._copies) for each in (self._x_of_run, grad_of_run))
        self._weight_rows, self._grad_columns = (self._sizes(outputs) * output_signs for _ in range(2))
        self._weight_columns, self._x_columns = self._sizes(inputs) / inputs, self._sizes(inputs)

        rows_dtype = compute_dtype(like.weight) if self._groups else dtype
        self._x = self._outer(self._x_rows, self._x_columns, rows_dtype)
        self._grad = self._outer(self._grad_rows, self._grad_columns, rows_dtype)
        weight_rows = self._weight_rows.expand(*like.weight.shape[:-2], -1)
        self._weight = self._outer(weight_rows, self._weight_columns, dtype)

    def errors_of(self, linear: Projection) -> Iterator[tuple[str, Tensor]]:
        products, weight, x, grad = linear.products, self._weight, self._x.flatten(0, 1), self._grad.flatten(0, 1)
        converted = products.convert(weight) if products.convert else ()
        yield "the forward product", self._forward_error(linear, converted)

        found = products.input_gradient(grad, weight, *(groups.backwards() for groups in self._groups), *converted)
        columns = self._weight_columns * (self._grad_columns * self._weight_rows).sum()
        yield "the input gradient", self._error(found, self._grad_rows, columns)

        if linear.weight.requires_grad:
            found = torch.zeros_like(weight, dtype=torch.float32)
            products.add_weight_gradient(found, grad, x, *self._groups)
            over_tokens = (self._grad_rows * self._x_rows).sum() / (self._copies if self._groups else 1)
            rows = self._grad_columns.expand(weight.shape[:-1])
            yield "the weight gradient", self._error(found, rows, self._x_columns * over_tokens)

    def _forward_error(self, linear: Projection, converted: tuple[Tensor, ...]) -> Tensor:
        """Through the module, whose bias and adapter are made zero. Its peers' parts are copies of its own."""
        zeros = {
            name: torch.zeros(each.shape, dtype=each.dtype, device=self._device)
            for name, each in linear.named_parameters()
            if name != "weight"
        }
        x, rows = self._x, self._x_rows
        if self._split == "columns":
            x = x[:, : self._x_of_run.shape[1]].contiguous()
        elif self._split == "rows":
            rows = self._x_of_run * self._copies
        with lent(linear, {"weight": self._weight[: len(linear.weight)], **zeros}):
            linear.converted = converted
            found = linear(x[0], *self._groups) if self._groups else linear(x)
        columns = self._weight_rows[: found.shape[-1]] * (self._x_columns * self._weight_columns).sum()
        return self._error(found, rows, columns)

    def _sizes(self, *shape: int) -> Tensor:
        return 1 + torch.rand(shape, generator=self._generator, dtype=torch.float64, device="cpu")

    def _signs(self, *shape: int) -> Tensor:
        return (self._sizes(*shape) < 1.5) * 2.0 - 1

    def _outer(self, rows: Tensor, columns: Tensor, dtype: torch.dtype) -> Tensor:
        rows, columns = (to_device(each.to(dtype).contiguous(), self._device) for each in (rows, columns))
        return rows[..., None] * columns

    def _error(self, found: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
        """The largest share by which an element differs from that of the outer product. NaN if any is NaN."""
        rows, columns = (to_device(each.flatten().reciprocal().float(), self._device) for each in (rows, columns))
        step = max(1, _ELEMENTS_AT_ONCE // len(columns))
        parts = zip(found.flatten(0, -2).split(step), rows[:, None].split(step), strict=True)
        extremes = [bound for part, of_rows in parts for bound in (part * of_rows).mul_(columns).aminmax()]
        return (torch.stack(extremes) - 1).abs().max()
