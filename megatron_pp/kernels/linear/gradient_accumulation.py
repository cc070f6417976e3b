"""A parameter's fp32 gradient accumulator, which kernels add to directly instead of filling `.grad`."""

import contextlib
import functools
import itertools
from collections import deque
from collections.abc import Callable, Iterator
from typing import NamedTuple

from torch import Tensor

_LONGEST_BACKLOG = 6  # about a layer's worth; each job keeps its operands in memory
_JOBS_AHEAD = 2


class Job(NamedTuple):
    """One weight gradient."""

    run: Callable[[], None]
    start_transfer: Callable[[], object] | None = None
    """Starts a transfer that `run` needs, unless it has started."""


def run_jobs(jobs: deque[Job], keep: int = 0) -> None:
    """Runs the oldest, one at a time so that each frees its operands, while the next ones' transfers travel."""
    while len(jobs) > keep:
        for job in itertools.islice(jobs, 1 + _JOBS_AHEAD):
            if job.start_transfer:
                job.start_transfer()
        jobs.popleft().run()


class WeightQueue:
    """Puts a backward's weight gradients off: until idle time in the pipeline, or until a wait for a transfer."""

    def __init__(self) -> None:
        self._put_off: deque[Job] | None = None
        self._backlog: deque[Job] | None = None
        self._recent = 0

    @property
    def is_collecting(self) -> bool:
        return self._put_off is not None

    @contextlib.contextmanager
    def collecting(self) -> Iterator[deque[Job]]:
        """The caller gets all the jobs of its body, to run when it likes."""
        self._put_off = deque()
        try:
            yield self._put_off
        finally:
            self._put_off = None

    @contextlib.contextmanager
    def keeping_a_backlog(self) -> Iterator[None]:
        """The newest jobs of its body wait for `fill_a_wait`, or for its end."""
        self._backlog = deque()
        try:
            yield
            self.clear_backlog()
        finally:
            self._backlog = None

    def add(self, job: Job) -> None:
        if self._put_off is not None:
            self._put_off.append(job)
        elif self._backlog is not None:
            self._backlog.append(job)
            self._recent += 1
            run_jobs(self._backlog, keep=_LONGEST_BACKLOG)
        else:
            job.run()

    def fill_a_wait(self) -> None:
        """Leaves half of the backlog for the next wait."""
        if self._backlog:
            run_jobs(self._backlog, keep=len(self._backlog) // 2)

    def run_stale_jobs(self) -> None:
        """Runs those in the backlog that were already there at the last call."""
        if self._backlog:
            run_jobs(self._backlog, keep=self._recent)
        self._recent = 0

    def clear_backlog(self) -> None:
        if self._backlog:
            run_jobs(self._backlog)


class MainGrad(NamedTuple):
    total: Tensor
    added: Callable[[], None]
    """Called after each contribution, so that the owner knows when the gradient can be reduced."""
    queue: WeightQueue
    require_open: Callable[[], None] | None = None
    """Set if `total` has memory only while its block's weight gradients run. It raises at any other time."""

    def add_soon(self, add: Callable[..., object], *operands: Tensor) -> None:
        """For a sum that is too quick to be worth putting off. It waits only if `total` has no memory yet."""
        if self.require_open and self.queue.is_collecting:
            self.contribute(add, *operands)
        else:
            self._add(add, *operands)

    def contribute(
        self, add: Callable[..., object], *operands: Tensor, start_transfer: Callable[[], object] | None = None
    ) -> None:
        """Runs `add(total, *operands)`: now, or when the queue comes to it."""
        detached = [operand.detach() for operand in operands]
        self.queue.add(Job(functools.partial(self._add, add, *detached), start_transfer))

    def _add(self, add: Callable[..., object], *operands: Tensor) -> None:
        if self.require_open:
            self.require_open()
        add(self.total, *operands)
        self.added()
