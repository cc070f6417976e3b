"""Causal attention over [tokens, heads, head_dim] cut at `starts`. It multiplies in bf16 where the CPU can."""

import ctypes

import torch
from torch import Tensor

from megatron_pp.kernels.native.library import Matrix, address_of, call, matrix_of, with_dense_rows


class _Attention(ctypes.Structure):
    """See attention.cpp."""

    _fields_ = (
        *((name, Matrix) for name in ("queries", "keys", "values", "out")),
        *((name, Matrix) for name in ("of_out", "of_queries", "of_keys", "of_values")),
        *((name, ctypes.c_void_p) for name in ("log_sums", "starts")),
        *((name, ctypes.c_int64) for name in ("documents", "tokens", "heads", "heads_in_a_group", "width", "window")),
    )


def forward(q: Tensor, k: Tensor, v: Tensor, starts: Tensor, _longest: int, window: int) -> tuple[Tensor, Tensor]:
    """Returns the output, and the log-sum-exp as [heads, tokens]."""
    out, lse = q.new_empty(q.shape), q.new_empty((q.shape[1], len(q)), dtype=torch.float32)
    _run("attend", [q, k, v, out], lse, starts, window)
    return out, lse


def backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, starts: Tensor, _longest: int, window: int
) -> tuple[Tensor, Tensor, Tensor]:
    # Each query head gets its own gradients of keys and values, so that no two threads add to one place.
    is_grouped = k.shape != q.shape
    dq, dk, dv = (
        q.new_empty(q.shape, dtype=torch.float32 if wide else q.dtype) for wide in (0, is_grouped, is_grouped)
    )
    _run("attend_backward", [q, k, v, out, grad, dq, dk, dv], lse.contiguous(), starts, window)
    if is_grouped:
        dk, dv = (each.unflatten(1, (k.shape[1], -1)).sum(2).to(q.dtype) for each in (dk, dv))
    return dq, dk, dv


def _run(name: str, tensors: list[Tensor], lse: Tensor, starts: Tensor, window: int) -> None:
    q, k, v = tensors[:3]
    (tokens, heads, width), groups = q.shape, k.shape[1]
    shapes_fit = k.shape == v.shape == (tokens, groups, width) and heads % groups == 0 and int(starts[-1]) == tokens
    if not shapes_fit or any(tensor.dtype != q.dtype for tensor in tensors[:5]):
        found = [(tensor.dtype, list(tensor.shape)) for tensor in tensors[:5]]
        raise ValueError(f"attention over {int(starts[-1])} tokens cannot take {found}")
    flat = [with_dense_rows(tensor.flatten(1)) for tensor in tensors]
    matrices = [*map(matrix_of, flat), *[Matrix()] * (8 - len(flat))]
    addresses = address_of(lse, torch.float32), address_of(starts, torch.int32)
    call(name, _Attention(*matrices, *addresses, len(starts) - 1, tokens, heads, heads // groups, width, window))
