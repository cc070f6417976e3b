"""Estimates the step time and the peak memory of one parallel layout of an experiment, on given hardware.

An estimate makes the same choices as training: the partition into pipeline stages, the schedule and FSDP's reshard
policy. `throughput` and `state_communication` give the seconds that each stage takes for one micro-batch, and a
simulation of the schedule turns those into a step time. `MemoryModel` follows the same schedule to find each rank's
peak memory.

A search compares thousands of layouts, so there are three levels of cost. `least_seconds` and `least_memory` are lower
bounds that need no simulation. A rough estimate simulates, but keeps layers whole and takes a stock schedule. An exact
estimate also searches for the partition as training does, which can take seconds.
"""

import functools

from megatron_pp.experiment.experiment import Experiment
from megatron_pp.parallel.cost_model.memory import MemoryModel, RankMemory
from megatron_pp.parallel.cost_model.parameter_inventory import Inventory
from megatron_pp.parallel.cost_model.stage_costs import total_cost
from megatron_pp.parallel.partition.fsdp_reshard_policy import choose_reshard_policy
from megatron_pp.parallel.partition.pipeline_stages import choose_layout, whole_layer_layout, workload_of
from megatron_pp.parallel.schedule.fsdp_prefetch import ReshardPolicy
from megatron_pp.parallel.schedule.pipeline_schedules import Cost, Orders, Timeline, simulate
from megatron_pp.parallel.schedule.programs import Program
from megatron_pp.plan.hardware import Hardware
from megatron_pp.plan.state_communication import StateCommunication
from megatron_pp.plan.throughput import (
    Speed,
    StageTime,
    Transfers,
    busiest_rank,
    simulate_step,
    stage_times,
    total_transfers,
)
from megatron_pp.plan.weights import inventory_of

USABLE_HOST_SHARE = 0.8
"""This share of host memory is for tensors. The rest is for processes, data, and PyTorch's rounding of pinned
buffers."""

_MOST_ACTIONS = 10_000  # longer steps are simulated in part, since all schedules but gpipe repeat themselves


