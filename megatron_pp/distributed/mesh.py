"""Builds the device mesh: the process groups for pipeline, data, context, tensor and expert parallelism.

The ranks form a grid of pipeline x data x context x tensor parallelism, in which the last axis varies fastest. So the
ranks that communicate most often are neighbours, and share a node, while pipeline stages are farthest apart. Expert
parallelism adds no axis: it shards the experts over `ep` neighbouring ranks of one pipeline stage.

A rank is in three kinds of group:

- Groups for activations and small reductions are `tensor`, `context`, `sequence`, `experts`, `data` and `stage`.
- Groups for weights and gradients are `replicas` (ZeRO and FSDP) and those of HSDP. Their collectives run for much of a
  step, so they have communicators of their own, and nothing queues behind them.
- The pipeline's group, `pp_group`, sends activations between stages.

The mesh also has the small collectives that keep the ranks' control flow in step, such as `broadcast_object`, and
`sync_errors`, which makes an error on one rank an error on all.
"""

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
from megatron_pp.device.accelerator import HOST, deprioritize_gloo_threads, use_expandable_segments
from megatron_pp.distributed.collectives import Peers, nccl_options_with_few_sms
from megatron_pp.distributed.process import Place, current_place
from megatron_pp.distributed.process_group import join_job
from megatron_pp.errors import MegatronPPError, TrainingError
from megatron_pp.storage.faults import is_transient
from megatron_pp.utils.torch_internals import timeout_of

Value = TypeVar("Value")


class FirstValue(NamedTuple):
    """The result of `Mesh.first_of`: the lowest rank that had a value, and that value."""

    rank: int
    value: Any
    from_all: bool
    """This is true if every rank had a value."""


