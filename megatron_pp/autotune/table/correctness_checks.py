"""Provides the parts of the kernels' correctness checks, which compare a kernel with an fp32 reference.

A check has random inputs at the run's shapes, and never sees the model's weights or gradients. It yields one `Case` at
a time, since together they might not fit in memory.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megatron_pp.kernels.problem import Problem

Results = dict[str, Tensor]

MOST_TOKENS = 32_768
"""The length at which longer micro-batches are checked, so that the references take only seconds."""


class Case(NamedTuple):
    """One set of inputs on which a kernel is checked and timed."""

    prepare: Callable[[Any], Callable[[], Results]]
    """Returns a function that runs the given kernel, on fresh copies of the tensors that the kernel overwrites.

    The function's first call is checked against `exact`. Later ones are timed, and their peak memory is measured.
    """
    exact: Callable[[], Results]
    """Returns the reference's results, by the same names."""
    weight: float = 1.0
    """The weight of its time in the total. A rare worst case has 0, and counts only by its results and memory."""


class RandomTensors:
    """A source of random tensors that are the same for every kernel and rank. It leaves the global generator alone."""

    def __init__(self, problem: Problem, seed: int = 0) -> None:
        self._device = problem.device
        self._dtype = problem.shapes.dtype
        self._generator = None if problem.device.type == "meta" else torch.Generator(problem.device).manual_seed(seed)

    def __call__(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.randn(shape, generator=self._generator, device=self._device, dtype=dtype or self._dtype)


def with_gradients(function: Callable[..., Tensor], inputs: Results, grad: Tensor) -> Results:
    """Returns a function's output and the gradient of each of its named inputs."""
    leaves = [tensor.detach().requires_grad_() for tensor in inputs.values()]
    with torch.enable_grad():
        output = function(*leaves)
        grads = torch.autograd.grad(output, leaves, grad.to(output.dtype))
    return {"output": output.detach()} | {f"gradient of {name}": g for name, g in zip(inputs, grads, strict=True)}
