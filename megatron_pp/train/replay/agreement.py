"""Compares the results of the trials over all ranks, and decides who is wrong when they differ."""

import logging
import statistics
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch

from megatron_pp.distributed.mesh import Mesh
from megatron_pp.train.replay.faults import Fault
from megatron_pp.train.replay.sketch import ABSURD, Envelope, Gap, line_of
from megatron_pp.train.replay.trials import Trials

logger = logging.getLogger(__name__)

_BEYOND_DOUBT = 4  # times the tolerance. A smaller gap must come up again with other operands.
_FURTHER_TRIALS, _RECURRENCES = 8, 2
# A backward is linear, so a right one gives the same results under each. Each toggles another bit of the exponents.
_GRADIENT_FACTORS = [2.0**power for power in (0, 1, 2, 4, 8, 16, 32, 64)]
# A trial's gradients lie just below 1, where most exponent bits are set and a flip only loses one element among many.
# Times this they lie just above, where it makes that element huge.
_OTHER_EXPONENTS = 2.0**10


class _Outcome:
    """Of one kind's parts on this rank."""

    def __init__(self, trials: Trials, kind: int) -> None:
        self._trials, self._parts = trials, trials.kinds[kind]
        self._lines: dict[str, int] = {}
        self._envelope: Envelope | None = None
        self.run([1.0, _OTHER_EXPONENTS])

    def run(self, factors: list[float]) -> None:
        factors = factors if self._parts[0].is_ours else [1.0] * len(factors)
        for results in self._trials.run(self._parts, factors):
            self._lines = {name: len(results[name]) for name in sorted(results)}
            sketch = torch.cat([results[name] for name in self._lines])
            self._envelope = self._envelope.including(sketch) if self._envelope else Envelope(sketch, sketch)

    @property
    def envelope(self) -> Envelope:
        assert self._envelope is not None
        return self._envelope

    def describe(self, place: int) -> str:
        names = [name for name, lines in self._lines.items() for _ in range(lines)]
        return f"{names[line_of(place)]} in {self._parts[0].name}{' or one like it' * (len(self._parts) > 1)}"


class _Dispute(NamedTuple):
    gap: Gap
    outcome: _Outcome | None
    """None on a rank that has no such part."""


class _Account(NamedTuple):
    """One rank's side of a dispute."""

    what: str
    low: float
    high: float
    contradicts_itself: bool


def disagreement(trials_of: Callable[[int], Trials | None], tolerance: float, mesh: Mesh) -> Fault | None:
    """Every rank calls it. `trials_of` gives other operands for each number, or None on a rank that has not trained."""
    doubts = 0
    for number in range(1 + _FURTHER_TRIALS):
        disputes = _disputes(trials_of(number), tolerance, mesh)
        dispute = max(disputes, key=lambda each: each.gap.excess, default=None)
        if dispute and (doubts == _RECURRENCES or dispute.gap.excess > _BEYOND_DOUBT):
            return _judge(dispute, tolerance, mesh)
        if not dispute and not doubts:
            return None
        doubts += bool(dispute)
    if mesh.rank == 0:
        logger.warning("the results of a check lay a little further apart than rounding explains, but not for long")
    return None


def _disputes(trials: Trials | None, tolerance: float, mesh: Mesh) -> Iterator[_Dispute]:
    """All ranks first compute, and then go through the job's kinds in one order."""
    with mesh.failing_together():
        left = {kind: _Outcome(trials, kind) for kind in trials.kinds} if trials else {}
    while kind := int(mesh.highest(max(left, default=0))[0]):
        own = left.pop(kind, None)
        shape = [int(size) for size in mesh.highest(*own.envelope.low.shape if own else (0, 0))]
        if own:
            bounds = torch.stack([-own.envelope.low, own.envelope.high])
        else:
            bounds = torch.full((2, *shape), -torch.inf, dtype=torch.float32, device=mesh.device)
        minus_low, high = mesh.max(bounds)
        gap = Envelope(-minus_low, high).widest_gap(tolerance)
        gap = Gap(mesh.highest(gap.excess)[0], gap.place)  # a faulty card may get even this wrong
        if gap.excess > 1:
            yield _Dispute(gap, own)


def _judge(dispute: _Dispute, tolerance: float, mesh: Mesh) -> Fault:
    account = None
    with mesh.failing_together():
        if outcome := dispute.outcome:
            place = dispute.gap.place
            low, high = outcome.envelope.at(place)
            outcome.run(_GRADIENT_FACTORS)
            account = _Account(outcome.describe(place), low, high, outcome.envelope.widest_gap(tolerance).excess > 1)
    accounts = {rank: each for rank, each in enumerate(mesh.gather(account)) if each}
    what = next(iter(accounts.values())).what
    lowest, highest = min(each.low for each in accounts.values()), max(each.high for each in accounts.values())
    middle = statistics.median((each.low + each.high) / 2 for each in accounts.values())
    found = f"{what} came out as {lowest:.6g} and as {highest:.6g} from the same operands"

    def is_far(each: _Account) -> bool:
        return max(each.high - middle, middle - each.low) > (highest - lowest) / 3

    reasons: dict[str, Callable[[_Account], bool]] = {
        "it does not repeat its own results": lambda each: each.contradicts_itself,
        "its value is beyond all that those can give": lambda each: max(each.high, -each.low) > ABSURD,
        "the other ranks outvote it": is_far,
    }
    for reason, is_wrong in reasons.items():
        wrong = [rank for rank, each in accounts.items() if is_wrong(each)]
        if wrong and (2 * len(wrong) <= len(accounts) or len(accounts) == 1):
            return Fault(wrong, f"{found}, and {reason}")
    return Fault(list(accounts), found, is_decided=False)
