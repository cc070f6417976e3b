"""Pipeline parallelism: runs this rank's program, and sends hidden states and their gradients between stages.

PyTorch's own runner would keep a receive buffer and a sent tensor for every micro-batch until the step ends, so that
memory grows with the batch. This one keeps only those in flight.

The stages below the lowest trained weight keep their backward actions in the program, but those compute nothing, and no
gradient is sent to them.
"""

import contextlib
import functools
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, cast

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from megatron_pp.device.accelerator import Stopwatch
from megatron_pp.distributed.collectives import before_each_wait
from megatron_pp.distributed.mesh import Mesh
from megatron_pp.kernels.linear.gradient_accumulation import Job, WeightQueue, run_jobs
from megatron_pp.parallel.partition.fsdp_reshard_policy import choose_reshard_policy
from megatron_pp.parallel.partition.pipeline_stages import Layout
from megatron_pp.parallel.runtime.communication_overlap import HandOver, OverlapThreads
from megatron_pp.parallel.runtime.fsdp_executor import FSDPExecutor
from megatron_pp.parallel.runtime.oom import explained
from megatron_pp.parallel.runtime.pass_failure import PassFailure
from megatron_pp.parallel.schedule.fsdp_prefetch import ReshardPolicy
from megatron_pp.parallel.schedule.fsdp_units import HeadUse, lags_weight_gradients
from megatron_pp.parallel.schedule.pipeline_schedules import Action, Message, Overlapped
from megatron_pp.parallel.schedule.programs import LayerStep, Program, Receive, Send
from megatron_pp.utils.liveness import note_progress

SENDS_IN_FLIGHT = 3

StageStep = Callable[[int, int, Tensor | None], Tensor]
"""A function that runs a stage's forward.

It takes the stage, the micro-batch's index and the hidden states, which are None on the first stage. It returns the new
hidden states, or a scalar on the last stage.
"""


