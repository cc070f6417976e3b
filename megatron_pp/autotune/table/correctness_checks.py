"""The parts of which trials are made. A trial has random inputs at the run's shapes, and fp32 reference results.

It yields one `Case` at a time, since together they might not fit. It never sees the model's weights or gradients.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megatron_pp.kernels.problem import Problem

Results = dict[str, Tensor]

MOST_TOKENS = 32_768
"""Longer micro-batches are tried at this length, so that the references take seconds."""


class Case(NamedTuple):
    prepare: Callable[[Any], Callable[[], Results]]
    """Returns a function that runs the given kernel, on fresh copies of the tensors that the kernel overwrites.

    The function's first call is checked against `exact`. Later ones are timed, and their peak memory is measured.
    """
    exact: Callable[[], Results]
    weight: float = 1.0
    """How much its time counts. A rare worst case has 0, and counts only through its results and its memory."""


class Dice:
    """Draws random tensors that are the same for every kernel and rank, and leaves the global generator alone."""

    def __init__(self, problem: Problem, seed: int = 0) -> None:
        self._device, self._dtype = problem.device, problem.shapes.dtype
        self._generator = None if problem.device.type == "meta" else torch.Generator(problem.device).manual_seed(seed)

    def __call__(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.randn(shape, generator=self._generator, device=self._device, dtype=dtype or self._dtype)


def with_gradients(function: Callable[..., Tensor], inputs: Results, grad: Tensor) -> Results:
    leaves = [tensor.detach().requires_grad_() for tensor in inputs.values()]
    with torch.enable_grad():
        output = function(*leaves)
        grads = torch.autograd.grad(output, leaves, grad.to(output.dtype))
    return {"output": output.detach()} | {f"gradient of {name}": g for name, g in zip(inputs, grads, strict=True)}
