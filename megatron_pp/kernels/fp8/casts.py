"""Quantises tensors to FP8, with the scales laid out as cuBLAS reads them.

Every value is E4M3, and every scale is the least power of two that brings its values into E4M3's range. So a value
keeps the same three bits of mantissa under any scale, and casting it a second time, in another direction or with other
neighbours, changes it only if it is under 2^-13 of the largest value that shares its scale. That lets one FP8 copy of
a tensor cross the network and serve matmuls that sum over either of its dimensions.

The functions here are plain PyTorch, which a CPU runs and which Inductor fuses with the operations before them.
Outside a compiled graph, a GPU runs the kernels of triton_casts.py, which give the same bytes.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from megatron_pp.device.triton_support import runs_triton
from megatron_pp.kernels.fp8.layout import (
    DTYPE,
    LEAST_EXPONENT,
    PACKED_BLOCK,
    TILE,
    Scaled,
    Scaling,
    padded_rows,
    round_up,
    scales_shape,
)


def cast_rows(x: Tensor, scaling: Scaling) -> Scaled:
    """Casts [..., rows, width] for a matmul that sums over the width."""
    if _uses_triton(x):
        from megatron_pp.kernels.fp8 import triton_casts

        return triton_casts.cast_rows(x, scaling)
    return _cast(x, scaling)


def cast_columns(x: Tensor, scaling: Scaling) -> Scaled:
    """Casts the transpose of [tokens, width] for a matmul that sums over the tokens, which it pads with zeros."""
    if _uses_triton(x):
        from megatron_pp.kernels.fp8 import triton_casts

        return triton_casts.cast_columns(x, scaling)[0]
    return _cast(pad(x.T, (0, -len(x) % TILE)), scaling)


def cast_weight(weight: Tensor, scaling: Scaling) -> tuple[Tensor, ...]:
    """Returns the values and scales of a weight, for the forward, and then of its transpose, for the input gradient.

    It first rounds the weight as `pack` does, so that a weight gives the same copies whether or not it was sent packed.
    """
    if _uses_triton(weight):
        from megatron_pp.kernels.fp8 import triton_casts

        return triton_casts.cast_weight(weight, scaling)
    rounded = unpack(pack(weight), torch.empty_like(weight))
    return *_cast(rounded, scaling), *_cast(rounded.mT, scaling)


def restore(scaled: Scaled, scaling: Scaling) -> Tensor:
    """Returns the fp32 numbers that FP8 values and their scales stand for."""
    values, scales = scaled
    rows, width = values.shape[-2:]
    if scaling == "row":
        scales = scales[..., None]
    elif scaling == "1x128":
        scales = scales.mT
    elif scaling == "128x128":
        scales = scales[..., : width // TILE].repeat_interleave(TILE, -2)
    else:
        tiles = scales.view(-1, scales.shape[-1] // 4, 32, 4, 4).transpose(1, 3)
        scales = _power_of_two(tiles.reshape(scales.shape)[..., :rows, : width // 32].int())
    return (values.float().unflatten(-1, (scales.shape[-1], -1)) * scales[..., None]).flatten(-2)


def pack(x: Tensor) -> Tensor:
    """Returns the bytes to send in place of `x`: its FP8 values, and then an exponent for each block of 16.

    The blocks follow the order in memory, so any rank can pack its shard of a flat buffer by itself.
    """
    if _uses_triton(x):
        from megatron_pp.kernels.fp8 import triton_casts

        return triton_casts.pack(x)
    blocks = x.reshape(-1, PACKED_BLOCK).float()
    exponents = _exponents(blocks.abs().amax(-1))
    values = _divided(blocks, exponents).flatten().view(torch.uint8)
    return torch.cat([values, pad(exponents.to(torch.uint8), (0, -len(blocks) % 16))])


def unpack(packed: Tensor, out: Tensor) -> Tensor:
    """Fills a contiguous tensor from what `pack` returned, or from a stack of its results for equal parts of `out`."""
    packed = packed.view(-1, packed.shape[-1])
    if _uses_triton(out):
        from megatron_pp.kernels.fp8 import triton_casts

        return triton_casts.unpack(packed, out)
    count = out.numel() // len(packed)
    blocks = packed[:, :count].view(DTYPE).float().unflatten(1, (-1, PACKED_BLOCK))
    exponents = packed[:, count : count + count // PACKED_BLOCK, None].int()
    return out.copy_((blocks * _power_of_two(exponents)).view(out.shape))


def _uses_triton(tensor: Tensor) -> bool:
    return not torch.compiler.is_compiling() and runs_triton(tensor)


def _cast(x: Tensor, scaling: Scaling) -> Scaled:
    if missing := padded_rows(x.shape[-2], scaling) - x.shape[-2]:
        x = pad(x, (0, 0, 0, missing))
    *stack, rows, width = x.shape
    block_width = {"row": width, "1x32": 32}.get(scaling, TILE)  # the values in a row that share a scale
    blocks = x.contiguous().float().unflatten(-1, (width // block_width, block_width))
    exponents = _exponents(blocks.abs().amax(-1))
    height = scales_shape(rows, width, scaling)[0]
    across = round_up(width // block_width, 4)
    if scaling == "row":
        scales = _power_of_two(exponents[..., 0])
    elif scaling == "1x128":
        scales = _power_of_two(exponents).mT
    elif scaling == "128x128":
        block_exponents = exponents.unflatten(-2, (height, TILE)).amax(-2)
        scales = pad(_power_of_two(block_exponents), (0, across - width // block_width), value=1)
        exponents = block_exponents.repeat_interleave(TILE, -2)
    else:  # each tile of 128 rows and 4 scales lies together, with its rows in the order 0, 32, 64, 96, 1, 33, ...
        tiles = pad(exponents.to(torch.uint8), (0, across - width // block_width, 0, height - rows))
        scales = tiles.view(-1, 4, 32, across // 4, 4).transpose(1, 3).reshape(*stack, height, across)
    return Scaled(_divided(blocks, exponents).flatten(-2), scales.contiguous())


def _exponents(peaks: Tensor) -> Tensor:
    """Returns the biased exponent of the scale for each largest magnitude. One that is not finite gets infinity's.

    E4M3 ends at 1.75 * 2^8, and the sum carries into the exponent exactly when the mantissa is over 1.75.
    """
    bits = peaks.view(torch.int32) & 0x7FFFFFFF
    return torch.where(bits >= 0x7F800000, 255, (((bits + 0x1FFFFF) >> 23) - 8).clamp(min=LEAST_EXPONENT))


def _power_of_two(exponents: Tensor) -> Tensor:
    return (exponents * (1 << 23)).view(torch.float32)


def _divided(blocks: Tensor, exponents: Tensor) -> Tensor:
    return (blocks * _power_of_two(254 - exponents)[..., None]).to(DTYPE)
