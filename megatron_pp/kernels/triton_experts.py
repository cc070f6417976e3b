"""The experts' GPU kernels, which gather tokens as they load them. Import it only where Triton is installed."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from megatron_pp.kernels.routes import Groups


class Tiling(NamedTuple):
    """The sizes of a program's tile of the result, and of each step along the summed dimension."""

    height: int
    width: int
    depth: int
    warps: int
    stages: int

    def within(self, height: int, width: int, depth: int) -> "Tiling":
        sizes = zip(self[:3], (height, width, depth), strict=True)
        tile = [min(most, max(16, triton.next_power_of_2(size))) for most, size in sizes]
        warps = self.warps if tile[0] * tile[1] >= 128 * 128 else 4
        return Tiling(tile[0], tile[1], tile[2], warps, self.stages)

    @property
    def options(self) -> dict[str, int]:
        sizes = {"HEIGHT": self.height, "WIDTH": self.width, "DEPTH": self.depth}
        return sizes | {"num_warps": self.warps, "num_stages": self.stages}


PRODUCT_TILING = Tiling(128, 256, 64, warps=8, stages=4)
GRADIENT_TILING = Tiling(128, 128, 64, warps=8, stages=3)


@triton.jit
def _lines(rows: tl.tensor, tokens: tl.tensor, exists: tl.tensor) -> tl.tensor:
    """Where an operand holds these rows: at their tokens, if `tokens` is given."""
    if tokens is None:  # noqa: SIM108  (Triton branches only on a statement)
        lines = rows.to(tl.int64)
    else:
        lines = tl.load(tokens + rows, exists, 0)
    return lines


@triton.jit
def _multiply_groups(
    x: tl.tensor,
    tokens: tl.tensor,
    weight: tl.tensor,
    ends: tl.tensor,
    result: tl.tensor,
    stride: tl.tensor,
    GROUPS: tl.constexpr,
    GROUPS_ROUNDED_UP: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Each program finds its own group, so the host needs no row counts. Neighbours share a weight in the cache."""
    band, across = tl.program_id(0) // tl.cdiv(OUTPUTS, WIDTH), tl.program_id(0) % tl.cdiv(OUTPUTS, WIDTH)
    groups = tl.arange(0, GROUPS_ROUNDED_UP)
    firsts = tl.load(ends + groups - 1, (groups > 0) & (groups < GROUPS), 0)
    bands = tl.cdiv(tl.load(ends + groups, groups < GROUPS, 0) - firsts, HEIGHT)
    bands_after = tl.cumsum(bands, 0)
    group = tl.sum((bands_after <= band).to(tl.int32))
    if group < GROUPS:
        first = tl.sum(tl.where(groups == group, firsts + (band - bands_after + bands) * HEIGHT, 0))
        rows, end = first + tl.arange(0, HEIGHT), tl.load(ends + group)
        # Rows past the group's end repeat its last one and are not stored, which spares the loop a mask.
        values = x + _lines(tl.minimum(rows, end - 1), tokens, True)[:, None] * stride
        outputs = across * WIDTH + tl.arange(0, WIDTH)[None, :]
        columns = weight + group.to(tl.int64) * (INPUTS * OUTPUTS) + outputs * (INPUTS if TRANSPOSED else 1)
        product = tl.zeros((HEIGHT, WIDTH), tl.float32)
        for start in range(0, INPUTS, DEPTH):
            inputs = start + tl.arange(0, DEPTH)
            matrix = columns + inputs[:, None] * (1 if TRANSPOSED else OUTPUTS)
            if INPUTS % DEPTH == 0 and OUTPUTS % WIDTH == 0:
                left, right = tl.load(values + inputs[None, :]), tl.load(matrix)
            else:
                left = tl.load(values + inputs[None, :], inputs[None, :] < INPUTS, 0.0)
                right = tl.load(matrix, (inputs[:, None] < INPUTS) & (outputs < OUTPUTS), 0.0)
            product = tl.dot(left, right, product, input_precision="ieee")
        tile = result + rows.to(tl.int64)[:, None] * OUTPUTS + outputs
        tl.store(tile, product.to(result.dtype.element_ty), (rows < end)[:, None] & (outputs < OUTPUTS))


def multiply_groups(x: Tensor, weight: Tensor, groups: Groups, transposed: bool) -> Tensor:
    """Each group's rows times its matrix, or that matrix's transpose."""
    count, inputs, outputs = weight.mT.shape if transposed else weight.shape
    x, rows = _with_dense_rows(x), groups.row_count(x)
    result, tiling = x.new_empty(rows, outputs), PRODUCT_TILING.within(PRODUCT_TILING.height, outputs, inputs)
    most_bands = rows // tiling.height + count
    _multiply_groups[(most_bands * triton.cdiv(outputs, tiling.width),)](
        *(x, groups.tokens if groups.takes_tokens else None, weight.contiguous(), groups.ends, result, x.stride(0)),
        *(count, triton.next_power_of_2(count), inputs, outputs, transposed),
        **tiling.options,
    )
    return groups.result_of(result)


@triton.jit
def _add_group_products(
    total: tl.tensor,
    grad: tl.tensor,
    grad_tokens: tl.tensor,
    x: tl.tensor,
    x_tokens: tl.tensor,
    ends: tl.tensor,
    grad_stride: tl.tensor,
    x_stride: tl.tensor,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """One program owns one tile of one group's gradient, so the sum has a fixed order."""
    group = tl.program_id(2)
    first, end = tl.load(ends + group - 1, mask=group > 0, other=0), tl.load(ends + group)
    if first < end:  # a group with no rows costs no traffic
        outputs = tl.program_id(1) * HEIGHT + tl.arange(0, HEIGHT)
        inputs = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)
        has_output, has_input = outputs < OUTPUTS, inputs < INPUTS
        product = tl.zeros((HEIGHT, WIDTH), tl.float32)
        # Each step looks up the next one's lines. If it looked up its own, Triton would not load ahead of the product.
        rows = first + tl.arange(0, DEPTH)
        grad_lines, x_lines = _lines(rows, grad_tokens, rows < end), _lines(rows, x_tokens, rows < end)
        for start in range(first, end, DEPTH):
            rows = start + tl.arange(0, DEPTH)
            exists, next_exists = rows[:, None] < end, rows + DEPTH < end
            left = tl.load(grad + grad_lines[:, None] * grad_stride + outputs, exists & has_output, 0.0)
            right = tl.load(x + x_lines[:, None] * x_stride + inputs, exists & has_input, 0.0)
            grad_lines = _lines(rows + DEPTH, grad_tokens, next_exists)
            x_lines = _lines(rows + DEPTH, x_tokens, next_exists)
            product = tl.dot(tl.trans(left), right, product, input_precision="ieee")
        tile = total + group.to(tl.int64) * (OUTPUTS * INPUTS) + (outputs[:, None] * INPUTS + inputs)
        # No other program writes this tile. The add is atomic only to avoid loading the tile into registers.
        tl.atomic_add(tile, product, has_output[:, None] & has_input, sem="relaxed")


