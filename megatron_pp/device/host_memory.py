"""Provides host buffers for CPU offloading, and asynchronous copies that overlap with the GPU's computation."""

import mmap
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from megatron_pp.device.accelerator import HOST
from megatron_pp.errors import TrainingError


def host_of(device: torch.device) -> torch.device:
    """Returns the device that offloaded tensors go to: the CPU, or the meta device if the job runs on that."""
    return device if device.type == "meta" else HOST


def host_bytes() -> int:
    """Returns the memory that this job may use on its node: all of it, or less if SLURM or a container sets a limit."""
    return min([os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"), *cgroup_memory_limits(Path("/"))])


def cgroup_memory_limits(root: Path) -> Iterator[int]:
    """Yields the limits of this process's cgroups, v1 and v2, and of their ancestors. `root` holds /proc and /sys.

    A container may have its own cgroup mounted in place of the whole tree. The limit is then found at the top.
    """
    for line in _text_if_any(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if not controllers:
            tree, file = root / "sys/fs/cgroup", "memory.max"
        elif "memory" in controllers.split(","):
            tree, file = root / "sys/fs/cgroup" / controllers, "memory.limit_in_bytes"
        else:
            continue
        group = Path(name.lstrip("/"))
        for folder in (group, *group.parents):
            if (limit := _text_if_any(tree / folder / file).strip()).isdigit():
                yield int(limit)


def _text_if_any(file: Path) -> str:
    try:
        return os.fsdecode(file.read_bytes())
    except OSError:
        return ""


def host_buffer(elements: int, dtype: torch.dtype, device: torch.device, pinned: bool = True) -> Tensor:
    """Allocates a flat, uninitialised buffer of host memory for offloading. Raises TrainingError if there is none.

    Only a buffer that `device` copies to or from needs to be `pinned`. PyTorch rounds the size of pinned memory up to a
    power of two.
    """
    try:
        if device.type != "cpu" or not elements:
            return torch.empty(
                elements, dtype=dtype, device=host_of(device), pin_memory=pinned and device.type == "cuda"
            )
        # The buffer is outside PyTorch's allocator, so that a CPU run's tensor memory equals what a GPU would hold.
        return torch.frombuffer(mmap.mmap(-1, elements * dtype.itemsize, mmap.MAP_PRIVATE), dtype=dtype)
    except (OSError, RuntimeError) as error:
        raise TrainingError(
            f"the host has no {elements * dtype.itemsize / 1e9:.3g} GB more for model_cfg.offload",
            advice="give the job more host memory or more nodes, or offload less. `megatron-pp plan` shows what a node "
            "needs",
            on_every_rank=False,
            is_transient=True,  # another process may have had the memory
        ) from error


class AsyncCopies:
    """A handle for asynchronous copies between a device and the host.

    Their tensors must not be read or changed until `finish` or `finish_on_host` has been called.
    """

    def __init__(self, pairs: Sequence[tuple[Tensor, Tensor]], event: Any = None) -> None:
        self._pairs = pairs
        self._event = event

    def finish(self) -> None:
        """Makes later work on the device wait for the copies. The host does not wait for a GPU."""
        if self._event is not None:
            self._event.wait()
        else:  # a CPU copies as late as a GPU might, so that tests notice a missing wait
            for target, source in self._pairs:
                target.copy_(source)
        self._pairs = ()

    def finish_on_host(self) -> None:
        """Blocks the host until the copies are complete."""
        self.finish()
        if self._event is not None:
            self._event.synchronize()


class CopyStream:
    """A queue of copies in one direction, device to host or host to device. On a GPU it has its own CUDA stream."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def start(self, pairs: Sequence[tuple[Tensor, Tensor]]) -> AsyncCopies:
        """Starts a copy for each (target, source) pair. They run after all work that is queued on the device."""
        if self._stream is None:
            return AsyncCopies(pairs)
        self._stream.wait_stream(torch.cuda.current_stream(self._stream.device))
        with torch.cuda.stream(self._stream):
            for target, source in pairs:
                target.copy_(source, non_blocking=True)
            return AsyncCopies(pairs, self._stream.record_event())
