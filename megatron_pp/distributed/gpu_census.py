"""Checks through the job's store, before the process group starts, that each rank has its own GPU or that none has.

Otherwise the ranks of a node that has lost its GPUs would start gloo while the others start NCCL, and all would wait.
"""

import time
from collections.abc import Sequence

import msgspec
import torch.distributed as dist

from megatron_pp.distributed.job_folder import tell_script_of_nodes
from megatron_pp.errors import ConfigError, FaultyRankError
from megatron_pp.utils.text import counted

_SECONDS_TO_READ_FAULT = 10
_MAX_NODES_NAMED = 8


class GpuReport(msgspec.Struct):
    """The GPUs that one rank has found."""

    node: str
    ranks_on_node: int
    visible: int
    """The number of GPUs that the rank sees."""
    identity: str | None
    """The UUID of the rank's GPU, or None if there is none for it."""
    is_granted: bool
    """This is true if SLURM has given the node GPUs that the rank should see."""


class _Fault(msgspec.Struct):
    """The error that all ranks are to raise."""

    problem: str
    advice: str
    nodes: list[str]
    """The nodes that have too few GPUs. The list is empty if the launch command is at fault."""


def require_own_gpus(store: dist.Store | None, rank: int, world_size: int, own: GpuReport) -> None:
    """Raises on all ranks if one lacks a GPU while others have one, or if two share one. Every rank calls it.

    `store` is None in a job of one rank.
    """
    fault = _find_fault([own]) if store is None else _ask_rank_0(store, rank, world_size, own)
    if fault is None:
        return
    if not fault.nodes:
        raise ConfigError(fault.problem, advice=fault.advice, on_every_rank=True)
    error = FaultyRankError(fault.problem, advice=fault.advice)
    error.nodes = tuple(fault.nodes)
    raise error


def _ask_rank_0(store: dist.Store, rank: int, world_size: int, own: GpuReport) -> _Fault | None:
    """Sends this rank's report to rank 0, and returns the fault that rank 0 finds in all of them."""
    store = dist.PrefixStore("megatron_pp/gpus", store)
    store.set(str(rank), msgspec.json.encode(own).decode())
    if rank == 0:
        reports = store.multi_get([str(other) for other in range(world_size)])
        found = _find_fault([msgspec.json.decode(report, type=GpuReport) for report in reports])
        store.set("fault", msgspec.json.encode(found).decode())
    fault: _Fault | None = msgspec.json.decode(store.get("fault"), type=_Fault | None)
    if fault:
        store.add("told", 1)
        deadline = time.monotonic() + _SECONDS_TO_READ_FAULT  # rank 0 hosts the store, so it waits until all have read
        while rank == 0 and store.add("told", 0) < world_size and time.monotonic() < deadline:
            time.sleep(0.02)
    return fault


def _find_fault(reports: Sequence[GpuReport]) -> _Fault | None:
    """Returns what is wrong with the ranks' GPUs, or None.

    It also tells the batch script which nodes to leave out, at a time when no rank can have ended yet.
    """
    if not any(report.visible or report.is_granted for report in reports):
        return None
    if short_nodes := {report.node: report for report in reports if report.identity is None}:
        tell_script_of_nodes("faulty", short_nodes, "has too few GPUs")
        named = [
            f"{node} shows {counted(report.visible, 'GPU')} for {counted(report.ranks_on_node, 'rank')}"
            for node, report in short_nodes.items()
        ]
        if len(named) > _MAX_NODES_NAMED:
            named[_MAX_NODES_NAMED:] = [f"and {len(named) - _MAX_NODES_NAMED} more nodes have too few"]
        advice = (
            "check nvidia-smi there and leave the node out, start fewer processes on it, "
            "or set CUDA_VISIBLE_DEVICES= (empty) on all nodes to train on the CPU"
        )
        return _Fault(", ".join(named), advice, list(short_nodes))
    owners: dict[str | None, int] = {}
    for rank, report in enumerate(reports):
        if (owner := owners.setdefault(report.identity, rank)) != rank:
            advice = (
                "start one rank for each GPU, as `srun --ntasks-per-node=8 --gpus-per-node=8` does, "
                "or set CUDA_VISIBLE_DEVICES= (empty) to train on the CPU"
            )
            return _Fault(f"ranks {owner} and {rank} have the same GPU, on {report.node}", advice, [])
    return None
