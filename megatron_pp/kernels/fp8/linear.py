"""Runs a linear layer's three matmuls in FP8, under each recipe of `model_cfg.fp8_recipe`.

Each matmul casts both operands with scales along the dimension that it sums over, as casts.py describes, and calls
PyTorch's `scaled_mm`. Scales come from the current values, so there is no state to save. A CPU emulates the matmul: it
reads the same values and scales, multiplies them in fp32, and rounds the result to bf16 as a GPU does.
"""

import functools
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import ScalingType, SwizzleType, pad, scaled_mm

from megatron_pp.kernels.fp8.casts import cast_columns, cast_rows, cast_weight, restore
from megatron_pp.kernels.fp8.layout import Scaled, Scaling
from megatron_pp.kernels.linear.matmul import Matmuls


class Recipe(NamedTuple):
    """The granularity at which an FP8 recipe scales its operands."""

    activations: Scaling
    """The scaling of activations and of their gradients."""
    weights: Scaling
    width_multiple: int
    """The number that must divide both dimensions of a weight. The matmuls here pad a linear's outputs to it."""


RECIPES = {
    "row": Recipe("row", "row", 16),
    "block": Recipe("1x128", "128x128", 128),
    "mxfp8": Recipe("1x32", "1x32", 32),
}
WIDTH_MULTIPLE = RECIPES["row"].width_multiple
"""The number that every recipe needs a width to be a multiple of."""

_SCALING_TYPES = {
    "row": ScalingType.RowWise,
    "1x128": ScalingType.BlockWise1x128,
    "128x128": ScalingType.BlockWise128x128,
    "1x32": ScalingType.BlockWise1x32,
}


@dataclass(frozen=True)
class Convert:
    """A function that makes FP8 copies of a weight and of its transpose, each with its scales.

    Both are needed because the matmuls want the summed dimension last.
    """

    recipe: str

    def __call__(self, weight: Tensor) -> tuple[Tensor, ...]:
        return cast_weight(_padded(weight, self.recipe, dim=-2), RECIPES[self.recipe].weights)


def recipe_of(matmuls: Matmuls) -> str | None:
    """Returns the recipe that a layer's matmuls follow, or None if they follow none of these."""
    return matmuls.convert.recipe if isinstance(matmuls.convert, Convert) else None


def cast_input(recipe: str, x: Tensor) -> Scaled:
    """Casts the input of a forward, or the gradient that a backward starts from."""
    return cast_rows(x, RECIPES[recipe].activations)


def copy_for(converted: tuple[Tensor, ...] | list[Tensor], is_forward: bool) -> Scaled:
    """Picks the weight's copy for the forward, or that for the input gradient."""
    return Scaled(*converted[:2]) if is_forward else Scaled(*converted[2:])


def multiply(recipe: str, x: Scaled, weight: Scaled, rows: int, is_forward: bool) -> Tensor:
    """Returns the first `rows` rows of `x @ weight.T` in bf16. Any others only pad x."""
    # Inductor's own lowering of scaled_mm differs between releases, so compiled graphs call it through an operator.
    run = _multiply_in_a_graph if torch.compiler.is_compiling() else _multiply
    return run(*x, *weight, rows, recipe, is_forward)


def project(x: Tensor, weight: Tensor, *converted: Tensor, recipe: str = "row") -> Tensor:
    y = multiply(recipe, cast_input(recipe, x), copy_for(converted, True), x.shape[0], True)
    return y if y.shape[1] == weight.shape[0] else y[:, : weight.shape[0]].contiguous()


def input_gradient(grad: Tensor, weight: Tensor, *converted: Tensor, recipe: str = "row") -> Tensor:
    return multiply(recipe, cast_input(recipe, _padded(grad, recipe)), copy_for(converted, False), grad.shape[0], False)


