"""The loss function of a run: cross-entropy, or a custom loss that the plug-in `trainer_cfg.loss` builds."""

import copy
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from megatron_pp.config.schema.user_code import explaining_user_errors
from megatron_pp.config.trainer import LossPlugIn
from megatron_pp.distributed.mesh import Mesh, portable, shared_failure
from megatron_pp.errors import ConfigError
from megatron_pp.kernels.loss.cross_entropy import NO_TARGET
from megatron_pp.model.micro_batch import MicroBatch
from megatron_pp.packed_model import PackedModel

Result = TypeVar("Result")
Batch = dict[str, Any]
LossFn = Callable[[Tensor, Batch], Tensor]


@dataclass(kw_only=True)
class Loss:
    """A custom loss, as `LossPlugIn.build` returns it.

    Give exactly one of `logprob_loss_fn` and `loss_fn`. Either returns the sum of the loss over a micro-batch.
    """

    logprob_loss_fn: LossFn | None = None
    """A function of each target's log-probability, [batch, seq], and the batch. The full logits are never built."""
    loss_fn: LossFn | None = None
    """A function of the model's outputs, which are logits or a value head's values, and the batch."""
    prepare: Callable[[list[Batch]], list[Batch]] | None = None
    """A function that gets this data-parallel rank's micro-batches before each pass, and returns those to use.

    It may call a model.
    """
    per_sample: bool = False
    """Whether the sum is divided by the global number of samples, instead of that of targets."""


class MeanLoss(NamedTuple):
    """The mean loss of a global batch."""

    value: float
    divisor: int
    """The number of targets or samples that it is the mean over."""


class RunLoss:
    """Runs the model's training and evaluation passes with the run's loss. Every rank calls each method."""

    def __init__(self, model: PackedModel, loss: Loss, name: str) -> None:
        self._model, self._loss, self._name = model, loss, name

    def forward_backward(self, batches: list[Batch]) -> MeanLoss:
        return self._run(self._model.forward_backward, batches)

    def evaluate(self, batches: list[Batch]) -> MeanLoss:
        return self._run(self._model.evaluate, batches)

    def _run(self, run_pass: Callable[..., tuple[float, int]], batches: list[Batch]) -> MeanLoss:
        loss, mesh = self._loss, self._model.mesh
        if loss.prepare:
            batches = _on_all_ranks(functools.partial(self._prepared, loss.prepare, batches), mesh)
        scale = 1.0
        samples = None
        if loss.per_sample:
            targets, samples = self._global_counts(batches)
            scale = max(targets, 1) / max(samples, 1)  # the pass divides by the count of targets
        given = {"loss_fn": loss.loss_fn, "logprob_loss_fn": loss.logprob_loss_fn}
        functions = {key: functools.partial(self._call, fn, scale) for key, fn in given.items() if fn}
        value, targets = run_pass(batches, **functions)
        return MeanLoss(value, targets if samples is None else samples)

    def _prepared(self, prepare: Callable[[list[Batch]], list[Batch]], batches: list[Batch]) -> list[Batch]:
        with explaining_user_errors(f"prepare of {self._name}"):
            batches = prepare(batches)
        if not isinstance(batches, list):
            raise ConfigError(
                f"prepare of {self._name} returned {type(batches).__name__}", advice="return the list of micro-batches"
            )
        return batches

    def _global_counts(self, batches: list[Batch]) -> list[int]:
        """Returns the number of targets and the number of samples, each summed over the data-parallel ranks."""
        mesh, vocab_size = self._model.mesh, self._model.model_cfg.sizes.vocab
        with mesh.sync_errors():
            targets = [MicroBatch.check(batch, vocab_size).targets for batch in batches]
        target_count = sum(int((rows != NO_TARGET).sum()) for rows in targets)
        sample_count = sum(len(rows) for rows in targets)
        return mesh.sum_over_dp(torch.tensor([target_count, sample_count], device=mesh.device)).tolist()

    def _call(self, fn: LossFn, scale: float, outputs: Tensor, batch: Batch) -> Tensor:
        with explaining_user_errors(self._name):
            total = fn(outputs, batch)
        return total.float() * scale if isinstance(total, Tensor) else total  # the pass refuses anything else


def build_loss(plug_in: LossPlugIn | None, model: PackedModel, make_reference: Callable[[], PackedModel]) -> RunLoss:
    """Builds the plug-in's loss, or cross-entropy if there is no plug-in. Every rank calls it.

    `make_reference` builds the frozen reference model. It is called at most once, and only if the plug-in asks for one.
    """
    if plug_in is None:
        return RunLoss(model, Loss(), "cross-entropy")
    name = f"trainer_cfg.loss ({plug_in.tag})"

    @functools.cache
    def frozen_reference() -> PackedModel:
        model.mesh.raise_on_all_ranks(None)  # every call of a model begins with this collective; see _on_all_ranks
        return make_reference()

    def build() -> Loss:
        with explaining_user_errors(f"build() of {name}"):
            # A copy builds the loss, so that attributes which build() sets stay out of the config.
            loss = copy.deepcopy(plug_in).build(frozen_reference)
        if not isinstance(loss, Loss):
            raise ConfigError(f"build() of {name} returned {type(loss).__name__}", advice="return a megatron_pp.Loss")
        if (loss.loss_fn is None) == (loss.logprob_loss_fn is None):
            raise ConfigError(f"the Loss of {name} needs exactly one of logprob_loss_fn and loss_fn", advice="give one")
        return loss

    return RunLoss(model, _on_all_ranks(build, model.mesh), name)


def _on_all_ranks(action: Callable[[], Result], mesh: Mesh) -> Result:
    """Runs user code that may call a model, and raises on all ranks if it fails on any.

    `mesh.sync_errors` would not do. When one rank fails, the others may be anywhere up to their next call of a model.
    Such a call begins with a collective that asks all ranks for errors, and raises any that it receives. So a rank that
    has failed repeats its error until every rank has arrived here with one.
    """
    own_error = None
    try:
        result = action()
    except Exception as error:
        own_error = error
    error_to_send = portable(own_error) if own_error else None
    while first := mesh.first_of(error_to_send):
        if first.from_all:
            raise own_error if own_error is not None and own_error is not error_to_send else shared_failure(first)
        error_to_send = error_to_send or shared_failure(first)
    return result
