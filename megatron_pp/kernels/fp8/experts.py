"""The routed experts' three matmuls in FP8, through PyTorch. Each expert is scaled as a dense linear of its own.

PyTorch's `scaled_grouped_mm` takes scales by row on Hopper and MXFP8 on Blackwell. fp8_triton_experts.py has the rest.
"""

import functools
from collections.abc import Sequence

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
        """A stack has a flat row of scales for each matrix. One matrix has them flat by row, and 2-D in MXFP8."""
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


def _split(x: Tensor, groups: Groups) -> Sequence[Tensor]:
    return groups.rows_of(x).tensor_split(groups.ends[:-1].tolist())


def _multiply_in_turn(
    recipe: str, is_forward: bool, x: Tensor, weight: Tensor, groups: Groups, *converted: Tensor
) -> Tensor:
    results = [
        linear.multiply(recipe, linear.cast_input(recipe, rows), Scaled(*matrix), len(rows), is_forward)
        for rows, *matrix in zip(_split(x, groups), *linear.copy_for(converted, is_forward), strict=True)
        if len(rows)
    ]
    return groups.result_of(torch.cat(results).to(x.dtype))


def _add_weight_gradients_in_turn(recipe: str, total: Tensor, grad: Tensor, x: Tensor, groups: Groups) -> None:
    for operands in zip(total, _split(grad, groups.backwards()), _split(x, groups), strict=True):
        linear.add_weight_gradient(*operands, recipe=recipe)


def matmuls(recipe: str, is_emulated: bool) -> GroupedMatmuls:
    """A CPU has no grouped FP8 matmul, so it emulates one expert after another."""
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
