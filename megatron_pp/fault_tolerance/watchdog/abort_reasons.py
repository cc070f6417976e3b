"""Builds the message with which the watchdog aborts a job: which ranks failed, how, and where their stacks were."""

import linecache
import os
import re
import sys
import traceback
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

import psutil

from megatron_pp.distributed.process import node_name
from megatron_pp.errors import MegatronPPError
from megatron_pp.parallel.runtime.communication_overlap import where_it_runs
from megatron_pp.utils.garbage_collection import collector_paused

Stack = Sequence[tuple[str, int, str]]
"""A stack has the file, line and function of each frame, innermost last."""

_MAX_FRAMES = 40
_MAX_GROUPS_SENT = 16
_MAX_STACKS_SHOWN = 6
_MAX_RANKS_NAMED = 4
_WAITING_CALL = re.compile(r"\.(wait|item|tolist|synchronize)\(")  # on a GPU, any read waits for the collectives


class Member(NamedTuple):
    """The identity of one process of the job."""

    rank: int
    node: str
    pid: int
    started_at: float
    """The process's start time, which tells it from a later process with the same id."""

    @staticmethod
    def me(rank: int) -> "Member":
        return Member(rank, node_name(), os.getpid(), psutil.Process().create_time())

    def __str__(self) -> str:
        return f"rank {self.rank} (process {self.pid} on {self.node})"


class StackGroup(NamedTuple):
    """A group of ranks that have the same stack, with its size and its lowest few ranks."""

    stack: Stack
    size: int
    first_ranks: Sequence[int]


class AbortReason(NamedTuple):
    """The reason to abort the job, with the ranks that caused it and the message for the user."""

    kind: Literal["died", "silent", "failed", "stalled"]
    failed_ranks: list[int]
    text: str


def stack_of(thread: int) -> Stack:
    """Returns a thread's stack. It reads no source file, so that a stuck file system cannot silence a heartbeat."""
    # Python 3.11 may collect garbage in the middle of reaching a frame. A finaliser then lets the other thread leave
    # that frame, and the process crashes.
    with collector_paused():
        frames = traceback.walk_stack(where_it_runs(thread, sys._current_frames()))
        places = [(frame.f_code.co_filename, line or 0, frame.f_code.co_name) for frame, line in frames]
    return [place for place in places if not place[0].startswith("<frozen ")][:_MAX_FRAMES][::-1]


def lost(kind: Literal["died", "silent"], members: Sequence[Member], stack: Stack, when: str) -> AbortReason:
    """Returns the abort reason for ranks that died or stopped answering. `stack` is the last one seen of the first."""
    fault = "died" if kind == "died" else "stopped answering"
    text = f"{_names(members, len(members))} {fault} {when}\nRank {members[0].rank} was last seen at:\n{_format(stack)}"
    return AbortReason(kind, [member.rank for member in members], text)


def failed(member: Member, error: BaseException) -> AbortReason:
    """Returns the abort reason for a rank that raised `error`. Only an unexpected error shows its traceback."""
    details = f" {error}" if isinstance(error, MegatronPPError) else "\n" + "".join(traceback.format_exception(error))
    return AbortReason("failed", [member.rank], f"{member} failed:{details[-20_000:].rstrip()}")


def merged(groups: Iterable[StackGroup]) -> list[StackGroup]:
    """Joins groups with the same stack. Only the smallest few are kept, since every heartbeat carries them."""
    sizes: dict[Stack, int] = defaultdict(int)
    ranks: dict[Stack, list[int]] = defaultdict(list)
    for group in map(StackGroup._make, groups):  # those from other ranks were decoded from JSON as lists
        stack = tuple((file, line, function) for file, line, function in group.stack)
        sizes[stack] += group.size
        ranks[stack] += group.first_ranks
    joined = [StackGroup(stack, size, sorted(ranks[stack])[:_MAX_RANKS_NAMED]) for stack, size in sizes.items()]
    return sorted(joined, key=lambda group: (group.size, group.first_ranks))[:_MAX_GROUPS_SENT]


def stalled(groups: Sequence[StackGroup], members: Sequence[Member], task: str, seconds: float) -> AbortReason:
    """Returns the abort reason for a hang. Ranks that are stuck are listed before those that wait for them."""
    parts = [f"{task} has made no progress in {seconds:g} s; if it is only slow, raise trainer_cfg.step_timeout"]
    for stack, size, ranks in sorted(groups, key=lambda group: _is_waiting(group.stack))[:_MAX_STACKS_SHOWN]:
        state = f"{'is' if size == 1 else 'are'} {'waiting' if _is_waiting(stack) else 'stuck'}"
        parts.append(f"{_names([members[rank] for rank in ranks], size)} {state} at:\n{_format(stack)}")
    return AbortReason("stalled", [], "\n".join(parts))


def _is_waiting(stack: Stack) -> bool:
    """Returns whether the innermost frame looks like a wait for a collective or for the GPU."""
    file, line, _ = stack[-1] if stack else ("", 0, "")
    return "/torch/distributed/" in file or bool(_WAITING_CALL.search(linecache.getline(file, line)))


def _names(members: Sequence[Member], count: int) -> str:
    others = count - _MAX_RANKS_NAMED
    return ", ".join(map(str, members[:_MAX_RANKS_NAMED])) + (f" and {others} more" if others > 0 else "")


def _format(stack: Stack) -> str:
    return "".join(traceback.format_list([traceback.FrameSummary(*frame) for frame in stack])).rstrip()
