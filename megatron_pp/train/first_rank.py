"""Long work of rank 0's, which the other ranks wait for without meeting a collective's timeout."""

from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import TypeVar

from megatron_pp.background import in_background
from megatron_pp.distributed.mesh import Mesh

Result = TypeVar("Result")

_SECONDS_BETWEEN_COLLECTIVES = 1


def patiently_on_first(mesh: Mesh, action: Callable[[], Result]) -> Result:
    """Every rank calls it, and gets the result or the error of rank 0's `action`."""
    work: Future[Result] | None = in_background(action) if mesh.rank == 0 else None
    while any(mesh.highest(work is not None and not wait([work], _SECONDS_BETWEEN_COLLECTIVES).done)):
        pass
    results = []
    with mesh.failing_together():
        results = [work.result()] if work else []
    return mesh.from_first(results)[0]
