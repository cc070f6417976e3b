"""Joins this process to its job: it picks its device, meets the other ranks, and starts the process group."""

import os
from datetime import timedelta

import torch
import torch.distributed as dist

from megatron_pp.device.accelerator import (
    HOST,
    backend_for,
    device_for,
    gpu_uuid,
    reuse_host_memory,
    select_device,
    visible_gpus,
)
from megatron_pp.distributed import slurm
from megatron_pp.distributed.gpu_census import GpuReport, require_own_gpus
from megatron_pp.distributed.job_folder import has_job_folder
from megatron_pp.distributed.open_files import make_room_for
from megatron_pp.distributed.process import (
    Place,
    current_place,
    integer_variable,
    leave_job_at_exit,
    node_name,
    shared_threads,
    started_by_torchrun,
)
from megatron_pp.distributed.rendezvous import store_at, store_beside_torchruns
from megatron_pp.distributed.sockets import is_loopback
from megatron_pp.errors import ConfigError


def join_job(timeout: timedelta | None = None) -> torch.device:
    """Returns this rank's device, after starting the process group if the job needs one and has none."""
    place = current_place()
    gpu_index = _gpu_index(place)
    if dist.is_initialized():
        return device_for(dist.get_backend(), gpu_index)
    device = select_device(gpu_index) if gpu_index < visible_gpus() else HOST
    store = _rendezvous(place) if place.world_size > 1 else None
    report = GpuReport(node_name(), place.local_size, visible_gpus(), gpu_uuid(device), _is_granted_gpus())
    require_own_gpus(store, place.rank, place.world_size, report)
    if store is not None:
        # NCCL then connects a communicator when it is made, not at the first use of each algorithm.
        os.environ.setdefault("NCCL_RUNTIME_CONNECT", "0")
        dist.init_process_group(
            backend_for(device), timeout=timeout, store=store, rank=place.rank, world_size=place.world_size
        )
        torch.set_num_threads(shared_threads(place))
        leave_job_at_exit()
    return device


def _gpu_index(place: Place) -> int:
    """Returns this rank's index among the visible GPUs. srun may show a task all of its node's, or only its own."""
    return place.local_rank % max(1, visible_gpus()) if slurm.started_by_srun() else place.local_rank


def _is_granted_gpus() -> bool:
    """Returns whether the SLURM script's job has GPUs on this node, and the user has not hidden them."""
    if not has_job_folder() or not integer_variable("SLURM_GPUS_ON_NODE", 0):
        return False
    if os.environ.get("CUDA_VISIBLE_DEVICES") == "":
        return False
    if not visible_gpus() and not torch.backends.cuda.is_built():
        raise ConfigError(
            f"the job has GPUs, but torch {torch.__version__} is built for CPUs only",
            advice="install a CUDA build, or ask for no GPUs",
            on_every_rank=True,
        )
    return True


def _rendezvous(place: Place) -> dist.Store:
    """Returns the job's store. A failure is transient, since a restart may find a free port or the missing rank."""
    try:
        return _store(place)
    except ConfigError as error:
        error.is_transient = True
        raise


def _store(place: Place) -> dist.Store:
    """Returns the job's store, at the address that the variables of srun or torchrun give."""
    uses_torchruns_store = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    launcher = os.getppid() if uses_torchruns_store and place.rank == 0 else None
    make_room_for(place.world_size, must_fit=place.rank == 0, launcher=launcher)
    if slurm.started_by_srun():
        host = os.environ.get("MASTER_ADDR") or slurm.first_node_address()
        port = integer_variable("MASTER_PORT", slurm.step_port())
        return store_at(host, port, place.rank, place.world_size, is_one_node=place.local_size == place.world_size)
    if missing := [name for name in ("RANK", "MASTER_ADDR", "MASTER_PORT") if name not in os.environ]:
        raise ConfigError(
            f"WORLD_SIZE={place.world_size} is set without {', '.join(missing)}",
            advice="launch with torchrun, or unset WORLD_SIZE to run one process",
        )
    host = os.environ["MASTER_ADDR"]
    port = integer_variable("MASTER_PORT", 0)
    # With variables set by hand, `local_size` may be only a default, or count ranks in other containers.
    is_one_node = place.local_size == place.world_size and (started_by_torchrun() or is_loopback(host))
    connect = store_beside_torchruns if uses_torchruns_store else store_at
    return connect(host, port, place.rank, place.world_size, is_one_node)


def tune_process(device: torch.device, threads: int | None) -> None:
    """Sets the thread count and the host allocator. Both are process-wide, so a library call must not do this."""
    if threads is not None:
        torch.set_num_threads(threads)
    reuse_host_memory(device)
