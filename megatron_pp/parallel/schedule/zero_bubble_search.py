"""Searches for a zero-bubble pipeline schedule that suits the stages' costs, the time of a send, and the free memory.

The standard schedules assume equal stages, free sends and a fixed amount of memory. This one, `schedule=searched`, is
built by greedy list scheduling in an event-driven simulation of one step:

1. Backwards are split into an input gradient (I), which another rank waits for, and a weight gradient (W), which no
   rank waits for and which can be deferred for as long as its operands fit in memory.
2. Each stage gets a lead: the number of micro-batches by which its forwards may run ahead of its backwards. The lead is
   proportional to the time that a micro-batch takes from that stage to the loss and back.
3. Whenever a rank is free, it starts the most urgent forward or input gradient whose input has arrived and whose
   tensors fit. If there is none, a deferred weight gradient fills the bubble.

The simulation runs with five sizes of the lead, and then once more with the best of them and a rule that lets a rank
idle briefly for an input that is about to arrive. The shortest step wins.

parallel/partition/layout.py calls the search, and compares its result with the standard schedules for `schedule=auto`.
"""

import functools
import heapq
import itertools
import math
import operator
from typing import NamedTuple

from megatron_pp.parallel.schedule.pipeline_schedules import Action, Cost, Orders

_IN_FLIGHT = (1, 1.5, 2, 2.5, 3)
"""The values of `_Rule.in_flight` that are tried. 1F1B has 1, and PyTorch's ZB-V has 2."""
_SEND, _WAKE_UP = range(2)  # of two events at the same time, a send comes first


class Footprint(NamedTuple):
    """The bytes that one micro-batch takes in one stage."""

    kept: float
    """The activations that are kept from the forward until the backward."""
    deferred: float
    """The operands that are kept from an input gradient until its deferred weight gradient."""
    full_backward: float
    """The temporary bytes of a full backward, on top of `kept`."""
    split_backward: float
    """The temporary bytes of an input gradient, on top of `kept`."""


class Stages(NamedTuple):
    """The input of the search: each stage's rank, cost and footprint, the time of a send, and the free memory."""

    ranks: tuple[int, ...]
    costs: tuple[Cost, ...]
    transfer: float
    footprints: tuple[Footprint, ...]
    room: tuple[float, ...]
    """The bytes that the footprints may add up to on each rank."""


class _Rule(NamedTuple):
    """The settings of one simulation."""

    in_flight: float
    """The micro-batches that the first stage may have in flight, per pipeline rank. Later stages get fewer."""
    patience: float = 0.0
    """A rank idles instead of starting a weight gradient if an input will arrive within this share of its time."""


def searched_orders(stages: Stages, micro_batches: int, sample: int) -> Orders:
    """Returns each rank's actions under the rule that gives the shortest step over `sample` micro-batches.

    `sample` is at most `micro_batches`. Trying the rules on a shorter step keeps the search quick, and only the best
    rule is then simulated for the whole step.

    For every kind of action, each stage takes its micro-batches in order. A rank with too little room still runs one
    micro-batch at a time, so the result may not fit, but it never deadlocks.
    """
    best = _best_simulation(stages, sample)
    return best.orders if sample == micro_batches else _Simulation(stages, micro_batches, best.rule).orders


def with_early_sends(orders: Orders) -> Orders:
    """Splits the backwards after each rank's last forward, so that the rank sends each input gradient on sooner.

    This is not part of the search. parallel/partition/layout.py applies it to the standard 1F1B schedule.
    """
    split_orders = []
    for order in orders:
        cool_down = max(index for index, action in enumerate(order) if action.kind == "F") + 1
        split_order = list(order[:cool_down])
        for action in order[cool_down:]:
            if action.stage == 0:  # it sends no gradient
                split_order.append(action._replace(kind="B"))
            else:
                split_order += [action._replace(kind="I"), action._replace(kind="W")]
        split_orders.append(split_order)
    return split_orders


