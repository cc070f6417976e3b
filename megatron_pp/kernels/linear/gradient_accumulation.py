"""Implements gradient accumulation in fp32, and the queue that defers weight gradients.

Each parameter has a `MainGrad`, an fp32 buffer that kernels add to directly instead of filling `.grad`. Each addition
is a `Job`, which goes through the rank's `WeightQueue`. The queue has three modes:

- By default, a job runs at once.
- Under `collecting`, the caller receives all jobs. A zero-bubble schedule runs them when the pipeline would be idle.
- Under `keeping_a_backlog`, the newest few jobs are held back, and run while a collective is in flight.
"""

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
    """The deferred computation of one weight gradient."""

    run: Callable[[], None]
    start_transfer: Callable[[], object] | None = None
    """A function that starts the all-gather that `run` needs, unless it has already started."""


def run_jobs(jobs: deque[Job], keep: int = 0) -> None:
    """Runs the oldest jobs until `keep` are left, and prefetches the operands of the next ones meanwhile.

    They run one at a time, so that each frees its operands.
    """
    while len(jobs) > keep:
        for job in itertools.islice(jobs, 1 + _JOBS_AHEAD):
            if job.start_transfer:
                job.start_transfer()
        jobs.popleft().run()


class WeightQueue:
    """A queue that defers weight gradients until a pipeline bubble, or until a wait for a collective."""

    def __init__(self) -> None:
        self._deferred: deque[Job] | None = None
        self._backlog: deque[Job] | None = None
        self._recent = 0

    @property
    def is_collecting(self) -> bool:
        return self._deferred is not None

    @contextlib.contextmanager
    def collecting(self) -> Iterator[deque[Job]]:
        """Collects all the jobs of the `with` body, for the caller to run later."""
        self._deferred = deque()
        try:
            yield self._deferred
        finally:
            self._deferred = None

    @contextlib.contextmanager
    def keeping_a_backlog(self) -> Iterator[None]:
        """Holds back the newest jobs of the `with` body until `run_overlapped_work` is called or the body ends."""
        self._backlog = deque()
        try:
            yield
            self.clear_backlog()
        finally:
            self._backlog = None

    def add(self, job: Job) -> None:
        """Runs the job now or defers it, according to the queue's mode."""
        if self._deferred is not None:
            self._deferred.append(job)
        elif self._backlog is not None:
            self._backlog.append(job)
            self._recent += 1
            run_jobs(self._backlog, keep=_LONGEST_BACKLOG)
        else:
            job.run()

    def run_overlapped_work(self) -> None:
        """Runs half of the backlog to overlap with a collective, and leaves the rest for the next one."""
        if self._backlog:
            run_jobs(self._backlog, keep=len(self._backlog) // 2)

    def run_stale_jobs(self) -> None:
        """Runs the jobs that were already in the backlog at the previous call of this method."""
        if self._backlog:
            run_jobs(self._backlog, keep=self._recent)
        self._recent = 0

    def clear_backlog(self) -> None:
        if self._backlog:
            run_jobs(self._backlog)


class MainGrad(NamedTuple):
    """A parameter's fp32 gradient buffer, which Megatron-LM calls `main_grad`."""

    total: Tensor
    added: Callable[[], None]
    """A callback that follows each contribution, so that the owner knows when the gradient can be reduced."""
    queue: WeightQueue
    require_open: Callable[[], None] | None = None
    """A check that raises unless `total` has memory.

    It is set if `total` has memory only while its block's weight gradients run, as under FSDP.
    """

    def add_soon(self, add: Callable[..., object], *operands: Tensor) -> None:
        """Runs an addition that is too quick to be worth deferring.

        It is deferred only if `total` has no memory yet.
        """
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
