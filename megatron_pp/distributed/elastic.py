"""Supports elastic training: it tells torchrun or the SLURM script to go on without a lost or faulty node."""

import os
import signal
from collections.abc import Sequence

from megatron_pp.distributed.job_folder import tell_script_of_nodes
from megatron_pp.distributed.process import RESTART_COUNT_VARIABLE, current_place, node_name


def is_restart() -> bool:
    """Returns whether the launcher has started this job before."""
    counters = RESTART_COUNT_VARIABLE, "TORCHELASTIC_RESTART_COUNT", "SLURM_RESTART_COUNT"
    return any(os.environ.get(name, "0") != "0" for name in counters)


def torchrun_can_regroup() -> bool:
    """Returns whether the job has several torchruns, which would meet again after a failure."""
    return os.environ.get("GROUP_WORLD_SIZE", "1") != "1" and os.environ.get("TORCHELASTIC_MAX_RESTARTS", "0") != "0"


def exclude_faulty_nodes(nodes: Sequence[str], is_elastic: bool) -> None:
    """Keeps nodes with silent data corruption out of the job's next start. Every rank calls it."""
    if current_place().rank == 0:
        tell_script_of_nodes("faulty", nodes, "computes wrongly")
    if is_elastic:
        leave_torchrun(nodes)


def leave_torchrun(nodes: Sequence[str]) -> None:
    """Sends SIGTERM to the torchrun of each of `nodes`. It then leaves, and lets the others meet again."""
    if current_place().local_rank == 0 and node_name() in nodes:
        os.kill(os.getppid(), signal.SIGTERM)