class Pipeline:
    """The pipeline runner of one rank.

    Only hidden states are sent. Every rank has the batch, so a stage looks everything else up by the micro-batch's
    index.
    """

    def __init__(self, layout: Layout, mesh: Mesh) -> None:
        self.layout = layout
        self._mesh = mesh
        self.queue = WeightQueue()
        self.failure = PassFailure(mesh, self._explained)
        self.stopwatch: Stopwatch[Sequence[Action]] | None = None
        """While this is set, it times every action. Two overlapped actions are timed as one."""
        self._overlap_threads = OverlapThreads(mesh.device)
        self.current_stage: int | None = None
        self._programs: dict[tuple[int, bool], Program] = {}
        self._programs_with_layer_steps: dict[tuple[int, bool, HeadUse], Program] = {}
        self._lowest_trained_layer = -1
        self._first_backward_stage = 0

    def end_backward_at(self, lowest_trained_layer: int) -> None:
        """Makes backwards stop at the lowest trained layer. Call it before the first pass.

        The layout cannot know that layer, since adapters over one base share a layout.
        """
        self._lowest_trained_layer = lowest_trained_layer
        self._first_backward_stage = sum(
            sublayers.stop <= 2 * lowest_trained_layer for sublayers in self.layout.sublayers[:-1]
        )

    @contextlib.contextmanager
    def explaining_out_of_memory(self) -> Iterator[None]:
        """Turns an OOM error in the body into one that names the stage and gives advice."""
        try:
            yield
        except RuntimeError as error:
            if (ours := self._explained(error)) is error:
                raise
            raise ours from error

    def _explained(self, error: Exception) -> Exception:
        stages = self.layout.stages_of(self._mesh.pp_rank)
        return explained(error, self.layout.memory.cfg, self._mesh.rank, stages, self.current_stage)

    def program(self, count: int, train: bool, head_use: HeadUse | None = None) -> Program:
        """Returns this rank's program for `count` micro-batches, with backwards if `train` is set.

        Given a `head_use`, the program also has layer steps with FSDP ops.
        """
        if (count, train) not in self._programs:
            programs = self.layout.memory.programs(self.layout.timeline(count, train))
            self._programs[count, train] = programs[self._mesh.pp_rank]
        if head_use is None:
            return self._programs[count, train]
        if (key := (count, train, head_use)) not in self._programs_with_layer_steps:
            self._programs_with_layer_steps[key] = self.layout.memory.with_layer_steps(
                self.program(count, train), self.reshard_policy, train, head_use, self._lowest_trained_layer
            )
        return self._programs_with_layer_steps[key]

    @functools.cached_property
    def reshard_policy(self) -> ReshardPolicy:
        """Returns this rank's reshard policy.

        It is chosen once, for the batch that the stages were planned for, so that all ranks of a stage choose alike.
        """
        memory = self.layout.memory
        count = self.layout.runnable_micro_batches(memory.workload.micro_batches)
        return choose_reshard_policy(memory, self._mesh.pp_rank, lambda: self.program(count, train=True))

    def run(
        self,
        program: Program,
        step: StageStep,
        new_hidden_states: Callable[[], Tensor],
        fsdp_executor: FSDPExecutor | None,
        train: bool,
    ) -> None:
        """Runs a program. One with layer steps needs an `fsdp_executor`.

        `new_hidden_states` allocates a tensor of the shape that stages send to each other.
        """
        work = _PassState(
            self.layout, self._first_backward_stage, self._mesh, self.queue, step, self._overlap_threads, fsdp_executor
        )
        steps = deque(each for each in program if not isinstance(each, Send | Receive) or work.is_wanted(each.message))
        with torch.set_grad_enabled(train):
            while steps:
                if isinstance(action := steps.popleft(), Receive):
                    work.receive(action, new_hidden_states())
                    continue
                if isinstance(action, Send):
                    work.send(action)
                    continue
                assert isinstance(action, Action)
                actions = [action, cast(Action, steps.popleft())] if isinstance(action, Overlapped) else [action]
                while fsdp_executor and steps and isinstance(steps[0], LayerStep):
                    fsdp_executor.expect(cast(LayerStep, steps.popleft()))
                work.wait_for_inputs(actions)
                if not self.failure.has_stopped:
                    self.current_stage = action.stage
                    timed = self.stopwatch.timing(actions) if self.stopwatch else contextlib.nullcontext()
                    name = " with ".join(f"{each.kind} stage {each.stage}" for each in actions)
                    with self.failure.stopping_on_error(action), torch.profiler.record_function(name), timed:
                        work.perform(actions)
                    note_progress(self._mesh.device)
                if self.failure.has_stopped:
                    for each in actions:
                        work.skip(each, new_hidden_states)
                    if fsdp_executor:
                        fsdp_executor.finish_after_failure()
        work.finish_sends(keep=0)
        if not self.failure.has_stopped:  # after a failure, the OOM message still needs it
            self.current_stage = None


class _SendInFlight(NamedTuple):
    work: Any
    tensor: Tensor
    """The tensor is held here so that its memory is not reused before the send has ended."""


