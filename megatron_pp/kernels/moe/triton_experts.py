"""Implements the experts' grouped GEMMs in Triton. Import this module only where Triton is installed.

One kernel does every grouped GEMM but the weight gradient. It gathers tokens as it loads them, can add a LoRA adapter's
matmul to its sums, and has three epilogues: a plain store, SwiGLU, and SwiGLU's derivative. fused_experts.py explains
how they fit together.

Each group's rows are divided into bands of `HEIGHT` rows, and a program computes one tile of one band. The grid has
enough bands for any routing, so the host never needs the row counts. The surplus programs do nothing.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from megatron_pp.device.strides import with_dense_rows
from megatron_pp.kernels.moe.activation import CLAMPED_SWIGLU_SLOPE
from megatron_pp.kernels.moe.grouped_gemm import SecondMatmul
from megatron_pp.kernels.moe.routes import Groups
from megatron_pp.kernels.moe.tilings import DERIVATIVES, MATMULS, WEIGHT_GRADIENTS, Tiling

_SLOPE = tl.constexpr(CLAMPED_SWIGLU_SLOPE)
_ACTIVATION_COLUMNS, _DERIVATIVE_COLUMNS = tl.constexpr(64), tl.constexpr(32)  # the most that an epilogue takes at once


@triton.jit
def _lines(rows: tl.tensor, tokens: tl.tensor, exists: tl.tensor) -> tl.tensor:
    """Returns the index of these rows in an operand, which is their token if `tokens` is given."""
    if tokens is None:  # noqa: SIM108  (Triton branches only on a statement)
        lines = rows.to(tl.int64)
    else:
        lines = tl.load(tokens + rows, exists, 0)
    return lines


@triton.jit
def find_band(
    ends: tl.tensor, band: tl.tensor, GROUPS: tl.constexpr, HEIGHT: tl.constexpr, LEAST_BANDS: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Returns a band's group, its first row, and that group's end, first band and count of bands.

    A band after the last group's gets the group number `GROUPS` or more.
    """
    groups = tl.arange(0, triton.next_power_of_2(GROUPS))
    firsts = tl.load(ends + groups - 1, (groups > 0) & (groups < GROUPS), 0)
    lasts = tl.load(ends + groups, groups < GROUPS, 0)
    counts = tl.maximum(tl.cdiv(lasts - firsts, HEIGHT), LEAST_BANDS)
    bands_after = tl.cumsum(counts, 0)
    group = tl.sum((bands_after <= band).to(tl.int32))
    is_own = (groups == group).to(tl.int32)
    first_band = tl.sum(is_own * (bands_after - counts))
    first = tl.sum(is_own * firsts) + (band - first_band) * HEIGHT
    return group, first, tl.sum(is_own * lasts), first_band, tl.sum(is_own * counts)


@triton.jit
def _weight_rows(features: tl.tensor, COUNT: tl.constexpr, INTERLEAVES: tl.constexpr) -> tl.tensor:
    """Returns the weight's row for each feature of the forward's result."""
    if INTERLEAVES:
        features = features // 2 + features % 2 * (COUNT // 2)
    return features


