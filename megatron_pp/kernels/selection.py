"""Holds the kernels that autotuning selected, in the form in which the model's layers receive them."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from megatron_pp.kernels.problem import WHOLE, Problem


class Candidate(NamedTuple):
    """A kernel's name, and one of its settings if it has any."""

    name: str
    setting: Any = None

    def __str__(self) -> str:
        return self.name if self.setting is None else f"{self.name} {self.setting}"


class Winner(NamedTuple):
    """The kernel that was chosen for one shape and direction of an operation."""

    problem: Problem
    candidate: Candidate
    kernel: Any


class Winners:
    """The kernels that were chosen for one operation, by shape and direction."""

    def __init__(self, winners: Iterable[Winner]) -> None:
        self._winners = list(winners)
        self._kernels = {(each.problem.shape, each.problem.direction): each.kernel for each in self._winners}

    def __iter__(self) -> Iterator[Winner]:
        return iter(self._winners)

    @property
    def first(self) -> Any:
        """Returns the winner of the operation's first shape and direction."""
        return next(iter(self._kernels.values()))

    def of(self, shape: Any, direction: str = WHOLE) -> Any:
        """Returns the kernel that was chosen for this shape and direction.

        If that was not tuned, as with a frozen model's backward, it returns the winner of the same shape in another
        direction, or else the first winner.
        """
        if (shape, direction) in self._kernels:
            return self._kernels[shape, direction]
        return next((kernel for (tuned, _), kernel in self._kernels.items() if tuned == shape), self.first)
