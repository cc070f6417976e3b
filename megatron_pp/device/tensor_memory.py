"""Measures the peak memory of tensors alone, which a process's resident size does not show."""

import bisect
import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from megatron_pp.utils.torch_internals import host_allocations


@dataclass
class TensorMemory:
    """The result of a `tensor_memory` measurement."""

    peak: int = 0
    """The most bytes in use at once, above those in use at the start. It is set when the context ends."""


@contextlib.contextmanager
def tensor_memory(device: torch.device) -> Iterator[TensorMemory]:
    """Measures the peak tensor memory of the `with` body, by CUDA's statistics or by the CPU profiler."""
    memory = TensorMemory()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        yield memory
        memory.peak = torch.cuda.max_memory_allocated(device) - before
        return
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        yield memory
    memory.peak = _peak(host_allocations(profile))


def _peak(changes: list[tuple[int, int]]) -> int:
    """Returns the peak of live bytes, from (address, size) events in which a negative size is a release.

    The profiler misses releases on gloo's threads, so a block also counts as freed when its address is reused.
    """
    live: list[tuple[int, int]] = []  # the start and end of each block, in order; no two overlap
    in_use = peak = 0
    for address, size in changes:
        first = bisect.bisect_right(live, address, key=lambda block: block[1])
        last = bisect.bisect_left(live, address + max(size, 1), key=lambda block: block[0])
        in_use += max(size, 0) - sum(end - start for start, end in live[first:last])
        live[first:last] = [(address, address + size)] if size > 0 else []
        peak = max(peak, in_use)
    return peak
