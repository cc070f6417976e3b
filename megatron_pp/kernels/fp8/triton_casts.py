"""Implements the FP8 casts as Triton kernels, for use outside compiled graphs.

casts.py defines the results. These kernels can also gather the tokens of routed experts as they load them. A program
then works on a band, which is up to 128 consecutive rows of one expert. It finds its expert by itself, so the host
needs no row counts.

Import this module only where Triton is installed.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from megatron_pp.device.strides import with_dense_rows
from megatron_pp.kernels.fp8 import layout
from megatron_pp.kernels.fp8.layout import DTYPE, Scaled, Scaling, packed_bytes, padded_rows, round_up, scales_shape
from megatron_pp.kernels.moe.triton_experts import find_band

_TILE = tl.constexpr(layout.TILE)
_BLOCK_WIDTH = tl.constexpr(layout.PACKED_BLOCK)
_LEAST_EXPONENT = tl.constexpr(layout.LEAST_EXPONENT)
_ROW_BLOCK = 4096  # the elements of a long row that one program holds at a time
_TRANSPOSED_COLUMNS = 64  # of a tile that is only transposed; few, so that several programs share a multiprocessor
_PACKED_BLOCKS = 256  # the blocks that one program packs


@triton.jit
def _exponents(peaks: tl.tensor) -> tl.tensor:
    bits = peaks.to(tl.int32, bitcast=True) & 0x7FFFFFFF
    return tl.where(bits >= 0x7F800000, 255, tl.maximum(((bits + 0x1FFFFF) >> 23) - 8, _LEAST_EXPONENT))


@triton.jit
def _power_of_two(exponents: tl.tensor) -> tl.tensor:
    return (exponents << 23).to(tl.float32, bitcast=True)


@triton.jit
def _divided(x: tl.tensor, exponents: tl.tensor) -> tl.tensor:
    return (x.to(tl.float32) * _power_of_two(254 - exponents)).to(tl.float8e4nv)


@triton.jit
def _peaks(x: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    return tl.max(tl.abs(x.to(tl.float32)), AXIS)


@triton.jit
def _cast_whole_rows(
    x: tl.tensor,
    tokens: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    stride: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    if tokens is None:
        x += row * stride
    else:
        x += tl.load(tokens + row) * stride
    peaks = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, WIDTH, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        peaks = tl.maximum(peaks, tl.abs(tl.load(x + columns, columns < WIDTH, 0.0).to(tl.float32)))
    exponent = _exponents(tl.max(peaks))
    tl.store(scales + row, _power_of_two(exponent))
    for start in range(0, WIDTH, BLOCK):  # this second read comes from the cache
        columns = start + tl.arange(0, BLOCK)
        part = tl.load(x + columns, columns < WIDTH, 0.0)
        tl.store(values + row * WIDTH + columns, _divided(part, exponent), columns < WIDTH)


@triton.jit
def _scale_tile(
    tile: tl.tensor,
    scales: tl.tensor,
    down: tl.tensor,
    across: tl.tensor,
    tiles_across: tl.tensor,
    height: tl.tensor,
    SCALING: tl.constexpr,
) -> tl.tensor:
    """Returns the FP8 values of the tile at (down, across) in a matrix of `height` rows, and stores its scales.

    Scales by row are read instead, since they depend on other tiles.
    """
    rows = down * tile.shape[0] + tl.arange(0, tile.shape[0])
    if SCALING == "row":
        exponents = tl.load(scales + rows, rows < height, 1.0).to(tl.int32, bitcast=True) >> 23
        values = _divided(tile, exponents[:, None])
    elif SCALING == "1x128":
        exponents = _exponents(_peaks(tile, 1))
        tl.store(scales + across * height + rows, _power_of_two(exponents), rows < height)
        values = _divided(tile, exponents[:, None])
    elif SCALING == "128x128":
        exponents = _exponents(tl.max(_peaks(tile, 1)))
        tl.store(scales + down * (tl.cdiv(tiles_across, 4) * 4) + across, _power_of_two(exponents))
        values = _divided(tile, exponents)
    else:
        blocks = tl.reshape(tile, (tile.shape[0], 4, 32))
        exponents = _exponents(_peaks(blocks, 2))
        swizzled = (rows // _TILE * tiles_across + across) * (4 * _TILE) + rows % 32 * 16 + rows % _TILE // 32 * 4
        tl.store(scales + swizzled[:, None] + tl.arange(0, 4), exponents.to(tl.uint8))
        values = tl.reshape(_divided(blocks, exponents[:, :, None]), (tile.shape[0], _TILE))
    return values


@triton.jit(do_not_specialize=["count", "height"])  # under expert parallelism they change with every call
def _cast_tiles(
    x: tl.tensor,
    tokens: tl.tensor,
    ends: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    transposed: tl.tensor,
    transposed_scales: tl.tensor,
    padded_ends: tl.tensor,
    count: tl.tensor,
    height: tl.tensor,
    stride: tl.tensor,
    scales_stride: tl.tensor,
    transposed_scales_stride: tl.tensor,
    GROUPS: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    WEIGHT_ROWS: tl.constexpr,
    SCALING: tl.constexpr,
    ONLY_SCALES: tl.constexpr,
) -> None:
    """Casts a tile of a matrix of `count` rows by rows, by columns, or both: a direction without scales is left out.

    `WEIGHT_ROWS` is 0 unless the matrix is a weight. Scales by row need a pass with `ONLY_SCALES` first.
    """
    band, across, matrix = tl.program_id(0), tl.program_id(1), tl.program_id(2).to(tl.int64)
    if ends is None:
        group, first, end, first_band, bands = 0, band * _TILE, count, 0, tl.num_programs(0)
    else:  # CUTLASS cannot sum over no rows, so in a transpose an empty group gets a band of zeros
        group, first, end, first_band, bands = find_band(ends, band, GROUPS, _TILE, 0 if padded_ends is None else 1)
    if group < GROUPS:
        rows, columns = first + tl.arange(0, _TILE), across * COLUMNS + tl.arange(0, COLUMNS)
        if tokens is None:  # noqa: SIM108  (Triton branches only on a statement)
            lines = matrix * count + rows
        else:
            lines = tl.load(tokens + rows, rows < end, 0)
        tile = tl.load(x + lines[:, None] * stride + columns, (rows < end)[:, None] & (columns < WIDTH), 0.0)
        if WEIGHT_ROWS:
            blocks = tl.reshape(tile, (_TILE, _TILE // _BLOCK_WIDTH, _BLOCK_WIDTH))
            exponents = _exponents(_peaks(blocks, 2))[:, :, None]
            rounded = _divided(blocks, exponents).to(tl.float32) * _power_of_two(exponents)
            tile = tl.reshape(rounded, (_TILE, _TILE)).to(x.dtype.element_ty)

        if scales is not None:
            scales += matrix * scales_stride
            if ONLY_SCALES:
                tl.atomic_max(scales + rows, _exponents(_peaks(tile, 1)) << 23, rows < end, sem="relaxed")
            else:
                cast = _scale_tile(tile, scales, band, across, tl.num_programs(1), height, SCALING)
                is_stored = (rows < (height if ends is None else end))[:, None] & (columns < WIDTH)
                tl.store(values + (matrix * height + rows)[:, None] * WIDTH + columns, cast, is_stored)

        if transposed_scales is not None:
            transposed_scales += matrix * transposed_scales_stride
            if SCALING == "row":
                transposed_scales += group * WIDTH
            else:  # each group's scales lie together, as those of a matrix of its own
                transposed_scales += first_band * (WIDTH if SCALING == "1x128" else tl.num_programs(1) * COLUMNS * 4)
            if ONLY_SCALES:
                bits = _exponents(_peaks(tile, 0)) << 23
                tl.atomic_max(transposed_scales + columns, bits, columns < WIDTH, sem="relaxed")
            else:
                cast = _scale_tile(tl.trans(tile), transposed_scales, across, band - first_band, bands, WIDTH, SCALING)
                length = WEIGHT_ROWS if WEIGHT_ROWS else tl.num_programs(0) * _TILE
                places = band * _TILE + tl.arange(0, _TILE)
                is_stored = (columns < WIDTH)[:, None] & (places < length)
                tl.store(transposed + (matrix * WIDTH + columns)[:, None] * length + places, cast, is_stored)
                if padded_ends is not None:
                    tl.store(padded_ends + group, (first_band + bands) * _TILE, (band == first_band) & (across == 0))


def cast_rows(x: Tensor, scaling: Scaling, ends: Tensor | None = None, tokens: Tensor | None = None) -> Scaled:
    """Casts x for a matmul that sums over its width.

    With `tokens`, it gathers those rows of x first. With `ends`, each group's 1x32 scales start a new tile.
    """
    *stack, count, width = x.shape if tokens is None else (len(tokens), x.shape[1])
    lines, height = _as_lines(x), padded_rows(count, scaling)
    bands = _bands(count, ends)
    values = x.new_empty(*stack, height, width, dtype=DTYPE)
    scales = _new_scales(x, stack, bands * layout.TILE if scaling == "1x32" else height, width, scaling)
    if scaling == "row":
        block = min(_ROW_BLOCK, triton.next_power_of_2(width))
        _cast_whole_rows[(scales.numel(),)](lines, tokens, values, scales, lines.stride(0), width, block)
    else:
        _launch(lines, tokens, ends, Scaled(values, scales), None, None, count, scaling)
    return Scaled(values, scales)


def cast_columns(
    x: Tensor, scaling: Scaling, ends: Tensor | None = None, tokens: Tensor | None = None
) -> tuple[Scaled, Tensor | None]:
    """Casts the transpose of x for a matmul that sums over its rows.

    With `ends`, each group is padded to whole tiles and scaled by itself, and the padded ends are returned too.
    """
    count, width = len(x if tokens is None else tokens), x.shape[1]
    length = _bands(count, ends) * layout.TILE
    stack = [len(ends)] if ends is not None and scaling == "row" else []
    cast = Scaled(x.new_empty(width, length, dtype=DTYPE), _new_scales(x, stack, width, length, scaling))
    padded_ends = None if ends is None else torch.empty_like(ends)
    _launch(_as_lines(x), tokens, ends, None, cast, padded_ends, count, scaling)
    return cast, padded_ends


def cast_weight(weight: Tensor, scaling: Scaling) -> tuple[Tensor, ...]:
    """Does what `casts.cast_weight` does, with one read of the weight unless the scales are row-wise."""
    *stack, outputs, inputs = weight.shape
    forward, backward = (
        Scaled(weight.new_empty(*stack, *shape, dtype=DTYPE), _new_scales(weight, stack, *shape, scaling))
        for shape in ((outputs, inputs), (inputs, outputs))
    )
    _launch(_as_lines(weight), None, None, forward, backward, None, outputs, scaling)
    return *forward, *backward


def _launch(
    lines: Tensor,
    tokens: Tensor | None,
    ends: Tensor | None,
    by_rows: Scaled | None,
    by_columns: Scaled | None,
    padded_ends: Tensor | None,
    count: int,
    scaling: Scaling,
) -> None:
    matrices, width = by_rows.values.shape[:-2].numel() if by_rows else 1, lines.shape[1]
    columns = layout.TILE if by_rows else _TRANSPOSED_COLUMNS
    grid = _bands(count, ends), round_up(width, layout.TILE) // columns, matrices
    sizes = count, padded_rows(count, scaling), lines.stride(0)
    strides = [cast.scales.numel() // matrices if cast and matrices > 1 else 0 for cast in (by_rows, by_columns)]
    weight_rows = count if by_rows and by_columns else 0
    constants = 1 if ends is None else len(ends), width, columns, weight_rows, scaling

    def run(outputs: list[Tensor | None], only_scales: bool) -> None:
        arguments = lines, tokens, ends, *outputs, padded_ends, *sizes, *strides, *constants, only_scales
        _cast_tiles[grid](*arguments, num_warps=16 if weight_rows else 8)

    if scaling == "row":  # positive floats are ordered as their bits are
        bits = [cast and cast.scales.zero_().view(torch.int32) for cast in (by_rows, by_columns)]
        run([None, bits[0], None, bits[1]], only_scales=True)
    run([*(by_rows or (None, None)), *(by_columns or (None, None))], only_scales=False)


def _bands(rows: int, ends: Tensor | None) -> int:
    """Returns the number of bands that these rows fill, or with groups an upper bound on it."""
    return triton.cdiv(rows, layout.TILE) if ends is None else rows // layout.TILE + len(ends)


def _new_scales(like: Tensor, stack: list[int], rows: int, width: int, scaling: Scaling) -> Tensor:
    shape = *stack, *scales_shape(rows, width, scaling)
    if scaling == "128x128" and width % (4 * layout.TILE):  # no program writes the padding
        return like.new_ones(shape, dtype=torch.float32)
    return like.new_empty(shape, dtype=torch.uint8 if scaling == "1x32" else torch.float32)


def _as_lines(x: Tensor) -> Tensor:
    return with_dense_rows(x.flatten(0, -2))


@triton.jit
def _pack(x: tl.tensor, values: tl.tensor, exponents: tl.tensor, count: tl.tensor, BLOCKS: tl.constexpr) -> None:
    blocks = tl.program_id(0).to(tl.int64) * BLOCKS + tl.arange(0, BLOCKS)
    places, exists = blocks[:, None] * _BLOCK_WIDTH + tl.arange(0, _BLOCK_WIDTH), blocks < count
    part = tl.load(x + places, exists[:, None], 0.0)
    found = _exponents(_peaks(part, 1))
    tl.store(values + places, _divided(part, found[:, None]), exists[:, None])
    tl.store(exponents + blocks, tl.where(exists, found, 0).to(tl.uint8), blocks < tl.cdiv(count, 16) * 16)


@triton.jit
def _unpack(
    values: tl.tensor, exponents: tl.tensor, out: tl.tensor, count: tl.tensor, stride: tl.tensor, BLOCKS: tl.constexpr
) -> None:
    blocks, part = tl.program_id(0).to(tl.int64) * BLOCKS + tl.arange(0, BLOCKS), tl.program_id(1).to(tl.int64)
    places, exists = blocks[:, None] * _BLOCK_WIDTH + tl.arange(0, _BLOCK_WIDTH), blocks < count
    scales = _power_of_two(tl.load(exponents + part * stride + blocks, exists).to(tl.int32))
    restored = tl.load(values + part * stride + places, exists[:, None]).to(tl.float32) * scales[:, None]
    tl.store(out + part * count * _BLOCK_WIDTH + places, restored.to(out.dtype.element_ty), exists[:, None])


def pack(x: Tensor) -> Tensor:
    count, blocks = x.numel(), x.numel() // layout.PACKED_BLOCK
    packed = x.new_empty(packed_bytes(count), dtype=torch.uint8)
    grid = (triton.cdiv(blocks, _PACKED_BLOCKS),)
    _pack[grid](x.contiguous(), packed[:count].view(DTYPE), packed[count:], blocks, _PACKED_BLOCKS)
    return packed


def unpack(packed: Tensor, out: Tensor) -> Tensor:
    count = out.numel() // len(packed)
    blocks = count // layout.PACKED_BLOCK
    _unpack[triton.cdiv(blocks, _PACKED_BLOCKS), len(packed)](
        packed[:, :count].view(DTYPE), packed[:, count:], out, blocks, packed.stride(0), _PACKED_BLOCKS
    )
    return out
