"""Grouped matmuls: each expert's rows times its own matrix. `Groups` says where the rows come from and go to."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import grouped_mm, pad

from megatron_pp.kernels import fp8
from megatron_pp.kernels.main_grad import MainGrad
from megatron_pp.kernels.matmul import add_rows, compute_dtype
from megatron_pp.kernels.products import Products
from megatron_pp.kernels.routes import Groups, Routes, plain_sum_rows

_MULTIPLE = 8  # the kernel wants strides of 16 bytes

# On a CPU, PyTorch generates a bf16 kernel for each new count of rows, which takes longer than a small expert's
# product. So groups are padded to whole blocks there. It also has a high cost for each group, which an adapter's thin
# weights avoid by going through one batched product over the blocks.
_BLOCK_ROWS = 16
_THIN_UP_TO = 16


def _aligned(tensor: Tensor, dims: int) -> Tensor:
    """With its last `dims` dimensions padded by zeros."""
    padding = [amount for size in reversed(tensor.shape[-dims:]) for amount in (0, -size % _MULTIPLE)]
    return pad(tensor, padding) if any(padding) else tensor.contiguous()


def _is_cpu_bf16(rows: Tensor) -> bool:
    return rows.is_cpu and compute_dtype(rows) == torch.bfloat16


def _block_owners(rows: Tensor, weight_shape: Sequence[int], ends: Tensor) -> Tensor | None:
    """Each block's group, where a batched product is the faster form."""
    if not _is_cpu_bf16(rows) or min(weight_shape[-2:]) > _THIN_UP_TO or (ends % _BLOCK_ROWS).any():
        return None
    return torch.searchsorted(ends, torch.arange(0, len(rows), _BLOCK_ROWS, dtype=ends.dtype), right=True)


def _blocks(rows: Tensor) -> Tensor:
    return rows.unflatten(0, (-1, _BLOCK_ROWS))


def _multiply(rows: Tensor, weight: Tensor, ends: Tensor, transposed: bool) -> Tensor:
    width = weight.shape[1 if transposed else 2]
    if (owners := _block_owners(rows, weight.shape, ends)) is not None:
        weight = weight.index_select(0, owners)
        return torch.bmm(_blocks(rows), weight.mT if transposed else weight).flatten(0, 1)
    weight = _aligned(weight.to(rows.dtype), 2)
    product = grouped_mm(_aligned(rows, 1), weight.mT if transposed else weight, offs=ends)
    return product if product.shape[1] == width else product[:, :width].contiguous()


