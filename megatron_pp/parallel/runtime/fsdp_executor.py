"""Runs FSDP's all-gathers, reduce-scatters and offloads from each layer's hooks.

`schedule/fsdp_prefetch.py` has planned the ops, as a list of layer steps. Hooks outside the compiled graphs tell how
far a forward or backward has come, and the steps up to that point are then run. A forward has a pre-hook on each part
of the stage. A backward has a hook on the gradient of each part's input: autograd runs the newest node first, so when
that gradient is about to be used, all of that part's backward is over.
"""

import contextlib
import functools
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from megatron_pp.device.storage_recycler import StorageRecycler
from megatron_pp.kernels.linear.gradient_accumulation import Job, WeightQueue
from megatron_pp.parallel.runtime.communication_overlap import HandOver
from megatron_pp.parallel.runtime.rank_model import RankModel
from megatron_pp.parallel.schedule.fsdp_units import FSDPUnit
from megatron_pp.parallel.schedule.pipeline_schedules import Action
from megatron_pp.parallel.schedule.programs import FSDPOp, LayerStep
from megatron_pp.parallel.zero.activation_offloading import OffloadedActivations
from megatron_pp.parallel.zero.buckets import Bucket
from megatron_pp.parallel.zero.data_parallel import DataParallel
from megatron_pp.parallel.zero.fsdp import ShardedBucket, ShardedGradients

_WEIGHT_OPS = ("all_gather", "wait_for_weights", "reshard")
_GRADIENT_OPS = ("allocate_gradients", "reduce_scatter", "accumulate", "all_reduce")


