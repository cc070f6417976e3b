"""Retries a step whose loss or gradient is not finite, to tell bad data from a transient fault and a faulty GPU.

Each failed try is followed by an SDC check, and then by another try with the same batch and dropout masks. A try that
is finite shows a transient fault. One that fails as an earlier one did points to the data or the weights.
"""

import logging
import math
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

from megatron_pp.errors import NotFiniteError, TrainingError
from megatron_pp.fault_tolerance.sdc.detector import SDCDetector
from megatron_pp.fault_tolerance.sdc.faults import Fault, describe_ranks, error_for
from megatron_pp.optim.distributed_optimizer import StepResult
from megatron_pp.packed_model import PackedModel, internals_of, optimizer_of

logger = logging.getLogger(__name__)

MOST_TRIES = 3
MOST_TRANSIENT_FAULTS, WITHIN_STEPS = 3, 1000
"""A rank with this many transient faults within this many steps counts as faulty."""


class _Failure(NamedTuple):
    """Describes a try that was not finite. Every rank holds the same value."""

    what: str
    """Either "loss" or "gradient"."""
    places: dict[int, str]
    """Where the values arose, by rank. Of several ranks, any one may have sent them to the others."""


class StepRetry:
    """Runs the trainer's steps on every rank. A finite step costs no extra collective and no wait for the GPU."""

    def __init__(self, model: PackedModel, detector: SDCDetector, announce: Callable[[str], None]) -> None:
        """`announce` is given the name of each check and retry as it begins, so that its timeout can start anew."""
        self._model, self._mesh, self._detector, self._announce = model, model.mesh, detector, announce
        self._steps_with_faults: defaultdict[tuple[int, ...], list[int]] = defaultdict(list)

    def step(
        self, step: int, forward_backward: Callable[[], float], update: Callable[[], StepResult]
    ) -> tuple[float, StepResult]:
        """Returns the loss and update of the first try that is finite, or that fails as an earlier one did."""
        failures: list[_Failure] = []
        while True:
            loss, error = self._try_forward_backward(forward_backward)
            if math.isfinite(loss):
                result = self._update(update)
                if math.isfinite(result.grad_norm):
                    self._report_transient(step, failures)
                    return loss, result
                if (failure := self._failure_of_gradient()) in failures:
                    self._report_data(step, failure)
                    return loss, result
                internals_of(self._model).random.training_passes -= 1  # so that the retry draws the same dropout masks
            else:
                if (failure := _Failure("loss", self._detector.non_finite.origins())) in failures:
                    self._report_data(step, failure)
                    if error:
                        raise error
                    return loss, self._update(update)
                self._model.zero_grad()
            failures.append(failure)
            self._announce(f"the SDC check of step {step}, which was not finite")
            self._detector.check(step)
            if len(failures) == MOST_TRIES:
                suspects = {rank for each in failures for rank in each.places}
                evidence = f"{MOST_TRIES} tries of the step were not finite, each in another way"
                raise error_for(Fault(suspects, evidence, is_certain=len(suspects) == 1), step, self._mesh)
            self._announce(f"another try of step {step}")

    def _try_forward_backward(self, forward_backward: Callable[[], float]) -> tuple[float, TrainingError | None]:
        """Returns the loss. If `model_cfg.check_nan` raised an error, returns NaN and that error."""
        self._detector.non_finite.reset()
        try:
            return forward_backward(), None
        except NotFiniteError as error:
            return math.nan, error

    def _update(self, update: Callable[[], StepResult]) -> StepResult:
        self._detector.checksums.record_use()
        result = update()
        self._detector.checksums.record_update()
        return result

    def _failure_of_gradient(self) -> _Failure:
        if places := self._detector.non_finite.origins():
            return _Failure("gradient", places)
        # Only weight gradients are left, and each shard of those is a sum over the ranks of its stage.
        own = self._mesh.pp_rank, bool(optimizer_of(self._model).own_squares.isfinite())
        found, layout = self._mesh.gather(own), internals_of(self._model).rank_model.layout
        bad_stages = {pp_rank for pp_rank, was_finite in found if not was_finite}
        if self._model.model_cfg.embeds_at_both_ends and 0 in bad_stages:  # rank 0 counts the sum of both ends
            bad_stages.add(layout.ranks[-1])
        ranks = [rank for rank, (pp_rank, _) in enumerate(found) if pp_rank in bad_stages]
        return _Failure("gradient", dict.fromkeys(ranks, "the weight gradients"))

    def _report_data(self, step: int, failure: _Failure) -> None:
        if self._mesh.rank == 0:
            logger.warning(
                "the %s of step %d was not finite again, in the same way, and all ranks passed the SDC check; "
                "the likely cause is that step's data, or weights that have diverged",
                *(failure.what, step),
            )

    def _report_transient(self, step: int, failures: list[_Failure]) -> None:
        for what, places in failures:
            ranks = tuple(sorted(places))
            recent = [earlier for earlier in self._steps_with_faults[ranks] if step - earlier < WITHIN_STEPS] + [step]
            self._steps_with_faults[ranks] = recent
            if len(recent) >= MOST_TRANSIENT_FAULTS and ranks:
                evidence = f"steps {', '.join(map(str, recent))} were not finite there, but were finite when retried"
                raise error_for(Fault(ranks, evidence, is_certain=len(ranks) == 1), step, self._mesh)
            names = describe_ranks(ranks, self._mesh)
            if len(ranks) > 1:
                names = f"one of {names}"
            where = f" in {places[ranks[0]]}, on {names}" if ranks else ""
            if self._mesh.rank == 0:
                logger.warning(
                    "a transient fault%s: the %s of step %d was not finite, but was finite when the step ran again; "
                    "the run goes on with that update",
                    *(where, what, step),
                )
