"""Lists the FP8 kernels, with their correctness checks.

One kernel serves all directions of a shape, since it converts the weight once for all of them.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from megatron_pp.autotune.table import requirements
from megatron_pp.autotune.table.correctness_checks import Case
from megatron_pp.autotune.table.experts import grouped_cases, grouped_weight_gradient_cases
from megatron_pp.autotune.table.linear import linear_cases
from megatron_pp.autotune.table.rows import Kernel, Operation, Tier, each, ready
from megatron_pp.device import fp8_support
from megatron_pp.kernels.fp8 import experts, linear
from megatron_pp.kernels.fp8 import transformer_engine as engine
from megatron_pp.kernels.fp8.layout import TILE
from megatron_pp.kernels.linear.matmul import Matmuls
from megatron_pp.kernels.moe.grouped_gemm import GroupedMatmuls
from megatron_pp.kernels.problem import BACKWARD, FORWARD, WEIGHT_GRADIENT, GroupedShape, Problem

_TOLERANCE = 0.08  # rounding costs 2.7% in E4M3 and 5.3% in E5M2, and a matmul has two such factors


def _recipe(problem: Problem) -> str:
    """Returns the run's recipe. Without one, as for `doctor`, the kernels are tried with the GPU's best."""
    if recipe := problem.shapes.fp8_recipe:
        return recipe
    recipes = fp8_support.preferred_recipes(problem.device)
    return next((each for each in recipes if not fp8_support.why_no_matmul(each, problem.device)), "row")


def _on_uneven_blocks(matmuls: Matmuls, problem: Problem) -> Matmuls:
    """Multiplies the weight's blocks by powers of two, and undoes that on the operands and results, which is exact."""
    output_scales, input_scales = (
        (2.0 ** (torch.arange(width, device=problem.device) // TILE % period)).to(problem.shapes.dtype)
        for width, period in zip(problem.shape, (3, 2), strict=True)
    )

    def convert(weight: Tensor) -> tuple[Tensor, ...]:
        assert matmuls.convert is not None
        return matmuls.convert((weight * input_scales).mul_(output_scales[:, None]))

    def project(x: Tensor, *rest: Any) -> Tensor:
        return matmuls.project(x / input_scales, *rest).div_(output_scales)

    def input_gradient(grad: Tensor, *rest: Any) -> Tensor:
        return matmuls.input_gradient(grad / output_scales, *rest).div_(input_scales)

    return replace(matmuls, convert=convert, project=project, input_gradient=input_gradient)


def _also_on_uneven_blocks(cases: Iterable[Case], problem: Problem) -> Iterator[Case]:
    """Yields each case, and under the block recipe also a version whose weight blocks have different scales.

    All blocks of a random weight get the same scale, which would hide a kernel that reads another block's.
    """

    def uneven(case: Case) -> Case:
        def prepare(matmuls: Matmuls) -> Any:
            return case.prepare(_on_uneven_blocks(matmuls, problem) if linear.recipe_of(matmuls) else matmuls)

        return case._replace(prepare=prepare, weight=0.0)

    for case in cases:
        yield case
        if _recipe(problem) == "block":
            yield uneven(case)


def _grouped_cases(problem: Problem) -> Iterator[Case]:
    is_first = problem.shape == problem.shapes.expert_linears[0]
    shape = GroupedShape(*problem.shape)._replace(takes_tokens=is_first, gives_tokens=not is_first)
    for direction in (FORWARD, BACKWARD):
        yield from _also_on_uneven_blocks(grouped_cases(problem._replace(shape=shape, direction=direction)), problem)
    if (shape, WEIGHT_GRADIENT) in problem.shapes.grouped:
        (case,) = grouped_weight_gradient_cases(problem._replace(shape=shape, direction=WEIGHT_GRADIENT))
        yield case._replace(prepare=lambda matmuls: case.prepare(matmuls.add_weight_gradient))


def _has_matmul(problem: Problem) -> str | None:
    if problem.device.type == "cpu" and not problem.shapes.fp8_recipe:
        return "a CPU has no FP8, and emulates it slowly if you set model_cfg.fp8_recipe=row, block or mxfp8"
    return fp8_support.why_no_matmul(_recipe(problem), problem.device)


def _has_grouped_matmul(problem: Problem) -> str | None:
    if problem.device.type == "cpu":
        return None
    reason = fp8_support.why_no_grouped_matmul(_recipe(problem), problem.device)
    return reason or requirements.triton(problem)  # the casts are Triton kernels


def _expert_widths(problem: Problem) -> str | None:
    multiple = linear.RECIPES[_recipe(problem)].width_multiple
    odd = [width for shape in problem.shapes.expert_linears for width in shape if width % multiple]
    return f"it needs widths that are multiples of {multiple}, and the experts have one of {odd[0]}" if odd else None


def _in_triton(problem: Problem, tiling: fp8_support.Tiling) -> GroupedMatmuls:
    from megatron_pp.kernels.fp8 import triton_grouped_gemm

    return triton_grouped_gemm.matmuls(_recipe(problem), tiling)


FP8_LINEAR = Operation(
    lambda shapes: each(shapes.fp8_linears),
    lambda problem: _also_on_uneven_blocks(linear_cases(problem), problem),
    {
        "torch": Kernel(lambda problem: linear.matmuls(_recipe(problem)), (_has_matmul,)),
        # It has one scale for each tensor, which is none of the recipes, so autotuning must not choose it.
        "transformer_engine": Kernel(
            ready(engine.MATMULS), (requirements.from_check(engine.require),), Tier.ON_REQUEST
        ),
    },
    _TOLERANCE,
)
FP8_GROUPED = Operation(
    lambda shapes: each(shapes.expert_linears),
    _grouped_cases,
    {
        "torch": Kernel(
            lambda problem: experts.matmuls(_recipe(problem), is_emulated=problem.device.type == "cpu"),
            (_expert_widths, _has_matmul, _has_grouped_matmul),
        ),
        "triton": Kernel(
            _in_triton,
            (
                _expert_widths,
                requirements.gpu(requirements.ADA),
                requirements.triton,
                lambda problem: fp8_support.why_no_triton_matmul(_recipe(problem)),
            ),
            settings=lambda _: fp8_support.TILINGS,
        ),
        "bf16": Kernel(ready(None), tier=Tier.FALLBACK),  # None: the winners of `grouped` stay
    },
    _TOLERANCE,
)