class FSDPExecutor:
    """Runs the layer steps of one rank's program, in their planned order."""

    def __init__(
        self, model: RankModel, gradients: DataParallel | None, queue: WeightQueue, device: torch.device
    ) -> None:
        self._gradients = gradients if isinstance(gradients, ShardedGradients) else None
        self._queue = queue
        self._activations = OffloadedActivations(device)
        self._recycler = StorageRecycler()
        self._sharded = [bucket for bucket in model.buckets if isinstance(bucket, ShardedBucket)]
        self._weights_of: defaultdict[FSDPUnit | None, list[ShardedBucket]] = defaultdict(list)
        self._gradients_of: defaultdict[FSDPUnit | None, list[Bucket]] = defaultdict(list)
        for sharded in reversed(self._sharded):
            self._weights_of[sharded.unit].append(sharded)
        for bucket in model.trained_buckets:
            self._gradients_of[bucket.unit].append(bucket)
        self._steps: deque[LayerStep] = deque()
        """The layer steps of the running actions that have not run yet."""
        self._running: dict[bool, tuple[Action, HandOver | None]] = {}
        """The running actions, by whether they are a forward. There are two if they are overlapped."""
        self._to_save: FSDPOp | None = None
        self._saving = contextlib.ExitStack()
        for stage in model.decoders.values():
            parts: list[nn.Module] = [layer for number, layer in stage.blocks() if number not in stage.mtp_layers]
            if stage.is_first:
                parts.insert(0, stage.embedding)
            if stage.is_last:
                parts.append(stage.final_norm)
            for position, part in enumerate(parts):
                part.register_forward_pre_hook(
                    functools.partial(self._before_forward, position, len(parts)), prepend=True
                )

    def expect(self, step: LayerStep) -> None:
        """Queues a layer step of the actions that are about to run."""
        self._steps.append(step)

    @contextlib.contextmanager
    def performing(self, action: Action, hand_over: HandOver | None) -> Iterator[None]:
        """Wraps an action. It runs the action's first layer step before the body, and any that are left after it."""
        is_forward = action.kind == "F"
        self._running[is_forward] = action, hand_over
        try:
            self._advance_to(is_forward, 0)
            yield
            self._advance_to(is_forward, None)
        finally:
            del self._running[is_forward]
            if is_forward:
                self._saving.close()

    def finish_after_failure(self) -> None:
        """Runs only the remaining collectives after a failure, since the other data-parallel ranks wait for them."""
        self._activations.forget()
        while self._steps:
            collectives = [op for op in self._steps[0].ops if op.kind in _WEIGHT_OPS + _GRADIENT_OPS]
            self._run_step(self._steps[0]._replace(ops=collectives))

    @contextlib.contextmanager
    def gathered(self, modules: Iterable[nn.Module]) -> Iterator[None]:
        """Keeps these modules' weights gathered in the body, for a use outside any program."""
        wanted = {parameter for module in modules for parameter in module.parameters()}
        buckets = [bucket for bucket in self._sharded if any(slot.parameter in wanted for slot in bucket.slots)]
        for bucket in buckets:
            bucket.start_gather(self._recycler)
            bucket.wait_for_weights()
        yield
        for bucket in buckets:
            bucket.reshard()

    def end_pass(self) -> None:
        """Reshards all weights and frees what the pass has left, whether or not it succeeded."""
        self._steps.clear()
        self._activations.forget()
        self._recycler.clear_pool()
        self._to_save = None
        for bucket in self._sharded:
            bucket.end_pass()

    def _before_forward(self, position: int, parts: int, part: nn.Module, args: Sequence[Any]) -> None:
        """Runs the layer steps up to a part's forward, and hooks the end of that part's backward."""
        if True not in self._running:  # no forward of a program is running, so a user has called the stage directly
            return
        self._advance_to(True, position)
        if op := self._to_save:
            self._to_save = None
            self._saving.enter_context(self._activations.saving((op.unit, op.micro_batch), part, *args))
        hidden = args[0]
        if position > 0 and hidden.grad_fn:  # a frozen embedding has no backward
            hidden.register_hook(functools.partial(self._after_backward, parts - position))

    def _after_backward(self, next_position: int, _grad: Tensor) -> None:
        self._queue.run_stale_jobs()  # the program keeps a gradient allocated for only one more layer step
        self._advance_to(False, next_position)
        # The deferred weight gradients will pass the same layer steps, in the same order.
        if self._queue.is_collecting:
            self._queue.add(Job(functools.partial(self._advance_to, False, next_position)))

    def _advance_to(self, is_forward: bool, position: int | None) -> None:
        """Runs an action's layer steps up to `position`, or all of them if that is None.

        If the next step in the plan belongs to the other of two overlapped actions, it hands over to that one.
        """
        action, hand_over = self._running[is_forward]
        if is_forward:
            self._saving.close()
        while step := next((queued for queued in self._steps if queued.action == action), None):
            if position is not None and step.position > position:
                return
            if step is self._steps[0]:
                self._run_step(step)
            else:
                assert hand_over is not None
                hand_over()

    def _run_step(self, step: LayerStep) -> None:
        """Runs the ops of the next layer step. If one fails, it and the rest are left for `finish_after_failure`."""
        for number, op in enumerate(step.ops):
            self._run_op(op)
            self._steps[0] = step._replace(ops=step.ops[number + 1 :])
        self._steps.popleft()
        self._recycler.clear_pool()

    def _run_op(self, op: FSDPOp) -> None:
        if op.kind in _WEIGHT_OPS:
            for sharded in self._weights_of[op.unit]:
                self._run_on_weights(op.kind, sharded)
        elif op.kind in _GRADIENT_OPS:
            for bucket in self._gradients_of[op.unit]:
                self._run_on_gradients(op.kind, bucket)
        elif op.kind == "save":
            self._to_save = op
        else:
            saved = self._activations
            methods = {"offload": saved.offload, "drop": saved.drop, "fetch": saved.fetch, "restore": saved.restore}
            methods[op.kind]((op.unit, op.micro_batch))

    def _run_on_weights(self, kind: str, bucket: ShardedBucket) -> None:
        if kind == "all_gather":
            bucket.start_gather(self._recycler)
        elif kind == "wait_for_weights":
            bucket.wait_for_weights()
        else:
            bucket.reshard(self._recycler)

    def _run_on_gradients(self, kind: str, bucket: Bucket) -> None:
        assert self._gradients is not None
        if kind == "allocate_gradients":
            self._gradients.allocate(bucket, self._recycler)
        elif kind == "reduce_scatter":
            self._gradients.start_reduce_scatter(bucket, self._recycler)
        elif kind == "accumulate":
            self._gradients.accumulate(bucket, self._recycler)
        else:
            self._gradients.start_hsdp_all_reduce(bucket)
