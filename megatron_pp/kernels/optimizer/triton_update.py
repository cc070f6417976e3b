"""Implements a fused AdamW step in Triton, in two passes over a GPU's memory: the gradient norm, then the update.

Import this module only where Triton is installed.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from megatron_pp.kernels.optimizer.update import ROW, Factors, Flats, Update, span_by_span

_MEASURED_ROWS, _UPDATED_ELEMENTS = 64, 1024  # by one program


@triton.jit
def _measure(grads: tl.tensor, parts: tl.tensor, rows: tl.tensor, ROWS: tl.constexpr, WIDTH: tl.constexpr) -> None:
    part = tl.program_id(0).to(tl.int64)
    own = part * ROWS + tl.arange(0, ROWS)[:, None]
    values = tl.load(grads + own * WIDTH + tl.arange(0, WIDTH), own < rows, 0.0)
    tl.store(parts + part, tl.sum(tl.sum(values * values, 1).to(tl.float64)))
    tl.store(parts + tl.num_programs(0) + part, tl.sum((values != 0).to(tl.int32)).to(tl.float64))


def measure(grads: Tensor) -> Tensor:
    rows = len(grads) // ROW
    parts = grads.new_empty(2, triton.cdiv(rows, _MEASURED_ROWS), dtype=torch.float64)
    _measure[(parts.shape[1],)](grads, parts, rows, _MEASURED_ROWS, ROW, num_warps=8)
    return parts.sum(1)


@triton.jit
def _adamw(
    masters: tl.tensor,
    grads: tl.tensor,
    means: tl.tensor,
    squares: tl.tensor,
    weights: tl.tensor,
    count: tl.tensor,
    grad_scale: tl.tensor,
    mean_rate: tl.tensor,
    square_rate: tl.tensor,
    spread_scale: tl.tensor,
    eps: tl.tensor,
    kept: tl.tensor,
    step_size: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = at < count
    grad = tl.load(grads + at, inside, 0.0) * grad_scale
    mean, square = tl.load(means + at, inside, 0.0), tl.load(squares + at, inside, 0.0)
    master = tl.load(masters + at, inside, 0.0)
    mean += (grad - mean) * mean_rate
    square += (grad * grad - square) * square_rate
    # Plain `sqrt` and `/` are approximations on a GPU.
    master = master * kept - tl.div_rn(mean * step_size, tl.sqrt_rn(square) * spread_scale + eps)
    tl.store(means + at, mean, inside)
    tl.store(squares + at, square, inside)
    tl.store(masters + at, master, inside)
    tl.store(grads + at, tl.zeros_like(grad), inside)
    if weights is not None:
        tl.store(weights + at, master.to(weights.dtype.element_ty), inside)


def _launch_adamw(flats: Flats, factors: Factors) -> None:
    count = len(flats.master)
    _adamw[(triton.cdiv(count, _UPDATED_ELEMENTS),)](*flats, count, *map(float, factors), _UPDATED_ELEMENTS)


UPDATE = Update(measure, span_by_span(_launch_adamw))
