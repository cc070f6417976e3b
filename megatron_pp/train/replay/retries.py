"""Runs a step again whose loss or gradient is not finite, to tell bad data from a passing fault and from a bad card."""

import logging
import math
from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

from megatron_pp.errors import NotFiniteError, TrainingError
from megatron_pp.optim.sharded_optimizer import StepResult
from megatron_pp.packed_model import PackedModel
from megatron_pp.train.replay.checks import CardChecks
from megatron_pp.train.replay.faults import Fault, error_for, names_of
from megatron_pp.train.replay.insides import own_gradient_was_finite, rank_model_of, take_back_skipped_step
from megatron_pp.train.watchdog import Watchdog

logger = logging.getLogger(__name__)

MOST_TRIES = 3
PASSING_FAULTS, WITHIN_STEPS = 3, 1000
"""So many faults of one rank are not chance."""


class _Failure(NamedTuple):
    """The same on every rank."""

    what: str
    places: dict[int, str]
    """By rank. Of several, any may have passed it to the others."""


class Retries:
    """Every rank calls it. A step that is finite costs no collective and no wait for the card."""

    def __init__(self, model: PackedModel, checks: CardChecks, watchdog: Watchdog) -> None:
        self._model, self._mesh, self._checks, self._watchdog = model, model.mesh, checks, watchdog
        self._steps_with_faults: defaultdict[tuple[int, ...], list[int]] = defaultdict(list)

    def step(
        self, step: int, forward_backward: Callable[[], float], update: Callable[[], StepResult]
    ) -> tuple[float, StepResult]:
        """The loss and the update of the first try that is finite, or that fails as an earlier one did."""
        failures: list[_Failure] = []
        while True:
            loss, error = self._passes(forward_backward)
            if math.isfinite(loss):
                result = self._update(update)
                if math.isfinite(result.grad_norm):
                    self._report_passing(step, failures)
                    return loss, result
                if (failure := self._failure_of_gradient()) in failures:
                    self._report_data(step, failure)
                    return loss, result
                take_back_skipped_step(self._model)
            else:
                if (failure := _Failure("loss", self._checks.watch.first_non_finite())) in failures:
                    self._report_data(step, failure)
                    if error:
                        raise error
                    return loss, self._update(update)
                self._model.zero_grad()
            failures.append(failure)
            self._watchdog.expect(f"the check of step {step}, which was not finite")
            self._checks.require_sound(step)
            if len(failures) == MOST_TRIES:
                suspects = {rank for each in failures for rank in each.places}
                evidence = f"{MOST_TRIES} tries of the step were not finite, each in another way"
                raise error_for(Fault(suspects, evidence, is_decided=len(suspects) == 1), step, self._mesh)
            self._watchdog.expect(f"another try of step {step}")

    def _passes(self, forward_backward: Callable[[], float]) -> tuple[float, TrainingError | None]:
        """The loss, and the error of `model_cfg.check_nan` if that is why there is none."""
        self._checks.watch.forget()
        try:
            return forward_backward(), None
        except NotFiniteError as error:
            return math.nan, error

    def _update(self, update: Callable[[], StepResult]) -> StepResult:
        self._checks.copies.note_use()
        result = update()
        self._checks.copies.note_update()
        return result

    def _failure_of_gradient(self) -> _Failure:
        if places := self._checks.watch.first_non_finite():
            return _Failure("gradient", places)
        # Only weight gradients are left, and each shard of those is a sum over the ranks of its stage.
        own = self._mesh.pp_rank, own_gradient_was_finite(self._model)
        found, layout = self._mesh.gather(own), rank_model_of(self._model).layout
        spoiled = {pp_rank for pp_rank, was_finite in found if not was_finite}
        if self._model.model_cfg.embeds_at_both_ends and 0 in spoiled:  # rank 0 counts the sum of both ends
            spoiled.add(layout.ranks[-1])
        ranks = [rank for rank, (pp_rank, _) in enumerate(found) if pp_rank in spoiled]
        return _Failure("gradient", dict.fromkeys(ranks, "the weight gradients"))

    def _report_data(self, step: int, failure: _Failure) -> None:
        if self._mesh.rank == 0:
            logger.warning(
                "the %s of step %d was not finite again, in the same way, and the cards passed their checks; "
                "the cause is that step's data, or weights that have diverged, and not the hardware",
                *(failure.what, step),
            )

    def _report_passing(self, step: int, failures: list[_Failure]) -> None:
        for what, places in failures:
            ranks = tuple(sorted(places))
            recent = [earlier for earlier in self._steps_with_faults[ranks] if step - earlier < WITHIN_STEPS] + [step]
            self._steps_with_faults[ranks] = recent
            if len(recent) >= PASSING_FAULTS and ranks:
                evidence = f"steps {', '.join(map(str, recent))} were not finite there, and were when run again"
                raise error_for(Fault(ranks, evidence, is_decided=len(ranks) == 1), step, self._mesh)
            names = "one of " * (len(ranks) > 1) + names_of(ranks, self._mesh)
            where = f" in {places[ranks[0]]}, on {names}" if ranks else ""
            if self._mesh.rank == 0:
                logger.warning(
                    "a passing fault%s: the %s of step %d was not finite, and was when the step ran again; "
                    "the run goes on with that update",
                    *(where, what, step),
                )
