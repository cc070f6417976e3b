"""FP8 products through PyTorch alone.

Both factors are E4M3, with a power-of-two scale for each row along the summed dimension. So a token's result does not
depend on the other tokens of its micro-batch, and there is no state to save. Weight gradients stay in bf16: they sum
over tokens, which would take a transposed FP8 copy of each factor, and FP8 products cannot add to an fp32 total.
"""

import torch
from torch import Tensor

from megatron_pp import torch_internals
from megatron_pp.kernels.has_triton import runs_triton

WIDTH_MULTIPLE = 16
"""Both dimensions of a weight must be multiples of this."""

_DTYPE = torch.float8_e4m3fn
_LEAST_SCALE = 2.0**-60  # for a row of zeros; the product of two scales must not underflow


def quantize_rows(x: Tensor) -> tuple[Tensor, Tensor]:
    """[..., width] -> contiguous FP8 values, and the [...] fp32 scales that restore them."""
    if not torch.compiler.is_compiling() and runs_triton(x):  # the compiler fuses the plain form itself
        from megatron_pp.kernels import triton_kernels

        return triton_kernels.quantize_rows(x, _DTYPE, _LEAST_SCALE)
    peaks = x.abs().amax(-1).float()
    scales = (peaks / torch.finfo(_DTYPE).max).clamp(min=_LEAST_SCALE).log2().ceil().exp2()
    return (x / scales[..., None].to(x.dtype)).to(_DTYPE).contiguous(), scales


def convert(weight: Tensor) -> tuple[Tensor, ...]:
    """Returns the FP8 values and scales of `weight`, for the forward, then of its transpose, for the input gradient.

    It takes two copies because the kernels want the summed dimension last.
    """
    return *quantize_rows(weight), *quantize_rows(weight.mT)


def _multiply(x: Tensor, values: Tensor, scales: Tensor, is_forward: bool) -> Tensor:
    x_values, x_scales = quantize_rows(x)
    return torch_internals.scaled_mm(x_values, values.T, x_scales[:, None], scales[None], fast_sums=is_forward)


def project(x: Tensor, weight: Tensor, *converted: Tensor) -> Tensor:
    return _multiply(x, converted[0], converted[1], is_forward=True)


def input_gradient(grad: Tensor, weight: Tensor, *converted: Tensor) -> Tensor:
    return _multiply(grad, converted[2], converted[3], is_forward=False)


def _multiply_groups(rows: Tensor, values: Tensor, scales: Tensor, ends: Tensor, is_forward: bool) -> Tensor:
    row_values, row_scales = quantize_rows(rows)
    return torch_internals.scaled_grouped_mm(row_values, values.mT, row_scales, scales, ends, fast_sums=is_forward)


def project_groups(rows: Tensor, weight: Tensor, ends: Tensor, *converted: Tensor) -> Tensor:
    return _multiply_groups(rows, converted[0], converted[1], ends, is_forward=True)


def input_gradient_of_groups(grad: Tensor, weight: Tensor, ends: Tensor, *converted: Tensor) -> Tensor:
    return _multiply_groups(grad, converted[2], converted[3], ends, is_forward=False)