class Estimate:
    """An estimate gives the speed and the memory of one layout. Each figure is computed when it is first read."""

    def __init__(
        self,
        exp: Experiment,
        ranks: int,
        hardware: Hardware,
        inventory: Inventory | None = None,
        is_rough: bool = False,
    ) -> None:
        """`exp` is resolved and has its vocabulary size. A rough estimate is quick, and ends no stage mid-layer."""
        self.exp = exp
        self.ranks = ranks
        self.hardware = hardware
        self.inventory = inventory or inventory_of(exp)
        cfg = exp.model_cfg
        parallel = cfg.parallel
        self.dp = parallel.data_parallel_size(ranks)
        self.headroom = hardware.headroom(parallel, ranks)
        self.usable_memory = min(self.headroom.usable(hardware.memory), hardware.most_tensors)
        workload = workload_of(exp, self.dp, None if hardware.is_cpu else self.usable_memory)
        outline = self.inventory.outline
        self.micro_batches = workload.micro_batches
        self._is_rough = is_rough
        if is_rough:
            self.layout = whole_layer_layout(cfg, workload, self.inventory)
        else:
            self.layout = choose_layout(cfg, workload, outline)
        # Training makes its choices by the layout's own memory model, which assumes a GPU with AdamW on any device.
        self._memory = self.layout.memory
        sublayers = self.layout.sublayers
        if hardware.is_cpu or not is_rough:
            self._memory = MemoryModel(cfg, self.inventory, workload, sublayers, self.layout.ranks, hardware.is_cpu)
        scheduled = self.layout._replace(schedules=(self.schedule,))
        self._times = stage_times(exp, outline, scheduled, hardware, self.micro_batches)
        self._transfer = self._memory.hidden_state_bytes / hardware.bandwidth(ranks) + hardware.latency
        self._state_communication = StateCommunication(cfg, ranks // parallel.pp, hardware)
        self._updates = [
            self._state_communication.update_seconds(state, self._passes_of(rank))
            for rank, state in enumerate(self._memory.state)
        ]

    def _passes_of(self, rank: int) -> StageTime:
        seconds, transfers = zip(*(self._times[stage] for stage in self.layout.stages_of(rank)), strict=True)
        return StageTime(total_cost(seconds), total_transfers(transfers))

    @property
    def least_seconds(self) -> float:
        """A cheap lower bound on the step time: no pipeline bubble, and the fastest possible reshard policy.

        That policy is the most that `choose_reshard_policy` could keep on the GPU, given unlimited memory.
        """
        parallel = self.exp.model_cfg.parallel
        policy = ReshardPolicy() if parallel.memory_limit_gb else self._memory.leanest
        at_best = [policy] * parallel.pp
        if parallel.memory_limit_gb or parallel.pp > 1:
            at_best = [policy._replace(kept=frozenset(self._memory.units_of(rank))) for rank in range(parallel.pp)]
        return self.micro_batches * busiest_rank(self.layout, self._seconds(at_best)) + max(self._updates)

    def _seconds(self, policies: list[ReshardPolicy]) -> list[Cost]:
        """Returns each stage's seconds for one micro-batch, with the FSDP communication that is not overlapped."""
        seconds = []
        for stage, (rank, time) in enumerate(zip(self.layout.ranks, self._times, strict=True)):
            waiting = self._state_communication.exposed_in_passes(self._memory, stage, policies[rank], time)
            seconds.append(total_cost([time.seconds, waiting]))
        return seconds

    def _busiest_link(self) -> float:
        """Returns the seconds for which the passes of a step occupy the busiest link of any pipeline rank."""
        ranks = self.layout.ranks
        send_seconds = self._memory.hidden_state_bytes / self.hardware.bandwidth(self.ranks)
        send = Transfers.among(self.ranks, send_seconds, self.hardware)
        of_ranks: list[list[Transfers]] = [[] for _ in self.reshard_policies]
        for stage, rank in enumerate(ranks):
            of_fsdp = self._state_communication.in_passes(self._memory, stage, self.reshard_policies[rank])
            of_ranks[rank] += [self._times[stage].transfers, *of_fsdp]
            if stage + 1 < len(ranks) and ranks[stage + 1] != rank:
                of_ranks[rank].append(send)
                if self.layout.sublayers[stage].stop > 2 * self.inventory.outline.lowest_trained_layer:
                    of_ranks[ranks[stage + 1]].append(send)  # the gradient comes back
        totals = map(total_transfers, of_ranks)
        return self.micro_batches * max(max(total.within_node, total.between_nodes) for total in totals)

    @property
    def least_memory(self) -> float:
        """A cheap lower bound on the peak memory of the first pipeline rank."""
        return self._memory.least(min(self.micro_batches, self.exp.model_cfg.parallel.pp))

    @functools.cached_property
    def _simulated_micro_batches(self) -> int:
        stages = len(self.layout.ranks)
        pp = self.exp.model_cfg.parallel.pp
        is_short = 3 * stages * self.micro_batches <= _MOST_ACTIONS and not (
            self._is_rough and self.exp.model_cfg.has_fsdp_ops
        )
        if is_short or self.schedule == "searched" or self.layout.schedules == ("gpipe",):
            return self.micro_batches
        return min(self.micro_batches, 3 * pp)

    @functools.cached_property
    def _chosen(self) -> tuple[str, Timeline]:
        return self.layout.fastest(self.micro_batches)

    @functools.cached_property
    def schedule(self) -> str:
        """The schedule that training would run. It is chosen on the whole step, since a part of one can mislead."""
        schedules = self.layout.schedules
        return self._chosen[0] if len(schedules) > 1 and len(self.layout.ranks) > 1 else schedules[0]

    @property
    def send_time(self) -> float:
        """The time of a pipeline send on this hardware, in the unit of `model_cfg.parallel.send_time`."""
        return self._transfer * self.exp.model_cfg.num_layers / sum(time.seconds.forward for time in self._times)

    @functools.cached_property
    def _orders(self) -> Orders:
        if self.schedule == "searched" or (self._simulated_micro_batches == self.micro_batches and not self._is_rough):
            return [[span.action for span in row] for row in self._chosen[1]]
        return self.layout.stock_orders(self.schedule, self._simulated_micro_batches)

    @functools.cached_property
    def _programs(self) -> list[Program]:
        """Each rank's program. As in training, its sends are placed by the layout's costs, not this hardware's."""
        return self._memory.programs(simulate(self._orders, self.layout.costs, self.layout.transfer))

    @functools.cached_property
    def reshard_policies(self) -> list[ReshardPolicy]:
        """The FSDP reshard policy that training would choose for each pipeline rank."""
        ranks = range(self.exp.model_cfg.parallel.pp)
        return [
            choose_reshard_policy(self.layout.memory, rank, functools.partial(self._program, rank)) for rank in ranks
        ]

    def _program(self, rank: int) -> Program:
        return self._programs[rank]

    @functools.cached_property
    def speed(self) -> Speed:
        seconds = self._seconds(self.reshard_policies)
        unsimulated = self.micro_batches - self._simulated_micro_batches
        link = self._busiest_link() if len(self.layout.ranks) > 1 else 0
        first_gather = functools.partial(self._state_communication.first_gather_seconds, self._memory)
        update = max(
            self._updates[rank] + first_gather(rank, policy, self._passes_of(rank))
            for rank, policy in enumerate(self.reshard_policies)
        )
        return simulate_step(self.layout, self._orders, seconds, self._transfer, unsimulated, link, update)

    @functools.cached_property
    def memory(self) -> list[RankMemory]:
        """The peak memory of each pipeline rank."""
        return [self._memory_of(rank, policy) for rank, policy in enumerate(self.reshard_policies)]

    def _memory_of(self, rank: int, policy: ReshardPolicy) -> RankMemory:
        memory = self._memory.of_rank(rank, self._programs[rank], policy)
        for_saving = self._memory.state[rank].saved if self.exp.checkpoint_cfg.background else 0
        return memory._replace(host=memory.host + for_saving)

    @property
    def peak_memory(self) -> float:
        return max(memory.total for memory in self.memory)

    @property
    def host_memory(self) -> float:
        """The bytes of host memory that the fullest node needs."""
        return max(map(self._on_a_node, self.memory))

    def _on_a_node(self, memory: RankMemory) -> float:
        """Returns the host memory of a node full of such ranks. On a CPU, all of a rank's memory is the host's."""
        of_a_rank = memory.host + memory.total if self.hardware.is_cpu else memory.host
        return min(self.ranks, self.hardware.ranks_per_node) * of_a_rank

    def fits_the_device(self, memory: RankMemory) -> bool:
        return memory.total <= min(self.usable_memory, self.layout.limit)

    def fits_the_host(self, memory: RankMemory) -> bool:
        return self._on_a_node(memory) <= USABLE_HOST_SHARE * self.hardware.host_memory

    @property
    def fits(self) -> bool:
        """Whether every rank fits in its device's memory and in its host's.

        A rough estimate stops at the first rank that does not. It also takes the leanest reshard policy, since any
        other only uses memory that is spare.
        """
        ranks = range(self.exp.model_cfg.parallel.pp)
        found = (self._memory_of(rank, self._memory.leanest) for rank in ranks) if self._is_rough else self.memory
        return all(self.fits_the_device(memory) and self.fits_the_host(memory) for memory in found)
