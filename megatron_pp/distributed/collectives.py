"""Implements all-gather, reduce-scatter and all-to-all for data, tensor, context and expert parallelism.

The collectives come in two forms:

- The `start_*` functions are asynchronous, and return a handle to wait on. ZeRO and FSDP call them on flat buffers.
- `all_gather_stacked`, `all_to_all_equal_parts` and `reduce_scatter_sequence` are custom ops with a backward,
  which `torch.compile` can trace.

To overlap communication with computation, the pipeline runtime installs a callback with `before_each_wait`. A thread
that is about to wait for a collective calls it first. It runs deferred weight gradients, or a part of the other pass
of an overlapped forward and backward.
"""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_pp.utils import torch_internals

# torch 2.13 renames both, and warns of the old names.
_reduce_scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
_all_gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor

_NAME_BYTES = 64
_SEND_SMS = 2  # the number of SMs that NCCL itself gives a peer on another node


class Peers:
    """A process group, its size, and this process's rank in it. A size of 1 needs no group."""

    def __init__(self, size: int = 1, rank: int = 0, group: Any = None) -> None:
        self.size = size
        self.rank = rank
        self.group = group
        # The group's name enters graphs as a host tensor, not a constant, so all groups share one compiled graph.
        name = "" if group is None else group.group_name
        self.handle = torch.tensor(list(name.ljust(_NAME_BYTES).encode()), dtype=torch.uint8, device="cpu")


OtherWork = Callable[[bool], None]
"""A callback that runs computation to overlap with a collective.

Its argument says whether it may run a part of the other pass of an overlapped forward and backward.
"""

# Like grad mode, this is set for one thread during a `with`, because a compiled graph cannot pass it to its ops.
_other_work: ContextVar[OtherWork | None] = ContextVar("other_work", default=None)


@contextlib.contextmanager
def before_each_wait(other_work: OtherWork | None) -> Iterator[None]:
    """Makes this thread call `other_work` whenever it is about to wait for a `Transfer`, during the `with` body."""
    token = _other_work.set(other_work)
    try:
        yield
    finally:
        _other_work.reset(token)


def run_overlapped_work(with_another_pass: bool = False) -> None:
    """Runs the computation that `before_each_wait` installed, to overlap it with a collective that is in flight.

    It runs even if the collective has already ended, so that all ranks call their collectives in the same order.
    """
    if other_work := _other_work.get():
        other_work(with_another_pass)


class Transfer:
    """A handle for an asynchronous collective, and the tensor that receives its result."""

    def __init__(self, work: Any, arriving: Tensor) -> None:
        self._work = work
        self._arriving = arriving

    def wait(self) -> Tensor:
        """Runs the overlapped pass and deferred weight gradients, then waits for the result and returns it.

        Each wait uses up a piece of that work, so a few bytes, such as row counts, are better sent by a blocking call.
        """
        run_overlapped_work(with_another_pass=True)
        return self.finish()

    def finish(self) -> Tensor:
        """Waits for the result and returns it, without running other work meanwhile."""
        self._work.wait()
        return self._arriving


def start_all_to_all(
    rows: Tensor, sent: list[int], received: list[int], group: dist.ProcessGroup, into: Tensor | None = None
) -> Transfer:
    """Starts an all-to-all of `rows`. `sent` and `received` count the rows for each rank and from each rank."""
    arriving = rows.new_empty(sum(received), *rows.shape[1:]) if into is None else into
    work = dist.all_to_all_single(arriving, rows.contiguous(), received, sent, group=group, async_op=True)
    return Transfer(work, arriving)


def start_ring_shift(
    rows: Tensor, step: int, group: dist.ProcessGroup, into: Tensor, ring: int | None = None
) -> Transfer:
    """Starts a ring shift, in which every rank sends `rows` to the rank that is `step` places further round the ring.

    The ring is the whole group. If `ring` is given, each `ring` consecutive ranks form a ring of their own.
    """
    rank, size = dist.get_rank(group), dist.get_world_size(group)
    ring = ring or size
    sent, received = [0] * size, [0] * size
    first = rank - rank % ring
    sent[first + (rank + step) % ring] = received[first + (rank - step) % ring] = len(rows)
    return start_all_to_all(rows, sent, received, group, into)


