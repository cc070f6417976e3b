"""The ranks of a job as a grid of pipeline by data by context by tensor ranks. Experts are split within a stage."""

import contextlib
import copy
import functools
import math
from collections.abc import Callable, Iterator
from datetime import timedelta
from typing import Any, NamedTuple, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_pp.config.parallel import ParallelConfig
from megatron_pp.device.accelerator import HOST, calm_socket_threads, use_expandable_segments
from megatron_pp.distributed.collectives import Peers, sparing_options
from megatron_pp.distributed.process import Place, current_place
from megatron_pp.distributed.process_group import join_job
from megatron_pp.errors import MegatronPPError, TrainingError
from megatron_pp.storage.faults import is_transient
from megatron_pp.utils.torch_internals import timeout_of

Value = TypeVar("Value")


class FirstValue(NamedTuple):
    rank: int
    value: Any
    from_all: bool
    """Whether every rank had one."""


class Mesh:
    """This rank's process groups, and small collectives over them. In a job of one process they all do nothing."""

    def __init__(self, parallel: ParallelConfig, place: Place | None = None, timeout: timedelta | None = None) -> None:
        self.rank, self.world_size, *_ = place or current_place()
        self.pp, self.tp, self.cp, self.ep = parallel.pp, parallel.tp, parallel.cp, parallel.ep
        self.zero, self.zero_ranks = parallel.zero, parallel.zero_ranks
        self.dp = parallel.data_parallel_size(self.world_size)
        self.device = HOST if place else join_job(timeout)
        self._timeout = timeout
        self.patience = timeout or dist.default_pg_timeout
        """How long a rank waits for another."""
        self.current_patience = self.patience
        """The same, but longer inside `waiting_up_to`."""
        self._groups: list[Any] = []
        self._control_device = HOST if self.device.type == "meta" else self.device
        if self.ep > 1:  # an expert rank's row counts change with every micro-batch
            use_expandable_segments(self.device)
        # The more often ranks talk, the closer they sit: tensor ranks are neighbours, and stages farthest apart.
        tp, run, stage = self.tp, self.tp * self.cp, self.world_size // self.pp
        # Weights and gradients travel for much of a step. They get groups of their own, so nothing queues behind them.
        brief, lasting = functools.cache(self._every), functools.cache(self._every)
        self.tensor, self.context, self.sequence = brief(tp, 1), brief(self.cp, tp), brief(run, 1)
        self.experts = brief(self.ep, 1)
        self.data, self.stage = brief(self.dp, run), brief(stage, 1)
        splits = {"none": 1, "tensor": tp, "expert": self.ep}
        spans = {split: parallel.ranks_of_a_replica(stage, parts) for split, parts in splits.items()}
        self.replicas = {split: lasting(spans[split] // parts, parts) for split, parts in splits.items()}
        """For each way to split a weight, the ranks that use the same part of it as this one, and shard its state."""
        across = functools.cache(self._every)
        self.copies = {split: across(stage // span, span) for split, span in spans.items()}
        """With `zero_ranks`, the ranks that hold the same shard as this one."""
        self.one_replica = brief(math.lcm(*spans.values()), 1)
        """The fewest neighbours that between them have all of the stage's state."""
        pipeline = self._every(self.pp, stage, sparing_options(self.device, timeout))
        self.pp_group, self.pp_rank, self.dp_rank = pipeline.group, pipeline.rank, self.data.rank
        if self.world_size > 1:
            calm_socket_threads()
        if self.world_size > 1 and self.device.type != "meta":
            self._connect(pipeline)

    def _connect(self, pipeline: Peers) -> None:
        """Uses every group once, in each way that training will.

        NCCL makes a communicator, and the connections between two ranks, at their first use. In the middle of a step
        that would block the host, and might not find the memory.
        """
        token = torch.zeros(1, device=self.device)
        dist.all_reduce(token)
        of_a_stage = self.tensor, self.context, self.sequence, self.experts, self.data, self.stage, self.one_replica
        for peers in dict.fromkeys((*of_a_stage, *self.replicas.values(), *self.copies.values(), pipeline)):
            if peers.size > 1:
                dist.all_reduce(token, group=peers.group)
        for peers in dict.fromkeys((self.tensor, self.context, self.experts)):
            if peers.size > 1:
                dist.all_to_all_single(token.repeat(peers.size), token.repeat(peers.size), group=peers.group)
        # Stages send to the next rank and back, and interleaved ones from the last rank to the first.
        neighbours = {tuple(sorted((rank, (rank + 1) % self.pp))) for rank in range(self.pp)} if self.pp > 1 else set()
        for low, high in sorted(neighbours, key=lambda pair: (pair[0] % 2, pair)):
            for sender, receiver in ((low, high), (high, low)):
                if self.pp_rank == sender:
                    dist.send(token, group=self.pp_group, group_dst=receiver)
                elif self.pp_rank == receiver:
                    dist.recv(token, group=self.pp_group, group_src=sender)

    def _every(self, size: int, stride: int, options: Any = None) -> Peers:
        """Divides all ranks into groups of `size` that are `stride` apart, and returns this rank's."""
        if size == 1:
            return Peers()
        groups = torch.arange(self.world_size).view(-1, size, stride).transpose(1, 2).flatten(0, 1)
        own, _ = dist.new_subgroups_by_enumeration(groups.tolist(), self._timeout, pg_options=options)
        self._groups.append(own)
        return Peers(size, self.rank // stride % size, own)

    @contextlib.contextmanager
    def waiting_up_to(self, timeout: timedelta) -> Iterator[None]:
        """Replaces PyTorch's limit on each collective that this rank starts in the body. It needs no other rank."""
        earlier = {group: timeout_of(group, self.device) for group in (dist.group.WORLD, *self._groups) if group}
        earlier_patience, self.current_patience = self.current_patience, timeout
        for group in earlier:
            group.set_timeout(timeout)
        try:
            yield
        finally:
            self.current_patience = earlier_patience
            for group, its_timeout in earlier.items():
                group.set_timeout(its_timeout)

    @property
    def overlaps_forward_with_backward(self) -> bool:
        """Whether a forward and a backward can hide each other's traffic. Tensor traffic has too little in between."""
        return self.ep > 1 or self.cp > 1

    @staticmethod
    def alone(device: torch.device = HOST) -> "Mesh":
        """This process by itself, whatever job it was started in."""
        mesh = Mesh(ParallelConfig(), Place(rank=0, world_size=1, local_rank=0, local_size=1))
        mesh.device = device
        return mesh

    def sum(self, tensor: Tensor) -> Tensor:
        """Sums `tensor` over all ranks, in place."""
        if self.world_size > 1:
            dist.all_reduce(tensor)
        return tensor

    def max(self, tensor: Tensor) -> Tensor:
        """Takes the elementwise maximum of `tensor` over all ranks, in place."""
        if self.world_size > 1:
            dist.all_reduce(tensor, op=dist.ReduceOp.MAX)
        return tensor

    def all_reduce_max(self, *numbers: float) -> list[float]:
        """Returns the maximum of each number over all ranks."""
        if self.world_size == 1:
            return list(numbers)
        return self.max(torch.tensor(numbers, dtype=torch.float64, device=self._control_device)).tolist()

    def share_of(self, samples: range) -> range:
        """This data rank's part of a global batch. If that does not split evenly, the first ranks take one more."""
        least, spare = divmod(len(samples), self.dp)
        start, stop = (rank * least + min(rank, spare) for rank in (self.dp_rank, self.dp_rank + 1))
        return samples[start:stop]

    def sum_over_dp(self, tensor: Tensor) -> Tensor:
        """Sums `tensor` over the data-parallel ranks, in place."""
        if self.dp > 1:
            dist.all_reduce(tensor, group=self.data.group)
        return tensor

    def sum_over_earlier_dp(self, count: int) -> Tensor:
        """Returns the sum of `count` over the data-parallel ranks before this one, as a scalar on the device."""
        counts = torch.zeros(self.dp, dtype=torch.int64, device=self.device)
        counts[self.dp_rank + 1 :].fill_(count)
        return self.sum_over_dp(counts)[self.dp_rank]

    def most_in_step(self, count: int) -> int:
        """Returns the highest `count` among the ranks that split experts or `zero` force to run as many passes.

        That is the whole stage, since tensor and context ranks tie one group of expert ranks to another.
        """
        if self.ep == self.zero == 1 or self.stage.size == 1:
            return count
        most = torch.tensor(count, device=self.device)
        dist.all_reduce(most, op=dist.ReduceOp.MAX, group=self.stage.group)
        return int(most)

    def gather_object(self, value: Value) -> list[Value]:
        """Every rank's value on rank 0, and nothing on the others."""
        values = [value] * self.world_size if self.rank == 0 else None
        if self.world_size > 1:
            dist.gather_object(value, values)
        return values or []

    def gather(self, value: Value) -> list[Value]:
        """Every rank's value, on every rank. Each costs a GPU a synchronisation, so this is for start-up."""
        values = [value] * self.world_size
        if self.world_size > 1:
            dist.all_gather_object(values, value)
        return values

    def broadcast_object(self, value: Value, rank: int = 0) -> Value:
        """The value of rank 0, or of `rank`, on every rank."""
        values = [value]
        if self.world_size > 1:
            dist.broadcast_object_list(values, src=rank, device=self._control_device)
        return values[0]

    def run_on_rank_0(self, action: Callable[[], Value]) -> Value | None:
        """Runs `action` on rank 0 while the other ranks wait. If it fails, all raise. Only rank 0 gets the result.

        Work that may outlast a collective's timeout, such as a download, uses distributed/long_work.py instead.
        """
        with self.sync_errors():
            return action() if self.rank == 0 else None

    def broadcast_result(self, action: Callable[[], Value]) -> Value:
        """Does the same as `run_on_rank_0`, and returns the result on every rank."""
        return cast(Value, self.broadcast_object(self.run_on_rank_0(action)))

    def first_of(self, value: Any) -> FirstValue | None:
        """Returns the value of the lowest rank that passed one, or None, for one small collective, if none did."""
        has_one = value is not None
        countdown, some_lack = self.all_reduce_max((self.world_size - self.rank) * has_one, not has_one)
        if not countdown:
            return None
        rank = self.world_size - int(countdown)
        return FirstValue(rank, self.broadcast_object(value, rank), from_all=not some_lack)

    @contextlib.contextmanager
    def sync_errors(self) -> Iterator[None]:
        """If the body fails on any rank, all raise. No rank may be left waiting inside it."""
        try:
            yield
        except Exception as error:
            self.raise_on_all_ranks(error)
        self.raise_on_all_ranks(None)

    def raise_on_all_ranks(self, own: Exception | None, as_it_is: bool = False) -> None:
        """Raises on every rank if any rank passes an error as `own`. All ranks must call it.

        Every rank raises the lowest failing rank's error, in its `portable` form. But a rank raises `own` unchanged
        if that is not one of this package's errors, or if `as_it_is` is set.
        """
        told = None if own is None else portable(own)
        if first := self.first_of(told):
            raise own if own is not None and (as_it_is or told is not own) else shared_failure(first)


class FlatMesh(Mesh):
    """All ranks as data ranks, for work that comes before the layout. It makes no group, as NCCL's take memory."""

    def __init__(self, timeout: timedelta | None = None) -> None:
        super().__init__(ParallelConfig(), timeout=timeout)

    def _every(self, size: int, stride: int, options: Any = None) -> Peers:
        return Peers() if size == 1 else Peers(size, self.rank, dist.group.WORLD)


def portable(error: Exception) -> MegatronPPError:
    """Returns an error that can be sent to other ranks. A foreign one might not pickle, so it becomes text."""
    if isinstance(error, MegatronPPError) and type(error).__module__ == MegatronPPError.__module__:
        error.is_transient = is_transient(error)
        return error
    # It may be a fault of that rank's hardware, which a restart would get past.
    return TrainingError(f"{type(error).__name__}: {error}", is_transient=True)


def shared_failure(first: FirstValue) -> MegatronPPError:
    """Returns the error for every rank to raise. It names the rank that failed, unless all did."""
    error = first.value
    if not first.from_all:
        error = copy.copy(error)
        error.args = (f"on rank {first.rank}: {error.problem}",)
    error.on_every_rank = True
    return error
