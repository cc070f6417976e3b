"""Finds this process's rank and its place in the job, from the environment variables of torchrun or srun.

The launcher and the commands that need no model read it too, so this module does not import torch.
"""

import atexit
import os
import socket
import sys
import time
from types import ModuleType
from typing import NamedTuple

from megatron_pp.distributed import slurm
from megatron_pp.errors import ConfigError

RESTART_COUNT_VARIABLE = "MEGATRON_PP_RESTART_COUNT"
"""launch/launcher.py sets this variable for its ranks."""

_SETTLING_SECONDS = 0.2


class Place(NamedTuple):
    """A process's rank and the number of ranks, both in the whole job and on its own node."""

    rank: int
    world_size: int
    local_rank: int
    local_size: int


def loaded_torch_distributed() -> ModuleType | None:
    """Returns `torch.distributed` if something has imported it. Until then there can be no process group."""
    return sys.modules.get("torch.distributed")


def current_place() -> Place:
    """Returns this process's place, from the process group if there is one, and otherwise from the environment."""
    by_srun = slurm.started_by_srun()
    dist = loaded_torch_distributed()
    if dist and dist.is_initialized():
        rank, world_size = dist.get_rank(), dist.get_world_size()
    elif by_srun:
        rank, world_size = integer_variable("SLURM_PROCID", 0), integer_variable("SLURM_STEP_NUM_TASKS", 1)
    else:
        rank, world_size = integer_variable("RANK", 0), integer_variable("WORLD_SIZE", 1)
    if by_srun:
        return Place(rank, world_size, integer_variable("SLURM_LOCALID", 0), slurm.tasks_on_this_node())
    return Place(
        rank, world_size, integer_variable("LOCAL_RANK", rank), integer_variable("LOCAL_WORLD_SIZE", world_size)
    )


def integer_variable(name: str, default: int) -> int:
    text = os.environ.get(name, str(default))
    if not text.isdigit():
        raise ConfigError(f"the environment variable {name}={text!r} is not a whole number", advice="fix or unset it")
    return int(text)


def node_name() -> str:
    """Returns this node's name as SLURM knows it, which may differ from its host name."""
    return os.environ.get("SLURMD_NODENAME") or socket.gethostname()


def started_by_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ


def has_launcher() -> bool:
    """Returns whether the parent is torchrun or our own launcher, which end all of a node's ranks if one fails."""
    return started_by_torchrun() or RESTART_COUNT_VARIABLE in os.environ


def leave_job_at_exit() -> None:
    """Has the process group destroyed when Python exits."""
    atexit.register(_leave_job)


def abandon_job() -> None:
    """Skips the process group's shutdown at exit. After an error, it could wait for ranks that wait for this one."""
    atexit.unregister(_leave_job)


def _leave_job() -> None:
    """Destroys the process group that `join_job` started, unless it is gone or an uncaught exception ends Python."""
    dist = loaded_torch_distributed()
    if dist and dist.is_initialized() and not hasattr(sys, "last_value"):
        dist.destroy_process_group()
        # Gloo's threads let go of a collective's tensors after it returns, and abort if Python has shut down by then.
        time.sleep(_SETTLING_SECONDS)


def shared_threads(place: Place) -> int:
    """Returns this rank's share of the node's cores, or the number that the user chose with OMP_NUM_THREADS."""
    chosen = os.environ.get("OMP_NUM_THREADS", "")
    is_torchruns_default = chosen == "1" and started_by_torchrun() and place.local_size > 1
    if chosen.isdigit() and not is_torchruns_default:
        return max(1, int(chosen))
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if slurm.started_by_srun():  # srun may have bound this task to its share already
        return min(cores, integer_variable("SLURM_CPUS_PER_TASK", max(1, cores // place.local_size)))
    granted = integer_variable("SLURM_CPUS_PER_TASK", cores)  # not every cluster binds a task to its cores
    return max(1, min(cores, granted) // place.local_size)