def start_all_gather_stacked(x: Tensor, group: dist.ProcessGroup) -> Transfer:
    """Starts an all-gather that stacks every rank's `x`: [...] -> [peer, ...]."""
    stacked = x.new_empty(dist.get_world_size(group), *x.shape)
    return Transfer(_all_gather(stacked.view(-1), x.contiguous().view(-1), group=group, async_op=True), stacked)


def sum_parts(parts: Tensor, out: Tensor) -> Tensor:
    """Sums [part, ...] over its first dimension into `out`, rounding once.

    On a CPU, adding two tensors is several times faster than reducing over them.
    """
    return torch.add(parts[0], parts[1], out=out) if len(parts) == 2 else torch.sum(parts, 0, out=out)


def nccl_options_with_few_sms(device: torch.device, timeout: timedelta | None) -> Any:
    """Returns process-group options that cap NCCL's SMs, so that a waiting send does not starve the computation."""
    return torch_internals.nccl_options(_SEND_SMS, timeout) if device.type == "cuda" else None


def _has_flat_collectives(tensor: Tensor) -> bool:
    """Returns whether the backend has an in-place all-gather and reduce-scatter.

    gloo goes through a copy, and implements reduce-scatter as an all-reduce.
    """
    return not tensor.is_cpu


Allocate = Callable[[Tensor], Tensor]
"""A function that allocates a new tensor like its argument."""


class Reduction:
    """A handle for an asynchronous reduce-scatter.

    Over gloo the ranks' `parts` arrive unsummed, and `finish` adds them up into `total`.
    """

    def __init__(self, work: Any, total: Tensor, parts: Tensor | None = None) -> None:
        self._work = work
        self._total = total
        self.parts = parts

    def finish(self) -> Tensor:
        """Waits for the reduce-scatter, and returns this rank's shard of the sum."""
        self._work.wait()
        if self.parts is not None:
            sum_parts(self.parts, self._total)
        self.parts = None
        return self._total

    def try_to_free_memory(self, may_wait: bool) -> bool:
        """Finishes early to free the unsummed parts, if they have arrived or `may_wait`. Returns whether it did.

        That changes no value, and no order of collectives.
        """
        can_free = self.parts is not None and (may_wait or self._work.is_completed())
        if can_free:
            self.finish()
        return can_free


def _start_reduce_scatter(
    parts: Tensor, total: Tensor, group: dist.ProcessGroup, new_like: Allocate = torch.empty_like
) -> Reduction:
    """Starts a reduce-scatter of [destination peer, ...]. `total` receives the sum of the parts for this rank."""
    parts = parts.contiguous()
    if _has_flat_collectives(parts):
        return Reduction(_reduce_scatter(total.view(-1), parts.view(-1), group=group, async_op=True), total)
    arriving = new_like(parts)  # an all-to-all sends half as much as an all-reduce
    return Reduction(dist.all_to_all_single(arriving, parts, group=group, async_op=True), total, arriving)


def start_reduce_scatter(
    flat: Tensor, shard: slice, group: dist.ProcessGroup, new_like: Allocate = torch.empty_like
) -> Reduction:
    """Starts a reduce-scatter of `flat` in place. Once it has finished, only `flat[shard]` is meaningful."""
    return _start_reduce_scatter(flat.view(-1, shard.stop - shard.start), flat[shard], group, new_like)


def start_all_gather(flat: Tensor, own: Tensor, group: dist.ProcessGroup) -> list[Any]:
    """Starts an all-gather of every rank's `own` into `flat`, in rank order. Returns the handles to wait on."""
    if _has_flat_collectives(flat):
        return [_all_gather(flat, own, group=group, async_op=True)]
    parts = flat.split(len(own))
    parts[dist.get_rank(group)].copy_(own)
    return [dist.broadcast(part, group=group, group_src=rank, async_op=True) for rank, part in enumerate(parts)]


