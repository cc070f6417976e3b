"""One layout of one experiment on some hardware."""

import functools

from megatron_pp.experiment.experiment import Experiment
from megatron_pp.parallel.programs import rank_programs
from megatron_pp.parallel.stage_split import choose_layout, workload_of
from megatron_pp.plan.hardware import Hardware
from megatron_pp.plan.memory import MemoryModel, RankMemory
from megatron_pp.plan.speed import Speed, busiest_rank, play, stage_seconds, update_seconds
from megatron_pp.plan.weights import Inventory

_MOST_ACTIONS = 10_000  # longer steps are played in part; all schedules but gpipe repeat themselves


class Estimate:
    def __init__(self, exp: Experiment, ranks: int, hardware: Hardware, inventory: Inventory | None = None) -> None:
        """`exp` is resolved, with its vocabulary size set."""
        self.exp, self.ranks, self.hardware, self.inventory = exp, ranks, hardware, inventory or Inventory(exp)
        parallel = exp.model_cfg.parallel
        self.dp = parallel.data_parallel_size(ranks)
        workload = workload_of(exp, self.dp)
        outline = self.inventory.outline
        self.micro_batches, self.layout = workload.micro_batches, choose_layout(exp.model_cfg, workload, outline)
        self._weights = [self.inventory.of_rank(self.layout, rank, parallel.tp) for rank in range(parallel.pp)]
        self._memory = MemoryModel(exp, outline, self.layout, ranks // parallel.pp, is_cpu=hardware.name == "CPU")
        self._seconds = stage_seconds(exp, outline, self.layout, hardware)
        self._update = max(update_seconds(exp, held, ranks // parallel.pp, hardware) for held in self._weights)

    @property
    def least_seconds(self) -> float:
        """A cheap bound on the step."""
        return self.micro_batches * busiest_rank(self.layout, self._seconds) + self._update

    @property
    def least_memory(self) -> float:
        """A cheap bound on the first rank."""
        return self._memory.least(self._weights[0], self.micro_batches)

    @functools.cached_property
    def _played(self) -> int:
        stages, pp = len(self.layout.ranks), self.exp.model_cfg.parallel.pp
        if self.layout.schedules == ("gpipe",) or 3 * stages * self.micro_batches <= _MOST_ACTIONS:
            return self.micro_batches
        return min(self.micro_batches, 3 * pp)

    @functools.cached_property
    def schedule(self) -> str:
        """The one that training would run, which a part of the step does not tell."""
        schedules = self.layout.schedules
        return self.layout.fastest(self.micro_batches)[0] if len(schedules) > 1 else schedules[0]

    @functools.cached_property
    def speed(self) -> Speed:
        transfer = self._memory.stream / self.hardware.bandwidth(self.ranks)
        return play(self.layout, self.schedule, self._seconds, transfer, self._played, self.micro_batches, self._update)

    @functools.cached_property
    def memory(self) -> list[RankMemory]:
        programs = rank_programs(self.speed.timeline, self.layout.ranks)
        return [self._memory.of_rank(rank, held, programs[rank]) for rank, held in enumerate(self._weights)]

    @property
    def peak_memory(self) -> float:
        return max(map(sum, self.memory))

    @property
    def fits(self) -> bool:
        return self.peak_memory <= self.hardware.usable_memory
