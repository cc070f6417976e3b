"""The functions of kernels/softmax.py, each in one pass over memory."""

import ctypes

import torch
from torch import Tensor

from megatron_pp.kernels.native.library import Matrix, address_of, call, matrix_of
from megatron_pp.kernels.softmax import Softmax


class _Softmax(ctypes.Structure):
    """See softmax.cpp."""

    _fields_ = (
        ("logits", Matrix),
        *((name, ctypes.c_int64) for name in ("rows", "columns")),
        *((name, ctypes.c_void_p) for name in ("targets", "weights", "log_sums", "picked")),
    )


def _run(name: str, logits: Tensor, columns: Tensor, *weights_and_lse: Tensor) -> Tensor:
    """Returns [2, tokens]: the log-sum-exp, and the logit in each token's column."""
    targets = torch.empty(len(logits), dtype=torch.int64).copy_(columns)
    numbers = torch.empty(3, len(logits), dtype=torch.float32)  # weights, log_sums and picked
    for row, given in zip(numbers, weights_and_lse, strict=False):
        row.copy_(given)
    addresses = address_of(targets, torch.int64), *(address_of(row, torch.float32) for row in numbers)
    call(name, _Softmax(matrix_of(logits), *logits.shape, *addresses))
    return numbers[1:]


def statistics(logits: Tensor, columns: Tensor) -> Tensor:
    return _run("softmax_statistics", logits, columns)


def to_gradient(logits: Tensor, columns: Tensor, weights: Tensor, lse: Tensor) -> None:
    _run("softmax_gradient", logits, columns, weights, lse)


def unsplit(logits: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
    lse, picked = _run("softmax_statistics_and_gradient", logits, targets, weights)
    return ((lse - picked) * weights).sum()


SOFTMAX = Softmax(statistics, to_gradient, unsplit)
