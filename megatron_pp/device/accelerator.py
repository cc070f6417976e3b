"""Which device a process trains on, and what differs between devices outside the hot path."""

import contextlib
import ctypes
import math
import os
import resource
import shutil
import sys
import sysconfig
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from megatron_pp.errors import ConfigError
from megatron_pp.utils import torch_internals

HOST = torch.device("cpu")
META_CAPABILITY = (9, 0)

Label = TypeVar("Label")


def select_device(local_rank: int) -> torch.device:
    """This rank's GPU, made current, or the CPU when there is none."""
    if not torch.cuda.is_available():
        return HOST
    if local_rank >= torch.cuda.device_count():
        raise ConfigError(
            f"local rank {local_rank} has no GPU, as this machine shows {torch.cuda.device_count()}",
            advice="start fewer processes on it, or set CUDA_VISIBLE_DEVICES= (empty) to train on the CPU",
        )
    torch.cuda.set_device(local_rank)
    return torch.device("cuda", local_rank)


def visible_gpus() -> int:
    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def gpu_uuid(device: torch.device) -> str | None:
    """Returns the GPU's UUID, which unlike its index is the same in every process. None for a CPU."""
    return str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else None


def backend_for(device: torch.device) -> str:
    return "nccl" if device.type == "cuda" else "gloo"


def device_for(backend: str, local_rank: int) -> torch.device:
    """The device that goes with a process group that the caller made."""
    if backend == "fake":  # PyTorch's stand-in for a large job, on which a rank is set up with no memory
        return torch.device("meta")
    return HOST if backend == "gloo" else select_device(local_rank)


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"


def capability(device: torch.device) -> tuple[int, int]:
    """Returns a GPU's compute capability. The meta device, on which large jobs are rehearsed, counts as an H100."""
    return META_CAPABILITY if device.type == "meta" else torch.cuda.get_device_capability(device)


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Copies without making the host wait for the GPU."""
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def host_buffer_like(tensor: Tensor, device: torch.device) -> Tensor:
    """Host memory that `device` can copy into at full speed."""
    return torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=device.type == "cuda")


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def now_on(device: torch.device) -> Any:
    """Returns a timestamp for `seconds_between`. On a GPU it is a CUDA event, as the host runs ahead of the card."""
    if device.type != "cuda":
        return time.perf_counter()
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event


def seconds_between(start: Any, end: Any) -> float:
    if isinstance(start, float):
        return end - start
    end.synchronize()
    return start.elapsed_time(end) / 1000


class Stopwatch(Generic[Label]):
    def __init__(self, device: torch.device) -> None:
        self._device, self._zero = device, now_on(device)
        self._laps: list[tuple[Label, Any, Any]] = []

    @contextlib.contextmanager
    def timing(self, label: Label) -> Iterator[None]:
        start = now_on(self._device)
        yield
        self._laps.append((label, start, now_on(self._device)))

    def laps(self) -> list[tuple[Label, float, float]]:
        """Returns each timed section's label, start and end, in seconds since the stopwatch was made."""
        zero = self._zero
        return [(label, seconds_between(zero, start), seconds_between(zero, end)) for label, start, end in self._laps]


def use_expandable_segments(device: torch.device) -> None:
    """Keeps tensors of ever-changing sizes from fragmenting a GPU's memory, unless the user has decided otherwise."""
    chosen = next(filter(None, map(os.environ.get, ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"))), "")
    if device.type == "cuda" and "expandable_segments" not in chosen and "cudaMallocAsync" not in chosen:
        torch_internals.set_allocator_settings(f"{chosen},expandable_segments:True".lstrip(","))


def release_cached_memory(device: torch.device) -> None:
    """Hands freed memory back, so that another process can have it."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
    elif hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.malloc_trim(0)


def peak_memory_bytes(device: torch.device) -> int:
    """Peak tensor memory on a GPU; peak resident memory of the process on a CPU."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    if sys.platform == "darwin":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    # Linux's ru_maxrss starts from the parent's peak, so read this process's own.
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]) * 1024


def reuse_host_memory(device: torch.device) -> None:
    """Makes glibc keep freed tensors for reuse. By default it maps and faults in each large one anew."""
    libc = ctypes.CDLL(None)
    if device.type == "cpu" and hasattr(libc, "gnu_get_libc_version"):
        m_trim_threshold, m_mmap_threshold = -1, -3
        libc.mallopt(m_mmap_threshold, 32 << 20)  # the most that glibc accepts
        libc.mallopt(m_trim_threshold, 1 << 30)


def calm_socket_threads() -> None:
    """Stops gloo's socket threads from preempting a rank as they wake.

    When every core is busy, a waking socket thread would interrupt the thread that holds the lock it needs, and then
    spin on that lock for a whole time slice.
    """
    for name in Path("/proc/self/task").glob("*/comm"):
        with contextlib.suppress(OSError):
            if name.read_text().startswith("gloo_tcp_loop"):
                os.sched_setscheduler(int(name.parent.name), os.SCHED_BATCH, os.sched_param(0))


def require_compiler(device: torch.device) -> str:
    """Returns the path of the compiler that Inductor needs. If it is missing, says so before the first step."""
    if device.type == "cuda":
        language, variable, usual = "C", "CC", ["gcc", "clang"]
    else:
        language, variable, usual = "C++", "CXX", ["clang++" if sys.platform == "darwin" else "g++"]
    opt_out = "or turn compilation off with model_cfg.compile=None"
    candidates = [os.environ[variable]] if variable in os.environ else usual
    if not (path := next(filter(None, map(shutil.which, candidates)), None)):
        raise ConfigError(
            f"compiling the model needs a {language} compiler, and {candidates[0]} was not found",
            advice=f"install one, point {variable} at it, {opt_out}",
        )
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        raise ConfigError("compiling the model needs Python's C headers", advice=f"install python3-dev, {opt_out}")
    return path


# The memory that a card is sold with.


def gpu_gigabytes(device: torch.device) -> int | None:
    """As in "an 80 GB card", which is what the planner's table holds. None for a CPU."""
    return math.ceil(torch.cuda.get_device_properties(device).total_memory / 2**30) if device.type == "cuda" else None
