"""Selects the GPU or CPU that a process trains on, and hides how they differ in timing, copies and memory."""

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
    """Returns this rank's GPU and makes it the current device. Returns the CPU if the machine has no GPU."""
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
    """Returns the GPU's UUID, which unlike its index is the same in every process, or None for a CPU."""
    return str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else None


def gpu_gigabytes(device: torch.device) -> int | None:
    """Returns the nominal memory of a GPU, as in "an 80 GB H100", or None for a CPU. The planner's table uses it."""
    return math.ceil(torch.cuda.get_device_properties(device).total_memory / 2**30) if device.type == "cuda" else None


def backend_for(device: torch.device) -> str:
    """Returns the name of the `torch.distributed` backend for this device."""
    return "nccl" if device.type == "cuda" else "gloo"


def device_for(backend: str, local_rank: int) -> torch.device:
    """Returns the device to use with an existing process group that has this backend."""
    if backend == "fake":  # PyTorch's stand-in for a large job, on which a rank is set up with no memory
        return torch.device("meta")
    return HOST if backend == "gloo" else select_device(local_rank)


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"


def capability(device: torch.device) -> tuple[int, int]:
    """Returns a GPU's compute capability. The meta device, used for compile-only checks, counts as an H100."""
    return META_CAPABILITY if device.type == "meta" else torch.cuda.get_device_capability(device)


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Copies a tensor to the device without making the host wait for the GPU."""
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def host_buffer_like(tensor: Tensor, device: torch.device) -> Tensor:
    """Allocates host memory of the tensor's shape and dtype, pinned if `device` is a GPU so that copies are fast."""
    return torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=device.type == "cuda")


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def now_on(device: torch.device) -> Any:
    """Returns a timestamp for `seconds_between`. On a GPU it is a CUDA event, as the host runs ahead of the GPU."""
    if device.type != "cuda":
        return time.perf_counter()
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event


def seconds_between(start: Any, end: Any) -> float:
    """Returns the time between two results of `now_on`. On a GPU it waits until the second one is reached."""
    if isinstance(start, float):
        return end - start
    end.synchronize()
    return start.elapsed_time(end) / 1000


class Stopwatch(Generic[Label]):
    """A recorder of when labelled sections of work start and end on a device."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._zero = now_on(device)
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
    """Turns on the CUDA allocator's expandable segments, unless the user's allocator settings say otherwise.

    They keep tensors of ever-changing sizes from fragmenting a GPU's memory.
    """
    chosen = os.environ.get("PYTORCH_CUDA_ALLOC_CONF") or os.environ.get("PYTORCH_ALLOC_CONF") or ""
    if device.type == "cuda" and "expandable_segments" not in chosen and "cudaMallocAsync" not in chosen:
        torch_internals.set_allocator_settings(f"{chosen},expandable_segments:True".lstrip(","))


def release_cached_memory(device: torch.device) -> None:
    """Returns the allocator's cached memory to the system, so that another process can use it."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
    elif hasattr(libc := ctypes.CDLL(None), "malloc_trim"):
        libc.malloc_trim(0)


def peak_memory_bytes(device: torch.device) -> int:
    """Returns the peak tensor memory on a GPU, or the peak resident memory of the process on a CPU."""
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


def deprioritize_gloo_threads() -> None:
    """Stops gloo's socket threads from preempting a rank as they wake.

    When every core is busy, a waking socket thread would interrupt the thread that holds the lock it needs, and then
    spin on that lock for a whole time slice.
    """
    for name in Path("/proc/self/task").glob("*/comm"):
        with contextlib.suppress(OSError):
            if name.read_text().startswith("gloo_tcp_loop"):
                os.sched_setscheduler(int(name.parent.name), os.SCHED_BATCH, os.sched_param(0))


def require_compiler(device: torch.device) -> str:
    """Returns the path of the C or C++ compiler that Inductor needs. Raises ConfigError if it is missing."""
    if device.type == "cuda":
        language = "C"
        variable = "CC"
        usual = ["gcc", "clang"]
    else:
        language = "C++"
        variable = "CXX"
        usual = ["clang++" if sys.platform == "darwin" else "g++"]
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
