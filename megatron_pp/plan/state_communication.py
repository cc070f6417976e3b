"""Seconds that weights, gradients and offloaded state add to a step."""

import math

from megatron_pp.config.model import MegatronPPModelConfig
from megatron_pp.config.schema.dtypes import to_dtype
from megatron_pp.parallel.cost_model.memory import MemoryModel
from megatron_pp.parallel.cost_model.state_memory import Share, StateBytes
from megatron_pp.parallel.schedule.fsdp_prefetch import ReshardPolicy
from megatron_pp.parallel.schedule.pipeline_schedules import Cost
from megatron_pp.plan.hardware import Hardware
from megatron_pp.plan.throughput import exposed

_OPTIMIZER_TRAFFIC = 46  # bytes a parameter: the norm, the update, the copy to the weights, and clearing


class StateCommunication:
    def __init__(self, cfg: MegatronPPModelConfig, stage_ranks: int, hardware: Hardware) -> None:
        self._cfg, self._stage_ranks, self._hardware = cfg, stage_ranks, hardware
        self._element = to_dtype(cfg.params_dtype).itemsize

    def exposed_in_passes(self, memory: MemoryModel, stage: int, holding: ReshardPolicy, work: Cost) -> Cost:
        """For one micro-batch in a stage that computes for `work`. Any offloading is taken to be of all layers."""
        if not self._cfg.has_fsdp_ops:
            return Cost(0, 0, 0)
        units, zero = memory.units_of_stage(stage), self._cfg.parallel.zero
        moved = memory.state_of(*(unit for unit in units if zero == 3 and unit not in holding.kept))
        gathering = self._element * sum(map(self._per_byte, moved.shares))
        reducing = 4 * (zero > 1) * sum(self._per_byte(share) for share in memory.state_of(*units).trained)
        offloaded = sum(memory.activations.of(unit).kept for unit in units if holding.offloaded_wait < math.inf)
        copying = offloaded / self._hardware.to_host
        forward = max(exposed(gathering, work.forward), exposed(copying, work.forward))
        backward = max(exposed(gathering + reducing, work.of("B")), exposed(copying, work.of("B")))
        return Cost(forward, backward, 0)

    def update_seconds(self, state: StateBytes, passes: Cost) -> float:
        """What happens once a step. The last backward hides its reductions, and the first forward its gathers."""
        hardware, zero = self._hardware, self._cfg.parallel.zero
        per_byte, own = sum(map(self._per_byte, state.trained)), sum(share.own for share in state.trained)
        reducing = 4 * per_byte if zero == 1 else sum(map(self._summing_copies, state.trained))
        gathering = self._element * per_byte * (zero < 3)
        updating = own * _OPTIMIZER_TRAFFIC / hardware.memory_bandwidth
        if self._cfg.offloads("optimizer"):  # the host works while the next gradients arrive
            updating = own * max(_OPTIMIZER_TRAFFIC / hardware.host_bandwidth, 4 / hardware.to_host)
        return exposed(reducing, passes.of("B")) + updating + exposed(gathering, passes.forward)

    def _per_byte(self, share: Share) -> float:
        """Seconds to gather or reduce these parameters, were each one byte."""
        hardware, parts = self._hardware, share.kind.parts(self._cfg.parallel)
        # A ring crosses between nodes through the adapters of all replicas in a node at once.
        adapters = max(1, hardware.ranks_per_node // parts)
        bandwidth = min(hardware.within_node, adapters * hardware.bandwidth(parts * share.replicas))
        return (share.used - share.own) / bandwidth

    def _summing_copies(self, share: Share) -> float:
        copies = self._stage_ranks // (share.replicas * share.kind.parts(self._cfg.parallel))
        return 2 * 4 * share.own * (1 - 1 / copies) / self._hardware.bandwidth(self._stage_ranks)
