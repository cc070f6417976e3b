"""Turns a schedule's timeline into each rank's list of actions, sends and receives.

Under NCCL a send or receive is a kernel that spins on the GPU until its partner is posted, and a rank can post only
between two actions. So each transfer gets a moment at which its receiver is between actions, and of the first few
such moments the one at which its sender has done least since its own last chance to post.
"""

import bisect
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from megatron_pp.parallel.schedule.fsdp_units import FSDPUnit, Needs
from megatron_pp.parallel.schedule.pipeline_schedules import Action, Message, Overlapped, Span, Timeline, turns

_MOMENTS_CONSIDERED = 3  # a message that waits holds memory on its sender


class Send(NamedTuple):
    message: Message
    to_rank: int


class Receive(NamedTuple):
    message: Message
    from_rank: int


class FSDPOp(NamedTuple):
    """The start of a transfer, the wait for one, or memory that comes or goes with it."""

    kind: Literal[
        "gather",
        "ready",
        "release",
        "open",
        "reduce",
        "add",
        "sum_copies",
        "save",
        "offload",
        "drop",
        "fetch",
        "restore",
    ]
    """For weights: start to gather them, wait for that, and free them. For gradients: give them a zeroed buffer, start
    to reduce it, add the result to the shard and free the buffer, and start to sum that shard over its copies. For
    activations: note what a forward saves, start to copy it to the host, free it, start to copy it back, and wait."""
    unit: FSDPUnit
    micro_batch: int = 0
    """For activations."""


class LayerStep(NamedTuple):
    """An action comes to one part of its stage. The moves are made, and then that part computes."""

    action: Action
    place: int
    """Counts the action's visits."""
    needs: Needs
    moves: list[FSDPOp]


Program = list[Action | Send | Receive | LayerStep]
"""Nothing comes between a `Overlapped` action and the next. Any visits follow the action or pair that makes them."""


def rank_programs(timeline: Timeline, stage_ranks: Sequence[int]) -> list[Program]:
    """All ranks follow one order, that of the timeline. So none would hang even if every transfer blocked its host."""
    timeline = [_as_pairs_run(row) for row in timeline]
    needed_at = {span.action.need: span.start for row in timeline for span in row}
    rows = [_Row(row) for row in timeline]
    events: list[tuple[tuple[float, int, float, int], int, Action | Send | Receive]] = []
    for sender, row in enumerate(timeline):
        for action, _, end in row:
            events.append(((end, 0, end, sender), sender, action))
            message = action.result
            if message and 0 <= message.to_stage < len(stage_ranks) and stage_ranks[message.to_stage] != sender:
                receiver = stage_ranks[message.to_stage]
                moment = min(rows[receiver].free_moments(end, needed_at[message]), key=rows[sender].busy_for)
                place = moment, 1, end, sender
                events += [(place, sender, Send(message, receiver)), (place, receiver, Receive(message, sender))]
    programs: list[Program] = [[] for _ in timeline]
    for _, rank, step in sorted(events, key=lambda event: event[0]):
        programs[rank].append(step)
    return programs


def _as_pairs_run(row: Sequence[Span]) -> list[Span]:
    """Both actions of a pair last from its start to its end."""
    return [Span(span.action, turn[0].start, turn[-1].end) for turn in turns(row) for span in turn]


class _Row:
    def __init__(self, spans: Sequence[Span]) -> None:
        self._spans = [span for span in spans if not isinstance(span.action, Overlapped)]  # a pair counts once
        self._ends = [span.end for span in self._spans]

    def busy_for(self, moment: float) -> float:
        """How long the action that is under way at `moment` has run; 0 between actions."""
        index = bisect.bisect_right(self._ends, moment)
        return max(0.0, moment - self._spans[index].start) if index < len(self._spans) else 0.0

    def free_moments(self, first: float, last: float) -> Iterator[float]:
        if not self.busy_for(first):
            yield first
        index = bisect.bisect_right(self._ends, first)
        yield from (end for end in self._ends[index : index + _MOMENTS_CONSIDERED] if end <= last)
