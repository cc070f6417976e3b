"""The kernels for the matmuls of dense linears, and their trials."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from megatron_pp.autotune.table.correctness_checks import MOST_TOKENS, Case, Dice, Results
from megatron_pp.autotune.table.rows import Kernel, Operation, Tier, each, ready
from megatron_pp.kernels.linear import matmul
from megatron_pp.kernels.linear.matmul import Matmuls
from megatron_pp.kernels.problem import Problem


def converted_by(matmuls: Matmuls, weight: Tensor) -> tuple[Tensor, ...]:
    return matmuls.convert(weight) if matmuls.convert else ()


def matmul_operands(problem: Problem, rows: int, weight_shape: Sequence[int]) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns an input, a weight, an output gradient, and an fp32 total of the weight gradient's magnitude."""
    dice, (*groups, outputs, inputs) = Dice(problem), weight_shape
    total = dice(*weight_shape, dtype=torch.float32).mul_((rows / (groups or [1])[0]) ** 0.5)
    return dice(rows, inputs), dice(*weight_shape), dice(rows, outputs), total


def adding_to(before: Tensor, *operands: Any) -> Callable[[Any], Callable[[], Results]]:
    """Returns the `prepare` of a case whose kernel adds a weight gradient to a copy of `before`."""

    def prepare(add: Callable[..., None]) -> Callable[[], Results]:
        total = before.clone()

        def run() -> Results:
            add(total, *operands)
            return {"gradient of the weight": total}

        return run

    return prepare


def linear_cases(problem: Problem) -> Iterator[Case]:
    x, weight, grad, before = matmul_operands(problem, min(problem.shapes.tokens, MOST_TOKENS), problem.shape)

    def prepare(matmuls: Matmuls) -> Callable[[], Results]:
        converted, add = converted_by(matmuls, weight), adding_to(before, grad, x)(matmuls.add_weight_gradient)
        return lambda: {
            "output": matmuls.project(x, weight, *converted),
            "gradient of the input": matmuls.input_gradient(grad, weight, *converted),
            **add(),
        }

    def exact() -> Results:
        return {
            "output": x.float() @ weight.float().T,
            "gradient of the input": grad.float() @ weight.float(),
            "gradient of the weight": before + grad.float().T @ x.float(),
        }

    yield Case(prepare, exact)


def _weight_gradient_trial(problem: Problem) -> Iterator[Case]:
    x, _, grad, before = matmul_operands(problem, min(problem.shapes.tokens, MOST_TOKENS), problem.shape)
    yield Case(adding_to(before, grad, x), lambda: {"gradient of the weight": before + grad.float().T @ x.float()})


# A device has one contender here, since cuBLAS picks its own kernel for each shape and direction.
LINEAR = Operation(lambda shapes: each(shapes.linears), linear_cases, {"torch": Kernel(ready(matmul.MATMULS))})
WEIGHT_GRADIENTS = Operation(
    lambda shapes: each(shapes.trained_linears),
    _weight_gradient_trial,
    {
        "addmm": Kernel(ready(matmul.add_weight_gradient)),
        "rounded": Kernel(ready(matmul.add_rounded_weight_gradient), tier=Tier.FALLBACK),
    },
)
