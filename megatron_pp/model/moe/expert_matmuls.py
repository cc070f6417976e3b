"""Lists the grouped GEMMs of one layer's experts and their LoRA adapters, so that each can be autotuned on its own."""

from typing import NamedTuple

from megatron_pp.kernels.problem import BACKWARD, FORWARD, WEIGHT_GRADIENT, FusedExpertsShape, GroupedShape
from megatron_pp.model.modules.layers import Dropout, GroupedLinear
from megatron_pp.model.moe.experts import Experts

ByDirection = dict[str, GroupedShape]
"""The shapes of one linear's GEMMs, for its forward, its input gradient and its weight gradient."""


class _Adapter(NamedTuple):
    a: GroupedLinear
    b: GroupedLinear


def adapters_have_dropout(experts: Experts) -> bool:
    """Returns whether the experts' adapters have dropout. Each then reads a masked copy of its input."""
    return any(isinstance(module, Dropout) and module.probability for module in experts.modules())


def fused_matmuls(experts: Experts) -> dict[str, FusedExpertsShape]:
    """Returns the shapes of the two GEMMs that the fused experts kernel joins with the activation, by direction."""
    _, hidden, ffn = experts.down.weight.shape
    shape = FusedExpertsShape(hidden, ffn, experts.gate_up.bias is not None, experts.limit)
    ranks = (_stacked_rank(_adapters_of(linear)) for linear in (experts.gate_up, experts.down))
    return {direction: shape._replace(rank=rank) for direction, rank in zip((FORWARD, BACKWARD), ranks, strict=True)}


def grouped_matmuls(experts: Experts, is_fused: bool, in_fp8: bool) -> dict[GroupedLinear, ByDirection]:
    """Returns the shapes of the GEMMs that have no fused activation. Under FP8, an adapter's term is its own GEMM."""
    found: dict[GroupedLinear, ByDirection] = {}
    drops = adapters_have_dropout(experts)
    first = _shape_of(experts.gate_up)._replace(takes_tokens=True, interleaves=is_fused and not experts.limit)
    second = _shape_of(experts.down)._replace(gives_tokens=True)
    for linear, shape in ((experts.gate_up, first), (experts.down, second)):
        adapters = _adapters_of(linear)
        rank = _stacked_rank(adapters)
        found[linear] = {
            FORWARD: shape._replace(rank=rank),
            BACKWARD: shape._replace(rank=0 if drops else rank),
            WEIGHT_GRADIENT: shape,
        }
        for a, b in adapters:
            own_a = _shape_of(a)._replace(takes_tokens=shape.takes_tokens and not drops)
            stacked_a = own_a if drops else own_a._replace(outputs=rank)
            stacked_b = shape._replace(inputs=rank, takes_tokens=False)
            own_b = stacked_b if shape.interleaves else _shape_of(b)._replace(gives_tokens=shape.gives_tokens)
            found[a] = {FORWARD: stacked_a, WEIGHT_GRADIENT: own_a}
            found[b] = {BACKWARD: stacked_b, WEIGHT_GRADIENT: own_b}
            if drops or (in_fp8 and not is_fused):
                found[a][BACKWARD] = stacked_a._replace(takes_tokens=False)
                found[b][FORWARD] = stacked_b._replace(gives_tokens=False)
    if is_fused:
        del found[experts.gate_up][FORWARD], found[experts.down][BACKWARD]
        found[experts.down][FORWARD] = found[experts.down][FORWARD]._replace(gives_tokens=False)
    if experts.bypass is not None:
        a, b = (module for module in experts.bypass.modules() if isinstance(module, GroupedLinear))
        sides = {a: _shape_of(a)._replace(takes_tokens=not drops), b: _shape_of(b)._replace(gives_tokens=True)}
        found |= {side: dict.fromkeys((FORWARD, BACKWARD, WEIGHT_GRADIENT), shape) for side, shape in sides.items()}
    for linear, shapes in found.items():
        if not linear.weight.requires_grad:
            del shapes[WEIGHT_GRADIENT]
    return found


def _shape_of(linear: GroupedLinear) -> GroupedShape:
    return GroupedShape(linear.weight.shape[1], linear.weight.shape[2])


def _adapters_of(linear: GroupedLinear) -> list[_Adapter]:
    sides = [module for module in linear.modules() if isinstance(module, GroupedLinear) and module is not linear]
    return [_Adapter(*pair) for pair in zip(sides[::2], sides[1::2], strict=True)]


def _stacked_rank(adapters: list[_Adapter]) -> int:
    return sum(adapter.a.weight.shape[1] for adapter in adapters)
