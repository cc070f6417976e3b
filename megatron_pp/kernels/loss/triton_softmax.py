"""Implements the two passes of cross-entropy as Triton kernels. Import this module only where Triton is installed.

scripts/gpu_compile_check.sh builds them for sm_90 and sm_100, and tests their values in Triton's interpreter.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

_ROW_BLOCK = 4096  # elements of a long row that one program holds at a time


@triton.jit
def _softmax_statistics(
    logits: tl.tensor,
    targets: tl.tensor,
    statistics: tl.tensor,
    stride: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Computes an online softmax: each lane keeps its own highest logit and sum, so the row is read once."""
    row = tl.program_id(0)
    logits += row.to(tl.int64) * stride
    highest, total = tl.full((BLOCK,), -1e30, tl.float32), tl.zeros((BLOCK,), tl.float32)
    for start in range(0, WIDTH, BLOCK):
        scores = _load_part(logits, start, float("-inf"), WIDTH, BLOCK)
        # One of the old sum and the new term is scaled by exp(0), which saves an exponential.
        smaller = tl.exp(-tl.abs(scores - highest))
        total = tl.where(scores > highest, total * smaller + 1, total + smaller)
        highest = tl.maximum(highest, scores)
    peak, target = tl.max(highest), tl.load(targets + row)
    tl.store(statistics + row, peak + tl.log(tl.sum(total * tl.exp(highest - peak))))
    picked = tl.load(logits + target, (target >= 0) & (target < WIDTH), 0.0)
    tl.store(statistics + tl.num_programs(0) + row, picked.to(tl.float32))


@triton.jit
def _load_part(
    row: tl.tensor, start: tl.tensor, other: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """Loads BLOCK elements of a row as fp32. Only the last block is masked, as a mask can make every load scalar."""
    columns = start + tl.arange(0, BLOCK)
    if start + BLOCK <= WIDTH:  # noqa: SIM108  (Triton branches only on a statement)
        part = tl.load(row + columns)
    else:
        part = tl.load(row + columns, columns < WIDTH, other)
    return part.to(tl.float32)


@triton.jit
def _softmax_gradient(
    logits: tl.tensor,
    targets: tl.tensor,
    weights: tl.tensor,
    lse: tl.tensor,
    z_weights: tl.tensor | None,
    stride: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, start = tl.program_id(0), tl.program_id(1) * BLOCK
    logits += row.to(tl.int64) * stride
    columns = start + tl.arange(0, BLOCK)
    probs = tl.exp(_load_part(logits, start, 0.0, WIDTH, BLOCK) - tl.load(lse + row))
    gradient = (probs - (columns == tl.load(targets + row)).to(tl.float32)) * tl.load(weights + row)
    if z_weights is not None:  # decided when the kernel is built
        gradient += probs * (2 * tl.load(z_weights + row) * tl.load(lse + row))
    if start + BLOCK <= WIDTH:
        tl.store(logits + columns, gradient)
    else:
        tl.store(logits + columns, gradient, columns < WIDTH)


def softmax_statistics(logits: Tensor, columns: Tensor) -> Tensor:
    """Does what `softmax.statistics` does, in one pass."""
    statistics = logits.new_empty(2, len(logits), dtype=torch.float32)
    _softmax_statistics[(len(logits),)](
        logits, columns.contiguous(), statistics, logits.stride(0), logits.shape[1], _block_for(logits), num_warps=8
    )
    return statistics


def softmax_gradient(logits: Tensor, columns: Tensor, weights: Tensor, lse: Tensor, z_weights: Tensor | None) -> None:
    """Does what `softmax.to_gradient` does, in one pass."""
    width, block = logits.shape[1], _block_for(logits)
    vectors = (None if tensor is None else tensor.contiguous() for tensor in (columns, weights, lse, z_weights))
    _softmax_gradient[len(logits), triton.cdiv(width, block)](
        logits, *vectors, logits.stride(0), width, block, num_warps=8
    )


def _block_for(rows: Tensor) -> int:
    return min(_ROW_BLOCK, triton.next_power_of_2(rows.shape[1]))
