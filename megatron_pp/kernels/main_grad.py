"""A parameter's fp32 gradient accumulator, which kernels add to directly instead of filling `.grad`."""

import contextlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

from torch import Tensor

Job = Callable[[], None]


class WeightQueue:
    """Lets a zero-bubble schedule put a backward's weight gradients off."""

    def __init__(self) -> None:
        self.jobs: list[Job] | None = None

    @contextlib.contextmanager
    def collecting(self) -> Iterator[list[Job]]:
        self.jobs = []
        try:
            yield self.jobs
        finally:
            self.jobs = None


class MainGrad(NamedTuple):
    total: Tensor
    added: Callable[[], None]
    """Called after each contribution, so that the owner knows when the gradient can be reduced."""
    queue: WeightQueue

    def contribute(self, add: Callable[..., None], *operands: Tensor) -> None:
        """Runs `add(total, *operands)`: now, or when the schedule asks for this backward's weight gradients."""
        detached = [operand.detach() for operand in operands]

        def job() -> None:
            add(self.total, *detached)
            self.added()

        if self.queue.jobs is None:
            job()
        else:
            self.queue.jobs.append(job)
