"""Measures the time and memory of a whole command, its child processes included. It needs Linux."""

import contextlib
import re
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

_POLL_SECONDS = 0.1
_SAMPLE_SECONDS = 2
"""A sample walks page tables for tens of milliseconds, on a core that the command wants."""


class Usage(NamedTuple):
    seconds: float
    peak_bytes: int
    """The highest sampled sum of proportional set sizes, in which a page that several processes share counts once."""
    highest_rss_bytes: int
    """The first process's own high-water mark, which misses no peak between samples."""


def measure(command: list[object]) -> Usage:
    started = sampled = time.perf_counter()
    peak = highest = 0
    with subprocess.Popen([str(word) for word in command], stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            if time.perf_counter() - sampled >= _SAMPLE_SECONDS:
                sampled = time.perf_counter()
                peak = max(peak, sum(_bytes(pid, "smaps_rollup", "Pss") for pid in _family(process.pid)))
            highest = max(highest, _bytes(process.pid, "status", "VmHWM"))
            time.sleep(_POLL_SECONDS)
    if process.returncode:
        raise SystemExit(f"{command} failed")
    return Usage(time.perf_counter() - started, peak, highest)


def _family(pid: int) -> Iterator[int]:
    yield pid
    for status in Path("/proc").glob("[0-9]*/status"):
        with contextlib.suppress(OSError):
            if f"\nPPid:\t{pid}\n" in status.read_text():
                yield int(status.parent.name)


def _bytes(pid: int, file: str, field: str) -> int:
    with contextlib.suppress(OSError):  # it may have just ended
        if found := re.search(rf"^{field}:\s*(\d+) kB", Path(f"/proc/{pid}/{file}").read_text(), re.MULTILINE):
            return 1024 * int(found[1])
    return 0
