"""Records what ranks communicate over gloo, and replays it under NCCL's rules.

gloo gives each operation a thread or a tag, so it forgives orders that hang NCCL, where:

- A communicator runs its operations one at a time, in the order of their calls, and they match by that order alone.
- Each pair of ranks has a communicator of its own for single sends. Batched sends use the group's.
- An operation starts after everything that its rank had waited for when it was called.
- It ends only when all its partners have started, so a send waits for its receive.
- The first use of a communicator blocks the host until all its members have come to theirs.

CUDA may also stall a host until the whole device is idle: to load a kernel, to free memory, or because the launch queue
is full. `hosts_block=True` is the worst of that, in which every call blocks until its operation has ended.
"""

import contextlib
import functools
from collections import Counter, defaultdict, deque
from typing import NamedTuple

import pytest
import torch
import torch.distributed as dist

from megatron_pp.distributed import collectives

# The methods of a process group, with the argument that must be alike on all ranks. Releases rename some.
COLLECTIVES = {"allreduce": 0, "broadcast": 0, "reduce": 0, "allgather": 1, "gather": 1, "barrier": None}
COLLECTIVES |= {"_allgather_base": 0, "all_gather_single": 0, "_reduce_scatter_base": 0, "reduce_scatter_single": 0}
COLLECTIVES |= {"alltoall_base": None, "all_to_all_single": None}


class Part(NamedTuple):
    """A collective, or one direction of an exchange between two ranks."""

    kind: str
    ranks: tuple
    """The ranks are the group, or the sender and the receiver."""
    size: object


class Call(NamedTuple):
    communicator: tuple
    members: tuple
    parts: tuple


class Wait(NamedTuple):
    call: int
    """The index of the awaited call among the rank's calls."""


class Hang(AssertionError):
    pass


class Recording:
    def __init__(self):
        self.events, self.calls, self._batch = [], [], None
        self._members = functools.cache(lambda group: tuple(dist.get_process_group_ranks(group)))

    @contextlib.contextmanager
    def listening(self):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(collectives, "_has_flat_collectives", lambda _: True)  # NCCL's forms
            for name in (*COLLECTIVES, "send", "recv"):
                if hasattr(dist.ProcessGroup, name):
                    patch.setattr(dist.ProcessGroup, name, self._noting(name, getattr(dist.ProcessGroup, name)))
            patch.setattr(dist, "batch_isend_irecv", self._batching(dist.batch_isend_irecv))
            yield self

    def _noting(self, name, method):
        def noted(group, *args, **kwargs):
            members, me = self._members(group), dist.get_rank()
            if name in COLLECTIVES:
                size = None if COLLECTIVES[name] is None else _size(args[COLLECTIVES[name]])
                self._add(Call((group.group_name,), members, (Part(name, members, size),)))
            else:
                peer = members[args[1]]
                part = Part("send", (me, peer) if name == "send" else (peer, me), _size(args[0]))
                pair = tuple(sorted(part.ranks))
                if self._batch is None:
                    self._add(Call((group.group_name, *pair), pair, (part,)))
                else:
                    self._batch.append(Call((group.group_name,), members, (part,)))
            return _Work(method(group, *args, **kwargs), self.events, len(self.calls) - (self._batch is None))

        return noted

    def _batching(self, function):
        def batched(operations):
            self._batch = []
            works = function(operations)
            calls, self._batch = self._batch, None
            self._add(calls[0]._replace(parts=tuple(part for call in calls for part in call.parts)))
            return works

        return batched

    def _add(self, call):
        self.events.append(call)
        self.calls.append(call)


def _size(tensors):
    tensor = tensors if isinstance(tensors, torch.Tensor) else tensors[0]
    return tensor.numel(), tensor.dtype


class _Work:
    def __init__(self, work, events, call):
        self._work, self._events, self._call = work, events, call

    def wait(self):
        self._events.append(Wait(self._call))
        return self._work is None or self._work.wait()


class _Waits:
    """The operations that one rank waits for, in order."""

    def __init__(self):
        self.operations, self._ended = [], 0

    def have_ended(self, count):
        while self._ended < count and self.operations[self._ended].has_ended:
            self._ended += 1
        return self._ended >= count


class _Operation:
    def __init__(self, rank, call, waits, previous):
        self.rank, self.call, self._previous = rank, call, previous
        self._waits, self._waited = waits, len(waits.operations)
        self.meetings, self.is_called, self.has_ended = [], False, False

    @property
    def has_started(self):
        is_next = self._previous is None or self._previous.has_ended
        return self.is_called and is_next and self._waits.have_ended(self._waited)


def replay(events_by_rank, hosts_block):
    """Raises Hang, with where each rank is, unless every operation ends."""
    queues, first_uses = _operations(events_by_rank)
    called = [0] * len(queues)
    running, has_moved = defaultdict(deque), True
    while has_moved:
        has_moved = False
        for rank, queue in enumerate(queues):
            while called[rank] < len(queue):
                if called[rank] and not _returns(queue[called[rank] - 1], first_uses, hosts_block):
                    break
                queue[called[rank]].is_called = has_moved = True
                running[rank, queue[called[rank]].call.communicator].append(queue[called[rank]])
                called[rank] += 1
        for lane in filter(None, running.values()):
            if all(len(met) == size and all(o.has_started for o in met) for met, size in lane[0].meetings):
                lane.popleft().has_ended = has_moved = True
    if stuck := [next(o for o in queue if not o.has_ended) for queue in queues if not all(o.has_ended for o in queue)]:
        raise Hang("\n".join(f"rank {operation.rank} is stuck in {operation.call}" for operation in stuck))


def _returns(operation, first_uses, hosts_block):
    firsts = first_uses[operation.call.communicator]
    have_all_come = all(member in firsts and firsts[member].is_called for member in operation.call.members)
    if firsts[operation.rank] is operation and not have_all_come:
        return False
    return operation.has_ended or not hosts_block


def _operations(events_by_rank):
    queues, meetings, first_uses = [], defaultdict(list), defaultdict(dict)
    for rank, events in enumerate(events_by_rank):
        queue, waits, last, turns = [], _Waits(), {}, Counter()
        for event in events:
            if isinstance(event, Wait):
                waits.operations.append(queue[event.call])
                continue
            operation = _Operation(rank, event, waits, last.get(event.communicator))
            for part in event.parts:
                lane = event.communicator, part.ranks if part.kind == "send" else "all"
                turns[lane] += 1
                met = meetings[lane, turns[lane]]
                if met and part not in met[0].call.parts:
                    raise Hang(f"rank {rank} calls {part} where rank {met[0].rank} calls {met[0].call.parts}")
                met.append(operation)
                operation.meetings.append((met, len(part.ranks)))
            first_uses[event.communicator].setdefault(rank, operation)
            last[event.communicator] = operation
            queue.append(operation)
        queues.append(queue)
    return queues, first_uses


def connections(calls):
    """Returns what NCCL sets up at first use: each communicator, each direction of a send, and a group's all-to-all."""
    found = {call.communicator for call in calls}
    for call in calls:
        found |= {(call.communicator, part.ranks) for part in call.parts if part.kind == "send"}
        found |= {(call.communicator, "all") for part in call.parts if part.kind.startswith(("alltoall", "all_to_all"))}
    return found
