"""Implements grouped GEMMs in PyTorch, which multiply each expert's rows by that expert's matrix.

`Groups`, in routes.py, says where the rows come from and where they go.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import grouped_mm, pad

from megatron_pp.kernels.linear.matmul import Matmuls, add_rows, compute_dtype
from megatron_pp.kernels.moe.routes import Groups, Routes, plain_sum_rows

SecondMatmul = tuple[Tensor, Tensor]
"""The operands of a LoRA adapter's matmul, low-rank rows and matrices, whose result a kernel adds to its own."""

_MULTIPLE = 8  # the kernel wants strides of 16 bytes

# On a CPU, PyTorch generates a bf16 kernel for each new count of rows, which takes longer than a small expert's matmul.
# So groups are padded to whole blocks there. It also has a high cost for each group, which an adapter's thin weights
# avoid by going through one batched matmul over the blocks.
_BLOCK_ROWS = 16
_THIN_UP_TO = 16

# On a CPU that multiplies in fp32, the weight gradient of an expert with this many elements is added as soon as it is
# computed. Writing those of all experts to memory first would cost more than a loop in Python does.
_LEAST_ELEMENTS_FOR_A_LOOP = 1 << 18


def _aligned(tensor: Tensor, dims: int) -> Tensor:
    """Returns a contiguous tensor whose last `dims` dimensions are zero-padded to multiples of `_MULTIPLE`."""
    padding = []
    for size in reversed(tensor.shape[-dims:]):
        padding += [0, -size % _MULTIPLE]
    return pad(tensor, padding) if any(padding) else tensor.contiguous()


def _is_cpu_bf16(rows: Tensor) -> bool:
    return rows.is_cpu and compute_dtype(rows) == torch.bfloat16


def _block_owners(rows: Tensor, weight_shape: Sequence[int], ends: Tensor) -> Tensor | None:
    """Returns the group of each block of rows if a batched matmul is faster here, and otherwise None."""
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
    result = grouped_mm(_aligned(rows, 1), weight.mT if transposed else weight, offs=ends)
    return result if result.shape[1] == width else result[:, :width].contiguous()


def _on_gathered_rows(multiply: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Wraps a matmul over rows so that it gathers its input from tokens, and sums its result into them."""

    def wrapped(x: Tensor, weight: Tensor, groups: Groups, *converted: Tensor) -> Tensor:
        return groups.result_of(multiply(groups.rows_of(x), weight, groups.ends, *converted))

    return wrapped


def with_second_matmul(
    multiply: Callable[..., Tensor], is_forward: bool, multiply_second: Callable[..., Tensor] | None = None
) -> Callable[..., Tensor]:
    """Extends a matmul that takes no `SecondMatmul` and does not interleave, at the cost of a pass for each."""

    def wrapped(
        x: Tensor, weight: Tensor, groups: Groups, *converted: Tensor, second: SecondMatmul | None = None
    ) -> Tensor:
        if second is None and not groups.interleaves:
            return multiply(x, weight, groups, *converted)
        by_row = groups._replace(gives_tokens=False, interleaves=False)
        rows = multiply(x if is_forward else groups.in_weight_order(x), weight, by_row, *converted)
        if second is not None:
            rows += (multiply_second or multiply)(*second, Groups(groups.ends))
        return groups.result_of(groups.in_result_order(rows) if is_forward else rows)

    return wrapped


def _weight_gradient(grad: Tensor, rows: Tensor, ends: Tensor) -> Tensor:
    grads = grouped_mm(_aligned(grad, 1).T, _aligned(rows, 1), offs=ends)[:, : grad.shape[1], : rows.shape[1]]
    if grads.is_cuda:  # the kernel need not write the block of a group with no rows
        is_empty = ends.diff(prepend=ends.new_zeros(1)) == 0
        grads.masked_fill_(is_empty[:, None, None], 0)
    return grads


def _add_weight_gradient(total: Tensor, grad: Tensor, x: Tensor, groups: Groups) -> None:
    if x.is_cpu and x.dtype == torch.float32 and total[0].numel() >= _LEAST_ELEMENTS_FOR_A_LOOP:
        _add_weight_gradients_in_turn(total, grad, x, groups)
        return
    grad = groups.backwards().rows_of(groups.in_weight_order(grad))
    rows = groups.rows_of(x)
    if (owners := _block_owners(rows, total.shape, groups.ends)) is not None:
        add_rows(total, owners, torch.bmm(_blocks(grad).mT, _blocks(rows)))
    else:
        total.add_(_weight_gradient(grad, rows, groups.ends))


def _multiply_in_turn(x: Tensor, weight: Tensor, groups: Groups, transposed: bool) -> Tensor:
    matrices = (weight.mT if transposed else weight).to(x.dtype)
    rows = torch.cat([part @ matrix for part, matrix in zip(groups.rows_by_group(x), matrices, strict=True)])
    return plain_sum_rows(rows, groups.places) if groups.places is not None and groups.gives_tokens else rows


def _add_weight_gradients_in_turn(total: Tensor, grad: Tensor, x: Tensor, groups: Groups) -> None:
    grad = groups.in_weight_order(grad)
    for matrix, grads, rows in zip(total, groups.backwards().rows_by_group(grad), groups.rows_by_group(x), strict=True):
        matrix.add_(grads.T @ rows)


@dataclass(frozen=True)
class GroupedMatmuls(Matmuls):
    """The three grouped GEMMs of the experts' linear layer.

    Each function takes a `Groups` after its two operands. `input_gradient` expects `groups.backwards()`.
    """

    takes_any_count: bool = False
    """Whether it is fast at any row count on a CPU, so that groups need no padding."""
    takes_second: bool = False
    """Whether `project` and `input_gradient` take a `SecondMatmul` as `second`, and all three can interleave."""

    def fitted(self, routes: Routes, x: Tensor) -> Routes:
        """Returns the routes, with their groups padded if that makes these matmuls faster."""
        return routes.padded(_BLOCK_ROWS) if _is_cpu_bf16(x) and not self.takes_any_count else routes


GROUPED_MM = GroupedMatmuls(
    with_second_matmul(_on_gathered_rows(partial(_multiply, transposed=True)), is_forward=True),
    with_second_matmul(_on_gathered_rows(partial(_multiply, transposed=False)), is_forward=False),
    _add_weight_gradient,
    takes_second=True,
)
LOOP = GroupedMatmuls(
    with_second_matmul(partial(_multiply_in_turn, transposed=True), is_forward=True),
    with_second_matmul(partial(_multiply_in_turn, transposed=False), is_forward=False),
    _add_weight_gradients_in_turn,
    takes_second=True,
)
"""The fallback kernel, with one PyTorch matmul for each expert. On a GPU, the host waits for the row counts."""


def gathering(multiply: Callable[..., Tensor]) -> GroupedMatmuls:
    """Wraps `multiply(x, weight, groups, transposed, second)`, a kernel that gathers tokens as it loads them."""
    both = partial(multiply, transposed=True), partial(multiply, transposed=False)
    return GroupedMatmuls(*both, _add_weight_gradient, takes_any_count=True, takes_second=True)
