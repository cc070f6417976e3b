"""Helpers for the benchmarks: a process or a group of ranks for each trainer, and a description of the machine."""

import argparse
import contextlib
import multiprocessing
import os
import platform
import statistics
import tempfile
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from harness.short import parse_with_short_form
from megatron_pp.device.accelerator import backend_for, deprioritize_gloo_threads, device_name, select_device
from megatron_pp.distributed.process_group import tune_process
from megatron_pp.kernels.linear.matmul import CPU_MULTIPLIES_BF16

MIB = 2**20
SHORT_STEPS = 5


def hardware() -> str:
    device = select_device(0)
    if device.type == "cuda":
        return f"{device_name(device)}, torch {torch.__version__}"
    name = platform.processor() or platform.machine()
    with contextlib.suppress(OSError, IndexError):
        name = Path("/proc/cpuinfo").read_text().split("model name")[1].split(":")[1].splitlines()[0].strip()
    bf16 = "with" if CPU_MULTIPLIES_BF16 else "without"
    return f"{name}, {torch.backends.cpu.get_cpu_capability()} {bf16} bf16 instructions, torch {torch.__version__}"


def median_and_range(values: list[float], digits: int = 0) -> str:
    return f"{statistics.median(values):,.{digits}f} ({min(values):,.{digits}f} to {max(values):,.{digits}f})"


def parse_sizes(description: str | None, small: dict[str, int], large: dict[str, int]) -> argparse.Namespace:
    """Parses a flag for each size. `--large` takes its defaults from `large`, and `--short` has fewer steps."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--large", action="store_true", help=f"the second size: {large}")
    for name, size in small.items():
        parser.add_argument(f"--{name}", type=int, default=size)
    if parse_with_short_form(parser, steps=SHORT_STEPS).large:
        parser.set_defaults(**{name.replace("-", "_"): size for name, size in large.items()})
    return parser.parse_args()


class Remote:
    """An object built in a process of its own, so that its peak memory is its own."""

    def __init__(self, build: Callable[..., Any], *args: Any) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, build, args), daemon=True)
        self._process.start()
        theirs.close()
        self._pipe.recv()

    def call(self, method: str, *args: Any) -> Any:
        self._pipe.send((method, args))
        return self._pipe.recv()

    def close(self) -> None:
        self._pipe.close()
        self._process.join()


def _serve(pipe: Connection, build: Callable[..., Any], args: tuple[Any, ...]) -> None:
    served = build(*args)
    pipe.send(None)
    with contextlib.suppress(EOFError):
        while True:
            method, arguments = pipe.recv()
            pipe.send(getattr(served, method)(*arguments))


class RankFailure(Exception):
    """A rank raised, died or hung. The message ends with the cause."""


class RankGroup:
    """The object `build(*args)` on each rank of a new process group. A rank has one GPU, or one core and one thread.

    Every group uses the same GPUs or cores, so call one at a time. A failure on any rank ends the whole group.
    """

    def __init__(self, size: int, build: Callable[..., Any], *args: Any, timeout: float = 1200) -> None:
        context = multiprocessing.get_context("spawn")
        self._folder, self._timeout = tempfile.TemporaryDirectory(), timeout
        self._pipes, self._processes = [], []
        for rank in range(size):
            ours, theirs = context.Pipe()
            arguments = (theirs, rank, size, f"file://{self._folder.name}/store", build, args)
            self._pipes.append(ours)
            self._processes.append(context.Process(target=_serve_rank, args=arguments, daemon=True))
            self._processes[-1].start()
            theirs.close()
        self._collect()

    def call(self, method: str, *args: Any) -> list[Any]:
        """Returns each rank's result. The ranks start together, so the longest of their timings is the job's."""
        for pipe in self._pipes:
            with contextlib.suppress(ConnectionError):  # a rank that has died is reported below
                pipe.send((method, args))
        return self._collect()

    def close(self, grace: float = 10) -> None:
        for pipe in self._pipes:
            pipe.close()
        for process in self._processes:
            process.join(grace)
            process.kill()
            process.join()
        self._folder.cleanup()

    def _collect(self) -> list[Any]:
        results, deadline = {}, time.monotonic() + self._timeout
        try:
            while waiting := [pipe for pipe in self._pipes if pipe not in results]:
                if not (ready := wait(waiting, deadline - time.monotonic())):
                    raise RankFailure(f"no answer in {self._timeout:.0f} s")
                rank = self._pipes.index(ready[0])
                try:
                    failure, results[ready[0]] = self._pipes[rank].recv()
                except (EOFError, ConnectionError):
                    raise RankFailure(f"rank {rank} died") from None
                if failure:
                    raise RankFailure(f"rank {rank}: {failure.strip()}")
        except BaseException:
            self.close(grace=0)  # the others may be stuck in a collective
            raise
        return [results[pipe] for pipe in self._pipes]


def usable_cores() -> list[int]:
    return sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else list(range(os.cpu_count() or 1))


def _join_group(rank: int, size: int, store: str) -> None:
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size), LOCAL_WORLD_SIZE=str(size))
    device = select_device(rank)
    if device.type == "cpu" and hasattr(os, "sched_setaffinity"):
        cores = usable_cores()
        os.sched_setaffinity(0, {cores[rank % len(cores)]})  # gloo's threads start later, and inherit it
    tune_process(device, 1 if device.type == "cpu" else None)
    dist.init_process_group(backend_for(device), store, world_size=size, rank=rank)


def _serve_rank(
    pipe: Connection, rank: int, size: int, store: str, build: Callable[..., Any], args: tuple[Any, ...]
) -> None:
    try:
        _join_group(rank, size, store)
        served = build(*args)
        deprioritize_gloo_threads()  # our models do, so the peers get it too
        pipe.send((None, None))
        while request := _next_request(pipe):
            dist.barrier()
            pipe.send((None, getattr(served, request[0])(*request[1])))
    except Exception:
        with contextlib.suppress(OSError):  # the group may be closing, over another rank's failure
            pipe.send((traceback.format_exc(), None))
            _next_request(pipe)  # were this rank to exit, another might report the broken connection first
    else:
        dist.destroy_process_group()


def _next_request(pipe: Connection) -> tuple[str, tuple[Any, ...]] | None:
    try:
        return pipe.recv()
    except EOFError:
        return None
