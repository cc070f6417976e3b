"""Runs work that may take longer than a collective's timeout, such as a download, while the other ranks wait.

The work runs in a background thread. Meanwhile all ranks meet in a short collective every second, so none times out.
"""

from collections.abc import Callable
from concurrent.futures import wait
from typing import TypeVar

from megatron_pp.distributed.mesh import Mesh
from megatron_pp.utils.background import in_background

Result = TypeVar("Result")

_SECONDS_BETWEEN_COLLECTIVES = 1


def run_long_on_each_rank(mesh: Mesh, action: Callable[[], Result]) -> Result:
    """Returns this rank's result once every rank has one. If `action` fails on any rank, all raise."""
    if mesh.world_size == 1:
        return action()
    work = in_background(action)
    while any(mesh.all_reduce_max(not wait([work], _SECONDS_BETWEEN_COLLECTIVES).done)):
        pass
    with mesh.sync_errors():
        result = work.result()
    return result


def run_long_on_rank_0(mesh: Mesh, action: Callable[[], Result]) -> Result:
    """Runs `action` on rank 0, and returns its result or raises its error on every rank. Every rank calls it."""
    results = run_long_on_each_rank(mesh, lambda: [action()] if mesh.rank == 0 else [])
    return mesh.broadcast_object(results)[0]