def add_group_products(total: Tensor, grad: Tensor, x: Tensor, groups: Groups) -> None:
    """`total[g] += grad[rows of g].T @ x[rows of g]`, summed in fp32. `total` is contiguous."""
    count, outputs, inputs = total.shape
    grad, x = _with_dense_rows(grad), _with_dense_rows(x)
    tiling = GRADIENT_TILING.within(outputs, inputs, GRADIENT_TILING.depth)
    _add_group_products[triton.cdiv(inputs, tiling.width), triton.cdiv(outputs, tiling.height), count](
        *(total, grad, groups.tokens if groups.gives_tokens else None),
        *(x, groups.tokens if groups.takes_tokens else None),
        *(groups.ends, grad.stride(0), x.stride(0), outputs, inputs),
        **tiling.options,
    )


@triton.jit(do_not_specialize=["count"])  # under expert parallelism it changes with every call
def _sum_rows(
    rows: tl.tensor,
    places: tl.tensor,
    sums: tl.tensor,
    count: tl.tensor,
    stride: tl.tensor,
    WIDTH: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for choice in tl.static_range(TOP_K):
        place = tl.load(places + token * TOP_K + choice)
        total += tl.load(rows + place * stride + columns, (place < count) & (columns < WIDTH), 0.0).to(tl.float32)
    tl.store(sums + token * WIDTH + columns, total.to(sums.dtype.element_ty), columns < WIDTH)


def sum_rows(rows: Tensor, places: Tensor) -> Tensor:
    rows, width = _with_dense_rows(rows), rows.shape[1]
    sums = torch.empty(len(places), width, dtype=rows.dtype, device=rows.device)
    block = min(1024, triton.next_power_of_2(width))
    _sum_rows[len(places), triton.cdiv(width, block)](
        rows, places.contiguous(), sums, len(rows), rows.stride(0), width, places.shape[1], block
    )
    return sums


def _with_dense_rows(matrix: Tensor) -> Tensor:
    return matrix if matrix.stride(1) == 1 else matrix.contiguous()
