"""The experts' bias, activation and gates on a CPU, in one pass each way. See kernels/activation.py."""

import ctypes
from typing import Any

import torch
from torch import Tensor

from megatron_pp.kernels.activation import CLAMPED_SWIGLU_SLOPE
from megatron_pp.kernels.native.library import Matrix, address_of, call, matrix_of, with_dense_rows


class _Activation(ctypes.Structure):
    """See activation.cpp."""

    _fields_ = (
        *((name, Matrix) for name in ("in_", "out", "of_in")),
        *((name, ctypes.c_void_p) for name in ("gates", "biases", "of_gates", "of_biases", "ends")),
        *((name, ctypes.c_int64) for name in ("rows", "width", "groups")),
        *((name, ctypes.c_float) for name in ("limit", "slope")),
    )


def activate(gate_up: Tensor, gates: Tensor, bias: Tensor | None, ends: Tensor, limit: float | None) -> Tensor:
    """`bias` is [groups, features], and group g has the rows up to `ends[g]`."""
    rows, features = gate_up.shape
    if gates.shape != (rows,) or features % 2 or (bias is not None and bias.shape != (len(ends), features)):
        raise ValueError(f"the gates or the bias do not fit an activation of {[rows, features]}")
    if bias is not None and int(ends[-1]) != rows:
        raise ValueError(f"the groups end at {int(ends[-1])}, and there are {rows} rows")
    wide_bias = None if bias is None else bias.float()
    return _Activate.apply(with_dense_rows(gate_up), gates.float().contiguous(), wide_bias, ends, limit or 0.0)


class _Activate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate_up: Tensor, gates: Tensor, bias: Tensor | None, ends: Tensor, limit: float) -> Tensor:
        ctx.save_for_backward(gate_up, gates, bias, ends)
        ctx.limit, out = limit, gate_up.new_empty(gate_up.shape[0], gate_up.shape[1] // 2)
        _run("activate", [gate_up, out], [gates, bias, None, None], ends, limit)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        gate_up, gates, bias, ends = ctx.saved_tensors
        of_in, of_gates = gate_up.new_empty(gate_up.shape), torch.empty_like(gates)
        of_bias = torch.empty_like(bias) if ctx.needs_input_grad[2] else None
        matrices = [gate_up, with_dense_rows(grad), of_in]
        _run("activate_backward", matrices, [gates, bias, of_gates, of_bias], ends, ctx.limit)
        return of_in, of_gates, of_bias, None, None


def _run(name: str, tensors: list[Tensor], floats: list[Tensor | None], ends: Tensor, limit: float) -> None:
    matrices = [*map(matrix_of, tensors), Matrix()][:3]
    addresses = [None if each is None else address_of(each, torch.float32) for each in floats]
    sizes = *tensors[1].shape, ends.shape[0]
    call(name, _Activation(*matrices, *addresses, address_of(ends, torch.int32), *sizes, limit, CLAMPED_SWIGLU_SLOPE))
