"""A model's stages on their ranks, and the fastest order of work that fits their memory."""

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

WORTHWHILE = 0.999  # a later candidate, with more traffic or memory, must be faster by this much

_MOST_ACTIONS = 7000  # of a step that is played only to compare choices
_TRIES_TO_FIT = 4


class Layout(NamedTuple):
    """For each stage, its layers, rank and cost; and the schedules that can run such stages."""

    sublayers: list[range]
    """Layer n has the halves 2n, its mixer, and 2n + 1, its MLP."""
    layers: list[range]
    """The same in whole layers. One that is cut counts for the stage with its MLP."""
    ranks: tuple[int, ...]
    costs: list[Cost]
    schedules: tuple[str, ...]
    transfer: float
    """The cost of a send."""
    memory: MemoryModel
    overlaps_forward_with_backward: bool
    """Whether the runner pairs forwards with backwards, which it can on a single stage and under `dualpipe_v`."""
    limit: float = math.inf
    """The bytes that any schedule may take on a rank."""
    search_limit: float = math.inf
    """Those that a searched order may take. It would use all that it gets."""

    @property
    def layer_counts(self) -> list[float]:
        """As `layer_split` gives them."""
        return [len(sublayers) / 2 for sublayers in self.sublayers]

    def stages_of(self, pp_rank: int) -> list[int]:
        return [stage for stage, rank in enumerate(self.ranks) if rank == pp_rank]

    def runnable_micro_batches(self, wanted: int) -> int:
        return next(count for count in itertools.count(wanted) if self._able(self.schedules, count))

    def fastest(self, micro_batches: int) -> tuple[str, Timeline]:
        """The name and timeline of the fastest schedule that fits the limit, or else of the one that needs least."""
        with collector_paused():
            best, stock = self._choose(micro_batches)
            if (sample := self.sample_of(micro_batches)) < micro_batches:
                if best.name == "searched":  # the whole step must be no slower than under the best stock order
                    rivals = [self._stock(stock.name, micro_batches)] if stock else []
                    best = _best([*rivals, self._searched(micro_batches, sample)])
                else:
                    best = self._stock(best.name, micro_batches)
            return "searched" if self.schedules == ("searched",) else best.name, best.timeline

    def timeline(self, micro_batches: int, train: bool) -> Timeline:
        """Of the pass that the runner performs."""
        if not train:
            return simulate(forward_orders(self.ranks, micro_batches), self.costs)
        return self.fastest(micro_batches)[1]

    def sampled(self, micro_batches: int) -> "Played":
        """What `fastest` chooses, over `sample_of` these micro-batches."""
        return self._choose(micro_batches)[0]

    def sample_of(self, micro_batches: int) -> int:
        """As many micro-batches as show how a step of these goes. Those beyond each add the busiest rank's load."""
        if self.schedules == ("gpipe",):  # its memory grows with each
            return micro_batches
        pp = max(self.ranks) + 1
        affordable = 0 if self.memory.cfg.has_fsdp_ops else _MOST_ACTIONS  # with moves, each layer is replayed
        return min(micro_batches, pp * max(4, affordable // (3 * len(self.ranks) * pp)))

    def least_duration(self, micro_batches: int) -> float:
        """No order beats it: a rank waits for the first forward to reach it, and then has all its work to do."""
        waits = list(itertools.accumulate((cost.forward + self.transfer for cost in self.costs), initial=0.0))
        return max(waits[rank] + micro_batches * load for rank, load in enumerate(self.loads()))

    def loads(self) -> list[float]:
        """What a micro-batch costs each rank."""
        return [sum(sum(self.costs[stage]) for stage in self.stages_of(rank)) for rank in range(max(self.ranks) + 1)]

    def stock_orders(self, name: str, micro_batches: int) -> Orders:
        can_pair = len(self.ranks) == 1 or (name == "dualpipe_v" and name in self.schedules)
        return training_orders(name, self.ranks, micro_batches, self.overlaps_forward_with_backward and can_pair)

    def _able(self, schedules: Sequence[str], micro_batches: int) -> list[str]:
        return [name for name in schedules if can_run(name, max(self.ranks) + 1, micro_batches)]

    def _choose(self, micro_batches: int) -> tuple["Played", "Played | None"]:
        """The best schedule and the best stock one, both over a sample."""
        sample, pp = self.sample_of(micro_batches), max(self.ranks) + 1
        names = [name for name in self.schedules if name != "searched"] or stock_schedules(self.ranks)
        stock = [self._stock(name, sample) for name in self._able(names, micro_batches)]
        searched = [self._searched(sample, sample)] if "searched" in self.schedules and pp > 1 else []
        return _best(stock + searched), _best(stock) if stock else None

    def _stock(self, name: str, micro_batches: int) -> "Played":
        orders = self.stock_orders(name, micro_batches)
        limit = self.search_limit if self.schedules == ("searched",) else self.limit
        if name != "1f1b" or len(self.ranks) == 1:
            return Played(name, orders, self, limit)
        sample = training_orders(name, self.ranks, min(micro_batches, 3 * len(self.ranks)))
        plain, early = (Played(name, each, self, limit) for each in (sample, with_early_sends(sample)))
        gains = early.peak_memory <= plain.peak_memory and early.duration < plain.duration * WORTHWHILE
        return Played(name, with_early_sends(orders) if gains else orders, self, limit)

    def _searched(self, micro_batches: int, sample: int) -> "Played":
        """The search does not count the streams that wait between stages, so it gets less room until they fit too."""
        limit, room = self.search_limit, self.memory.room(self.search_limit)
        for _ in range(_TRIES_TO_FIT):
            stages = Stages(self.ranks, tuple(self.costs), self.transfer, self.memory.footprints(), room)
            played = Played("searched", searched_orders(stages, micro_batches, sample), self, limit)
            if played.fits:
                break
            excess = (peak - limit for peak in played.peaks)
            room = tuple(own - (over > 0) * (over + self.memory.stream) for own, over in zip(room, excess, strict=True))
        return played


class Played:
    """One order of work on a layout. What follows from it is computed when it is asked for."""

    def __init__(self, name: str, orders: Orders, layout: Layout, limit: float) -> None:
        self.name, self._orders, self._layout, self._limit = name, orders, layout, limit

    @functools.cached_property
    def timeline(self) -> Timeline:
        return simulate(self._orders, self._layout.costs, self._layout.transfer)

    @functools.cached_property
    def peaks(self) -> list[float]:
        """The bytes of each rank."""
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
    """Those with a fixed order that can run stages on these ranks."""
    if len(ranks) == max(ranks) + 1:
        return "1f1b", "zero_bubble"
    return V_SCHEDULES if ranks[-1] == 0 else ("interleaved", "zero_bubble")


def _best(options: list[Played]) -> Played:
    """The fastest that fits, or else the smallest."""
    left = list(options)
    while left and len(options) > 1:
        least = min(each.duration for each in left)
        best = next(each for each in left if each.duration * WORTHWHILE <= least)
        if best.fits:
            return best
        left.remove(best)
    return options[0] if len(options) == 1 else min(options, key=lambda each: each.peak_memory)
