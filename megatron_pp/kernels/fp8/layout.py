"""Defines the memory layout of FP8 values and their scales. The PyTorch casts and the Triton casts both follow it."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor

Scaling = Literal["row", "1x128", "128x128", "1x32"]
"""The rows and columns of a matrix that share a scale."""

DTYPE = torch.float8_e4m3fn
TILE = 128
"""The side of a block, and the multiple to which tokens are padded where a matmul sums over them."""
PACKED_BLOCK = 16
"""The number of consecutive values that share a scale in a packed tensor."""
LEAST_EXPONENT = 127 - 60
"""The lowest biased exponent of a scale. Zeros get 2^-60, so that the product of two scales cannot underflow."""


class Scaled(NamedTuple):
    """An FP8 matrix of [rows, width], or a stack of them. Both tensors are contiguous."""

    values: Tensor
    scales: Tensor
    """The scales, in the shape `scales_shape`. They are fp32, except for 1x32, whose E8M0 exponents are bytes."""


def round_up(number: int, multiple: int) -> int:
    return (number + multiple - 1) // multiple * multiple


def padded_rows(rows: int, scaling: Scaling) -> int:
    """Returns the number of rows after a cast, which pads them since cuBLAS reads 1x128 scales four rows at a time."""
    return round_up(rows, 4) if scaling == "1x128" else rows


def scales_shape(rows: int, width: int, scaling: Scaling) -> tuple[int, ...]:
    """Returns the shape of one matrix's scales. That of 1x32 only gives the size, since those are swizzled."""
    if scaling == "row":
        return (rows,)
    if scaling == "1x128":
        return width // TILE, rows
    if scaling == "128x128":
        return rows // TILE, round_up(width // TILE, 4)
    return round_up(rows, TILE), round_up(width // 32, 4)


def packed_bytes(elements: int) -> int:
    """Returns the size of a packed tensor. It is a multiple of 16, so that each one in a stack is aligned."""
    return elements + round_up(elements // PACKED_BLOCK, 16)