class Mesh:
    """This rank's process groups, and small collectives over them. In a job of one process they all do nothing."""

    def __init__(self, parallel: ParallelConfig, place: Place | None = None, timeout: timedelta | None = None) -> None:
        self.rank, self.world_size, *_ = place or current_place()
        self.pp, self.tp, self.cp, self.ep = parallel.pp, parallel.tp, parallel.cp, parallel.ep
        self.zero, self.zero_ranks = parallel.zero, parallel.zero_ranks
        self.dp = parallel.data_parallel_size(self.world_size)
        self.device = HOST if place else join_job(timeout)
        self._timeout = timeout
        self.default_timeout = timeout or dist.default_pg_timeout
        """The time for which a rank waits for another."""
        self.current_timeout = self.default_timeout
        """The timeout that holds now, which differs from the default inside `waiting_up_to`."""
        self._groups: list[Any] = []
        self._control_device = HOST if self.device.type == "meta" else self.device
        if self.ep > 1:  # the number of tokens that a rank's experts get changes with every micro-batch
            use_expandable_segments(self.device)
        sequence_size = self.tp * self.cp
        stage_size = self.world_size // self.pp
        # Within each of these three kinds, groups of the same ranks share one communicator.
        activation_group = functools.cache(self._new_groups)
        weight_group = functools.cache(self._new_groups)
        hsdp_group = functools.cache(self._new_groups)
        self.tensor = activation_group(self.tp, 1)
        self.context = activation_group(self.cp, self.tp)
        self.sequence = activation_group(sequence_size, 1)
        """The tensor- and context-parallel ranks that work on the same sequences as this one."""
        self.experts = activation_group(self.ep, 1)
        self.data = activation_group(self.dp, sequence_size)
        self.stage = activation_group(stage_size, 1)
        """The ranks with the same pipeline rank as this one."""
        splits = {"none": 1, "tensor": self.tp, "expert": self.ep}
        spans = {split: parallel.ranks_of_a_replica(stage_size, parts) for split, parts in splits.items()}
        self.replicas = {split: weight_group(spans[split] // parts, parts) for split, parts in splits.items()}
        """The ranks that use the same part of a weight as this one, and shard its state with ZeRO or FSDP.

        The key says which parallelism splits the weight: none, tensor or expert.
        """
        self.hsdp_peers = {split: hsdp_group(stage_size // span, span) for split, span in spans.items()}
        """Under HSDP (`zero_ranks`), these ranks hold the same shard as this one, each in another replica."""
        self.one_replica = activation_group(math.lcm(*spans.values()), 1)
        """The fewest neighbouring ranks that between them hold all of the stage's state."""
        pipeline = self._new_groups(self.pp, stage_size, nccl_options_with_few_sms(self.device, timeout))
        self.pp_group = pipeline.group
        self.pp_rank = pipeline.rank
        self.dp_rank = self.data.rank
        if self.world_size > 1:
            deprioritize_gloo_threads()
        if self.world_size > 1 and self.device.type != "meta":
            self._warm_up_groups(pipeline)

    def _warm_up_groups(self, pipeline: Peers) -> None:
        """Uses every group once, in each way that training will.

        NCCL makes a communicator, and the connections between two ranks, at their first use. In the middle of a step
        that would block the host, and might not find the memory.
        """
        token = torch.zeros(1, device=self.device)
        dist.all_reduce(token)
        of_a_stage = self.tensor, self.context, self.sequence, self.experts, self.data, self.stage, self.one_replica
        for peers in dict.fromkeys((*of_a_stage, *self.replicas.values(), *self.hsdp_peers.values(), pipeline)):
            if peers.size > 1:
                dist.all_reduce(token, group=peers.group)
        for peers in dict.fromkeys((self.tensor, self.context, self.experts)):
            if peers.size > 1:
                dist.all_to_all_single(token.repeat(peers.size), token.repeat(peers.size), group=peers.group)
        # Stages send to the next rank and back, and interleaved ones from the last rank to the first.
        neighbours = {tuple(sorted((rank, (rank + 1) % self.pp))) for rank in range(self.pp)} if self.pp > 1 else set()
        # The pairs that begin at an even rank connect first, all at once, and then the others do.
        for low, high in sorted(neighbours, key=lambda pair: (pair[0] % 2, pair)):
            for sender, receiver in ((low, high), (high, low)):
                if self.pp_rank == sender:
                    dist.send(token, group=self.pp_group, group_dst=receiver)
                elif self.pp_rank == receiver:
                    dist.recv(token, group=self.pp_group, group_src=sender)

    def _new_groups(self, size: int, stride: int, options: Any = None) -> Peers:
        """Divides all ranks into groups of `size` that are `stride` apart, and returns this rank's."""
        if size == 1:
            return Peers()
        groups = torch.arange(self.world_size).view(-1, size, stride).transpose(1, 2).flatten(0, 1)
        own, _ = dist.new_subgroups_by_enumeration(groups.tolist(), self._timeout, pg_options=options)
        self._groups.append(own)
        return Peers(size, self.rank // stride % size, own)

    @contextlib.contextmanager
    def waiting_up_to(self, timeout: timedelta) -> Iterator[None]:
        """Sets the timeout of each collective that this rank starts in the body. Other ranks need not call it."""
        earlier = {group: timeout_of(group, self.device) for group in (dist.group.WORLD, *self._groups) if group}
        earlier_current = self.current_timeout
        self.current_timeout = timeout
        for group in earlier:
            group.set_timeout(timeout)
        try:
            yield
        finally:
            self.current_timeout = earlier_current
            for group, its_timeout in earlier.items():
                group.set_timeout(its_timeout)

    @staticmethod
    def alone(device: torch.device = HOST) -> "Mesh":
        """Returns a mesh of this process by itself, whatever job it was started in."""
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
        """Returns this data-parallel rank's part of a global batch. The first ranks take any samples left over."""
        least, spare = divmod(len(samples), self.dp)
        start = self.dp_rank * least + min(self.dp_rank, spare)
        stop = (self.dp_rank + 1) * least + min(self.dp_rank + 1, spare)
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

    def max_over_lockstep_ranks(self, count: int) -> int:
        """Returns the highest `count` among the ranks that must all run the same number of micro-batches.

        Expert parallelism and ZeRO above stage 1 force that, since each pass has collectives. It then holds for the
        whole pipeline stage, since tensor and context parallelism tie one expert-parallel group to another.
        """
        if self.ep == self.zero == 1 or self.stage.size == 1:
            return count
        most = torch.tensor(count, device=self.device)
        dist.all_reduce(most, op=dist.ReduceOp.MAX, group=self.stage.group)
        return int(most)

    def gather_object(self, value: Value) -> list[Value]:
        """Returns every rank's value on rank 0, and an empty list on the others."""
        values = [value] * self.world_size if self.rank == 0 else None
        if self.world_size > 1:
            dist.gather_object(value, values)
        return values or []

    def gather(self, value: Value) -> list[Value]:
        """Returns every rank's value on every rank. This all-gather synchronises the GPU, so it is for start-up."""
        values = [value] * self.world_size
        if self.world_size > 1:
            dist.all_gather_object(values, value)
        return values

    def broadcast_object(self, value: Value, rank: int = 0) -> Value:
        """Returns the value of rank 0, or of `rank`, on every rank."""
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
        """Returns the value of the lowest rank whose `value` is not None.

        If no rank has one, it returns None and costs only one small all-reduce.
        """
        has_one = value is not None
        own_countdown = self.world_size - self.rank if has_one else 0  # so the maximum is that of the lowest rank
        countdown, some_lack = self.all_reduce_max(own_countdown, not has_one)
        if not countdown:
            return None
        rank = self.world_size - int(countdown)
        return FirstValue(rank, self.broadcast_object(value, rank), from_all=not some_lack)

    @contextlib.contextmanager
    def sync_errors(self) -> Iterator[None]:
        """Raises on every rank if the body fails on any. The body must have no collective that a failure could skip."""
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
        portable_error = None if own is None else portable(own)
        if first := self.first_of(portable_error):
            if own is not None and (as_it_is or portable_error is not own):
                raise own
            raise shared_failure(first)


class FlatMesh(Mesh):
    """A mesh in which all ranks are data-parallel, for work that comes before the layout is chosen.

    It uses only the default process group, since each NCCL communicator takes GPU memory.
    """

    def __init__(self, timeout: timedelta | None = None) -> None:
        super().__init__(ParallelConfig(), timeout=timeout)

    def _new_groups(self, size: int, stride: int, options: Any = None) -> Peers:
        return Peers() if size == 1 else Peers(size, self.rank, dist.group.WORLD)


def portable(error: Exception) -> MegatronPPError:
    """Returns a form of `error` that can be sent to other ranks. A foreign error may not pickle, so it becomes text."""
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
