"""Estimates the time that ZeRO, FSDP and CPU offloading add to a step, including the optimizer's update."""

import math

from megatron_pp.config.model import MegatronPPModelConfig
from megatron_pp.config.schema.dtypes import to_dtype
from megatron_pp.parallel.cost_model.memory import MemoryModel
from megatron_pp.parallel.cost_model.state_memory import Share, StateBytes
from megatron_pp.parallel.schedule.fsdp_prefetch import ReshardPolicy
from megatron_pp.parallel.schedule.pipeline_schedules import Cost
from megatron_pp.plan.hardware import Hardware
from megatron_pp.plan.throughput import exposed

_UPDATE_BYTES = 46
"""The bytes of memory that an update touches for each parameter: the norm, the step, the weights' copy, and zeroing."""


class StateCommunication:
    """Prices the all-gathers of weights, the reduce-scatters of gradients, and the copies to and from the host."""

    def __init__(self, cfg: MegatronPPModelConfig, stage_ranks: int, hardware: Hardware) -> None:
        self._cfg = cfg
        self._stage_ranks = stage_ranks
        self._hardware = hardware
        self._element = to_dtype(cfg.params_dtype).itemsize

    def exposed_in_passes(self, memory: MemoryModel, stage: int, policy: ReshardPolicy, work: Cost) -> Cost:
        """Returns the seconds that FSDP ops add to one micro-batch in a stage that computes for `work`.

        If the policy offloads any activations, it is taken to offload those of all layers.
        """
        if not self._cfg.has_fsdp_ops:
            return Cost(0, 0, 0)
        units = memory.units_of_stage(stage)
        zero = self._cfg.parallel.zero
        resharded = memory.state_of(*(unit for unit in units if zero == 3 and unit not in policy.kept))
        gathering = self._element * sum(map(self._per_byte, resharded.shares))
        reducing = 4 * sum(map(self._per_byte, memory.state_of(*units).trained)) if zero > 1 else 0
        offloaded = sum(memory.activations.of(unit).kept for unit in units if policy.offloaded_wait < math.inf)
        copying = offloaded / self._hardware.to_host
        forward = max(exposed(gathering, work.forward), exposed(copying, work.forward))
        backward = max(exposed(gathering + reducing, work.of("B")), exposed(copying, work.of("B")))
        return Cost(forward, backward, 0)

    def update_seconds(self, state: StateBytes, passes: Cost) -> float:
        """Returns the seconds of the optimizer's update, and of the communication that happens once a step.

        The gradients' reduction overlaps with the last backward, and the weights' all-gather with the first forward.
        """
        hardware = self._hardware
        zero = self._cfg.parallel.zero
        per_byte = sum(map(self._per_byte, state.trained))
        own = sum(share.own for share in state.trained)
        reducing = 4 * per_byte if zero == 1 else sum(map(self._hsdp_all_reduce_seconds, state.trained))
        gathering = self._element * per_byte if zero < 3 else 0
        updating = own * _UPDATE_BYTES / hardware.memory_bandwidth
        if self._cfg.offloads("optimizer"):  # the host works while the next gradients arrive
            updating = own * max(_UPDATE_BYTES / hardware.host_bandwidth, 4 / hardware.to_host)
        return exposed(reducing, passes.of("B")) + updating + exposed(gathering, passes.forward)

    def _per_byte(self, share: Share) -> float:
        """Returns the seconds to all-gather or reduce-scatter these parameters, if each were one byte."""
        hardware = self._hardware
        parts = share.kind.parts(self._cfg.parallel)
        # A ring crosses between nodes through the adapters of all replicas in a node at once.
        adapters = max(1, hardware.ranks_per_node // parts)
        bandwidth = min(hardware.within_node, adapters * hardware.bandwidth(parts * share.replicas))
        return (share.used - share.own) / bandwidth

    def _hsdp_all_reduce_seconds(self, share: Share) -> float:
        hsdp_replicas = self._stage_ranks // (share.replicas * share.kind.parts(self._cfg.parallel))
        return 2 * 4 * share.own * (1 - 1 / hsdp_replicas) / self._hardware.bandwidth(self._stage_ranks)
