"""Sums the expert outputs of each token in one Triton kernel. Import this module only where Triton is installed."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from megatron_pp.device.strides import with_dense_rows


@triton.jit(do_not_specialize=["count"])  # under expert parallelism it changes with every call
def _sum_rows(
    rows: tl.tensor,
    places: tl.tensor,
    gates: tl.tensor | None,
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
        row = tl.load(rows + place * stride + columns, (place < count) & (columns < WIDTH), 0.0).to(tl.float32)
        if gates is not None:
            row *= tl.load(gates + token * TOP_K + choice).to(tl.float32)
        total += row
    tl.store(sums + token * WIDTH + columns, total.to(sums.dtype.element_ty), columns < WIDTH)


def sum_rows(rows: Tensor, places: Tensor, gates: Tensor | None = None) -> Tensor:
    """Does what `routes.sum_rows` does, in one pass."""
    rows, width = with_dense_rows(rows), rows.shape[1]
    sums = torch.empty(len(places), width, dtype=rows.dtype, device=rows.device)
    block, gates = min(1024, triton.next_power_of_2(width)), None if gates is None else gates.contiguous()
    _sum_rows[len(places), triton.cdiv(width, block)](
        rows, places.contiguous(), gates, sums, len(rows), rows.stride(0), width, places.shape[1], block
    )
    return sums
