"""Known-answer tests of the dense matmul kernels, whose reference needs no matmul on the device.

They find two faults that the kernel table's checks miss: one that corrupts the fp32 reference in the same way as the
kernel, and a single element that is halved or zeroed, which is lost in the norm of its block.

Each operand is the outer product of two vectors. So the answer is one too, and the host computes its two vectors in
fp64. Signs are chosen so that no sum cancels. Rounding then changes each element by a small fraction of its value,
in any order of summation, while a flipped exponent bit at least halves or doubles it.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from megatron_pp.autotune.table.correctness_checks import Case, Results
from megatron_pp.autotune.table.linear import converted_by
from megatron_pp.device.accelerator import to_device
from megatron_pp.kernels.problem import Problem

OPERATIONS = ("linear", "weight_gradient", "fp8_linear")

_TOLERANCES = {torch.float32: 2**-7, torch.bfloat16: 2**-4}  # fp32 may be multiplied as TF32
_FP8_TOLERANCE = 2**-2


def tolerance_of(operation: str, problem: Problem) -> float:
    """Returns the largest `worst_error` that rounding can explain."""
    return _FP8_TOLERANCE if operation == "fp8_linear" else _TOLERANCES[problem.shapes.dtype]


def worst_error(found: Tensor, expected: Tensor) -> float:
    """Returns the largest relative error of any one element."""
    return (found / expected).sub_(1).abs_().max().item()


def cases(operation: str, problem: Problem, seed: int) -> Iterator[Case]:
    """Yields a case for each matmul that a run takes from this operation's kernel."""
    operands = _Operands(problem, seed)
    if operation == "weight_gradient":
        yield operands.weight_gradient(lambda kernel: kernel)
        return
    yield operands.forward()
    yield operands.input_gradient()
    if operation == "fp8_linear":
        yield operands.weight_gradient(lambda kernel: kernel.add_weight_gradient)


class _Operands:
    """The input, weight and output gradient of one linear layer, each as a pair of vectors on the host."""

    def __init__(self, problem: Problem, seed: int) -> None:
        self._device, self._dtype = problem.device, problem.shapes.dtype
        tokens, (outputs, inputs) = problem.shapes.tokens, problem.shape
        generator = torch.Generator().manual_seed(seed)

        def magnitudes(count: int) -> Tensor:
            return 1 + torch.rand(count, generator=generator, dtype=torch.float64, device="cpu")

        def signs(count: int) -> Tensor:
            return torch.where(magnitudes(count) < 1.5, 1.0, -1.0)

        # Two vectors that meet in a sum share their signs, so all terms of that sum are positive.
        token_signs, output_signs = signs(tokens), signs(outputs)
        self._x = magnitudes(tokens) * token_signs, magnitudes(inputs)
        self._weight = magnitudes(outputs) * output_signs, magnitudes(inputs) / inputs
        self._grad = magnitudes(tokens) * token_signs, magnitudes(outputs) * output_signs

    def forward(self) -> Case:
        def prepare(kernel: Any) -> Callable[[], Results]:
            x, weight = self._matrix(*self._x), self._matrix(*self._weight)
            return lambda: {"output": kernel.project(x, weight, *converted_by(kernel, weight))}

        return Case(prepare, lambda: {"output": self._matmul(self._x, _transposed(self._weight))})

    def input_gradient(self) -> Case:
        name = "gradient of the input"

        def prepare(kernel: Any) -> Callable[[], Results]:
            grad, weight = self._matrix(*self._grad), self._matrix(*self._weight)
            return lambda: {name: kernel.input_gradient(grad, weight, *converted_by(kernel, weight))}

        return Case(prepare, lambda: {name: self._matmul(self._grad, self._weight)})

    def weight_gradient(self, function_of: Callable[[Any], Callable[..., None]]) -> Case:
        """`function_of` returns a kernel's `add_weight_gradient`."""
        name = "gradient of the weight"

        def run(kernel: Any) -> Results:
            total = torch.zeros([len(vector) for vector in self._weight], dtype=torch.float32, device=self._device)
            function_of(kernel)(total, self._matrix(*self._grad), self._matrix(*self._x))
            return {name: total}

        return Case(lambda kernel: lambda: run(kernel), lambda: {name: self._matmul(_transposed(self._grad), self._x)})

    def _matmul(self, left: tuple[Tensor, Tensor], right: tuple[Tensor, Tensor]) -> Tensor:
        """Returns `left @ right` in fp32. Its only sum is taken on the host."""
        return self._matrix(left[0] * (left[1] * right[0]).sum(), right[1], torch.float32)

    def _matrix(self, rows: Tensor, columns: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """Returns the outer product on the device, by default in the run's dtype."""
        rows, columns = (to_device(vector.float(), self._device) for vector in (rows, columns))
        return (rows[:, None] * columns).to(dtype or self._dtype)


def _transposed(matrix: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    return matrix[1], matrix[0]
