"""Implements FP8 grouped GEMMs with row or block scales. Import this module only where Triton is installed.

PyTorch has no grouped matmul with block scales, and none that adds into fp32. These also gather tokens as they load
them, so a token is cast once, however many experts it goes to.
"""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor

from megatron_pp.device.fp8_support import Tiling
from megatron_pp.kernels.fp8 import layout, linear, triton_casts
from megatron_pp.kernels.fp8.experts import cast_factors
from megatron_pp.kernels.moe.grouped_gemm import GroupedMatmuls
from megatron_pp.kernels.moe.routes import Groups
from megatron_pp.kernels.moe.triton_experts import find_band

_TILE = tl.constexpr(layout.TILE)


@triton.jit(do_not_specialize=["scales_stride"])  # under expert parallelism it changes with every call
def _multiply_groups(
    x: tl.tensor,
    scales: tl.tensor,
    tokens: tl.tensor,
    weight: tl.tensor,
    weight_scales: tl.tensor,
    ends: tl.tensor,
    result: tl.tensor,
    scales_stride: tl.tensor,
    GROUPS: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    BY_BLOCK: tl.constexpr,
    HEIGHT: tl.constexpr,
) -> None:
    tiles_across: tl.constexpr = (OUTPUTS + _TILE - 1) // _TILE
    band, across = tl.program_id(0) // tiles_across, tl.program_id(0) % tiles_across
    group, first, end, _, _ = find_band(ends, band, GROUPS, HEIGHT, 0)
    if group < GROUPS:
        rows, outputs = first + tl.arange(0, HEIGHT), across * _TILE + tl.arange(0, _TILE)
        # Rows and outputs past the end repeat earlier ones and are not stored, so the loop needs no mask for them.
        lines = tl.minimum(rows, end - 1).to(tl.int64)
        if tokens is not None:
            lines = tl.load(tokens + lines)
        weight_lines = group.to(tl.int64) * OUTPUTS + outputs % OUTPUTS
        acc = tl.zeros((HEIGHT, _TILE), tl.float32)
        for step in range((INPUTS + _TILE - 1) // _TILE):
            inputs = step * _TILE + tl.arange(0, _TILE)
            left_places, right_places = lines[:, None] * INPUTS + inputs, weight_lines * INPUTS + inputs[:, None]
            if INPUTS // _TILE * _TILE == INPUTS:
                left, right = tl.load(x + left_places), tl.load(weight + right_places)
            else:
                left = tl.load(x + left_places, (inputs < INPUTS)[None, :], 0.0)
                right = tl.load(weight + right_places, (inputs < INPUTS)[:, None], 0.0)
            if BY_BLOCK:
                block = (group * tiles_across + across) * ((INPUTS // _TILE + 3) // 4 * 4) + step
                both = tl.load(scales + step * scales_stride + lines) * tl.load(weight_scales + block)
                acc += tl.dot(left, right) * both[:, None]
            else:  # the tensor cores' own accumulator has fewer bits than fp32, so it only sums one step
                acc = tl.dot(left, right, acc, max_num_imprecise_acc=_TILE)
        if not BY_BLOCK:
            acc *= tl.load(scales + lines)[:, None] * tl.load(weight_scales + weight_lines)
        tile = result + rows.to(tl.int64)[:, None] * OUTPUTS + outputs
        tl.store(tile, acc.to(result.dtype.element_ty), (rows < end)[:, None] & (outputs < OUTPUTS))


def multiply_groups(
    recipe: str, tiling: Tiling, is_forward: bool, x: Tensor, weight: Tensor, groups: Groups, *converted: Tensor
) -> Tensor:
    """Multiplies each group's rows by its matrix's transpose in a forward, and by the matrix itself in a backward."""
    cast, matrices = (
        triton_casts.cast_rows(x, linear.RECIPES[recipe].activations),
        linear.copy_for(converted, is_forward),
    )
    (count, outputs, inputs), rows = matrices.values.shape, groups.row_count(x)
    result = x.new_empty(rows, outputs, dtype=torch.bfloat16)
    most_bands = rows // tiling.height + count
    _multiply_groups[(most_bands * triton.cdiv(outputs, layout.TILE),)](
        *(*cast, groups.tokens_to_gather(), *matrices, groups.ends, result, len(cast.values)),
        *(count, inputs, outputs, recipe == "block"),
        **tiling.options,
    )
    return groups.result_of(result)


@triton.jit(do_not_specialize=["bands"])
def _add_grouped_weight_gradient(
    total: tl.tensor,
    grad: tl.tensor,
    grad_scales: tl.tensor,
    x: tl.tensor,
    x_scales: tl.tensor,
    ends: tl.tensor,
    padded_ends: tl.tensor,
    bands: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    BY_BLOCK: tl.constexpr,
    HEIGHT: tl.constexpr,
) -> None:
    """Adds the weight gradient from transposed operands.

    One program owns one tile of one group's gradient, so the sum has a fixed order.
    """
    group = tl.program_id(2)
    if tl.load(ends + group - 1, group > 0, 0) < tl.load(ends + group):  # a group with no rows touches no memory
        outputs = tl.program_id(1) * HEIGHT + tl.arange(0, HEIGHT)
        inputs = tl.program_id(0) * _TILE + tl.arange(0, _TILE)
        grad_lines, x_lines, length = outputs % OUTPUTS, inputs % INPUTS, bands.to(tl.int64) * _TILE
        acc = tl.zeros((HEIGHT, _TILE), tl.float32)
        for band in range(
            tl.load(padded_ends + group - 1, group > 0, 0) // _TILE, tl.load(padded_ends + group) // _TILE
        ):
            places = band * _TILE + tl.arange(0, _TILE)
            left = tl.load(grad + grad_lines[:, None] * length + places)
            right = tl.load(x + x_lines * length + places[:, None])
            if BY_BLOCK:
                grad_scale = tl.load(grad_scales + band * OUTPUTS + grad_lines)
                acc += tl.dot(left, right) * grad_scale[:, None] * tl.load(x_scales + band * INPUTS + x_lines)
            else:
                acc = tl.dot(left, right, acc, max_num_imprecise_acc=_TILE)
        if not BY_BLOCK:
            grad_scale = tl.load(grad_scales + group * OUTPUTS + grad_lines)
            acc *= grad_scale[:, None] * tl.load(x_scales + group * INPUTS + x_lines)
        tile = total + group.to(tl.int64) * (OUTPUTS * INPUTS) + (outputs[:, None] * INPUTS + inputs)
        # No other program writes this tile. The add is atomic only to avoid loading the tile into registers.
        tl.atomic_add(tile, acc, (outputs < OUTPUTS)[:, None] & (inputs < INPUTS), sem="relaxed")


def add_grouped_weight_gradient(
    recipe: str, tiling: Tiling, total: Tensor, grad: Tensor, x: Tensor, groups: Groups
) -> None:
    """Adds `grad[rows of g].T @ x[rows of g]` to `total[g]`, which is fp32 and contiguous, with no rounding between."""
    count, outputs, inputs = total.shape
    left, right, padded_ends = cast_factors(recipe, grad, x, groups)
    _add_grouped_weight_gradient[triton.cdiv(inputs, layout.TILE), triton.cdiv(outputs, tiling.height), count](
        *(total, *left, *right, groups.ends, padded_ends, left.values.shape[1] // layout.TILE),
        *(outputs, inputs, recipe == "block"),
        **tiling.options,
    )


def matmuls(recipe: str, tiling: Tiling) -> GroupedMatmuls:
    """Returns the experts' three matmuls for a recipe and a tiling."""
    return GroupedMatmuls(
        functools.partial(multiply_groups, recipe, tiling, True),
        functools.partial(multiply_groups, recipe, tiling, False),
        functools.partial(add_grouped_weight_gradient, recipe, tiling),
        linear.Convert(recipe),
        takes_any_count=True,
    )
