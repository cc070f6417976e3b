"""An optimizer step in two passes over memory."""

import ctypes

import torch
from torch import Tensor

from megatron_pp.kernels.native.library import address_of, call
from megatron_pp.kernels.update import Factors, Flats, Update, span_by_span

_PART_SIZE = 1 << 16  # fixed, so that the sums do not depend on the thread count


class _Measure(ctypes.Structure):
    """See update.cpp."""

    _fields_ = (
        ("grads", ctypes.c_void_p),
        *((name, ctypes.c_int64) for name in ("count", "part_size")),
        ("parts", ctypes.c_void_p),
    )


class _AdamW(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in Flats._fields),
        ("count", ctypes.c_int64),
        *((name, ctypes.c_float) for name in Factors._fields),
    )


def measure(grads: Tensor) -> Tensor:
    parts = torch.empty(-(-len(grads) // _PART_SIZE), 2, dtype=torch.float64)
    call("measure_gradients", _Measure(address_of(grads, torch.float32), len(grads), _PART_SIZE, parts.data_ptr()))
    return parts.sum(0)


def _adamw(flats: Flats, factors: Factors) -> None:
    state = (address_of(tensor, torch.float32) for tensor in flats[:4])
    weights = None if flats.weights is None else address_of(flats.weights, torch.bfloat16)
    call("adamw", _AdamW(*state, weights, len(flats.master), *factors))


UPDATE = Update(measure, span_by_span(_adamw))
