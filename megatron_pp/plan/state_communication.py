"""Estimates the time that ZeRO, FSDP and CPU offloading add to a step, including the optimizer's update."""

import math
from collections.abc import Iterable

from megatron_pp.config.model import MegatronPPModelConfig
from megatron_pp.config.schema.dtypes import to_dtype
from megatron_pp.parallel.cost_model.memory import MemoryModel
from megatron_pp.parallel.cost_model.state_memory import Share, StateBytes
from megatron_pp.parallel.schedule.fsdp_prefetch import ReshardPolicy
from megatron_pp.parallel.schedule.pipeline_schedules import Cost
from megatron_pp.plan.hardware import Hardware
from megatron_pp.plan.throughput import StageTime, Transfers, exposed, exposed_on_busy_links, total_transfers

_UPDATE_BYTES = 46
"""The bytes of memory that an update touches for each parameter: the norm, the step, the weights' copy, and zeroing."""


class StateCommunication:
    """Prices the all-gathers of weights, the reduce-scatters of gradients, and the copies to and from the host."""

    def __init__(self, cfg: MegatronPPModelConfig, stage_ranks: int, hardware: Hardware) -> None:
        self._cfg = cfg
        self._stage_ranks = stage_ranks
        self._hardware = hardware
        self._element = to_dtype(cfg.params_dtype).itemsize

    def in_passes(self, memory: MemoryModel, stage: int, policy: ReshardPolicy) -> tuple[Transfers, Transfers]:
        """Returns FSDP's collectives in a stage's forward, and those in its backward, for one micro-batch."""
        zero = self._cfg.parallel.zero
        if zero == 1:
            return Transfers(), Transfers()
        units = memory.units_of_stage(stage)
        resharded = memory.state_of(*(unit for unit in units if zero == 3 and unit not in policy.kept))
        gathering = self._rings(resharded.shares, self._element)
        return gathering, total_transfers([gathering, self._rings(memory.state_of(*units).trained, 4)])

    def exposed_in_passes(self, memory: MemoryModel, stage: int, policy: ReshardPolicy, work: StageTime) -> Cost:
        """Returns the seconds that FSDP ops add to one micro-batch in a stage that takes `work` without them.

        If the policy offloads any activations, it is taken to offload those of all layers.
        """
        if not self._cfg.has_fsdp_ops:
            return Cost(0, 0, 0)
        units = memory.units_of_stage(stage)
        offloaded = sum(memory.activations.of(unit).kept for unit in units if policy.offloaded_wait < math.inf)
        copying = offloaded / self._hardware.to_host

        def added_to(kind: str, collectives: Transfers) -> float:
            beside = work.seconds.of(kind)
            waiting = exposed_on_busy_links(collectives, beside, work.transfers_during(kind))
            return max(waiting, exposed(copying, beside))

        in_forward, in_backward = self.in_passes(memory, stage, policy)
        return Cost(added_to("F", in_forward), added_to("B", in_backward), 0)

    def first_gather_seconds(self, memory: MemoryModel, rank: int, policy: ReshardPolicy, passes: StageTime) -> float:
        """Returns the seconds added to a step by the one all-gather of each FSDP unit that is not resharded."""
        if self._cfg.parallel.zero < 3 or not policy.kept:
            return 0
        units = memory.units_of(rank)
        kept = memory.state_of(*(unit for unit in units if unit in policy.kept))
        resharded = memory.state_of(*(unit for unit in units if unit not in policy.kept))
        in_forward = total_transfers([passes.transfers_during("F"), self._rings(resharded.shares, self._element)])
        return exposed_on_busy_links(self._rings(kept.shares, self._element), passes.seconds.forward, in_forward)

    def update_seconds(self, state: StateBytes, passes: StageTime) -> float:
        """Returns the seconds of the optimizer's update, and of the communication that happens once a step.

        The gradients' reduction overlaps with the last backward, and the weights' all-gather with the first forward,
        as far as those leave the links idle.
        """
        hardware = self._hardware
        zero = self._cfg.parallel.zero
        in_backward = [passes.transfers_during("B")]
        reducing = self._rings(state.trained, 4)
        if zero > 1:  # every backward has those reduce-scatters, and only HSDP's all-reduce happens once
            in_backward.append(reducing)
            if zero == 3:
                in_backward.append(self._rings(state.shares, self._element))
            all_reduce_seconds = sum(map(self._hsdp_all_reduce_seconds, state.trained))
            reducing = Transfers.among(self._stage_ranks, all_reduce_seconds, hardware)
        gathering = self._rings(state.trained, self._element) if zero < 3 else Transfers()
        own = sum(share.own for share in state.trained)
        updating = own * _UPDATE_BYTES / hardware.memory_bandwidth
        if self._cfg.offloads("optimizer"):  # the host works while the next gradients arrive
            updating = own * max(_UPDATE_BYTES / hardware.host_bandwidth, 4 / hardware.to_host)
        before = exposed_on_busy_links(reducing, passes.seconds.of("B"), total_transfers(in_backward))
        after = exposed_on_busy_links(gathering, passes.seconds.forward, passes.transfers_during("F"))
        return before + updating + after

    def _rings(self, shares: Iterable[Share], element_bytes: int) -> Transfers:
        """Returns the transfers that all-gather or reduce-scatter these parameters."""
        return total_transfers(map(self._ring_per_byte, shares)).times(element_bytes)

    def _ring_per_byte(self, share: Share) -> Transfers:
        hardware = self._hardware
        parts = share.kind.parts(self._cfg.parallel)
        sent = share.used - share.own
        within_node = sent / hardware.within_node
        if parts * share.replicas <= hardware.ranks_per_node:
            return Transfers(within_node, within_node)
        # A ring crosses between nodes through the adapters of all replicas in a node at once.
        adapters = max(1, hardware.ranks_per_node // parts)
        between_nodes = sent / (adapters * hardware.between_nodes)
        if adapters == 1:  # no two replicas share a node
            within_node = 0
        return Transfers(max(within_node, between_nodes), within_node, between_nodes)

    def _hsdp_all_reduce_seconds(self, share: Share) -> float:
        hsdp_replicas = self._stage_ranks // (share.replicas * share.kind.parts(self._cfg.parallel))
        return 2 * 4 * share.own * (1 - 1 / hsdp_replicas) / self._hardware.bandwidth(self._stage_ranks)
