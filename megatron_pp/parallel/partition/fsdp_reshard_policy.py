"""Chooses FSDP's reshard policy: which weights stay gathered, and which activations are not offloaded."""

import bisect
import math
from collections.abc import Callable

from megatron_pp.parallel.cost_model.headroom import GB
from megatron_pp.parallel.cost_model.memory import MemoryModel
from megatron_pp.parallel.schedule.fsdp_prefetch import ReshardPolicy, waits_of_activations
from megatron_pp.parallel.schedule.programs import Program


def choose_reshard_policy(memory: MemoryModel, rank: int, training_program: Callable[[], Program]) -> ReshardPolicy:
    """Returns the policy that keeps as much on one pipeline rank's device as its memory allows.

    A `memory_limit_gb` is used up, first on activations and then on weights. Without one, weights stay gathered only
    under pipeline parallelism, and all activations that can be offloaded are.
    """
    parallel = memory.cfg.parallel
    user_limit = parallel.memory_limit_gb * GB if parallel.memory_limit_gb else None
    limit = user_limit or memory.workload.usable_memory or math.inf

    def peak(policy: ReshardPolicy) -> float:
        return memory.of_rank(rank, training_program(), policy).total

    policy = memory.leanest
    if user_limit and memory.cfg.offloads("activations"):
        found = waits_of_activations(memory.shortened(training_program()), memory.needs)
        waits = sorted({policy.offloaded_wait, *found, math.inf})  # from offloading all to offloading none
        fitting = bisect.bisect_right(waits, limit, key=lambda wait: peak(ReshardPolicy(offloaded_wait=wait)))
        policy = ReshardPolicy(offloaded_wait=waits[max(0, fitting - 1)])
    if parallel.zero < 3 or not (user_limit or parallel.pp > 1):
        return policy

    room = limit - peak(policy) if limit < math.inf else math.inf
    kept = set()
    for unit in memory.units_of(rank):
        size = memory.state_of(unit).gathered
        if size <= room:
            room -= size
            kept.add(unit)
    return policy._replace(kept=frozenset(kept))
