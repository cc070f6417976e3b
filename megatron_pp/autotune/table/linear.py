"""Lists the kernels of the matmuls of dense linears, with their correctness checks."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from megatron_pp.autotune.table.correctness_checks import MOST_TOKENS, Case, RandomTensors, Results
from megatron_pp.autotune.table.rows import Kernel, Operation, Tier, each, ready
from megatron_pp.kernels.linear import matmul
from megatron_pp.kernels.linear.matmul import Matmuls
from megatron_pp.kernels.problem import Problem


def converted_by(matmuls: Matmuls, weight: Tensor) -> tuple[Tensor, ...]:
    """Returns the weight in the form that these matmuls need, such as FP8, or nothing if they take it as it is."""
    return matmuls.convert(weight) if matmuls.convert else ()


def matmul_operands(problem: Problem, rows: int, weight_shape: Sequence[int]) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns an input, a weight, an output gradient, and an fp32 total of the weight gradient's magnitude."""
    randn = RandomTensors(problem)
    *groups, outputs, inputs = weight_shape
    rows_per_matrix = rows / groups[0] if groups else rows
    total = randn(*weight_shape, dtype=torch.float32).mul_(rows_per_matrix**0.5)
    return randn(rows, inputs), randn(*weight_shape), randn(rows, outputs), total


def adding_to(before: Tensor, *operands: Any) -> Callable[[Any], Callable[[], Results]]:
    """Returns the `prepare` of a case whose kernel adds a weight gradient to a copy of `before`."""

    def prepare(add: Callable[..., None]) -> Callable[[], Results]:
        total = before.clone()

        def run() -> Results:
            add(total, *operands)
            return {"gradient of the weight": total}

        return run

    return prepare


def _weight_gradient_case(before: Tensor, grad: Tensor, x: Tensor) -> Case:
    return Case(adding_to(before, grad, x), lambda: {"gradient of the weight": before + grad.float().T @ x.float()})


def linear_cases(problem: Problem) -> Iterator[Case]:
    """Yields the case of a linear's three matmuls."""
    x, weight, grad, before = matmul_operands(problem, min(problem.shapes.tokens, MOST_TOKENS), problem.shape)
    weight_gradient = _weight_gradient_case(before, grad, x)

    def prepare(matmuls: Matmuls) -> Callable[[], Results]:
        converted = converted_by(matmuls, weight)
        add = weight_gradient.prepare(matmuls.add_weight_gradient)
        return lambda: {
            "output": matmuls.project(x, weight, *converted),
            "gradient of the input": matmuls.input_gradient(grad, weight, *converted),
            **add(),
        }

    def exact() -> Results:
        return {
            "output": x.float() @ weight.float().T,
            "gradient of the input": grad.float() @ weight.float(),
            **weight_gradient.exact(),
        }

    yield Case(prepare, exact)


def _weight_gradient_cases(problem: Problem) -> Iterator[Case]:
    x, _, grad, before = matmul_operands(problem, min(problem.shapes.tokens, MOST_TOKENS), problem.shape)
    yield _weight_gradient_case(before, grad, x)


# There is only one candidate, since cuBLAS picks its own kernel for each shape and direction.
LINEAR = Operation(lambda shapes: each(shapes.linears), linear_cases, {"torch": Kernel(ready(matmul.MATMULS))})
WEIGHT_GRADIENTS = Operation(
    lambda shapes: each(shapes.trained_linears),
    _weight_gradient_cases,
    {
        "addmm": Kernel(ready(matmul.add_weight_gradient)),
        "rounded": Kernel(ready(matmul.add_rounded_weight_gradient), tier=Tier.FALLBACK),
    },
)
