"""Runs each part in a process of its own, so that a crash or a hang costs only that part."""

import contextlib
import hashlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from gpu_check import figures
from gpu_check.plan import FIGURES, ROOT, TRACE, Part, WarmUp

CACHE_VARIABLE = "GPU_CHECK_CACHE"
"""Names a folder in which parts may keep files for as long as the code and the machine stay the same."""
SECONDS_TO_STOP = 4

_POLL_SECONDS = 0.05
_USABLE_MEMORY = 0.9
# Inductor and Triton store which launch settings were fastest. Those timed beside other processes must not be kept.
_TIMED_CHOICES = "*.best_config", "*.autotune.json"


class Ended(NamedTuple):
    status: int | None
    """The exit status, or None if it was stopped."""
    seconds: float
    output: str
    figures: list[figures.Figure]
    trace: bytes | None


class Process:
    """A Python command in a process group of its own. Leaving the context ends all that is left of the group."""

    def __init__(self, arguments: Sequence[str], environment: dict[str, str]) -> None:
        self._folder = tempfile.TemporaryDirectory()
        self._log, self._figures, self._trace = (Path(self._folder.name, it) for it in ("log", "figures", "t.json.gz"))
        files = {FIGURES: str(self._figures), TRACE: str(self._trace)}
        self._started, self._has_ended = time.monotonic(), False
        with self._log.open("w") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-u", *(files.get(word, word) for word in arguments)],
                cwd=ROOT,
                env=environment | {figures.FILE_VARIABLE: str(self._figures)},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def __enter__(self) -> "Process":
        return self

    def __exit__(self, *_: object) -> None:
        self._end()
        self._folder.cleanup()

    @property
    def is_running(self) -> bool:
        return self._process.poll() is None

    def finish(self, seconds: float) -> Ended:
        """Waits for up to `seconds`, and then stops it."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(seconds)
        status = self._process.poll()
        self._end()
        trace = self._trace.read_bytes() if status is not None and self._trace.exists() else None
        output = self._log.read_text(errors="replace")
        return Ended(status, time.monotonic() - self._started, output, figures.read(self._figures), trace)

    def interrupt(self) -> None:
        """Asks it to stop, so that pytest says what has failed so far, and torchrun ends its ranks."""
        if self.is_running:
            os.killpg(self._process.pid, signal.SIGINT)

    def _end(self) -> None:
        if self._has_ended:
            return
        self._has_ended = True
        self.interrupt()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(SECONDS_TO_STOP)
        self.kill()

    def kill(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()


class Runner:
    """Gives all parts the same compile caches, which last from one call to the next. `setup` names code and machine."""

    def __init__(self, cache: Path, setup: str, machine: dict[str, Any]) -> None:
        self._cache, self._own, self._machine = cache, cache / setup, machine
        self._own.mkdir(parents=True, exist_ok=True)
        usual_cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        self._environment = {"HF_HOME": str(usual_cache / "huggingface")} | dict(os.environ)
        self._environment |= {
            CACHE_VARIABLE: str(self._own),
            "XDG_CACHE_HOME": str(cache / "timed"),
            "TORCHINDUCTOR_CACHE_DIR": str(cache / "inductor"),
            "TRITON_CACHE_DIR": str(cache / "triton"),
            "QUACK_CACHE_DIR": str(cache / "quack"),
            "FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED": "1",
            "FLASH_ATTENTION_CUTE_DSL_CACHE_DIR": str(cache / "flash_attention"),
        }

    def run(self, part: Part, seconds: float) -> Ended:
        with Process(part.arguments, self._environment) as process:
            return process.finish(seconds)

    def is_warm(self, part: Part) -> bool:
        return all(self._mark(warm_up).exists() for warm_up in part.warm_ups)

    def warm(self, parts: Sequence[Part], later: Sequence[Part], seconds: float) -> list[tuple[WarmUp, Ended]]:
        """Runs the parts' warm-ups in order, as many at once as the cores and the GPU's memory allow.

        Those of the `later` parts use the room that is left, and are stopped when the others have ended. All have an
        autotuning record of their own, so the timed parts choose their kernels on a quiet GPU.
        """
        waiting = [it for part in (*parts, *later) for it in part.warm_ups if not self._mark(it).exists()]
        deadline, started_at = time.monotonic() + seconds, time.time()
        threads = str(max(1, self._machine["cores"] // 4))
        own = {"XDG_CACHE_HOME": str(self._cache / "warm_up"), "TORCHINDUCTOR_COMPILE_THREADS": threads}
        own["OMP_NUM_THREADS"] = threads
        running: dict[Process, WarmUp] = {}
        ended = []
        with contextlib.ExitStack() as stack:
            stack.callback(self._forget_timed_choices, started_at)
            while not all(map(self.is_warm, parts)) and time.monotonic() < deadline:
                if waiting and self._fits(waiting[0], list(running.values())):
                    warm_up = waiting.pop(0)
                    process = Process(warm_up.arguments, self._environment | own)
                    running[stack.enter_context(process)] = warm_up
                    continue
                time.sleep(_POLL_SECONDS)
                for process in [process for process in running if not process.is_running]:
                    ended.append((running.pop(process), process.finish(0)))
                    self._mark(ended[-1][0]).touch()  # also after a failure, which the part itself will show
            for process in running:
                process.kill()
            return ended + [(warm_up, process.finish(0)._replace(status=None)) for process, warm_up in running.items()]

    def _fits(self, warm_up: WarmUp, running: Sequence[WarmUp]) -> bool:
        memory = _USABLE_MEMORY * (self._machine["memory_gib"] or float("inf"))
        has_room = sum(each.gib for each in [warm_up, *running]) <= memory
        return not running or (has_room and len(running) < self._machine["cores"] // 2)

    def _mark(self, warm_up: WarmUp) -> Path:
        return self._own / f"warm_{hashlib.sha256(repr(warm_up.arguments).encode()).hexdigest()[:16]}"

    def _forget_timed_choices(self, since: float) -> None:
        for pattern in _TIMED_CHOICES:
            for path in self._cache.rglob(pattern):
                if path.stat().st_mtime >= since - 1:  # a file's time may be coarser than the clock's
                    path.unlink()