def _on_gathered_rows(multiply: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """For a product that neither gathers its rows nor sums them."""

    def product(x: Tensor, weight: Tensor, groups: Groups, *converted: Tensor) -> Tensor:
        return groups.result_of(multiply(groups.rows_of(x), weight, groups.ends, *converted))

    return product


def _weight_gradient(grad: Tensor, rows: Tensor, ends: Tensor) -> Tensor:
    products = grouped_mm(_aligned(grad, 1).T, _aligned(rows, 1), offs=ends)[:, : grad.shape[1], : rows.shape[1]]
    if products.is_cuda:  # the kernel need not write the block of a group with no rows
        is_empty = ends.diff(prepend=ends.new_zeros(1)) == 0
        products.masked_fill_(is_empty[:, None, None], 0)
    return products


def _add_weight_gradient(total: Tensor, grad: Tensor, x: Tensor, groups: Groups) -> None:
    grad, rows = groups.backwards().rows_of(grad), groups.rows_of(x)
    if (owners := _block_owners(rows, total.shape, groups.ends)) is not None:
        add_rows(total, owners, torch.bmm(_blocks(grad).mT, _blocks(rows)))
    else:
        total.add_(_weight_gradient(grad, rows, groups.ends))


def _split(x: Tensor, groups: Groups) -> Sequence[Tensor]:
    return groups.rows_of(x).tensor_split(groups.ends[:-1].tolist())


def _multiply_in_turn(x: Tensor, weight: Tensor, groups: Groups, transposed: bool) -> Tensor:
    matrices = (weight.mT if transposed else weight).to(x.dtype)
    rows = torch.cat([part @ matrix for part, matrix in zip(_split(x, groups), matrices, strict=True)])
    return plain_sum_rows(rows, groups.places) if groups.places is not None and groups.gives_tokens else rows


def _add_weight_gradients_in_turn(total: Tensor, grad: Tensor, x: Tensor, groups: Groups) -> None:
    for matrix, grads, rows in zip(total, _split(grad, groups.backwards()), _split(x, groups), strict=True):
        matrix.add_(grads.T @ rows)


@dataclass(frozen=True)
class GroupedProducts(Products):
    """Each function takes its `Groups` after the two factors. Those of `input_gradient` already run backwards."""

    takes_any_count: bool = False
    """Whether a new count of rows costs it nothing on a CPU."""
    activate: Callable[..., Tensor] | None = None
    """A kernel for all that lies between the experts' two products. Without one, that is left to the compiler."""

    def fitted(self, routes: Routes, x: Tensor) -> Routes:
        """The routes as these products run them fastest."""
        return routes.padded(_BLOCK_ROWS) if _is_cpu_bf16(x) and not self.takes_any_count else routes


GROUPED_MM = GroupedProducts(
    _on_gathered_rows(partial(_multiply, transposed=True)),
    _on_gathered_rows(partial(_multiply, transposed=False)),
    _add_weight_gradient,
)
LOOP = GroupedProducts(
    partial(_multiply_in_turn, transposed=True),
    partial(_multiply_in_turn, transposed=False),
    _add_weight_gradients_in_turn,
)
"""One product for each expert, in plain PyTorch. On a GPU, the host waits for the row counts."""
FP8 = GroupedProducts(
    _on_gathered_rows(fp8.project_groups),
    _on_gathered_rows(fp8.input_gradient_of_groups),
    _add_weight_gradient,
    fp8.convert,
)


def gathering(multiply: Callable[..., Tensor], activate: Callable[..., Tensor] | None = None) -> GroupedProducts:
    """For `multiply(x, weight, groups, transposed)`, a kernel of our own that reads tokens where they lie."""
    both = partial(multiply, transposed=True), partial(multiply, transposed=False)
    return GroupedProducts(*both, _add_weight_gradient, takes_any_count=True, activate=activate)


class _GroupedLinear(torch.autograd.Function):
    """A rank's experts may get no rows at all, which the kernels never see."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        groups: Groups,
        products: Products,
        main_grad: MainGrad | None,
        *converted: Tensor,
    ) -> Tensor:
        ctx.save_for_backward(x if weight.requires_grad else None, weight, *converted)
        ctx.groups, ctx.main_grad, ctx.products, ctx.inputs = groups, main_grad, products, x.shape
        ctx.has_rows = groups.row_count(x) > 0
        if not ctx.has_rows:
            return x.new_zeros(groups.result_count(x), weight.shape[1])
        return products.project(x, weight, groups, *converted)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, *converted = ctx.saved_tensors
        groups, grad_x, grad_weight = ctx.groups, None, None
        if ctx.needs_input_grad[0] and ctx.has_rows:
            grad_x = ctx.products.input_gradient(grad, weight, groups.backwards(), *converted)
        elif ctx.needs_input_grad[0]:
            grad_x = grad.new_zeros(ctx.inputs)
        if ctx.main_grad:
            add = ctx.products.add_weight_gradient if ctx.has_rows else _add_nothing
            ctx.main_grad.contribute(lambda *operands: add(*operands, groups), grad, x)
        elif x is not None and ctx.has_rows:
            grad_weight = _weight_gradient(groups.backwards().rows_of(grad), groups.rows_of(x), groups.ends)
        return grad_x, grad_weight, None, None, None, *[None] * len(converted)


def _add_nothing(*_: object) -> None:
    """Still a contribution, which the gradient's reduction counts."""


def grouped_linear(
    x: Tensor,
    weight: Tensor,
    groups: Groups,
    products: Products = GROUPED_MM,
    converted: tuple[Tensor, ...] = (),
    main_grad: MainGrad | None = None,
) -> Tensor:
    """The rows of group g times `weight[g].T`.

    The result is in `compute_dtype`, which spares a CPU without bf16 a conversion at each product.
    """
    return _GroupedLinear.apply(x.to(compute_dtype(weight)), weight, groups, products, main_grad, *converted)
