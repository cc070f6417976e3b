"""One layout of one experiment on some hardware."""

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
from megatron_pp.plan.throughput import Speed, busiest_rank, play, stage_seconds
from megatron_pp.plan.weights import inventory_of

USABLE_HOST_SHARE = 0.8
"""The rest goes to the processes, to data, and to pinned buffers that PyTorch rounds up."""

_MOST_ACTIONS = 10_000  # longer steps are played in part; all schedules but gpipe repeat themselves


class Estimate:
    def __init__(
        self,
        exp: Experiment,
        ranks: int,
        hardware: Hardware,
        inventory: Inventory | None = None,
        is_rough: bool = False,
    ) -> None:
        """`exp` is resolved, with its vocabulary size set. A rough estimate is quick, and cuts no layer in half."""
        self.exp, self.ranks, self.hardware, self.inventory = exp, ranks, hardware, inventory or inventory_of(exp)
        cfg, parallel = exp.model_cfg, exp.model_cfg.parallel
        self.dp = parallel.data_parallel_size(ranks)
        self.headroom = hardware.headroom(parallel, ranks)
        self.usable_memory = min(self.headroom.usable(hardware.memory), hardware.most_tensors)
        workload = workload_of(exp, self.dp, None if hardware.is_cpu else self.usable_memory)
        outline = self.inventory.outline
        self.micro_batches, self._is_rough = workload.micro_batches, is_rough
        if is_rough:
            self.layout = whole_layer_layout(cfg, workload, self.inventory)
        else:
            self.layout = choose_layout(cfg, workload, outline)
        # Training makes its choices by the layout's own model, which is of a card with AdamW on any device.
        self._memory, sublayers = self.layout.memory, self.layout.sublayers
        if hardware.is_cpu or not is_rough:
            self._memory = MemoryModel(cfg, self.inventory, workload, sublayers, self.layout.ranks, hardware.is_cpu)
        scheduled = self.layout._replace(schedules=(self.schedule,))
        self._computing = stage_seconds(exp, outline, scheduled, hardware, self.micro_batches)
        self._transfer = self._memory.stream / hardware.bandwidth(ranks) + hardware.latency
        self._traffic = StateCommunication(cfg, ranks // parallel.pp, hardware)
        self._update = max(
            self._traffic.update_seconds(state, total_cost(self._computing[n] for n in self.layout.stages_of(rank)))
            for rank, state in enumerate(self._memory.state)
        )

    @property
    def least_seconds(self) -> float:
        """A cheap bound on the step."""
        parallel, memory = self.exp.model_cfg.parallel, self._memory
        at_best = [ReshardPolicy() if parallel.memory_limit_gb else memory.leanest] * parallel.pp
        if parallel.memory_limit_gb or parallel.pp > 1:
            at_best = [each._replace(kept=frozenset(memory.units_of(rank))) for rank, each in enumerate(at_best)]
        return self.micro_batches * busiest_rank(self.layout, self._seconds(at_best)) + self._update

    def _seconds(self, holdings: list[ReshardPolicy]) -> list[Cost]:
        """Of each stage, for one micro-batch."""
        return [
            total_cost([own, self._traffic.exposed_in_passes(self._memory, stage, holdings[rank], own)])
            for stage, (rank, own) in enumerate(zip(self.layout.ranks, self._computing, strict=True))
        ]

    @property
    def least_memory(self) -> float:
        """A cheap bound on the first rank."""
        return self._memory.least(min(self.micro_batches, self.exp.model_cfg.parallel.pp))

    @functools.cached_property
    def _played(self) -> int:
        stages, pp = len(self.layout.ranks), self.exp.model_cfg.parallel.pp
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
        """The one that training would run, which a part of the step does not tell."""
        schedules = self.layout.schedules
        return self._chosen[0] if len(schedules) > 1 and len(self.layout.ranks) > 1 else schedules[0]

    @property
    def send_time(self) -> float:
        """On this hardware, in the unit of `model_cfg.parallel.send_time`."""
        return self._transfer * self.exp.model_cfg.num_layers / sum(stage.forward for stage in self._computing)

    @functools.cached_property
    def _orders(self) -> Orders:
        if self.schedule == "searched" or (self._played == self.micro_batches and not self._is_rough):
            return [[span.action for span in row] for row in self._chosen[1]]
        return self.layout.stock_orders(self.schedule, self._played)

    @functools.cached_property
    def _programs(self) -> list[Program]:
        """The runner places its sends by the layout's costs, and not by this hardware's seconds."""
        return self._memory.programs(simulate(self._orders, self.layout.costs, self.layout.transfer))

    @functools.cached_property
    def holdings(self) -> list[ReshardPolicy]:
        ranks = range(self.exp.model_cfg.parallel.pp)
        return [
            choose_reshard_policy(self.layout.memory, rank, functools.partial(self._program, rank)) for rank in ranks
        ]

    def _program(self, rank: int) -> Program:
        return self._programs[rank]

    @functools.cached_property
    def speed(self) -> Speed:
        seconds = self._seconds(self.holdings)
        return play(self.layout, self._orders, seconds, self._transfer, self.micro_batches - self._played, self._update)

    @functools.cached_property
    def memory(self) -> list[RankMemory]:
        """For each pipeline rank."""
        return [self._memory_of(rank, holding) for rank, holding in enumerate(self.holdings)]

    def _memory_of(self, rank: int, holding: ReshardPolicy) -> RankMemory:
        memory = self._memory.of_rank(rank, self._programs[rank], holding)
        for_saving = self._memory.state[rank].saved * self.exp.checkpoint_cfg.background
        return memory._replace(host=memory.host + for_saving)

    @property
    def peak_memory(self) -> float:
        return max(memory.total for memory in self.memory)

    @property
    def host_memory(self) -> float:
        """Of the fullest node."""
        return max(map(self._on_a_node, self.memory))

    def _on_a_node(self, memory: RankMemory) -> float:
        """A CPU's ranks have no other memory than the host's."""
        return min(self.ranks, self.hardware.ranks_per_node) * (memory.host + memory.total * self.hardware.is_cpu)

    def fits_the_device(self, memory: RankMemory) -> bool:
        return memory.total <= min(self.usable_memory, self.layout.limit)

    def fits_the_host(self, memory: RankMemory) -> bool:
        return self._on_a_node(memory) <= USABLE_HOST_SHARE * self.hardware.host_memory

    @property
    def fits(self) -> bool:
        """A rough estimate stops at the first rank that does not, and skips what ranks keep, since they fit that in."""
        ranks = range(self.exp.model_cfg.parallel.pp)
        found = (self._memory_of(rank, self._memory.leanest) for rank in ranks) if self._is_rough else self.memory
        return all(self.fits_the_device(memory) and self.fits_the_host(memory) for memory in found)