def may_outlast_the_call(device: torch.device) -> bool:
    """Returns whether a collective that starts now may still be in flight when control returns to the user's code.

    gloo's threads write into the profiler of the code that started them. If that stops first, the process crashes.
    """
    return device.type != "cpu" or not torch_internals.a_profiler_records()


def all_gather_stacked(x: Tensor, peers: Peers) -> Tensor:
    """All-gathers `x` along a new first dimension: [...] -> [peer, ...]. Its backward is a reduce-scatter."""
    return _all_gather_op(x, peers.handle, peers.size)


def all_to_all_equal_parts(parts: Tensor, peers: Peers) -> Tensor:
    """Runs an all-to-all of equal parts: [destination peer, ...] -> [source peer, ...]. So does its backward."""
    return _all_to_all_op(parts, peers.handle)


def all_gather_sequence(x: Tensor, peers: Peers) -> Tensor:
    """All-gathers the sequence dimension: [batch, seq / peers, ...] -> [batch, seq, ...]."""
    return as_sequence(all_gather_stacked(x, peers))


def as_sequence(stacked: Tensor) -> Tensor:
    """Joins the peers' shards of a sequence: [peer, batch, seq / peers, ...] -> [batch, seq, ...]."""
    return stacked.transpose(0, 1).flatten(1, 2)


def reduce_scatter_sequence(x: Tensor, peers: Peers) -> Tensor:
    """Reduce-scatters partial sums along the sequence: [batch, seq, ...] -> [batch, seq / peers, ...]."""
    return _reduce_scatter_op(x.unflatten(1, (peers.size, -1)).transpose(0, 1), peers.handle)


def group_of(handle: Tensor) -> dist.ProcessGroup:
    """Returns the process group that a `Peers.handle` names."""
    return torch_internals.group_named(bytes(handle.tolist()).decode().rstrip())


@torch.library.custom_op("megatron_pp::all_gather", mutates_args=())
def _all_gather_op(x: Tensor, handle: Tensor, size: int) -> Tensor:
    transfer = start_all_gather_stacked(x, group_of(handle))
    run_overlapped_work()
    return transfer.finish()


@torch.library.custom_op("megatron_pp::all_to_all", mutates_args=())
def _all_to_all_op(parts: Tensor, handle: Tensor) -> Tensor:
    one_each = [1] * len(parts)
    return start_all_to_all(parts, one_each, one_each, group_of(handle)).wait()


@torch.library.custom_op("megatron_pp::reduce_scatter", mutates_args=())
def _reduce_scatter_op(parts: Tensor, handle: Tensor) -> Tensor:
    reduction = _start_reduce_scatter(parts, parts.new_empty(parts.shape[1:]), group_of(handle))
    run_overlapped_work()
    return reduction.finish()


def _save_handle(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.save_for_backward(inputs[1])
    ctx.parts = len(inputs[0])


_all_gather_op.register_fake(lambda x, _handle, size: x.new_empty(size, *x.shape))
_all_to_all_op.register_fake(lambda parts, _handle: parts.new_empty(parts.shape))
_reduce_scatter_op.register_fake(lambda parts, _handle: parts.new_empty(parts.shape[1:]))
_all_gather_op.register_autograd(
    lambda ctx, grad: (_reduce_scatter_op(grad, *ctx.saved_tensors), None, None), setup_context=_save_handle
)
_all_to_all_op.register_autograd(
    lambda ctx, grad: (_all_to_all_op(grad, *ctx.saved_tensors), None), setup_context=_save_handle
)
_reduce_scatter_op.register_autograd(
    lambda ctx, grad: (_all_gather_op(grad, *ctx.saved_tensors, ctx.parts), None), setup_context=_save_handle
)
