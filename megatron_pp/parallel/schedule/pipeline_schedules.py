"""The order in which each rank works through a step, and when that work would happen at given costs."""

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
    kind: Literal["F", "B", "I", "W"]
    """Forward; backward; or its two halves, the gradients of the input and of the weights."""
    stage: int
    micro_batch: int

    @property
    def result(self) -> "Message | None":
        if self.kind == "W":
            return None
        return Message(self.kind == "F", self.stage + (1 if self.kind == "F" else -1), self.micro_batch)

    @property
    def need(self) -> "Message | None":
        return None if self.kind == "W" else Message(self.kind == "F", self.stage, self.micro_batch)


class Overlapped(Action):
    """An action that runs together with the next one of its rank. One is a forward, and the other a backward.

    Both start once both have their inputs, and their results leave together. A timeline gives each a span, in turn.
    """


class Message(NamedTuple):
    """The residual stream or its gradient. One for a stage that does not exist goes nowhere."""

    is_forward: bool
    to_stage: int
    micro_batch: int


class Span(NamedTuple):
    action: Action
    start: float
    end: float


class Cost(NamedTuple):
    forward: float
    input_gradient: float
    weight_gradient: float

    def of(self, kind: str) -> float:
        return self.input_gradient + self.weight_gradient if kind == "B" else self["FIW".index(kind)]


Orders = Sequence[Sequence[Action]]
Timeline = Sequence[Sequence[Span]]
"""One row for each pipeline rank."""


def turns(row: Sequence[Span]) -> Iterator[Sequence[Span]]:
    """The spans of each pair together, and every other span alone."""
    spans = iter(row)
    for span in spans:
        yield (span, next(spans)) if isinstance(span.action, Overlapped) else (span,)


@functools.lru_cache(maxsize=8)
def training_orders(schedule: str, stage_ranks: tuple[int, ...], micro_batches: int, in_pairs: bool = False) -> Orders:
    """Only a single stage and `dualpipe_v` can run `in_pairs`. In the other schedules, a pair would hold ranks up."""
    pp, first_of_pair = max(stage_ranks) + 1, Overlapped if in_pairs else Action
    if pp == 1:
        *paired, last = _one_stage_order(0, 1, micro_batches)
        return [[*(first_of_pair(*action) if action.kind == "B" else action for action in paired), last]]
    if schedule not in _FROM_PYTORCH:  # PyTorch has no table of these two that can be run
        is_gpipe = schedule == "gpipe"
        return [_one_stage_order(rank, micro_batches if is_gpipe else pp - rank, micro_batches) for rank in range(pp)]
    orders = []
    for own_turns in pipeline_order(_FROM_PYTORCH[schedule], stage_ranks, micro_batches):
        order: list[Action] = []
        for *firsts, last in own_turns:
            order += [*(first_of_pair(*first) for first in firsts), Action(*last)]
        orders.append(_without_needless_splits(order))
    return orders


def _one_stage_order(stage: int, in_flight: int, micro_batches: int) -> list[Action]:
    order = [Action("F", stage, index) for index in range(min(in_flight, micro_batches))]
    for index in range(micro_batches):
        order.append(Action("B", stage, index))
        if index + in_flight < micro_batches:
            order.append(Action("F", stage, index + in_flight))
    return order


def _without_needless_splits(order: list[Action]) -> list[Action]:
    """Nobody waits for the first stage's input gradient, and weight gradients are cheapest while in cache."""
    merged: list[Action] = []
    for action in order:
        if action.kind == "W" and action.stage == 0 and merged[-1] == action._replace(kind="I"):
            merged[-1] = action._replace(kind="B")
        else:
            merged.append(action)
    return merged


def forward_orders(stage_ranks: tuple[int, ...], micro_batches: int) -> Orders:
    """Rounds of pp micro-batches go through all stages, so few activations wait between them."""
    pp = max(stage_ranks) + 1
    orders: list[list[Action]] = [[] for _ in range(pp)]
    for first in range(0, micro_batches, pp):
        for stage, rank in enumerate(stage_ranks):
            orders[rank] += [Action("F", stage, index) for index in range(first, min(first + pp, micro_batches))]
    return orders


def simulate(orders: Orders, costs: Sequence[Cost], transfer: float = 0.0) -> Timeline:
    """Each action starts when its rank is free and its input has arrived, `transfer` after leaving another rank."""
    rows: list[list[Span]] = [[] for _ in orders]
    sent: dict[Message | None, tuple[float, int]] = {}
    least = 1e-6 * max(map(sum, costs))  # every action takes some time, so that times order them as causes do
    origins = {"F": 0, "B": len(costs) - 1, "I": len(costs) - 1}  # the stages that need no message
    left = sum(map(len, orders))
    while left:
        left_before = left
        for rank, (order, row) in enumerate(zip(orders, rows, strict=True)):
            while len(row) < len(order):
                action, start = order[len(row)], row[-1].end if row else 0.0
                turn = order[len(row) : len(row) + 2] if isinstance(action, Overlapped) else (action,)
                needs = [each.need for each in turn if each.kind != "W" and each.stage != origins[each.kind]]
                if not all(map(sent.__contains__, needs)):
                    break
                for need in needs:
                    time, sender = sent.pop(need)
                    start = max(start, time + transfer * (sender != rank))
                for action in turn:
                    row.append(Span(action, start, start := start + max(least, costs[action.stage].of(action.kind))))
                for action in turn:
                    sent[action.result] = start, rank
                left -= len(turn)
        assert left < left_before, "the schedule waits for itself"
    return rows


def duration(timeline: Timeline) -> float:
    return max(row[-1].end for row in timeline) - min(row[0].start for row in timeline)


def idle_share(timeline: Timeline) -> float:
    """Of all ranks' time, from the first forward to the last backward."""
    busy = sum(span.end - span.start for row in timeline for span in row)
    return max(0.0, 1 - busy / (len(timeline) * duration(timeline)))
