"""Turns a schedule's timeline into each rank's program: its list of actions, sends and receives.

Under NCCL, a send or a receive is a kernel that spins on the GPU until its partner is posted, and a rank can post one
only between two actions. So each transfer is placed at a moment when its receiver is between actions. Of the first few
such moments, it gets the one at which the sender has computed for the shortest time since it could last post.
"""

import bisect
import operator
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from megatron_pp.parallel.schedule.fsdp_units import FSDPUnit, Needs
from megatron_pp.parallel.schedule.pipeline_schedules import Action, Message, Overlapped, Span, Timeline, span_groups

_MOMENTS_CONSIDERED = 3
"""The number of moments to choose from. It is small, since a message that waits holds memory on its sender."""


class Send(NamedTuple):
    message: Message
    to_rank: int


class Receive(NamedTuple):
    message: Message
    from_rank: int


class FSDPOp(NamedTuple):
    """One op of FSDP or of activation offloading. It starts a transfer, waits for one, or allocates or frees memory."""

    kind: Literal[
        # For weights:
        "all_gather",  # starts their all-gather
        "wait_for_weights",  # waits for it
        "reshard",  # frees the gathered weights
        # For gradients:
        "allocate_gradients",  # gives them a zeroed, unsharded buffer
        "reduce_scatter",  # starts that buffer's reduce-scatter
        "accumulate",  # waits for it, adds the result to the shard, and frees the buffer
        "all_reduce",  # starts to sum the shard over its HSDP replicas
        # For activations:
        "save",  # records the tensors that a forward saves
        "offload",  # starts to copy them to the host
        "drop",  # waits for that, and frees them on the device
        "fetch",  # starts to copy them back
        "restore",  # waits for that
    ]
    unit: FSDPUnit
    micro_batch: int = 0
    """The micro-batch matters only in ops on activations."""


class LayerStep(NamedTuple):
    """The point at which an action reaches one part of its stage. The step's ops run, and then the part computes."""

    action: Action
    position: int
    """The position of this step among the action's layer steps, from 0."""
    needs: Needs
    ops: list[FSDPOp]


Program = list[Action | Send | Receive | LayerStep]
"""A program lists what one rank does in a pass, in order.

Nothing comes between an `Overlapped` action and the next action. Layer steps, if there are any, follow the action or
the two overlapped actions that they belong to.
"""


class _Event(NamedTuple):
    """A step of one rank's program. The first four fields give its place in the order that all ranks follow."""

    time: float
    is_transfer: bool
    action_end: float
    sender: int
    rank: int
    step: Action | Send | Receive


def rank_programs(timeline: Timeline, stage_ranks: Sequence[int]) -> list[Program]:
    """Returns each pipeline rank's program.

    All ranks follow one order, that of the timeline, so none would hang even if every transfer blocked its host.
    """
    timeline = [_with_shared_spans(row) for row in timeline]
    needed_at = {span.action.need: span.start for row in timeline for span in row}
    rows = [_Row(row) for row in timeline]
    events: list[_Event] = []
    for sender, row in enumerate(timeline):
        for action, _, end in row:
            events.append(_Event(end, False, end, sender, sender, action))
            message = action.result
            if message and 0 <= message.to_stage < len(stage_ranks) and stage_ranks[message.to_stage] != sender:
                receiver = stage_ranks[message.to_stage]
                moment = min(rows[receiver].free_moments(end, needed_at[message]), key=rows[sender].busy_for)
                events.append(_Event(moment, True, end, sender, sender, Send(message, receiver)))
                events.append(_Event(moment, True, end, sender, receiver, Receive(message, sender)))
    programs: list[Program] = [[] for _ in timeline]
    for event in sorted(events, key=operator.attrgetter("time", "is_transfer", "action_end", "sender")):
        programs[event.rank].append(event.step)
    return programs


def _with_shared_spans(row: Sequence[Span]) -> Sequence[Span]:
    """Stretches both spans of each overlapped forward and backward from the start of one to the end of the other."""
    if not any(isinstance(span.action, Overlapped) for span in row):
        return row
    return [Span(span.action, group[0].start, group[-1].end) for group in span_groups(row) for span in group]


class _Row:
    """One rank's row of a timeline, which can tell when that rank is between actions."""

    def __init__(self, spans: Sequence[Span]) -> None:
        # Two overlapped actions have the same span here, so one of them is enough.
        self._spans = [span for span in spans if not isinstance(span.action, Overlapped)]
        self._ends = [span.end for span in self._spans]

    def busy_for(self, moment: float) -> float:
        """Returns how long the action that is running at `moment` has run, or 0 between actions."""
        index = bisect.bisect_right(self._ends, moment)
        return max(0.0, moment - self._spans[index].start) if index < len(self._spans) else 0.0

    def free_moments(self, first: float, last: float) -> Iterator[float]:
        """Yields the first few moments from `first` to `last` at which the rank is between actions."""
        if not self.busy_for(first):
            yield first
        index = bisect.bisect_right(self._ends, first)
        yield from (end for end in self._ends[index : index + _MOMENTS_CONSIDERED] if end <= last)