class _PassState:
    """The state of one pass on this rank: its messages in flight, its autograd graphs and its deferred work."""

    def __init__(
        self,
        layout: Layout,
        first_backward_stage: int,
        mesh: Mesh,
        queue: WeightQueue,
        step: StageStep,
        overlap_threads: OverlapThreads,
        fsdp_executor: FSDPExecutor | None,
    ) -> None:
        self._ranks = layout.ranks
        self._lags_weight_gradients = lags_weight_gradients(layout.memory.cfg.parallel)
        self._first_backward_stage = first_backward_stage
        self._mesh = mesh
        self._queue = queue
        self._step = step
        self._overlap_threads = overlap_threads
        self._fsdp_executor = fsdp_executor
        self._tensors: dict[Message | None, Tensor] = {}
        """The tensors that wait to be sent, or to be used by an action."""
        self._receives: dict[Message | None, Any] = {}
        self._sends: deque[_SendInFlight] = deque()
        self._graphs: dict[tuple[int, int], tuple[Tensor | None, GradientEdge]] = {}
        self._weight_jobs: dict[tuple[int, int], deque[Job]] = {}

    def is_wanted(self, message: Message | None) -> bool:
        """Returns whether the message's stage exists and will use it."""
        if message is None:
            return False
        lowest_stage = 0 if message.is_forward else self._first_backward_stage
        return lowest_stage <= message.to_stage < len(self._ranks)

    def receive(self, receive: Receive, buffer: Tensor) -> None:
        self._tensors[receive.message] = buffer
        self._receives[receive.message] = dist.irecv(buffer, group=self._mesh.pp_group, group_src=receive.from_rank)

    def send(self, send: Send) -> None:
        tensor = self._tensors.pop(send.message)
        work = dist.isend(tensor, group=self._mesh.pp_group, group_dst=send.to_rank)
        self._sends.append(_SendInFlight(work, tensor))

    def wait_for_inputs(self, actions: Sequence[Action]) -> None:
        for action in actions:
            if action.need in self._receives:
                self._receives.pop(action.need).wait()
        self.finish_sends(keep=SENDS_IN_FLIGHT - 1)

    def finish_sends(self, keep: int) -> None:
        """Waits for the oldest sends until at most `keep` are in flight."""
        while len(self._sends) > keep:
            self._sends.popleft().work.wait()

    def perform(self, actions: Sequence[Action]) -> None:
        """Runs one action, or an overlapped forward and backward."""
        if len(actions) == 1:
            self._perform(actions[0], None)
        else:
            forward, backward = actions if actions[0].kind == "F" else actions[::-1]
            self._overlap_threads.run(
                functools.partial(self._perform, forward), functools.partial(self._perform, backward)
            )

    def _perform(self, action: Action, hand_over: HandOver | None) -> None:
        def other_work(may_be_another_pass: bool) -> None:
            """Computes something else before this action waits for a collective."""
            if action.kind == "B":
                self._queue.run_overlapped_work()
            if hand_over and may_be_another_pass:
                hand_over()

        with self._fsdp_executor.performing(action, hand_over) if self._fsdp_executor else contextlib.nullcontext():
            if action.kind != "F" and action.stage < self._first_backward_stage:
                return
            if action.kind == "W":
                run_jobs(self._weight_jobs.pop((action.stage, action.micro_batch)))
                return
            with before_each_wait(other_work):
                self._keep(action.result, self._forward(action) if action.kind == "F" else self._backward(action))

    def skip(self, action: Action, new_hidden_states: Callable[[], Tensor]) -> None:
        """Skips an action after a failure. It frees what was in flight, and gives zeros to the stage that waits."""
        self._graphs.clear()
        self._weight_jobs.clear()
        self._tensors.pop(action.need, None)
        if action.kind != "W":
            self._keep(action.result, new_hidden_states().zero_())

    def _forward(self, action: Action) -> Tensor:
        x = self._tensors.pop(action.need, None)
        has_backward = torch.is_grad_enabled() and action.stage >= self._first_backward_stage
        sends_a_gradient = has_backward and action.stage > self._first_backward_stage
        if x is not None and sends_a_gradient:
            x.requires_grad_()
        y = self._step(action.stage, action.micro_batch, x)
        if has_backward:  # an edge, unlike the tensor, lets the output's memory go once it is sent
            self._graphs[action.stage, action.micro_batch] = x if sends_a_gradient else None, get_gradient_edge(y)
        return y.detach()

    def _backward(self, action: Action) -> Tensor | None:
        key = action.stage, action.micro_batch
        x, output = self._graphs.pop(key)
        grad = self._tensors.pop(action.need, None)
        with contextlib.ExitStack() as stack:
            if action.kind == "I":
                self._weight_jobs[key] = stack.enter_context(self._queue.collecting())
            elif self._lags_weight_gradients:
                stack.enter_context(self._queue.keeping_a_backlog())
            # Autograd's own thread for a GPU would not know what to compute during the waits for collectives.
            if self._lags_weight_gradients:
                stack.enter_context(torch.autograd.set_multithreading_enabled(False))
            torch.autograd.backward([output], [torch.ones((), device=self._mesh.device) if grad is None else grad])
        return None if x is None else x.grad

    def _keep(self, message: Message | None, tensor: Tensor | None) -> None:
        """Keeps an action's result until it is sent or used, unless no stage wants it."""
        if self.is_wanted(message):
            assert tensor is not None
            self._tensors[message] = tensor.contiguous()
