"""Defines the types of the kernel table: operations, their kernels, and each kernel's candidate settings."""

import enum
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from megatron_pp.autotune.table.correctness_checks import Case
from megatron_pp.autotune.table.libraries import Library
from megatron_pp.kernels.problem import WHOLE, Problem, Shapes
from megatron_pp.kernels.selection import Candidate

Need = Callable[[Problem], str | None]
"""A kernel's requirement.

It returns the reason why the kernel cannot run at a problem's shape and direction, or None.
"""


class Fixable(str):
    """A requirement's reason that ends with what the user can do about it. Start-up and `doctor` warn with it."""


class Tier(enum.IntEnum):
    """A kernel's priority. The winner is the fastest correct candidate of the first tier that has one.

    A kernel that is `ON_REQUEST` runs only if it is pinned.
    """

    PREFERRED = enum.auto()
    FALLBACK = enum.auto()
    ON_REQUEST = enum.auto()


class Kernel(NamedTuple):
    """One row of the kernel table: a way to perform an operation, and the conditions under which it can run."""

    make: Callable[..., Any]
    """Builds what the layers call, from the problem and any setting. Only this imports the kernel's library."""
    needs: tuple[Need, ...] = ()
    tier: Tier = Tier.PREFERRED
    cpu_tier: Tier | None = None
    """The tier on a CPU, if it differs. A CPU times nothing, and takes the first kernel of a tier that can run."""
    settings: Callable[[Problem], Sequence[Any]] | None = None
    """Lists the settings to tune over, such as tilings, with the likely fastest first. Each prints as its own label."""
    library: Library | None = None
    """The optional library that it calls."""

    def why_not(self, problem: Problem) -> str | None:
        """Returns the reason why the kernel cannot run at the problem's shape and direction, or None."""
        return self._unmet_need(problem) or (self.library.why_missing() if self.library else None)

    def lacks_only_its_library(self, problem: Problem) -> bool:
        return bool(self.library and self.library.why_missing() and not self._unmet_need(problem))

    def tier_on(self, device: torch.device) -> Tier:
        return self.cpu_tier if self.cpu_tier and device.type == "cpu" else self.tier

    def _unmet_need(self, problem: Problem) -> str | None:
        return next(filter(None, (need(problem) for need in self.needs)), None)


class Operation(NamedTuple):
    """A hot operation, with the kernels that can perform it and the check that they must pass."""

    tasks: Callable[[Shapes], Iterable[tuple[Any, str]]]
    """Lists each shape and direction at which a run performs the operation. Each gets a winner of its own."""
    check_cases: Callable[[Problem], Iterator[Case]]
    """Yields the cases of the correctness check for the problem's shape and direction."""
    kernels: dict[str, Kernel]
    """The kernels by name, with the likely fastest first."""
    tolerance: float | None = None
    """The highest `measure.worst_error` that a kernel may have. None takes the default for the run's precision."""

    def problems(self, problem: Problem) -> list[Problem]:
        """Returns the problem narrowed to each of the operation's shapes and directions."""
        tasks = dict.fromkeys(self.tasks(problem.shapes))
        return [problem._replace(shape=shape, direction=direction) for shape, direction in tasks]

    def candidates(self, name: str, problem: Problem) -> list[Candidate]:
        """Returns a candidate for each setting of the named kernel."""
        settings = self.kernels[name].settings
        return [Candidate(name, setting) for setting in settings(problem)] if settings else [Candidate(name)]

    def make(self, candidate: Candidate, problem: Problem) -> Any:
        """Builds what the layers call for a candidate."""
        make = self.kernels[candidate.name].make
        return make(problem) if candidate.setting is None else make(problem, candidate.setting)


def ready(kernel: Any) -> Callable[[Problem], Any]:
    """Returns the `make` of a kernel that is the same for every problem."""
    return lambda _: kernel


def each(shapes: Iterable[Any], *directions: str) -> list[tuple[Any, str]]:
    """Returns the tasks of an operation that runs at each of these shapes in each of these directions."""
    return [(shape, direction) for shape in shapes for direction in directions or (WHOLE,)]
