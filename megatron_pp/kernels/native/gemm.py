"""Calls the C++ grouped GEMM for CPUs, gemm.cpp.

It reads fp32 or bf16 operands in place, sums in fp32, and writes or adds the result in one pass.
"""

import ctypes

import torch
from torch import Tensor

from megatron_pp.device.strides import has_dense_rows, with_dense_rows
from megatron_pp.kernels.native.library import Matrix, address_of, call, matrix_of


class _Gemm(ctypes.Structure):
    """The kernel's arguments, with the same fields as `Gemm` in gemm.cpp."""

    _fields_ = (
        *((name, Matrix) for name in ("left", "right", "out")),
        *((name, ctypes.c_int64) for name in ("rows", "columns", "depth")),
        *((name, ctypes.c_int64) for name in ("right_is_transposed", "adds")),
        ("ends", ctypes.c_void_p),
        *((name, ctypes.c_int64) for name in ("groups", "group_bytes")),
    )


def multiply_groups(
    left: Tensor,
    right: Tensor,
    ends: Tensor,
    out: Tensor,
    adds: bool = False,
    *,
    left_index: Tensor | None = None,
    out_index: Tensor | None = None,
) -> Tensor:
    """Multiplies rows `ends[g - 1]` to `ends[g]` of `left` by `right[g]`, and writes or adds them to those of `out`.

    `right` is [groups, depth, columns], and may be a transposed view. `ends` is int32. With an int64 index, row i is
    `left[left_index[i]]`, or goes to `out[out_index[i]]`. Rows that go to one place are added in their order.
    """
    groups, depth, columns = right.shape
    rows = _row_count(left, left_index)
    if not (left.shape[1] == depth > 0 and (_row_count(out, out_index), out.shape[1]) == (rows, columns)):
        shapes = [list(tensor.shape) for tensor in (left, right, out)]
        raise ValueError(f"the shapes of a matmul do not fit: {shapes}")
    left = with_dense_rows(left)
    right, is_transposed = _as_stored(right)
    matrices = matrix_of(left, left_index), matrix_of(right), matrix_of(out, out_index)
    grouping = _checked_ends(ends, groups, rows), groups, right.stride(0) * right.element_size()
    call("multiply_groups", _Gemm(*matrices, rows, columns, depth, is_transposed, adds, *grouping))
    return out


def _as_stored(operand: Tensor) -> tuple[Tensor, bool]:
    """Returns the operand or its transpose, whichever has dense rows, and whether it is the transpose."""
    if has_dense_rows(operand):
        return operand, False
    transpose = operand.mT
    return (transpose, True) if has_dense_rows(transpose) else (operand.contiguous(), False)


def _row_count(matrix: Tensor, index: Tensor | None) -> int:
    rows = matrix.shape[0]
    if index is None:
        return rows
    if index.numel() and index.numpy().view("u8").max() >= rows:  # unsigned, a negative one is huge
        raise IndexError(f"an index points outside a matrix of {rows} rows")
    return index.shape[0]


def _checked_ends(ends: Tensor, groups: int, rows: int) -> int:
    bounds = [0, *ends.tolist(), rows]
    if len(ends) != groups or bounds != sorted(bounds):
        raise ValueError(f"{bounds[1:-1]} are not the ends of {groups} groups within {rows} rows")
    return address_of(ends, torch.int32)
