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
        *((name, ctypes.c_void_p) for name in ("targets", "weights", "log_sums", "picked", "z_weights")),
    )


def _run(
    name: str, logits: Tensor, columns: Tensor, *weights_and_lse: Tensor, z_weights: Tensor | None = None
) -> Tensor:
    """Returns [2, tokens]: the log-sum-exp, and the logit in each token's column."""
    targets = torch.empty(len(logits), dtype=torch.int64).copy_(columns)
    numbers = torch.empty(3, len(logits), dtype=torch.float32)  # weights, log_sums and picked
    for row, given in zip(numbers, weights_and_lse, strict=False):
        row.copy_(given)
    addresses = address_of(targets, torch.int64), *(address_of(row, torch.float32) for row in numbers)
    of_z = None if z_weights is None else z_weights.float().contiguous()
    z_address = None if of_z is None else address_of(of_z, torch.float32)
    call(name, _Softmax(matrix_of(logits), *logits.shape, *addresses, z_address))
    return numbers[1:]


def statistics(logits: Tensor, columns: Tensor) -> Tensor:
    return _run("softmax_statistics", logits, columns)


def to_gradient(logits: Tensor, columns: Tensor, weights: Tensor, lse: Tensor, z_weights: Tensor | None) -> None:
    _run("softmax_gradient", logits, columns, weights, lse, z_weights=z_weights)


def unsplit(logits: Tensor, targets: Tensor, weights: Tensor, z_weights: Tensor | None) -> tuple[Tensor, Tensor]:
    lse, picked = _run("softmax_statistics_and_gradient", logits, targets, weights, z_weights=z_weights)
    return ((lse - picked) * weights).sum(), lse


SOFTMAX = Softmax(statistics, to_gradient, unsplit)