@functools.lru_cache(maxsize=8)
def _best_simulation(stages: Stages, micro_batches: int) -> "_Simulation":
    """Returns the shortest of the simulated steps. Of equally short ones the first wins, which needs least memory."""
    by_duration = operator.attrgetter("duration")
    # `eager` is the best simulation in which no rank idles while it has work. It is then tried with patience.
    eager = min((_Simulation(stages, micro_batches, _Rule(in_flight)) for in_flight in _IN_FLIGHT), key=by_duration)
    return min(eager, _Simulation(stages, micro_batches, eager.rule._replace(patience=0.5)), key=by_duration)


class _Simulation:
    """One simulated training step under one rule. Its results are `orders` and `duration`."""

    def __init__(self, stages: Stages, count: int, rule: _Rule) -> None:
        self._stages = stages
        self._count = count
        self.rule = rule
        ranks = stages.ranks
        pp = len(stages.room)
        self._stages_of_rank = [[stage for stage, owner in enumerate(ranks) if owner == rank] for rank in range(pp)]
        self._largest_backward = [
            max(stages.footprints[stage].full_backward for stage in own) for own in self._stages_of_rank
        ]
        """The temporary bytes of each rank's largest full backward."""
        legs = [cost.forward + cost.input_gradient + 2 * stages.transfer for cost in stages.costs]
        round_trips = list(itertools.accumulate(reversed(legs)))[::-1]
        self._lead = [rule.in_flight * pp * round_trip / (round_trips[0] or 1) for round_trip in round_trips]
        """The number of micro-batches by which each stage's forwards should run ahead of its backwards."""
        self._most_in_flight = [max(1, math.ceil(lead - 1e-9)) for lead in self._lead]
        # These count the forwards, input gradients and weight gradients that each stage has begun.
        self._forwards = [0] * len(ranks)
        self._backwards = [0] * len(ranks)
        self._weights = [0] * len(ranks)
        # These hold the times at which each stage's inputs and output gradients arrive, as far as they are known.
        self._inputs: list[list[float]] = [[0.0] * count if stage == 0 else [] for stage in range(len(ranks))]
        self._gradients: list[list[float]] = [[] for _ in ranks]
        self._events: list[tuple[float, int, int, bool]] = [(0.0, _WAKE_UP, ranks[0], False)]
        """A heap of (time, `_SEND`, receiving stage, whether it goes forward) and (time, `_WAKE_UP`, rank, False)."""
        self.orders, self.duration = self._simulate()

    def _simulate(self) -> tuple[Orders, float]:
        """Handles events until none is left. Returns the orders, and the time at which the last action ends."""
        orders: list[list[Action]] = [[] for _ in self._stages_of_rank]
        free_at = [0.0] * len(orders)
        while self._events:
            now, event, target, is_forward = heapq.heappop(self._events)
            if event == _SEND:  # a rank posts its receive between two actions, and only then the transfer starts
                rank = self._stages.ranks[target]
                arrival = max(now, free_at[rank]) + self._stages.transfer
                self._arrivals(target, is_forward).append(arrival)
                heapq.heappush(self._events, (arrival, _WAKE_UP, rank, False))
            elif now >= free_at[target] and (action := self._choose(target, now)):
                orders[target].append(action)
                free_at[target] = self._begin(action, now)
                heapq.heappush(self._events, (free_at[target], _WAKE_UP, target, False))
        assert self._weights == [self._count] * len(self._weights), "the searched schedule deadlocks"
        return orders, max(free_at)

    def _arrivals(self, stage: int, is_forward: bool) -> list[float]:
        return self._inputs[stage] if is_forward else self._gradients[stage]

    def _choose(self, rank: int, now: float) -> Action | None:
        """Returns the action that a free rank starts now, or None if it idles.

        It collects the forwards and backwards whose inputs have arrived, and takes the most urgent one that fits. If
        there is none, it falls back on a deferred weight gradient.
        """
        own = self._stages_of_rank[rank]
        forwards, backwards, weights = self._forwards, self._backwards, self._weights
        ready = []  # (the micro-batch count at which it is due, its stage, whether it is a forward)
        next_arrival = math.inf
        free = self._stages.room[rank]
        deferring_stage = None
        # A stage that keeps its lead runs forward n + lead beside backward n. Moving forwards half the lead earlier and
        # backwards half the lead later makes those two equally urgent, and puts all stages on one scale.
        for stage in own:
            forward, backward = forwards[stage], backwards[stage]
            footprint = self._stages.footprints[stage]
            free -= (forward - backward) * footprint.kept + (backward - weights[stage]) * footprint.deferred
            if weights[stage] < backward:  # the latest stage wins, since its gradients are the first to be reduced
                deferring_stage = stage
            if forward < len(self._inputs[stage]) and forward - backward < self._most_in_flight[stage]:
                if (arrival := self._inputs[stage][forward]) <= now:
                    ready.append((forward - self._lead[stage] / 2, stage, True))
                elif arrival < next_arrival:
                    next_arrival = arrival
            if backward < len(self._gradients[stage]):
                if (arrival := self._gradients[stage][backward]) <= now:
                    ready.append((backward + self._lead[stage] / 2, stage, False))
                elif arrival < next_arrival:
                    next_arrival = arrival
        weight_gradient = None if deferring_stage is None else Action("W", deferring_stage, weights[deferring_stage])

        # The most urgent is the one that would be due first if every stage kept exactly its lead.
        for _, stage, is_forward in sorted(ready):
            if not is_forward:
                return self._backward(stage, free) or weight_gradient
            if self._needed_for_forward(stage, own) <= free:
                return Action("F", stage, forwards[stage])
            if weight_gradient:  # it frees memory
                return weight_gradient
            if forwards[stage] == backwards[stage]:  # even without room, one micro-batch must pass
                return Action("F", stage, forwards[stage])
        # A weight gradient cannot be interrupted. So the rank idles if its next input will arrive within the share
        # `patience` of the time that the weight gradient would take.
        if weight_gradient is None:
            return None
        longest_wait = self.rule.patience * self._stages.costs[weight_gradient.stage].weight_gradient
        return None if next_arrival - now < longest_wait else weight_gradient

    def _needed_for_forward(self, stage: int, own: list[int]) -> float:
        """Returns the free bytes that a rank with the stages `own` needs before it starts a forward.

        Room must remain for a micro-batch to pass the rank's later stages and come back, or the ranks could deadlock.
        """
        footprints = self._stages.footprints
        to_come = 0.0
        for later in own:
            if later > stage and self._forwards[later] == self._backwards[later]:
                to_come += footprints[later].kept
        return footprints[stage].kept + to_come + self._largest_backward[self._stages.ranks[stage]]

    def _backward(self, stage: int, free: float) -> Action | None:
        """Returns the stage's next backward, split if that helps and fits.

        None means that weight gradients must go first.
        """
        footprint, index = self._stages.footprints[stage], self._backwards[stage]
        # No rank waits for the first stage's input gradient, and weight gradients are cheapest while their operands are
        # in cache.
        gains_from_split = stage > 0 and self._stages.costs[stage].weight_gradient > 0
        if gains_from_split and footprint.split_backward <= free:
            return Action("I", stage, index)
        has_deferred = any(
            self._weights[other] < self._backwards[other] for other in self._stages_of_rank[self._stages.ranks[stage]]
        )
        if has_deferred and (gains_from_split or footprint.full_backward > free):
            return None
        return Action("B", stage, index)

    def _begin(self, action: Action, now: float) -> float:
        """Counts an action as begun, passes its result on, and returns the time at which it ends."""
        kind, stage = action.kind, action.stage
        ranks = self._stages.ranks
        end = now + self._stages.costs[stage].of(kind)
        if kind == "F":
            self._forwards[stage] += 1
        if kind in "IB":
            self._backwards[stage] += 1
        if kind in "WB":
            self._weights[stage] += 1
        if kind == "F" and stage == len(ranks) - 1:
            self._gradients[stage].append(end)
        elif kind != "W" and (to_stage := stage + (1 if kind == "F" else -1)) >= 0:
            if ranks[to_stage] == ranks[stage]:
                self._arrivals(to_stage, kind == "F").append(end)
            else:
                heapq.heappush(self._events, (end, _SEND, to_stage, kind == "F"))
        return end
