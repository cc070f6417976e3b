"""Runs the experts' GEMMs through QuACK, on Hopper and Blackwell. Import this module only where it is installed.

QuACK's own autotuning stays off: it would add into real gradients, and choose differently on each rank. Each call is
given one of the tiles in tilings.py instead. The calls were written against release 0.6.5.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from quack import gemm_interface
from quack.activation import dswiglu_oai, swiglu_oai
from quack.epilogue.frontend import gemm_epilogue
from quack.epilogue.math import pack, unpack
from quack.epilogue.ops import ColVecLoad, ColVecReduce, RowVecLoad
from quack.gemm_config import GemmConfig
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from megatron_pp.kernels.moe.activation import CLAMPED_SWIGLU_SLOPE
from megatron_pp.kernels.moe.grouped_gemm import SecondMatmul
from megatron_pp.kernels.moe.routes import Groups
from megatron_pp.kernels.moe.tilings import QuackTile

_gemm = gemm_interface.gemm_tuned.fn  # the one entry to the plain matmul that takes a config


def _once_for_each(convert: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """Caches a conversion of index tensors for as long as they live, since all six matmuls of a layer share them."""
    converted = WeakTensorKeyDictionary()

    def lookup(indices: Tensor) -> Tensor:
        if indices not in converted:
            converted[indices] = convert(indices)
        return converted[indices]

    return lookup


_bounds = _once_for_each(lambda ends: torch.nn.functional.pad(ends, (1, 0)))
_as_int32 = _once_for_each(lambda tokens: tokens.to(torch.int32, copy=True))


@functools.cache
def _config(tile: QuackTile, gathers: bool) -> GemmConfig:
    return GemmConfig(
        tile_m=tile.height,
        tile_n=tile.width,
        cluster_m=tile.cluster,
        pingpong=tile.pingpong,
        is_dynamic_persistent=tile.generation >= 10,  # Hopper cannot gather with a dynamic scheduler
        use_tma_gather=tile.tma_gather and gathers,
        device_capacity=tile.generation,
    )


def _by_rows(groups: Groups, tile: QuackTile) -> dict[str, Any]:
    """Returns the arguments of a matmul whose groups divide its rows."""
    gathered = groups.tokens_to_gather()
    tokens = None if gathered is None else _as_int32(gathered)
    return {"cu_seqlens_m": _bounds(groups.ends), "A_idx": tokens, "config": _config(tile, tokens is not None)}


def _concat_layout(groups: Groups, operand: str = "B") -> tuple[str] | None:
    """Returns QuACK's `concat_layout`, which names the operand whose gate and up halves it must interleave."""
    return (operand,) if groups.interleaves else None


def _second_term(second: SecondMatmul, groups: Groups, transposed: bool, tile: QuackTile) -> Tensor:
    by_row = Groups(groups.ends, interleaves=groups.interleaves and transposed)
    return multiply_groups(second[0], second[1], by_row, transposed, tile=tile)


def multiply_groups(
    x: Tensor, weight: Tensor, groups: Groups, transposed: bool, second: SecondMatmul | None = None, *, tile: QuackTile
) -> Tensor:
    """Multiplies each group's rows by its matrix, or by that matrix's transpose, and adds that onto any second term."""
    matrices = weight.mT if transposed else weight
    term = second and _second_term(second, groups, transposed, tile)
    rows = x.new_empty(groups.row_count(x), matrices.shape[2]) if term is None else term
    _gemm(x.contiguous(), matrices, rows, term, concat_layout=_concat_layout(groups), **_by_rows(groups, tile))
    return groups.result_of(rows)


