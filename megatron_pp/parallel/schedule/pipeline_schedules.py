"""Pipeline schedules (GPipe, 1F1B, interleaved 1F1B, zero bubble, ZB-V and DualPipeV), and a simulator for them.

A schedule gives each pipeline rank an order of actions. `simulate` turns those orders and the stages' costs into a
timeline, which says when each action would start and end.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from megatron_pp.utils.torch_internals import pipeline_order

_FROM_PYTORCH = {
    "interleaved": "ScheduleInterleaved1F1B",
    "zero_bubble": "ScheduleInterleavedZeroBubble",
    "zbv": "ScheduleZBVZeroBubble",
    "dualpipe_v": "ScheduleDualPipeV",
}


class Action(NamedTuple):
    """One stage's forward or backward on one micro-batch."""

    kind: Literal["F", "B", "I", "W"]
    """F is a forward and B a full backward. A split backward is I, the input gradient, then W, the weight gradient."""
    stage: int
    micro_batch: int

    @property
    def result(self) -> "Message | None":
        """Returns the message that the action produces, if any."""
        if self.kind == "W":
            return None
        return Message(self.kind == "F", self.stage + (1 if self.kind == "F" else -1), self.micro_batch)

    @property
    def need(self) -> "Message | None":
        """Returns the message that the action consumes, if any."""
        return None if self.kind == "W" else Message(self.kind == "F", self.stage, self.micro_batch)


class Overlapped(Action):
    """The first action of an overlapped forward and backward. The second is the next action of the same rank.

    Both start once both have their inputs, and their results are sent together. In a timeline, each has its own span,
    one after the other.
    """


class Message(NamedTuple):
    """The hidden states, or their gradient, on the way to a stage. If that stage does not exist, nothing is sent."""

    is_forward: bool
    to_stage: int
    micro_batch: int


class Span(NamedTuple):
    """An action with its start and end times."""

    action: Action
    start: float
    end: float


class Cost(NamedTuple):
    """The time that a stage, or a part of one, takes for each kind of action."""

    forward: float
    input_gradient: float
    weight_gradient: float

    def of(self, kind: str) -> float:
        """Returns the time of an action of this kind."""
        return self.input_gradient + self.weight_gradient if kind == "B" else self["FIW".index(kind)]


Orders = Sequence[Sequence[Action]]
"""The actions of each pipeline rank, in the order in which it runs them."""
Timeline = Sequence[Sequence[Span]]
"""A timeline has one row of spans for each pipeline rank."""


def span_groups(row: Sequence[Span]) -> Iterator[Sequence[Span]]:
    """Yields the two spans of each overlapped forward and backward together, and every other span alone."""
    spans = iter(row)
    for span in spans:
        yield (span, next(spans)) if isinstance(span.action, Overlapped) else (span,)


@functools.lru_cache(maxsize=8)
def training_orders(schedule: str, stage_ranks: tuple[int, ...], micro_batches: int, overlap: bool = False) -> Orders:
    """Returns each rank's actions in a training step under the named schedule.

    `overlap` overlaps forwards with backwards. It is only for a single stage and for `dualpipe_v`, since it would
    make ranks wait in the other schedules.
    """
    pp = max(stage_ranks) + 1
    first_of_two = Overlapped if overlap else Action
    if pp == 1:
        *earlier, last = _one_stage_order(0, 1, micro_batches)
        return [[*(first_of_two(*action) if action.kind == "B" else action for action in earlier), last]]
    if schedule not in _FROM_PYTORCH:  # PyTorch has no table of these two that can be run
        is_gpipe = schedule == "gpipe"
        return [_one_stage_order(rank, micro_batches if is_gpipe else pp - rank, micro_batches) for rank in range(pp)]
    orders = []
    for groups in pipeline_order(_FROM_PYTORCH[schedule], stage_ranks, micro_batches):
        order: list[Action] = []
        for *firsts, last in groups:
            order += [*(first_of_two(*first) for first in firsts), Action(*last)]
        orders.append(_without_needless_splits(order))
    return orders


