"""A pipeline layout, and the choice of the fastest schedule that fits its memory.

Each schedule that can run the layout's stages is simulated for its time and replayed for its peak memory. A "stock"
schedule is one with a fixed order, such as 1F1B, as opposed to the searched one. To keep planning quick, a step with
many micro-batches is judged by a sample of them.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from megatron_pp.config.parallel import V_SCHEDULES, can_run
from megatron_pp.parallel.cost_model.memory import MemoryModel
from megatron_pp.parallel.schedule.pipeline_schedules import (
    Cost,
    Orders,
    Timeline,
    duration,
    forward_orders,
    simulate,
    training_orders,
)
from megatron_pp.parallel.schedule.zero_bubble_search import Stages, searched_orders, with_early_sends
from megatron_pp.utils.garbage_collection import collector_paused

WORTHWHILE = 0.999
"""A later candidate, which needs more communication or memory, wins only if its time is below this share."""

_MOST_ACTIONS = 7000
"""The most actions in a step that is simulated only to compare candidates."""
_TRIES_TO_FIT = 4


class Layout(NamedTuple):
    """The layers, rank and cost of each pipeline stage, and the schedules that can run these stages."""

    sublayers: list[range]
    """The sublayers of each stage. Layer n has the sublayers 2n, its mixer, and 2n + 1, its MLP."""
    layers: list[range]
    """The layers of each stage. A layer that two stages share counts for the one with its MLP."""
    ranks: tuple[int, ...]
    costs: list[Cost]
    schedules: tuple[str, ...]
    transfer: float
    """The cost of a send."""
    memory: MemoryModel
    overlaps_forward_with_backward: bool
    """Whether forwards are overlapped with backwards where they can be: on a single stage and under `dualpipe_v`."""
    limit: float = math.inf
    """The bytes that any schedule may take on a rank."""
    search_limit: float = math.inf
    """The bytes that the searched schedule may take. It has a limit of its own, as it uses all that it gets."""

    @property
    def layer_counts(self) -> list[float]:
        """Returns the number of layers in each stage, in the form of `layer_split`."""
        return [len(sublayers) / 2 for sublayers in self.sublayers]

    def stages_of(self, pp_rank: int) -> list[int]:
        return [stage for stage, rank in enumerate(self.ranks) if rank == pp_rank]

    def runnable_micro_batches(self, wanted: int) -> int:
        """Returns the smallest number of micro-batches, from `wanted` up, that one of the schedules can run."""
        return next(count for count in itertools.count(wanted) if self._runnable(self.schedules, count))

    def fastest(self, micro_batches: int) -> tuple[str, Timeline]:
        """Returns the name and timeline of the fastest schedule that fits, or else of the one with the lowest peak."""
        with collector_paused():
            best, stock = self._choose(micro_batches)
            if (sample := self.sample_of(micro_batches)) < micro_batches:
                if best.name == "searched":  # the whole step must be no slower than under the best stock order
                    rivals = [self._stock(stock.name, micro_batches)] if stock else []
                    best = _best([*rivals, self._searched(micro_batches, sample)])
                else:
                    best = self._stock(best.name, micro_batches)
            name = "searched" if self.schedules == ("searched",) else best.name
            return name, best.timeline

    def timeline(self, micro_batches: int, train: bool) -> Timeline:
        """Returns the timeline that the runner follows in a pass, with backwards if `train` is set."""
        if not train:
            return simulate(forward_orders(self.ranks, micro_batches), self.costs)
        return self.fastest(micro_batches)[1]

    def sampled(self, micro_batches: int) -> "SimulatedSchedule":
        """Returns the schedule that `fastest` would choose, simulated over `sample_of(micro_batches)` micro-batches."""
        return self._choose(micro_batches)[0]

    def sample_of(self, micro_batches: int) -> int:
        """Returns how many of a step's micro-batches are enough to judge a schedule by.

        Each further one adds the busiest rank's load to the step's time.
        """
        if self.schedules == ("gpipe",):  # its memory grows with every micro-batch
            return micro_batches
        pp = max(self.ranks) + 1
        # With FSDP ops every layer is replayed, which is slow, so the sample is the smallest.
        affordable = 0 if self.memory.cfg.has_fsdp_ops else _MOST_ACTIONS
        return min(micro_batches, pp * max(4, affordable // (3 * len(self.ranks) * pp)))

    def least_duration(self, micro_batches: int) -> float:
        """Returns a lower bound on a step's time: a rank waits for its first input, and then does all its work."""
        waits = list(itertools.accumulate((cost.forward + self.transfer for cost in self.costs), initial=0.0))
        return max(waits[rank] + micro_batches * load for rank, load in enumerate(self.loads()))

    def loads(self) -> list[float]:
        """Returns the time that one micro-batch costs each rank."""
        return [sum(sum(self.costs[stage]) for stage in self.stages_of(rank)) for rank in range(max(self.ranks) + 1)]

    def stock_orders(self, name: str, micro_batches: int) -> Orders:
        """Returns each rank's actions under the named stock schedule."""
        can_overlap = len(self.ranks) == 1 or (name == "dualpipe_v" and name in self.schedules)
        return training_orders(name, self.ranks, micro_batches, self.overlaps_forward_with_backward and can_overlap)

    def _runnable(self, schedules: Sequence[str], micro_batches: int) -> list[str]:
        return [name for name in schedules if can_run(name, max(self.ranks) + 1, micro_batches)]

    def _choose(self, micro_batches: int) -> tuple["SimulatedSchedule", "SimulatedSchedule | None"]:
        """Returns the best schedule and the best stock one, both simulated over a sample."""
        sample, pp = self.sample_of(micro_batches), max(self.ranks) + 1
        names = [name for name in self.schedules if name != "searched"] or stock_schedules(self.ranks)
        stock = [self._stock(name, sample) for name in self._runnable(names, micro_batches)]
        searched = [self._searched(sample, sample)] if "searched" in self.schedules and pp > 1 else []
        return _best(stock + searched), _best(stock) if stock else None

    def _stock(self, name: str, micro_batches: int) -> "SimulatedSchedule":
        """Returns a stock schedule. 1F1B gets early sends if they save time and cost no memory."""
        orders = self.stock_orders(name, micro_batches)
        limit = self.search_limit if self.schedules == ("searched",) else self.limit
        if name != "1f1b" or len(self.ranks) == 1:
            return SimulatedSchedule(name, orders, self, limit)
        sample = training_orders(name, self.ranks, min(micro_batches, 3 * len(self.ranks)))
        plain, early = (SimulatedSchedule(name, each, self, limit) for each in (sample, with_early_sends(sample)))
        gains = early.peak_memory <= plain.peak_memory and early.duration < plain.duration * WORTHWHILE
        return SimulatedSchedule(name, with_early_sends(orders) if gains else orders, self, limit)

    def _searched(self, micro_batches: int, sample: int) -> "SimulatedSchedule":
        """Returns the searched schedule.

        The search does not count the hidden states that wait between stages. So if its result exceeds the limit, it is
        repeated with less room.
        """
        limit = self.search_limit
        room = self.memory.room(limit)
        for _ in range(_TRIES_TO_FIT):
            stages = Stages(self.ranks, tuple(self.costs), self.transfer, self.memory.footprints(), room)
            simulated = SimulatedSchedule("searched", searched_orders(stages, micro_batches, sample), self, limit)
            if simulated.fits:
                break
            room = tuple(
                own - (peak - limit + self.memory.hidden_state_bytes) if peak > limit else own
                for own, peak in zip(room, simulated.peaks, strict=True)
            )
        return simulated


