"""Grouped matmuls over rows sorted by expert, and the gathers that sort them."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import grouped_mm, pad

from megatron_pp.kernels import fp8
from megatron_pp.kernels.main_grad import MainGrad
from megatron_pp.kernels.matmul import add_rows, compute_dtype
from megatron_pp.kernels.products import Products

_MULTIPLE = 8  # the kernel wants strides of 16 bytes

# A CPU generates a bf16 kernel for each new count of rows, which takes longer than a small expert's product. So
# groups are padded to whole blocks there. It also has a high cost for each group, which an adapter's thin weights
# avoid by going through one batched product over the blocks.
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


def _weight_gradient(grad: Tensor, rows: Tensor, ends: Tensor) -> Tensor:
    products = grouped_mm(_aligned(grad, 1).T, _aligned(rows, 1), offs=ends)[:, : grad.shape[1], : rows.shape[1]]
    if products.is_cuda:  # the kernel need not write the block of a group with no rows
        is_empty = ends.diff(prepend=ends.new_zeros(1)) == 0
        products.masked_fill_(is_empty[:, None, None], 0)
    return products


def _add_weight_gradient(total: Tensor, grad: Tensor, rows: Tensor, ends: Tensor) -> None:
    if (owners := _block_owners(rows, total.shape, ends)) is not None:
        add_rows(total, owners, torch.bmm(_blocks(grad).mT, _blocks(rows)))
    else:
        total.add_(_weight_gradient(grad, rows, ends))


def _groups(rows: Tensor, ends: Tensor) -> Sequence[Tensor]:
    return rows.tensor_split(ends[:-1].tolist())


def _multiply_in_turn(rows: Tensor, weight: Tensor, ends: Tensor, transposed: bool) -> Tensor:
    matrices = (weight.mT if transposed else weight).to(rows.dtype)
    return torch.cat([group @ matrix for group, matrix in zip(_groups(rows, ends), matrices, strict=True)])


def _add_weight_gradients_in_turn(total: Tensor, grad: Tensor, rows: Tensor, ends: Tensor) -> None:
    for matrix, grads, group in zip(total, _groups(grad, ends), _groups(rows, ends), strict=True):
        matrix.add_(grads.T @ group)


GROUPED_MM = Products(partial(_multiply, transposed=True), partial(_multiply, transposed=False), _add_weight_gradient)
LOOP = Products(
    partial(_multiply_in_turn, transposed=True),
    partial(_multiply_in_turn, transposed=False),
    _add_weight_gradients_in_turn,
)
"""One product for each expert. On a GPU, the host waits for the row counts."""
FP8 = Products(fp8.project_groups, fp8.input_gradient_of_groups, _add_weight_gradient, fp8.convert)


class _GroupedLinear(torch.autograd.Function):
    """A rank's experts may get no rows at all, which the kernels never see."""

    @staticmethod
    def forward(
        ctx: Any,
        rows: Tensor,
        weight: Tensor,
        ends: Tensor,
        products: Products,
        main_grad: MainGrad | None,
        *converted: Tensor,
    ) -> Tensor:
        ctx.save_for_backward(rows if weight.requires_grad else None, weight, ends, *converted)
        ctx.main_grad, ctx.products = main_grad, products
        return products.project(rows, weight, ends, *converted) if len(rows) else rows.new_zeros(0, weight.shape[1])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        rows, weight, ends, *converted = ctx.saved_tensors
        grad_rows = grad_weight = None
        if ctx.needs_input_grad[0]:
            no_rows = grad.new_zeros(0, weight.shape[2])
            grad_rows = ctx.products.input_gradient(grad, weight, ends, *converted) if len(grad) else no_rows
        if ctx.main_grad:
            ctx.main_grad.contribute(ctx.products.add_weight_gradient if len(grad) else _add_nothing, grad, rows, ends)
        elif rows is not None and len(rows):
            grad_weight = _weight_gradient(grad, rows, ends)
        return grad_rows, grad_weight, None, None, None, *[None] * len(converted)


def _add_nothing(*_: Tensor) -> None:
    """Still a contribution, which the gradient's reduction counts."""


def grouped_linear(
    rows: Tensor,
    weight: Tensor,
    ends: Tensor,
    products: Products = GROUPED_MM,
    converted: tuple[Tensor, ...] = (),
    main_grad: MainGrad | None = None,
) -> Tensor:
    """Rows `ends[e - 1]` to `ends[e]` times `weight[e].T`. Every row belongs to a group, and is read.

    The rows are in `compute_dtype` and stay so, which spares a CPU without bf16 a conversion at each product.
    """
    return _GroupedLinear.apply(rows.to(compute_dtype(weight)), weight, ends, products, main_grad, *converted)


class Padding(NamedTuple):
    """Rows of zeros that fill each group up to whole blocks."""

    counts: Tensor
    places: Tensor
    """Of the real rows, among the padded ones."""

    @staticmethod
    def wanted_for(rows: Tensor, counts: Tensor) -> "Padding | None":
        if not _is_cpu_bf16(rows):
            return None
        added = -counts % _BLOCK_ROWS
        added[-1] += -(len(rows) + added.sum()) % (8 * _BLOCK_ROWS)  # batched products get few shapes too
        return Padding(counts + added, torch.arange(len(rows)) + (added.cumsum(0) - added).repeat_interleave(counts))

    def add(self, rows: Tensor) -> Tensor:
        return rows.new_zeros(int(self.counts.sum()), *rows.shape[1:]).index_put_((self.places,), rows)

    def remove(self, rows: Tensor) -> Tensor:
        return rows.index_select(0, self.places)


class _Permute(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, order: Tensor, inverse: Tensor) -> Tensor:
        ctx.save_for_backward(inverse)
        return rows.index_select(0, order)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return grad.index_select(0, *ctx.saved_tensors), None, None


def permute(rows: Tensor, order: Tensor, inverse: Tensor) -> Tensor:
    """`rows[order]`. Its backward is a gather too, where autograd's would be a slow, unordered scatter."""
    return _Permute.apply(rows, order, inverse)


def sort_by(keys: Tensor) -> tuple[Tensor, Tensor]:
    """The stable order that sorts `keys`, and its inverse."""
    order = keys.argsort(stable=True)
    return order, torch.empty_like(order).scatter(0, order, torch.arange(len(order), device=order.device))
