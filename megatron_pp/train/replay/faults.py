"""What a failed check found, and the error that every rank raises for it."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from megatron_pp.distributed.mesh import Mesh
from megatron_pp.distributed.process import node_name
from megatron_pp.errors import FaultyRankError

_MOST_NAMES = 8


class Fault(NamedTuple):
    """The same on every rank."""

    ranks: Collection[int]
    evidence: str
    is_decided: bool = True
    """False if `ranks` are only suspects, of which at least one is wrong."""


def names_of(ranks: Collection[int], mesh: Mesh) -> str:
    """Every rank calls it."""
    return _names(ranks, mesh.gather(node_name()))


def error_for(fault: Fault, step: int, mesh: Mesh) -> FaultyRankError:
    """Every rank calls it."""
    nodes = mesh.gather(node_name())
    names = _names(fault.ranks, nodes)
    if not fault.is_decided:
        return FaultyRankError(
            f"at step {step}, one of {names} computes wrongly, and the checks cannot tell which: {fault.evidence}",
            advice="test their cards, or go on from the last checked checkpoint with more ranks, which can outvote it",
        )
    error = FaultyRankError(
        f"at step {step}, {names} compute{'s' * (len(fault.ranks) == 1)} wrongly: {fault.evidence}",
        advice="go on from the last checked checkpoint on other hardware",
    )
    error.nodes = tuple(sorted({nodes[rank] for rank in fault.ranks}))
    return error


def _names(ranks: Collection[int], nodes: Sequence[str]) -> str:
    names = [f"rank {rank} on node {nodes[rank]}" for rank in sorted(ranks)[:_MOST_NAMES]]
    return " and ".join(names + [f"{len(ranks) - _MOST_NAMES} more"] * (len(ranks) > _MOST_NAMES))
