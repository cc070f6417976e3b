"""Makes the moves of a program's visits, as forwards and backwards come to each part of their stages.

Hooks outside the compiled graphs tell where a pass is. Autograd runs the newest node first, so when the gradient of a
part's input is about to be used, all of that part's backward is over.
"""

import contextlib
import functools
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from megatron_pp.device.storage_recycler import Recycler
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

_OF_WEIGHTS = ("gather", "ready", "release")
_OF_GRADIENTS = ("open", "reduce", "add", "sum_copies")


class FSDPExecutor:
    def __init__(
        self, model: RankModel, gradients: DataParallel | None, queue: WeightQueue, device: torch.device
    ) -> None:
        self._gradients = gradients if isinstance(gradients, ShardedGradients) else None
        self._queue, self._activations = queue, OffloadedActivations(device)
        self._recycler = Recycler()
        self._sharded = [bucket for bucket in model.buckets if isinstance(bucket, ShardedBucket)]
        self._weights_of: defaultdict[FSDPUnit | None, list[ShardedBucket]] = defaultdict(list)
        self._gradients_of: defaultdict[FSDPUnit | None, list[Bucket]] = defaultdict(list)
        for sharded in reversed(self._sharded):
            self._weights_of[sharded.unit].append(sharded)
        for bucket in model.trained_buckets:
            self._gradients_of[bucket.unit].append(bucket)
        self._visits: deque[LayerStep] = deque()
        """Those of the running action or pair that are still to be made."""
        self._running: dict[bool, tuple[Action, HandOver | None]] = {}
        """By whether it is a forward."""
        self._to_save: FSDPOp | None = None
        self._saving = contextlib.ExitStack()
        for stage in model.decoders.values():
            layers = [layer for number, layer in stage.blocks() if number not in stage.mtp_layers]
            parts = [
                *([stage.embedding] if stage.is_first else []),
                *layers,
                *([stage.final_norm] if stage.is_last else []),
            ]
            for place, part in enumerate(parts):
                part.register_forward_pre_hook(functools.partial(self._before, place, len(parts)), prepend=True)

    def expect(self, visit: LayerStep) -> None:
        self._visits.append(visit)

    @contextlib.contextmanager
    def performing(self, action: Action, hand_over: HandOver | None) -> Iterator[None]:
        is_forward = action.kind == "F"
        self._running[is_forward] = action, hand_over
        try:
            self._reach(is_forward, 0)
            yield
            self._reach(is_forward, None)
        finally:
            del self._running[is_forward]
            if is_forward:
                self._saving.close()

    def pass_over(self) -> None:
        """After a failure: makes the collectives that are left, for which the other data ranks are waiting."""
        self._activations.forget()
        while self._visits:
            collectives = [move for move in self._visits[0].moves if move.kind in _OF_WEIGHTS + _OF_GRADIENTS]
            self._make_all(self._visits[0]._replace(moves=collectives))

    @contextlib.contextmanager
    def holding(self, modules: Iterable[nn.Module]) -> Iterator[None]:
        """Gathers these modules' weights, for a use that no program has."""
        wanted = {parameter for module in modules for parameter in module.parameters()}
        buckets = [bucket for bucket in self._sharded if any(slot.parameter in wanted for slot in bucket.slots)]
        for bucket in buckets:
            bucket.start_gather(self._recycler)
            bucket.ready()
        yield
        for bucket in buckets:
            bucket.release()

    def end_pass(self) -> None:
        self._visits.clear()
        self._activations.forget()
        self._recycler.free_the_rest()
        self._to_save = None
        for bucket in self._sharded:
            bucket.end_pass()

    def _before(self, place: int, parts: int, part: nn.Module, args: Sequence[Any]) -> None:
        if True not in self._running:  # a user calls the stage
            return
        self._reach(True, place)
        if move := self._to_save:
            self._to_save = None
            self._saving.enter_context(self._activations.saving((move.unit, move.micro_batch), part, *args))
        if place and args[0].grad_fn:  # a frozen embedding has no backward
            args[0].register_hook(functools.partial(self._after_backward, parts - place))

    def _after_backward(self, next_place: int, _grad: Tensor) -> None:
        self._queue.run_stale_jobs()  # the program keeps a gradient open for one more visit, and no longer
        self._reach(False, next_place)
        if self._queue.is_collecting:  # the weight gradients will come to the same place, in the same order
            self._queue.add(Job(functools.partial(self._reach, False, next_place)))

    def _reach(self, is_forward: bool, place: int | None) -> None:
        """Makes an action's visits up to `place`, or all. The other action of a pair must make its own in between."""
        action, hand_over = self._running[is_forward]
        if is_forward:
            self._saving.close()
        while visit := next((each for each in self._visits if each.action == action), None):
            if place is not None and visit.place > place:
                return
            if visit is self._visits[0]:
                self._make_all(visit)
            else:
                assert hand_over is not None
                hand_over()

    def _make_all(self, visit: LayerStep) -> None:
        """`visit` is the next one. If a move fails, that and the rest are left for `pass_over`."""
        for number, move in enumerate(visit.moves):
            self._make(move)
            self._visits[0] = visit._replace(moves=visit.moves[number + 1 :])
        self._visits.popleft()
        self._recycler.free_the_rest()

    def _make(self, move: FSDPOp) -> None:
        kind, recycler = move.kind, self._recycler
        if kind in _OF_WEIGHTS:
            for sharded in self._weights_of[move.unit]:
                if kind == "ready":
                    sharded.ready()
                else:
                    (sharded.start_gather if kind == "gather" else sharded.release)(recycler)
        elif kind in _OF_GRADIENTS:
            gradients = self._gradients
            assert gradients is not None
            with_memory = {"open": gradients.open, "reduce": gradients.start_reduction, "add": gradients.add_reduction}
            for bucket in self._gradients_of[move.unit]:
                if kind == "sum_copies":
                    gradients.start_hsdp_all_reduce(bucket)
                else:
                    with_memory[kind](bucket, recycler)
        elif kind == "save":
            self._to_save = move
        else:
            saved = self._activations
            steps = {"offload": saved.offload, "drop": saved.drop, "fetch": saved.fetch, "restore": saved.restore}
            steps[kind]((move.unit, move.micro_batch))
