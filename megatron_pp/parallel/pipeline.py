"""Runs this rank's part of a schedule, and moves the residual stream and its gradient between stages.

PyTorch supplies the order of work. Its own runner would keep a receive buffer and a sent tensor for every
micro-batch until the step ends, so that memory grows with the batch; this one keeps only those in flight.
"""

import contextlib
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from megatron_pp.distributed.mesh import Mesh
from megatron_pp.kernels.device import Stopwatch
from megatron_pp.kernels.main_grad import Job, WeightQueue
from megatron_pp.parallel.pass_failure import PassFailure
from megatron_pp.parallel.programs import Program, Receive, Send, rank_programs
from megatron_pp.parallel.schedules import Action, Message, forward_orders, simulate
from megatron_pp.parallel.stage_split import Layout

SENDS_IN_FLIGHT = 3

StageStep = Callable[[int, int, Tensor | None], Tensor]
"""(stage, micro-batch, residual stream or None on the first stage) -> that stream, or a scalar on the last."""


class Pipeline:
    """Only the residual stream travels. Every rank has the batch, so stages look the rest up by number."""

    def __init__(self, layout: Layout, mesh: Mesh) -> None:
        self.layout, self._mesh, self.queue = layout, mesh, WeightQueue()
        self.failure = PassFailure(mesh)
        self.stopwatch: Stopwatch[Action] | None = None
        """While set, it times every action."""
        self.current_stage: int | None = None
        self._programs: dict[tuple[int, bool], Program] = {}

    def run(self, step: StageStep, count: int, new_stream: Callable[[], Tensor], train: bool) -> None:
        """Forward, and backward if `train`, over `count` micro-batches."""
        work = _Work(self.layout.ranks, self._mesh, self.queue, step)
        with torch.set_grad_enabled(train):
            for action in self._program(count, train):
                if isinstance(action, Receive):
                    work.receive(action, new_stream())
                    continue
                if isinstance(action, Send):
                    work.send(action)
                    continue
                work.wait_for_input(action)
                if not self.failure.has_stopped:
                    self.current_stage = action.stage
                    timed = self.stopwatch.timing(action) if self.stopwatch else contextlib.nullcontext()
                    name = f"{action.kind} stage {action.stage}"
                    with self.failure.stopping_at_one(action), torch.profiler.record_function(name), timed:
                        work.perform(action)
                if self.failure.has_stopped:
                    work.pass_over(action, new_stream)
        work.finish_sends(keep=0)
        if not self.failure.has_stopped:  # else it says where memory ran out
            self.current_stage = None

    def _program(self, count: int, train: bool) -> Program:
        if (count, train) not in self._programs:
            layout = self.layout
            timeline = (
                layout.fastest(count)[1] if train else simulate(forward_orders(layout.ranks, count), layout.costs)
            )
            self._programs[count, train] = rank_programs(timeline, layout.ranks)[self._mesh.pp_rank]
        return self._programs[count, train]


class _Work:
    """What one pass has under way."""

    def __init__(self, stage_ranks: Sequence[int], mesh: Mesh, queue: WeightQueue, step: StageStep) -> None:
        self._ranks, self._mesh, self._queue, self._step = stage_ranks, mesh, queue, step
        self._tensors: dict[Message | None, Tensor] = {}
        """Those that wait to be sent or used."""
        self._receives: dict[Message | None, Any] = {}
        self._sends: deque[tuple[Any, Tensor]] = deque()
        self._graphs: dict[tuple[int, int], tuple[Tensor | None, GradientEdge]] = {}
        self._weight_jobs: dict[tuple[int, int], list[Job]] = {}

    def receive(self, receive: Receive, buffer: Tensor) -> None:
        self._tensors[receive.message] = buffer
        self._receives[receive.message] = dist.irecv(buffer, group=self._mesh.pp_group, group_src=receive.from_rank)

    def send(self, send: Send) -> None:
        tensor = self._tensors.pop(send.message)
        self._sends.append((dist.isend(tensor, group=self._mesh.pp_group, group_dst=send.to_rank), tensor))

    def wait_for_input(self, action: Action) -> None:
        if action.need in self._receives:
            self._receives.pop(action.need).wait()
        self.finish_sends(keep=SENDS_IN_FLIGHT - 1)

    def finish_sends(self, keep: int) -> None:
        while len(self._sends) > keep:
            self._sends.popleft()[0].wait()

    def perform(self, action: Action) -> None:
        if action.kind == "W":
            jobs = self._weight_jobs.pop((action.stage, action.micro_batch))
            jobs.reverse()
            while jobs:  # one at a time, so that each frees its activations
                jobs.pop()()
        else:
            self._keep(action.result, self._forward(action) if action.kind == "F" else self._backward(action))

    def pass_over(self, action: Action, new_stream: Callable[[], Tensor]) -> None:
        """After a failure: frees what was under way, and gives whoever waits for this action zeros."""
        self._graphs.clear()
        self._weight_jobs.clear()
        self._tensors.pop(action.need, None)
        if action.kind != "W":
            self._keep(action.result, new_stream().zero_())

    def _forward(self, action: Action) -> Tensor:
        x = self._tensors.pop(action.need, None)
        if x is not None and torch.is_grad_enabled():
            x.requires_grad_()
        y = self._step(action.stage, action.micro_batch, x)
        if torch.is_grad_enabled():  # an edge, unlike the tensor, lets the output's memory go once it is sent
            self._graphs[action.stage, action.micro_batch] = x, get_gradient_edge(y)
        return y.detach()

    def _backward(self, action: Action) -> Tensor | None:
        key = action.stage, action.micro_batch
        x, output = self._graphs.pop(key)
        grad = self._tensors.pop(action.need, None)
        with self._queue.collecting() if action.kind == "I" else contextlib.nullcontext() as jobs:
            torch.autograd.backward([output], [torch.ones((), device=self._mesh.device) if grad is None else grad])
        if jobs is not None:
            self._weight_jobs[key] = jobs
        return None if x is None else x.grad

    def _keep(self, message: Message | None, tensor: Tensor | None) -> None:
        if message is not None and 0 <= message.to_stage < len(self._ranks):
            assert tensor is not None
            self._tensors[message] = tensor.contiguous()
