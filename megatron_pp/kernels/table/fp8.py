"""The FP8 kernels, and their trials. One kernel serves all directions of a shape, as it converts the weight for all."""

from collections.abc import Iterator

import torch

from megatron_pp.kernels import fp8, grouped, matmul
from megatron_pp.kernels import transformer_engine as engine
from megatron_pp.kernels.problem import BACKWARD, FORWARD, GroupedShape, Problem
from megatron_pp.kernels.products import Products
from megatron_pp.kernels.table import needs
from megatron_pp.kernels.table.experts import grouped_trial
from megatron_pp.kernels.table.linear import linear_trial
from megatron_pp.kernels.table.needs import ADA, BLACKWELL, HOPPER
from megatron_pp.kernels.table.rows import Kernel, Operation, Tier, each, ready
from megatron_pp.kernels.table.trials import Case

_TOLERANCE = 0.08  # rounding costs 2.7% in E4M3 and 5.3% in E5M2, and a matmul has two such factors


def _grouped_trial(problem: Problem) -> Iterator[Case]:
    is_first = problem.shape == problem.shapes.expert_linears[0]
    shape = GroupedShape(*problem.shape)._replace(takes_tokens=is_first, gives_tokens=not is_first)
    for direction in (FORWARD, BACKWARD):
        yield from grouped_trial(problem._replace(shape=shape, direction=direction))


def _has_fp8(problem: Problem) -> str | None:
    if problem.device.type != "cpu":
        return needs.gpu(ADA)(problem)
    return None if torch.__version__ >= "2.13" else "a CPU emulates it only from torch 2.13"


def _expert_widths(problem: Problem) -> str | None:
    fits = all(size % fp8.WIDTH_MULTIPLE == 0 for shape in problem.shapes.expert_linears for size in shape)
    return None if fits else f"it needs experts whose widths are multiples of {fp8.WIDTH_MULTIPLE}"


FP8_LINEAR = Operation(
    lambda shapes: each(shapes.fp8_linears),
    linear_trial,
    {
        "torch": Kernel(
            ready(Products(fp8.project, fp8.input_gradient, matmul.add_weight_gradient, fp8.convert)),
            (_has_fp8,),
            cpu_tier=Tier.ON_REQUEST,  # a CPU emulates it, slowly
        ),
        "transformer_engine": Kernel(ready(engine.PRODUCTS), (needs.passing(engine.require),)),
    },
    _TOLERANCE,
)
FP8_GROUPED = Operation(
    lambda shapes: each(shapes.expert_linears),
    _grouped_trial,
    {
        "torch": Kernel(ready(grouped.FP8), (needs.gpu(HOPPER, BLACKWELL), _expert_widths)),
        "bf16": Kernel(ready(None), tier=Tier.FALLBACK),  # None: the winners of `grouped` stay
    },
    _TOLERANCE,
)