def _one_stage_order(stage: int, in_flight: int, micro_batches: int) -> list[Action]:
    """Returns the 1F1B order of a rank with one stage. With all micro-batches in flight, that is GPipe's order."""
    order = [Action("F", stage, index) for index in range(min(in_flight, micro_batches))]
    for index in range(micro_batches):
        order.append(Action("B", stage, index))
        if index + in_flight < micro_batches:
            order.append(Action("F", stage, index + in_flight))
    return order


def _without_needless_splits(order: list[Action]) -> list[Action]:
    """Joins the first stage's input gradient with a weight gradient that follows it at once.

    No rank waits for that input gradient, and weight gradients are cheapest while their operands are in cache.
    """
    merged: list[Action] = []
    for action in order:
        if action.kind == "W" and action.stage == 0 and merged[-1] == action._replace(kind="I"):
            merged[-1] = action._replace(kind="B")
        else:
            merged.append(action)
    return merged


def forward_orders(stage_ranks: tuple[int, ...], micro_batches: int) -> Orders:
    """Returns each rank's actions in a pass without backwards.

    Micro-batches go through all stages in rounds of `pp`, so that few activations wait between stages.
    """
    pp = max(stage_ranks) + 1
    orders: list[list[Action]] = [[] for _ in range(pp)]
    for first in range(0, micro_batches, pp):
        for stage, rank in enumerate(stage_ranks):
            orders[rank] += [Action("F", stage, index) for index in range(first, min(first + pp, micro_batches))]
    return orders


def simulate(orders: Orders, costs: Sequence[Cost], transfer: float = 0.0) -> Timeline:
    """Returns the timeline of these orders, given each stage's costs.

    An action starts when its rank is free and its input has arrived. A message from another rank takes the time
    `transfer` to arrive.
    """
    rows: list[list[Span]] = [[] for _ in orders]
    # For each message, as a plain tuple because that is quicker to make, this holds when and from which rank it left.
    sent: dict[tuple[bool, int, int], tuple[float, int]] = {}
    # Every action takes some time, so that an action always ends later than those that it depends on.
    shortest = 1e-6 * max(map(sum, costs))
    times = {kind: [max(shortest, cost.of(kind)) for cost in costs] for kind in "FBIW"}
    origins = {"F": 0, "B": len(costs) - 1, "I": len(costs) - 1}  # the stages that need no message
    left = sum(map(len, orders))
    while left:
        left_before = left
        for rank, (order, row) in enumerate(zip(orders, rows, strict=True)):
            while len(row) < len(order):
                action, start = order[len(row)], row[-1].end if row else 0.0
                group = order[len(row) : len(row) + 2] if isinstance(action, Overlapped) else (action,)
                inputs = [
                    (kind == "F", stage, index)
                    for kind, stage, index in group
                    if kind != "W" and stage != origins[kind]
                ]
                if not all(map(sent.__contains__, inputs)):
                    break
                for need in inputs:
                    time, sender = sent.pop(need)
                    start = max(start, time if sender == rank else time + transfer)
                for action in group:
                    end = start + times[action.kind][action.stage]
                    row.append(Span(action, start, end))
                    start = end
                for kind, stage, index in group:
                    if kind != "W":
                        sent[kind == "F", stage + 1 if kind == "F" else stage - 1, index] = start, rank
                left -= len(group)
        assert left < left_before, "the schedule deadlocks"
    return rows


def duration(timeline: Timeline) -> float:
    """Returns the time from the start of the first action to the end of the last."""
    return max(row[-1].end for row in timeline) - min(row[0].start for row in timeline)


def idle_share(timeline: Timeline) -> float:
    """Returns the pipeline bubble: the share of all ranks' time, from first action to last, in which they are idle."""
    busy = sum(span.end - span.start for row in timeline for span in row)
    return max(0.0, 1 - busy / (len(timeline) * duration(timeline)))