def add_weight_gradient(total: Tensor, grad: Tensor, x: Tensor, recipe: str = "row") -> None:
    """Adds `grad.T @ x`, multiplied in FP8, to the fp32 `total`.

    `scaled_mm` cannot add to its output, so the result passes through bf16, which rounds far less than FP8 did.
    """
    if len(x):
        scaling = RECIPES[recipe].activations
        grad_fp8, x_fp8 = cast_columns(_padded(grad, recipe), scaling), cast_columns(x, scaling)
        total.add_(_matmul(grad_fp8, scaling, x_fp8, scaling, False)[: len(total)])


def matmuls(recipe: str) -> Matmuls:
    """Returns a linear layer's three matmuls under this recipe."""
    forward, backward = (functools.partial(each, recipe=recipe) for each in (project, input_gradient))
    return Matmuls(forward, backward, functools.partial(add_weight_gradient, recipe=recipe), Convert(recipe))


def library_scales(side: str, scales: Tensor, scaling: Scaling) -> dict[str, Any]:
    """Returns the arguments that describe operand `a` or `b` to PyTorch's scaled matmuls."""
    is_mx = scaling == "1x32"
    return {
        f"scale_{side}": scales.view(torch.float8_e8m0fnu) if is_mx else scales,
        f"scale_recipe_{side}": _SCALING_TYPES[scaling],
        f"swizzle_{side}": SwizzleType.SWIZZLE_32_4_4 if is_mx else None,
    }


def _padded(tensor: Tensor, recipe: str, dim: int = -1) -> Tensor:
    """Pads a linear's output features with zeros to whole blocks, as the latent projections of DeepSeek-V3 need."""
    missing = -tensor.shape[dim] % RECIPES[recipe].width_multiple
    return pad(tensor, (0, 0) * (-1 - dim) + (0, missing)) if missing else tensor


def _matmul(left: Scaled, left_scaling: Scaling, right: Scaled, right_scaling: Scaling, is_forward: bool) -> Tensor:
    """Returns `left @ right.T` in bf16. Only a row-wise forward uses the tensor cores' fast, less exact accumulator."""
    if left.values.is_cpu:
        return (restore(left, left_scaling) @ restore(right, right_scaling).T).bfloat16()
    scales = [_aligned(each.scales) for each in (left, right)]
    if left_scaling == "row":
        scales = [scales[0].view(-1, 1), scales[1].view(1, -1)]
    elif left_scaling == "1x128":  # PyTorch checks even the stride of a dimension of size 1, which `view` sets
        scales = [each.flatten().view(each.shape).T for each in scales]
    return scaled_mm(
        left.values,
        right.values.T,
        **library_scales("a", scales[0], left_scaling),
        **library_scales("b", scales[1], right_scaling),
        output_dtype=torch.bfloat16,
        use_fast_accum=is_forward and left_scaling == "row",
    )


def _aligned(scales: Tensor) -> Tensor:
    """Returns the scales at an address that is a multiple of 16 bytes, as cuBLAS needs.

    One rank's scales in an all-gathered stack may not be.
    """
    return scales.clone() if scales.storage_offset() * scales.element_size() % 16 else scales


def _multiply(
    values: Tensor, scales: Tensor, weight: Tensor, weight_scales: Tensor, rows: int, recipe: str, is_forward: bool
) -> Tensor:
    activations, weights, _ = RECIPES[recipe]
    left = Scaled(values.contiguous(), scales.contiguous())
    return _matmul(left, activations, Scaled(weight, weight_scales), weights, is_forward)[:rows]


_multiply_in_a_graph = torch.library.custom_op("megatron_pp::_scaled_mm", _multiply, mutates_args=())


@_multiply_in_a_graph.register_fake
def _allocate_result(
    values: Tensor, scales: Tensor, weight: Tensor, weight_scales: Tensor, rows: int, recipe: str, is_forward: bool
) -> Tensor:
    return values.new_empty(rows, weight.shape[0], dtype=torch.bfloat16)
