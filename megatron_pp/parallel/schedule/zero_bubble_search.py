"""Builds each rank's order of work from what its stages cost, the time of a send, and the memory that it has.

A step is played in time, and whenever a rank is free it takes the most urgent action whose input has arrived and whose
tensors fit. Weight gradients fill the gaps. A few rules of urgency are tried, and the best is kept.
"""

import functools
import heapq
import itertools
import math
import operator
from typing import Literal, NamedTuple

from megatron_pp.parallel.schedule.pipeline_schedules import Action, Cost, Orders

_IN_FLIGHT = (1, 1.5, 2, 2.5, 3)  # 1F1B has 1, and PyTorch's zero-bubble V has 2
_SEND, _WAKE_UP = range(2)  # at one time, sends come first
_SPLIT: tuple[Literal["I", "W", "B"], ...] = ("I", "W")
_WHOLE: tuple[Literal["I", "W", "B"], ...] = ("B",)


class Footprint(NamedTuple):
    """The bytes of one stage for one micro-batch."""

    kept: float
    """From the forward until the backward."""
    pairs: float
    """From an input gradient until the weight gradient that was put off."""
    whole_backward: float
    """On top of `kept`, while a whole backward runs."""
    split_backward: float
    """On top of `kept`, while an input gradient runs."""


class Stages(NamedTuple):
    ranks: tuple[int, ...]
    costs: tuple[Cost, ...]
    transfer: float
    footprints: tuple[Footprint, ...]
    room: tuple[float, ...]
    """For each rank, the bytes that its footprints may add up to."""


class _Rule(NamedTuple):
    in_flight: float
    """The micro-batches that the first stage may have under way, for each rank. Later stages get fewer."""
    patience: float = 0.0
    """A rank idles, and starts no weight gradient, if an input will arrive within this share of that one's time."""


def searched_orders(stages: Stages, micro_batches: int, sample: int) -> Orders:
    """By the rule that is best for `sample` micro-batches. Each stage takes its own in order, in every kind of action.

    A rank with too little room still runs one micro-batch at a time, so the result may not fit; it always finishes.
    """
    best = _best_step(stages, sample)
    return best.orders if sample == micro_batches else _Step(stages, micro_batches, best.rule).orders


def with_early_sends(orders: Orders) -> Orders:
    """After its last forward, a rank sends each input gradient on before it makes that backward's weight gradients."""
    hurried = []
    for order in orders:
        drain = max(place for place, action in enumerate(order) if action.kind == "F") + 1
        sublayers = (
            action._replace(kind=kind) for action in order[drain:] for kind in (_SPLIT if action.stage else _WHOLE)
        )
        hurried.append([*order[:drain], *sublayers])
    return hurried


@functools.lru_cache(maxsize=8)
def _best_step(stages: Stages, micro_batches: int) -> "_Step":
    """Of equals the first is kept, which holds the least."""
    by_duration = operator.attrgetter("duration")
    eager = min((_Step(stages, micro_batches, _Rule(in_flight)) for in_flight in _IN_FLIGHT), key=by_duration)
    return min(eager, _Step(stages, micro_batches, eager.rule._replace(patience=0.5)), key=by_duration)


