"""Raises the limit on open files, since rank 0 hosts the job's store and so holds sockets to every other rank."""

import contextlib
import resource

from megatron_pp.errors import ConfigError

_LEAST_FOR_EACH_RANK = 2  # a connection to the store for training, and one for saves
_WANTED_FOR_EACH_RANK = 4  # NCCL's set-up and further models take more
_FOR_THE_REST = 1024


def make_room_for(ranks: int, must_fit: bool, launcher: int | None = None) -> None:
    """Raises this process's soft limit to suit a job of `ranks`, and that of the process with the id `launcher`.

    With `must_fit`, a hard limit that is too low for the job is an error.
    """
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    least = _LEAST_FOR_EACH_RANK * ranks + _FOR_THE_REST // 8
    if must_fit and hard != resource.RLIM_INFINITY and hard < least:
        raise ConfigError(
            f"rank 0 needs {least:,} open files for {ranks:,} ranks, and its hard limit is {hard:,}",
            advice="have `ulimit -Hn` raised on its node",
        )
    resource.setrlimit(resource.RLIMIT_NOFILE, _raised(soft, hard, ranks))
    if launcher is not None and hasattr(resource, "prlimit"):
        with contextlib.suppress(OSError):  # the launcher may belong to another user
            limits = resource.prlimit(launcher, resource.RLIMIT_NOFILE)
            resource.prlimit(launcher, resource.RLIMIT_NOFILE, _raised(*limits, ranks))


def _raised(soft: int, hard: int, ranks: int) -> tuple[int, int]:
    """Returns the soft and hard limits, with the soft one raised as far as `ranks` want and the hard one allows."""
    wanted = _WANTED_FOR_EACH_RANK * ranks + _FOR_THE_REST
    if soft == resource.RLIM_INFINITY:
        return soft, hard
    return max(soft, wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)), hard