@triton.jit
def _accumulate(
    acc: tl.tensor,
    values: tl.tensor,
    matrix: tl.tensor,
    outputs: tl.tensor,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    INTERLEAVES: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """Adds the matmul of the rows that start at `values` with the `outputs` columns of a matrix or its transpose."""
    for start in range(0, INPUTS, DEPTH):
        inputs = start + tl.arange(0, DEPTH)
        if TRANSPOSED:
            block = matrix + _weight_rows(outputs, OUTPUTS, INTERLEAVES) * INPUTS + inputs[:, None]
        else:
            block = matrix + _weight_rows(inputs, INPUTS, INTERLEAVES)[:, None] * OUTPUTS + outputs
        if INPUTS % DEPTH == 0 and OUTPUTS % WIDTH == 0:
            left, right = tl.load(values + inputs[None, :]), tl.load(block)
        else:
            left = tl.load(values + inputs[None, :], inputs[None, :] < INPUTS, 0.0)
            right = tl.load(block, (inputs[:, None] < INPUTS) & (outputs < OUTPUTS), 0.0)
        acc = tl.dot(left, right, acc, input_precision="ieee")
    return acc


@triton.jit
def _store(
    matrix: tl.tensor, tile: tl.tensor, rows: tl.tensor, end: tl.tensor, across: tl.tensor, COLUMNS: tl.constexpr
) -> None:
    """Stores the tile that is `across` tiles from the left of a contiguous matrix, without the rows from `end` on."""
    columns = across * tile.shape[1] + tl.arange(0, tile.shape[1])[None, :]
    inside = (rows < end)[:, None] & (columns < COLUMNS)
    tl.store(matrix + rows.to(tl.int64)[:, None] * COLUMNS + columns, tile.to(matrix.dtype.element_ty), inside)


@triton.jit
def _swiglu(pre: tl.tensor, LIMIT: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns the activations of interleaved pre-activations, and their slopes by the gate and by the up feature."""
    gate, up = tl.split(tl.reshape(pre, (pre.shape[0], pre.shape[1] // 2, 2)))
    gate, up = gate.to(tl.float32), up.to(tl.float32)
    if LIMIT is None:
        logistic = tl.sigmoid(gate)
        activated, by_gate, by_up = gate * logistic * up, up * logistic * (1 + gate * (1 - logistic)), gate * logistic
    else:
        clamped_gate, clamped_up = tl.minimum(gate, LIMIT), tl.clamp(up, -LIMIT, LIMIT) + 1
        logistic = tl.sigmoid(clamped_gate * _SLOPE)
        activated = clamped_gate * logistic * clamped_up
        by_gate = tl.where(gate <= LIMIT, clamped_up * logistic * (1 + clamped_gate * _SLOPE * (1 - logistic)), 0.0)
        by_up = tl.where(tl.abs(up) <= LIMIT, clamped_gate * logistic, 0.0)
    return activated, by_gate, by_up


@triton.jit
def _split_columns(tile: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Splits a tile into its left and right half. An epilogue on a whole tile would spill registers."""
    return tl.split(tl.permute(tl.reshape(tile, (tile.shape[0], 2, tile.shape[1] // 2)), (0, 2, 1)))


@triton.jit
def _store_activation(
    pre: tl.tensor,
    activated: tl.tensor,
    bias: tl.tensor | None,
    tile: tl.tensor,
    group: tl.tensor,
    rows: tl.tensor,
    end: tl.tensor,
    across: tl.tensor,
    OUTPUTS: tl.constexpr,
    INTERLEAVES: tl.constexpr,
    LIMIT: tl.constexpr,
) -> None:
    """Adds the bias to one tile of the pre-activations, and stores it with its activations."""
    if tile.shape[1] > _ACTIVATION_COLUMNS:
        left, right = _split_columns(tile)
        _store_activation(pre, activated, bias, left, group, rows, end, 2 * across, OUTPUTS, INTERLEAVES, LIMIT)
        _store_activation(pre, activated, bias, right, group, rows, end, 2 * across + 1, OUTPUTS, INTERLEAVES, LIMIT)
    else:
        if bias is not None:
            outputs = across * tile.shape[1] + tl.arange(0, tile.shape[1])[None, :]
            features = _weight_rows(outputs, OUTPUTS, INTERLEAVES)
            tile += tl.load(bias + group * OUTPUTS + features, outputs < OUTPUTS, 0.0).to(tl.float32)
        _store(pre, tile, rows, end, across, OUTPUTS)
        _store(activated, _swiglu(tile, LIMIT)[0], rows, end, across, OUTPUTS // 2)


@triton.jit
def _store_derivative(
    grad_pre: tl.tensor,
    gated: tl.tensor,
    pre: tl.tensor,
    tile: tl.tensor,
    gate: tl.tensor,
    rows: tl.tensor,
    end: tl.tensor,
    across: tl.tensor,
    FFN: tl.constexpr,
    LIMIT: tl.constexpr,
) -> tl.tensor:
    """Stores the gated activations and the pre-activations' gradient, from a tile of the former's gradient.

    Returns the tile's share of the gates' gradient.
    """
    if tile.shape[1] > _DERIVATIVE_COLUMNS:
        left, right = _split_columns(tile)
        grad_gate = _store_derivative(grad_pre, gated, pre, left, gate, rows, end, 2 * across, FFN, LIMIT)
        grad_gate += _store_derivative(grad_pre, gated, pre, right, gate, rows, end, 2 * across + 1, FFN, LIMIT)
    else:
        pairs = across * 2 * tile.shape[1] + tl.arange(0, 2 * tile.shape[1])[None, :]
        clamped = tl.minimum(rows, end - 1).to(tl.int64)[:, None]
        kept = tl.load(pre + clamped * (2 * FFN) + pairs, pairs < 2 * FFN, 0.0)
        ungated, by_gate, by_up = _swiglu(kept, LIMIT)
        _store(gated, ungated * gate, rows, end, across, FFN)
        grad_ungated = tile * gate
        grad_pairs = tl.join((grad_ungated * by_gate).to(kept.dtype), (grad_ungated * by_up).to(kept.dtype))
        _store(grad_pre, tl.reshape(grad_pairs, kept.shape), rows, end, across, 2 * FFN)
        grad_gate = tl.sum(tile * ungated, 1)
    return grad_gate


@triton.jit
def _multiply_groups(
    x: tl.tensor,
    tokens: tl.tensor | None,
    weight: tl.tensor,
    second_x: tl.tensor | None,
    second_weight: tl.tensor | None,
    ends: tl.tensor,
    result: tl.tensor,
    stride: tl.tensor,
    bias: tl.tensor | None,
    activated: tl.tensor | None,
    pre: tl.tensor | None,
    gates: tl.tensor | None,
    grad_gates: tl.tensor | None,
    LIMIT: tl.constexpr,
    GROUPS: tl.constexpr,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    RANK: tl.constexpr,
    RANK_DEPTH: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    INTERLEAVES: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Computes one tile of a grouped GEMM. Neighbouring programs share a weight in the cache.

    With `activated` it also stores SwiGLU of its result. With `pre` too, its result is the gradient of `pre`.
    """
    band, across = tl.program_id(0) // tl.cdiv(OUTPUTS, WIDTH), tl.program_id(0) % tl.cdiv(OUTPUTS, WIDTH)
    group, first, end, _, _ = find_band(ends, band, GROUPS, HEIGHT, 0)
    if group < GROUPS:
        rows = first + tl.arange(0, HEIGHT)
        # Rows past the group's end repeat its last one and are not stored, which spares the loads a mask.
        clamped, outputs = tl.minimum(rows, end - 1), across * WIDTH + tl.arange(0, WIDTH)[None, :]
        acc = tl.zeros((HEIGHT, WIDTH), tl.float32)
        if second_x is not None:
            thin = second_x + clamped.to(tl.int64)[:, None] * RANK
            matrix = second_weight + group.to(tl.int64) * (RANK * OUTPUTS)
            IS_MIXED: tl.constexpr = INTERLEAVES and TRANSPOSED  # the adapter's rank is never interleaved
            acc = _accumulate(acc, thin, matrix, outputs, RANK, OUTPUTS, TRANSPOSED, IS_MIXED, WIDTH, RANK_DEPTH)
        values = x + _lines(clamped, tokens, True)[:, None] * stride
        matrix = weight + group.to(tl.int64) * (INPUTS * OUTPUTS)
        acc = _accumulate(acc, values, matrix, outputs, INPUTS, OUTPUTS, TRANSPOSED, INTERLEAVES, WIDTH, DEPTH)
        if pre is not None:
            gate = tl.load(gates + clamped).to(tl.float32)[:, None]
            grad_gate = _store_derivative(result, activated, pre, acc, gate, rows, end, across, OUTPUTS, LIMIT)
            # Each tile leaves its own share of a gate's gradient, so that the sum has a fixed order.
            tl.store(grad_gates + rows * tl.cdiv(OUTPUTS, WIDTH) + across, grad_gate, rows < end)
        elif activated is not None:
            _store_activation(result, activated, bias, acc, group, rows, end, across, OUTPUTS, INTERLEAVES, LIMIT)
        else:
            _store(result, acc, rows, end, across, OUTPUTS)


def _launch(
    x: Tensor,
    weight: Tensor,
    groups: Groups,
    transposed: bool,
    second: SecondMatmul | None,
    result: Tensor,
    tiling: Tiling,
    epilogue: tuple[Tensor | float | None, ...] = (None,) * 6,
) -> None:
    count, inputs, outputs = weight.mT.shape if transposed else weight.shape
    x, rank = with_dense_rows(x), second[0].shape[1] if second else 0
    second_x, second_weight = (each.contiguous() for each in second) if second else (None, None)
    most_bands = len(result) // tiling.height + count
    _multiply_groups[(most_bands * triton.cdiv(outputs, tiling.width),)](
        *(x, groups.tokens_to_gather(), weight.contiguous(), second_x, second_weight),
        *(groups.ends, result, x.stride(0), *epilogue, count, inputs, outputs),
        *(rank, tiling.within(None, None, rank).depth, transposed, groups.interleaves),
        **tiling.options,
    )


def multiply_groups(
    x: Tensor,
    weight: Tensor,
    groups: Groups,
    transposed: bool,
    second: SecondMatmul | None = None,
    tiling: Tiling = MATMULS[0],
) -> Tensor:
    """Multiplies each group's rows by its matrix, or by that matrix's transpose."""
    _, inputs, outputs = weight.mT.shape if transposed else weight.shape
    result = x.new_empty(groups.row_count(x), outputs)
    _launch(x, weight, groups, transposed, second, result, tiling.within(None, outputs, inputs))
    return groups.result_of(result)


def activate(
    x: Tensor,
    weight: Tensor,
    groups: Groups,
    second: SecondMatmul | None,
    bias: Tensor | None,
    limit: float | None,
    tiling: Tiling = MATMULS[0],
) -> tuple[Tensor, Tensor]:
    """Implements `FusedKernel.activate`."""
    rows, (_, outputs, inputs) = groups.row_count(x), weight.shape
    pre, activated = x.new_empty(rows, outputs), x.new_empty(rows, outputs // 2)
    epilogue = None if bias is None else bias.contiguous(), activated, None, None, None, limit
    _launch(x, weight, groups, True, second, pre, tiling.within(None, outputs, inputs), epilogue)
    return pre, activated


def differentiate(
    grad: Tensor,
    weight: Tensor,
    groups: Groups,
    second: SecondMatmul | None,
    pre: Tensor,
    gates: Tensor,
    limit: float | None,
    tiling: Tiling = DERIVATIVES[0],
) -> tuple[Tensor, Tensor, Tensor]:
    """Implements `FusedKernel.differentiate`."""
    rows, (_, inputs, outputs) = len(pre), weight.shape
    tiling = tiling.within(None, outputs, inputs)
    grad_pre, gated = pre.new_empty(pre.shape), pre.new_empty(rows, outputs)
    grad_gates = pre.new_empty(rows, triton.cdiv(outputs, tiling.width), dtype=torch.float32)
    epilogue = None, gated, pre.contiguous(), gates.contiguous(), grad_gates, limit
    _launch(grad, weight, groups, False, second, grad_pre, tiling, epilogue)
    return grad_pre, gated, grad_gates.sum(1)


@triton.jit
def _add_grouped_weight_gradient(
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
    INTERLEAVES: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Adds one tile of one group's weight gradient. No other program adds to it, so the sum has a fixed order."""
    group = tl.program_id(2)
    first, end = tl.load(ends + group - 1, mask=group > 0, other=0), tl.load(ends + group)
    if first < end:  # a group with no rows touches no memory
        outputs = tl.program_id(1) * HEIGHT + tl.arange(0, HEIGHT)
        inputs = tl.program_id(0) * WIDTH + tl.arange(0, WIDTH)
        has_output, has_input = outputs < OUTPUTS, inputs < INPUTS
        acc = tl.zeros((HEIGHT, WIDTH), tl.float32)
        # Each step looks up the next one's rows. If it looked up its own, Triton would not load ahead of the matmul.
        rows = first + tl.arange(0, DEPTH)
        grad_lines, x_lines = _lines(rows, grad_tokens, rows < end), _lines(rows, x_tokens, rows < end)
        for start in range(first, end, DEPTH):
            rows = start + tl.arange(0, DEPTH)
            exists, next_exists = rows[:, None] < end, rows + DEPTH < end
            left = tl.load(grad + grad_lines[:, None] * grad_stride + outputs, exists & has_output, 0.0)
            right = tl.load(x + x_lines[:, None] * x_stride + inputs, exists & has_input, 0.0)
            grad_lines = _lines(rows + DEPTH, grad_tokens, next_exists)
            x_lines = _lines(rows + DEPTH, x_tokens, next_exists)
            acc = tl.dot(tl.trans(left), right, acc, input_precision="ieee")
        weight_rows = _weight_rows(outputs, OUTPUTS, INTERLEAVES)
        tile = total + group.to(tl.int64) * (OUTPUTS * INPUTS) + (weight_rows[:, None] * INPUTS + inputs)
        # No other program writes this tile. The add is atomic only to avoid loading the tile into registers.
        tl.atomic_add(tile, acc, has_output[:, None] & has_input, sem="relaxed")


def add_grouped_weight_gradient(
    total: Tensor, grad: Tensor, x: Tensor, groups: Groups, tiling: Tiling = WEIGHT_GRADIENTS[0]
) -> None:
    """Adds `grad[rows of g].T @ x[rows of g]` to `total[g]`, which is fp32 and contiguous."""
    count, outputs, inputs = total.shape
    grad, x = with_dense_rows(grad), with_dense_rows(x)
    tiling = tiling.within(outputs, inputs, None)
    _add_grouped_weight_gradient[triton.cdiv(inputs, tiling.width), triton.cdiv(outputs, tiling.height), count](
        *(total, grad, groups.backwards().tokens_to_gather()),
        *(x, groups.tokens_to_gather()),
        *(groups.ends, grad.stride(0), x.stride(0), outputs, inputs, groups.interleaves),
        **tiling.options,
    )