class _Step:
    def __init__(self, stages: Stages, count: int, rule: _Rule) -> None:
        self._stages, self._count, self.rule = stages, count, rule
        ranks, pp = stages.ranks, len(stages.room)
        self._own = [[stage for stage, rank in enumerate(ranks) if rank == each] for each in range(pp)]
        # A stage's lead is how far its forwards run ahead of its backwards. It follows the round trip between the two.
        legs = [cost.forward + cost.input_gradient + 2 * stages.transfer for cost in stages.costs]
        trips = list(itertools.accumulate(reversed(legs)))[::-1]
        self._lead = [rule.in_flight * pp * trip / (trips[0] or 1) for trip in trips]
        self._most = [max(1, math.ceil(lead - 1e-9)) for lead in self._lead]
        self._forwards, self._backwards, self._weights = ([0] * len(ranks) for _ in range(3))
        """How many of each a stage has begun."""
        self._inputs: list[list[float]] = [[0.0] * count if stage == 0 else [] for stage in range(len(ranks))]
        self._gradients: list[list[float]] = [[] for _ in ranks]
        """When each stage's inputs and output gradients arrive, as far as is known."""
        self._events: list[tuple[float, int, int, bool]] = [(0.0, _WAKE_UP, ranks[0], False)]
        """A time; then a send, its receiving stage and whether it goes forward; or a wake-up and its rank."""
        self.orders, self.duration = self._play()

    def _play(self) -> tuple[Orders, float]:
        orders: list[list[Action]] = [[] for _ in self._own]
        free_at = [0.0] * len(orders)
        while self._events:
            now, event, target, is_forward = heapq.heappop(self._events)
            if event == _SEND:  # a rank posts its receive between two actions, and only then the transfer starts
                rank = self._stages.ranks[target]
                arrival = max(now, free_at[rank]) + self._stages.transfer
                (self._inputs if is_forward else self._gradients)[target].append(arrival)
                heapq.heappush(self._events, (arrival, _WAKE_UP, rank, False))
            elif now >= free_at[target] and (action := self._choose(target, now)):
                orders[target].append(action)
                free_at[target] = self._begin(action, now)
                heapq.heappush(self._events, (free_at[target], _WAKE_UP, target, False))
        assert self._weights == [self._count] * len(self._weights), "the search waits for itself"
        return orders, max(free_at)

    def _choose(self, rank: int, now: float) -> Action | None:
        own, footprints = self._own[rank], self._stages.footprints
        forwards, backwards, weights = self._forwards, self._backwards, self._weights
        ready, next_arrival, free, put_off = [], math.inf, self._stages.room[rank], None
        for stage in own:
            forward, backward = forwards[stage], backwards[stage]
            free -= (forward - backward) * footprints[stage].kept + (backward - weights[stage]) * footprints[
                stage
            ].pairs
            if weights[stage] < backward:  # the last stage's first, whose gradients are the first to be reduced
                put_off = stage
            if forward < len(self._inputs[stage]) and forward - backward < self._most[stage]:
                if (arrival := self._inputs[stage][forward]) <= now:
                    ready.append((forward - self._lead[stage] / 2, stage, True))
                next_arrival = min(next_arrival, arrival if arrival > now else math.inf)
            if backward < len(self._gradients[stage]):
                if (arrival := self._gradients[stage][backward]) <= now:
                    ready.append((backward + self._lead[stage] / 2, stage, False))
                next_arrival = min(next_arrival, arrival if arrival > now else math.inf)
        weight_gradient = None if put_off is None else Action("W", put_off, weights[put_off])

        for _, stage, is_forward in sorted(ready):  # by when each is due if every round trip takes its lead
            if not is_forward:
                return self._backward(stage, free) or weight_gradient
            if self._needed_for_forward(stage, own) <= free:
                return Action("F", stage, forwards[stage])
            if weight_gradient:  # it frees memory
                return weight_gradient
            if forwards[stage] == backwards[stage]:  # even without room, one micro-batch must pass
                return Action("F", stage, forwards[stage])
        if put_off is not None and next_arrival - now < self.rule.patience * self._stages.costs[put_off].of("W"):
            return None
        return weight_gradient

    def _needed_for_forward(self, stage: int, own: list[int]) -> float:
        """Room stays for a micro-batch to pass the rank's later stages and come back, or all could wait for ever."""
        footprints = self._stages.footprints
        empty = (later for later in own if later > stage and self._forwards[later] == self._backwards[later])
        to_come = sum(footprints[later].kept for later in empty)
        return footprints[stage].kept + to_come + max(footprints[each].whole_backward for each in own)

    def _backward(self, stage: int, free: float) -> Action | None:
        """None if weight gradients must make room first."""
        footprint, index = self._stages.footprints[stage], self._backwards[stage]
        # Nobody waits for the first stage's input gradient, and weight gradients are cheapest while in cache.
        gains_from_split = stage > 0 and self._stages.costs[stage].weight_gradient > 0
        if gains_from_split and footprint.split_backward <= free:
            return Action("I", stage, index)
        has_put_off = any(self._weights[each] < self._backwards[each] for each in self._own[self._stages.ranks[stage]])
        if has_put_off and (gains_from_split or footprint.whole_backward > free):
            return None
        return Action("B", stage, index)

    def _begin(self, action: Action, now: float) -> float:
        """Returns when it ends."""
        kind, stage, _ = action
        ranks, end = self._stages.ranks, now + self._stages.costs[stage].of(kind)
        self._forwards[stage] += kind == "F"
        self._backwards[stage] += kind in "IB"
        self._weights[stage] += kind in "WB"
        if kind == "F" and stage == len(ranks) - 1:
            self._gradients[stage].append(end)
        elif kind != "W" and (to_stage := stage + (1 if kind == "F" else -1)) >= 0:
            if ranks[to_stage] == ranks[stage]:
                (self._inputs if kind == "F" else self._gradients)[to_stage].append(end)
            else:
                heapq.heappush(self._events, (end, _SEND, to_stage, kind == "F"))
        return end
