"""Calls the C++ attention kernel for CPUs, native/attention.cpp, which multiplies in bf16 where the CPU can.

`registry.Form` describes the arguments of `forward` and `backward`.
"""

import ctypes

import torch
from torch import Tensor

from megatron_pp.device.strides import with_dense_rows
from megatron_pp.kernels.native.library import Matrix, address_of, call, matrix_of


class _Attention(ctypes.Structure):
    """The kernel's arguments, with the same fields as `Attention` in attention.cpp."""

    _fields_ = (
        *((name, Matrix) for name in ("queries", "keys", "values", "out")),
        *((name, Matrix) for name in ("grad_out", "grad_queries", "grad_keys", "grad_values")),
        *((name, ctypes.c_void_p) for name in ("log_sums", "starts")),
        *((name, ctypes.c_int64) for name in ("documents", "tokens", "heads", "heads_in_a_group")),
        *((name, ctypes.c_int64) for name in ("key_width", "value_width", "window")),
    )


def forward(q: Tensor, k: Tensor, v: Tensor, starts: Tensor, _longest: int, window: int) -> tuple[Tensor, Tensor]:
    """Returns the output, and the log-sum-exp as [heads, tokens]."""
    out = q.new_empty((*q.shape[:2], v.shape[2]))
    lse = q.new_empty((q.shape[1], len(q)), dtype=torch.float32)
    _run("attend", [q, k, v, out], lse, starts, window)
    return out, lse


def backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, starts: Tensor, _longest: int, window: int
) -> tuple[Tensor, Tensor, Tensor]:
    # Each query head gets its own gradients of keys and values, so that no two threads add to one place.
    is_grouped = k.shape != q.shape
    dq = q.new_empty(q.shape)
    dk, dv = (q.new_empty(like.shape, dtype=torch.float32 if is_grouped else q.dtype) for like in (q, out))
    _run("attend_backward", [q, k, v, out, grad, dq, dk, dv], lse.contiguous(), starts, window)
    if is_grouped:
        dk, dv = (each.unflatten(1, (k.shape[1], -1)).sum(2).to(q.dtype) for each in (dk, dv))
    return dq, dk, dv


def _run(name: str, tensors: list[Tensor], lse: Tensor, starts: Tensor, window: int) -> None:
    q, k, v = tensors[:3]
    tokens, heads, key_width = q.shape
    _, groups, value_width = v.shape
    shapes_fit = k.shape == (tokens, groups, key_width) and len(v) == tokens == int(starts[-1]) and heads % groups == 0
    if not shapes_fit or any(tensor.dtype != q.dtype for tensor in tensors[:5]):
        found = [(tensor.dtype, list(tensor.shape)) for tensor in tensors[:5]]
        raise ValueError(f"attention over {int(starts[-1])} tokens cannot take {found}")
    flat = [with_dense_rows(tensor.flatten(1)) for tensor in tensors]
    matrices = [*map(matrix_of, flat), *[Matrix()] * (8 - len(flat))]
    addresses = address_of(lse, torch.float32), address_of(starts, torch.int32)
    sizes = len(starts) - 1, tokens, heads, heads // groups, key_width, value_width, window
    call(name, _Attention(*matrices, *addresses, *sizes))