class SimulatedSchedule:
    """One schedule on one layout. Its timeline and its peak memory are computed when they are first asked for."""

    def __init__(self, name: str, orders: Orders, layout: Layout, limit: float) -> None:
        self.name = name
        self._orders = orders
        self._layout = layout
        self._limit = limit

    @functools.cached_property
    def timeline(self) -> Timeline:
        return simulate(self._orders, self._layout.costs, self._layout.transfer)

    @functools.cached_property
    def peaks(self) -> list[float]:
        """Returns the peak bytes of each pipeline rank."""
        return [rank.total for rank in self._layout.memory.replay(self.timeline)]

    @property
    def duration(self) -> float:
        return duration(self.timeline)

    @property
    def peak_memory(self) -> float:
        return max(self.peaks)

    @property
    def fits(self) -> bool:
        return self._limit == math.inf or self.peak_memory <= self._limit


def stock_schedules(ranks: tuple[int, ...]) -> Sequence[str]:
    """Returns the schedules with a fixed order that can run stages on these ranks."""
    if len(ranks) == max(ranks) + 1:
        return "1f1b", "zero_bubble"
    return V_SCHEDULES if ranks[-1] == 0 else ("interleaved", "zero_bubble")


def _best(options: list[SimulatedSchedule]) -> SimulatedSchedule:
    """Returns the fastest option that fits, or else the one with the lowest peak.

    Near ties go to the earlier option.
    """
    if len(options) == 1:
        return options[0]
    left = list(options)
    while left:
        least = min(each.duration for each in left)
        best = next(each for each in left if each.duration * WORTHWHILE <= least)
        if best.fits:
            return best
        left.remove(best)
    return min(options, key=lambda each: each.peak_memory)
