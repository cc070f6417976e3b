"""Describes what a failed SDC check found, and builds the error that every rank raises for it."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from megatron_pp.distributed.mesh import Mesh
from megatron_pp.distributed.process import node_name
from megatron_pp.errors import FaultyRankError

_MOST_NAMES = 8
_FAILED = "failed the silent data corruption (SDC) check"


class Fault(NamedTuple):
    """The ranks that failed, and why. Every rank holds the same value."""

    ranks: Collection[int]
    evidence: str
    is_certain: bool = True
    """False if `ranks` are only suspects, of which at least one is faulty."""


def describe_ranks(ranks: Collection[int], mesh: Mesh) -> str:
    """Returns text such as "rank 1 on node node2". Every rank calls it."""
    return _describe(ranks, mesh.gather(node_name()))


def error_for(fault: Fault, step: int, mesh: Mesh) -> FaultyRankError:
    """Returns the error to raise. It excludes the ranks' nodes only if the fault is certain. Every rank calls it."""
    nodes = mesh.gather(node_name())
    names = _describe(fault.ranks, nodes)
    if not fault.is_certain:
        return FaultyRankError(
            f"at step {step}, one of {names} {_FAILED}, which cannot tell them apart: {fault.evidence}",
            advice="test their GPUs, or resume from the last checked checkpoint with more ranks, to get a majority",
        )
    error = FaultyRankError(
        f"at step {step}, {names} {_FAILED}: {fault.evidence}",
        advice="resume from the last checked checkpoint on other hardware",
    )
    error.nodes = tuple(sorted({nodes[rank] for rank in fault.ranks}))
    return error


def error_for_wrong_kernel(evidence: str, operation: str, step: int) -> FaultyRankError:
    """Returns the error for a kernel that is wrong on all ranks. It excludes no node, and permits no restart."""
    return FaultyRankError(
        f"at step {step}, every rank {_FAILED} in the same kernel, which points to software: {evidence}",
        advice=f"pin another kernel with model_cfg.kernels.{operation}, and resume from the last checked checkpoint",
        is_transient=False,
    )


def _describe(ranks: Collection[int], nodes: Sequence[str]) -> str:
    names = [f"rank {rank} on node {nodes[rank]}" for rank in sorted(ranks)[:_MOST_NAMES]]
    if len(ranks) > _MOST_NAMES:
        names.append(f"{len(ranks) - _MOST_NAMES} more")
    return " and ".join(names)
