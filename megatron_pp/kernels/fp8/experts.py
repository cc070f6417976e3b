"""Runs the routed experts' three grouped GEMMs in FP8, through PyTorch. Each expert is scaled like a dense linear.

PyTorch's `scaled_grouped_mm` supports row-wise scales on Hopper and MXFP8 on Blackwell. triton_grouped_gemm.py covers
the other cases.
"""

import functools

import torch
from torch import Tensor
from torch.nn.functional import scaled_grouped_mm  # type: ignore[attr-defined]  # its stub leaves this one out

from megatron_pp.kernels.fp8 import linear
from megatron_pp.kernels.fp8.layout import Scaled, Scaling
from megatron_pp.kernels.moe.grouped_gemm import GroupedMatmuls
from megatron_pp.kernels.moe.routes import Groups


def cast_factors(recipe: str, grad: Tensor, x: Tensor, groups: Groups) -> tuple[Scaled, Scaled, Tensor]:
    """Gathers, transposes and casts both operands of a weight gradient on a GPU. It also returns their groups' ends."""
    from megatron_pp.kernels.fp8 import triton_casts

    scaling = linear.RECIPES[recipe].activations
    left, ends = triton_casts.cast_columns(grad, scaling, groups.ends, groups.backwards().tokens_to_gather())
    right, _ = triton_casts.cast_columns(x, scaling, groups.ends, groups.tokens_to_gather())
    assert ends is not None
    return left, right, ends


def _grouped_matmul(left: Scaled, right: Scaled, scaling: Scaling, ends: Tensor, is_forward: bool) -> Tensor:
    def scales_of(operand: Scaled) -> Tensor:
        """Returns the scales as PyTorch takes them.

        A stack has a flat row of scales for each matrix. A single matrix has flat scales if they are row-wise, and 2-D
        scales in MXFP8.
        """
        if operand.values.ndim == 3:
            return operand.scales.flatten(1)
        return operand.scales.flatten() if scaling == "row" else operand.scales

    return scaled_grouped_mm(
        left.values,
        right.values.mT,
        **linear.library_scales("a", scales_of(left), scaling),
        **linear.library_scales("b", scales_of(right), scaling),
        offs=ends,
        output_dtype=torch.bfloat16,
        use_fast_accum=is_forward and scaling == "row",
    )


def _multiply(recipe: str, is_forward: bool, x: Tensor, weight: Tensor, groups: Groups, *converted: Tensor) -> Tensor:
    from megatron_pp.kernels.fp8 import triton_casts

    scaling = linear.RECIPES[recipe].activations
    rows = triton_casts.cast_rows(x, scaling, groups.ends, groups.tokens_to_gather())
    return groups.result_of(
        _grouped_matmul(rows, linear.copy_for(converted, is_forward), scaling, groups.ends, is_forward)
    )


def _add_weight_gradient(recipe: str, total: Tensor, grad: Tensor, x: Tensor, groups: Groups) -> None:
    left, right, ends = cast_factors(recipe, grad, x, groups)
    total.add_(_grouped_matmul(left, right, linear.RECIPES[recipe].activations, ends, False))


def _multiply_in_turn(
    recipe: str, is_forward: bool, x: Tensor, weight: Tensor, groups: Groups, *converted: Tensor
) -> Tensor:
    results = [
        linear.multiply(recipe, linear.cast_input(recipe, rows), Scaled(*matrix), len(rows), is_forward)
        for rows, *matrix in zip(groups.rows_by_group(x), *linear.copy_for(converted, is_forward), strict=True)
        if len(rows)
    ]
    return groups.result_of(torch.cat(results).to(x.dtype))


def _add_weight_gradients_in_turn(recipe: str, total: Tensor, grad: Tensor, x: Tensor, groups: Groups) -> None:
    for operands in zip(total, groups.backwards().rows_by_group(grad), groups.rows_by_group(x), strict=True):
        linear.add_weight_gradient(*operands, recipe=recipe)


def matmuls(recipe: str, is_emulated: bool) -> GroupedMatmuls:
    """Returns the experts' matmuls for a recipe. A CPU has no FP8 grouped GEMM, so it emulates one expert at a time."""
    multiply, add = (
        (_multiply_in_turn, _add_weight_gradients_in_turn) if is_emulated else (_multiply, _add_weight_gradient)
    )
    return GroupedMatmuls(
        functools.partial(multiply, recipe, True),
        functools.partial(multiply, recipe, False),
        functools.partial(add, recipe),
        linear.Convert(recipe),
        takes_any_count=True,
    )
