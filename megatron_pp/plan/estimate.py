"""One layout of one experiment on some hardware."""

import functools

from megatron_pp.experiment.experiment import Experiment
from megatron_pp.parallel.costs import total_cost
from megatron_pp.parallel.inventory import Inventory
from megatron_pp.parallel.memory import MemoryModel, RankMemory
from megatron_pp.parallel.schedules import Cost, Timeline, duration, idle_share, simulate
from megatron_pp.parallel.stage_split import choose_layout, whole_layer_layout, workload_of
from megatron_pp.plan.hardware import Hardware
from megatron_pp.plan.speed import Speed, busiest_rank, play, stage_seconds, update_seconds
from megatron_pp.plan.weights import inventory_of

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
        parallel = exp.model_cfg.parallel
        self.dp = parallel.data_parallel_size(ranks)
        is_cpu = hardware.name == "CPU"
        workload = workload_of(exp, self.dp, None if is_cpu else hardware.usable_memory)
        outline = self.inventory.outline
        self.micro_batches, self._is_rough = workload.micro_batches, is_rough
        if is_rough:
            self.layout = whole_layer_layout(exp.model_cfg, workload, self.inventory)
        else:
            self.layout = choose_layout(exp.model_cfg, workload, outline)
        halves = self.layout.halves
        self._memory = MemoryModel(exp.model_cfg, self.inventory, workload, halves, self.layout.ranks, is_cpu)
        scheduled = self.layout._replace(schedules=(self.schedule,))
        self._seconds = stage_seconds(exp, outline, scheduled, hardware, self.micro_batches)
        self._transfer = self._memory.stream / hardware.bandwidth(ranks)
        self._update = max(
            update_seconds(exp, held, ranks // parallel.pp, hardware, self._passes_of(rank))
            for rank, held in enumerate(self._memory.weights)
        )

    def _passes_of(self, rank: int) -> Cost:
        return total_cost(self._seconds[stage] for stage in self.layout.stages_of(rank))

    @property
    def least_seconds(self) -> float:
        """A cheap bound on the step."""
        return self.micro_batches * busiest_rank(self.layout, self._seconds) + self._update

    @property
    def least_memory(self) -> float:
        """A cheap bound on the first rank."""
        return self._memory.least(min(self.micro_batches, self.exp.model_cfg.parallel.pp))

    @functools.cached_property
    def _played(self) -> int:
        stages, pp = len(self.layout.ranks), self.exp.model_cfg.parallel.pp
        if self.layout.schedules == ("gpipe",) or 3 * stages * self.micro_batches <= _MOST_ACTIONS:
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
        return self._transfer * self.exp.model_cfg.num_layers / sum(stage.forward for stage in self._seconds)

    @functools.cached_property
    def speed(self) -> Speed:
        transfer = self._transfer
        if self.schedule == "searched" or (self._played == self.micro_batches and not self._is_rough):
            timeline = simulate([[span.action for span in row] for row in self._chosen[1]], self._seconds, transfer)
            return Speed(timeline, duration(timeline), idle_share(timeline), self._update)
        return play(self.layout, self.schedule, self._seconds, transfer, self._played, self.micro_batches, self._update)

    @functools.cached_property
    def memory(self) -> list[RankMemory]:
        """The runner places its sends by the layout's costs, and not by this hardware's seconds."""
        orders = [[span.action for span in row] for row in self.speed.timeline]
        return self._memory.replay(simulate(orders, self.layout.costs, self.layout.transfer))

    @property
    def peak_memory(self) -> float:
        return max(map(sum, self.memory))

    @property
    def fits(self) -> bool:
        return self.peak_memory <= min(self.hardware.usable_memory, self.layout.limit)
