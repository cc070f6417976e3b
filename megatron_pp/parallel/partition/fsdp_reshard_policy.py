"""Decides what a rank keeps rather than moves: gathered weights, and activations that could be offloaded."""

import bisect
import math
from collections.abc import Callable

from megatron_pp.parallel.cost_model.headroom import GB
from megatron_pp.parallel.cost_model.memory import MemoryModel
from megatron_pp.parallel.schedule.fsdp_prefetch import ReshardPolicy, waits_of_activations
from megatron_pp.parallel.schedule.programs import Program


def choose_reshard_policy(memory: MemoryModel, rank: int, training_program: Callable[[], Program]) -> ReshardPolicy:
    """A `memory_limit_gb` is used up, on activations first. Without one, only a pipeline keeps weights."""
    parallel, holding = memory.cfg.parallel, memory.leanest
    asked = parallel.memory_limit_gb and parallel.memory_limit_gb * GB
    limit = asked or memory.workload.usable_memory or math.inf

    def peak(holding: ReshardPolicy) -> float:
        return memory.of_rank(rank, training_program(), holding).total

    if asked and memory.cfg.offloads("activations"):
        found = waits_of_activations(memory.shortened(training_program()), memory.needs)
        waits = sorted({holding.offloaded_wait, *found, math.inf})  # from offloading all to offloading none
        fitting = bisect.bisect_right(waits, limit, key=lambda wait: peak(ReshardPolicy(offloaded_wait=wait)))
        holding = ReshardPolicy(offloaded_wait=waits[max(0, fitting - 1)])
    if parallel.zero < 3 or not (asked or parallel.pp > 1):
        return holding
    room, kept = limit - peak(holding) if limit < math.inf else limit, set()
    for unit in memory.units_of(rank):
        if (size := memory.state_of(unit).gathered) <= room:
            room -= size
            kept.add(unit)
    return holding._replace(kept=frozenset(kept))