def add_grouped_weight_gradient(total: Tensor, grad: Tensor, x: Tensor, groups: Groups, *, tile: QuackTile) -> None:
    """Adds each group's weight gradient to its fp32 total. Only the left operand can be gathered."""
    left, right, out = (x, grad, total.mT) if groups.takes_tokens else (grad, x, total)
    gathers = groups.takes_tokens or groups.gives_tokens
    _gemm(
        *(left.contiguous().T, right.contiguous(), out),
        cu_seqlens_k=_bounds(groups.ends),
        A_idx=_as_int32(groups.tokens) if gathers and groups.tokens is not None else None,
        add_to_output=True,
        concat_layout=_concat_layout(groups, "out"),
        config=_config(tile, gathers),
    )


def activate(
    x: Tensor,
    weight: Tensor,
    groups: Groups,
    second: SecondMatmul | None,
    bias: Tensor | None,
    limit: float | None,
    *,
    tile: QuackTile,
) -> tuple[Tensor, Tensor]:
    """Implements `FusedKernel.activate`. The clamped SwiGLU needs a bias, and takes no `SecondMatmul`."""
    x, arguments = x.contiguous(), _by_rows(groups, tile)
    bias = None if bias is None else groups.in_result_order(bias)
    if not limit:
        term = second and _second_term(second, groups, True, tile)
        return gemm_interface.gemm_act(
            x, weight.mT, term, bias, "swiglu", tuned=False, concat_layout=_concat_layout(groups), **arguments
        )
    rows, outputs = groups.row_count(x), weight.shape[1]
    out = {"D": x.new_empty(rows, outputs), "activated": x.new_empty(rows, outputs // 2)}
    _clamped_forward(limit)(x, weight.mT, out=out, tuned=False, bias=bias, **arguments)
    return out["D"], out["activated"]


def differentiate(
    grad: Tensor,
    weight: Tensor,
    groups: Groups,
    second: None,
    pre: Tensor,
    gates: Tensor,
    limit: float | None,
    *,
    tile: QuackTile,
) -> tuple[Tensor, Tensor, Tensor]:
    """Implements `FusedKernel.differentiate`.

    It takes no `SecondMatmul`, since the pre-activations occupy the operand that its result would need.
    """
    assert second is None
    grad, gates = grad.contiguous(), gates.float().contiguous()
    arguments = {"tuned": False, "dynamic_scheduler": False, **_by_rows(groups, tile)}
    if not limit:
        return gemm_interface.gemm_dact(
            grad, weight, pre, "swiglu", colvec_scale=gates, colvec_reduce=True, **arguments
        )
    out = {"D": torch.empty_like(pre), "gated": pre.new_empty(len(pre), pre.shape[1] // 2)}
    grad_gates = _clamped_backward(limit)(grad, weight, pre, out=out, gates=gates, **arguments)["of_gates"]
    return out["D"], out["gated"], grad_gates


# QuACK has gpt-oss's activation, but its ready-made epilogues leave the limit out. An epilogue is traced for one pair
# of features: `acc` is the matmul's sum, `c` its third operand, and "D" its result.
@functools.cache
def _clamped_forward(limit: float) -> Any:
    def epilogue(acc: Any, bias: Any) -> dict[str, Any]:
        gate, up = unpack(acc + bias)
        return {"D": pack(gate, up), "activated": swiglu_oai(gate, up, CLAMPED_SWIGLU_SLOPE, limit)}

    return gemm_epilogue(outputs=("activated",), ops={"bias": RowVecLoad("bias")}, mode="acc_pair")(epilogue)


@functools.cache
def _clamped_backward(limit: float) -> Any:
    def epilogue(acc: Any, c: Any, gates: Any) -> dict[str, Any]:
        gate, up = unpack(c)
        grad_gate, grad_up, activated = dswiglu_oai(gate, up, acc * gates, CLAMPED_SWIGLU_SLOPE, limit)
        return {"D": pack(grad_gate, grad_up), "gated": activated * gates, "of_gates": (activated, acc)}

    operands, sums = {"gates": ColVecLoad("gates")}, {"of_gates": ColVecReduce("of_gates", scaled=True)}
    return gemm_epilogue(outputs=("gated",), ops=operands, reduces=sums, mode="packed_cd_b16x2")(epilogue)
