"""This process's place in its job, as the variables of torchrun or srun give it."""

import atexit
import os
import socket
import sys
import time
from datetime import timedelta
from typing import NamedTuple

import torch
import torch.distributed as dist

from megatron_pp.distributed import slurm
from megatron_pp.distributed.gpu_census import GpuReport, require_own_gpus
from megatron_pp.distributed.job_folder import has_job_folder
from megatron_pp.distributed.open_files import make_room_for
from megatron_pp.distributed.rendezvous import store_at, store_beside_torchruns
from megatron_pp.distributed.sockets import is_loopback
from megatron_pp.errors import ConfigError
from megatron_pp.kernels.device import (
    HOST,
    backend_for,
    card_identity,
    device_for,
    reuse_host_memory,
    select_device,
    visible_cards,
)

RESTART_COUNT_VARIABLE = "MEGATRON_PP_RESTART_COUNT"
"""Our own launcher sets it for its ranks."""

_SETTLING_SECONDS = 0.2


class Place(NamedTuple):
    rank: int
    world_size: int
    local_rank: int
    local_size: int


def current_place() -> Place:
    by_srun = slurm.started_by_srun()
    if dist.is_initialized():
        rank, world_size = dist.get_rank(), dist.get_world_size()
    elif by_srun:
        rank, world_size = _integer_variable("SLURM_PROCID", 0), _integer_variable("SLURM_STEP_NUM_TASKS", 1)
    else:
        rank, world_size = _integer_variable("RANK", 0), _integer_variable("WORLD_SIZE", 1)
    if by_srun:
        return Place(rank, world_size, _integer_variable("SLURM_LOCALID", 0), slurm.tasks_on_this_node())
    return Place(
        rank, world_size, _integer_variable("LOCAL_RANK", rank), _integer_variable("LOCAL_WORLD_SIZE", world_size)
    )


def _integer_variable(name: str, default: int) -> int:
    text = os.environ.get(name, str(default))
    if not text.isdigit():
        raise ConfigError(f"the environment variable {name}={text!r} is not a whole number", advice="fix or unset it")
    return int(text)


def node_name() -> str:
    """As SLURM knows it, which may differ from the host's name."""
    return os.environ.get("SLURMD_NODENAME") or socket.gethostname()


def started_by_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ


def has_launcher() -> bool:
    """Whether the parent process is torchrun or our own launcher, which end all of a node's ranks when one fails."""
    return started_by_torchrun() or RESTART_COUNT_VARIABLE in os.environ


def join_job(timeout: timedelta | None = None) -> torch.device:
    """Returns this rank's device, after starting the process group if the job needs one and has none."""
    place = current_place()
    card = _card_index(place)
    if dist.is_initialized():
        return device_for(dist.get_backend(), card)
    device = select_device(card) if card < visible_cards() else HOST
    store = _meet(place) if place.world_size > 1 else None
    report = GpuReport(node_name(), place.local_size, visible_cards(), card_identity(device), _is_granted_gpus())
    require_own_gpus(store, place.rank, place.world_size, report)
    if store is not None:
        # NCCL then connects a communicator when it is made, not at the first use of each algorithm.
        os.environ.setdefault("NCCL_RUNTIME_CONNECT", "0")
        dist.init_process_group(
            backend_for(device), timeout=timeout, store=store, rank=place.rank, world_size=place.world_size
        )
        torch.set_num_threads(shared_threads(place))
        atexit.register(_leave_job)
    return device


def abandon_job() -> None:
    """Skips the process group's shutdown at exit. After an error, it could wait for ranks that wait for this one."""
    atexit.unregister(_leave_job)


def _leave_job() -> None:
    """Destroys the process group that `join_job` started, unless it is gone or an uncaught exception ends Python."""
    if dist.is_initialized() and not hasattr(sys, "last_value"):
        dist.destroy_process_group()
        # Gloo's threads let go of a collective's tensors after it returns, and abort if Python has shut down by then.
        time.sleep(_SETTLING_SECONDS)


def _card_index(place: Place) -> int:
    """Returns this rank's index among the visible GPUs. srun may show a task all of its node's, or only its own."""
    return place.local_rank % max(1, visible_cards()) if slurm.started_by_srun() else place.local_rank


def _is_granted_gpus() -> bool:
    """Whether the SLURM script's job has GPUs on this node, and the user has not hidden them."""
    if not has_job_folder() or not _integer_variable("SLURM_GPUS_ON_NODE", 0):
        return False
    if os.environ.get("CUDA_VISIBLE_DEVICES") == "":
        return False
    if not visible_cards() and not torch.backends.cuda.is_built():
        raise ConfigError(
            f"the job has GPUs, but torch {torch.__version__} is built for CPUs only",
            advice="install a CUDA build, or ask for no GPUs",
            on_every_rank=True,
        )
    return True


def _meet(place: Place) -> dist.Store:
    """Returns the job's store. A restart may find a free port, or the rank that was missing."""
    try:
        return _store(place)
    except ConfigError as error:
        error.is_transient = True
        raise


def _store(place: Place) -> dist.Store:
    uses_torchruns = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    make_room_for(place.world_size, place.rank == 0, os.getppid() if uses_torchruns and place.rank == 0 else None)
    if slurm.started_by_srun():
        host = os.environ.get("MASTER_ADDR") or slurm.first_node_address()
        port = _integer_variable("MASTER_PORT", slurm.step_port())
        return store_at(host, port, place.rank, place.world_size, is_one_node=place.local_size == place.world_size)
    if missing := [name for name in ("RANK", "MASTER_ADDR", "MASTER_PORT") if name not in os.environ]:
        raise ConfigError(
            f"WORLD_SIZE={place.world_size} is set without {', '.join(missing)}",
            advice="launch with torchrun, or unset WORLD_SIZE to run one process",
        )
    host, port = os.environ["MASTER_ADDR"], _integer_variable("MASTER_PORT", 0)
    # With variables set by hand, `local_size` may be only a default, or count ranks in other containers.
    is_one_node = place.local_size == place.world_size and (started_by_torchrun() or is_loopback(host))
    connect = store_beside_torchruns if uses_torchruns else store_at
    return connect(host, port, place.rank, place.world_size, is_one_node)


def tune_process(device: torch.device, threads: int | None) -> None:
    """Sets the thread count and the host allocator. Both are process-wide, so a library call must not do this."""
    if threads is not None:
        torch.set_num_threads(threads)
    reuse_host_memory(device)


def shared_threads(place: Place) -> int:
    """This rank's share of the cores, unless the user chose a number with OMP_NUM_THREADS."""
    chosen = os.environ.get("OMP_NUM_THREADS", "")
    torchruns_own = chosen == "1" and started_by_torchrun() and place.local_size > 1
    if chosen.isdigit() and not torchruns_own:
        return max(1, int(chosen))
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if slurm.started_by_srun():  # which may have bound this task to its share already
        return min(cores, _integer_variable("SLURM_CPUS_PER_TASK", max(1, cores // place.local_size)))
    granted = _integer_variable("SLURM_CPUS_PER_TASK", cores)  # not every cluster binds a task to its cores
    return max(1, min(cores, granted) // place.local_size)
