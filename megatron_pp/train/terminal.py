"""What a person watching the run sees: log lines, and a progress bar or plain lines."""

import contextlib
import datetime
import io
import logging
import os
import sys
import time
from collections import deque
from collections.abc import Iterator
from typing import Any, Self, TextIO

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn


def _print(text: str, stream: TextIO) -> None:
    try:
        print(text, file=stream, flush=True)
    except BrokenPipeError:  # Ctrl-C also ends a `| tee`, and the run has yet to save
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), stream.fileno())
    except OSError:  # a log on a disk that is full or failing must not end the run
        pass


class _TerminalHandler(logging.Handler):
    """Looks the streams up at each line, because the progress bar swaps them to print above itself."""

    def __init__(self, rank: int) -> None:
        super().__init__(logging.INFO if rank == 0 else logging.WARNING)
        self._warning = "warning: " if rank == 0 else f"warning on rank {rank}: "

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.WARNING:
            _print(self._warning + record.getMessage(), sys.stderr)
        else:
            _print(record.getMessage(), sys.stdout)


@contextlib.contextmanager
def log_to_terminal(rank: int) -> Iterator[None]:
    """Rank 0 prints the package's log; the others only their warnings."""
    logger, handler = logging.getLogger("megatron_pp"), _TerminalHandler(rank)
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="backslashreplace")  # batch jobs often run in an ASCII locale
    level, propagate, handlers = logger.level, logger.propagate, logger.handlers
    # `megatron-pp train` comes here twice, and knows its rank only the second time.
    logger.handlers = [*(other for other in handlers if not isinstance(other, _TerminalHandler)), handler]
    logger.setLevel(logging.INFO)
    logger.propagate = False
    try:
        yield
    finally:
        logger.handlers = handlers
        logger.setLevel(level)
        logger.propagate = propagate


class ProgressDisplay:
    def __init__(self, steps_done: int, total: int, rank: int) -> None:
        self._total, self._is_shown = total, rank == 0
        # Recent lines only, so that compiling in the first step does not count towards the time left.
        self._recent: deque[tuple[int, float]] = deque(maxlen=50)
        self._bar = Progress(
            TextColumn("step"),
            MofNCompleteColumn(),
            BarColumn(),
            TextColumn("{task.description}"),
            console=Console(),
            refresh_per_second=2,
        )
        self._has_bar = self._is_shown and sys.stdout.isatty() and self._bar.console.is_interactive
        self._task = self._bar.add_task("warming up", total=total, completed=steps_done)

    def __enter__(self) -> Self:
        if self._has_bar:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._has_bar:
            self._bar.stop()

    def show(self, line: dict[str, Any]) -> None:
        if not self._is_shown:
            return
        status = f"loss {line['loss']:.4f} | {line['tokens_per_s']:,.0f} tokens/s{self._time_left(line['step'])}"
        if "expert_load_max" in line:
            status += f" | busiest expert {line['expert_load_max']:.1f}x"
        notes = f" | val_loss {line['val_loss']:.4f}" if "val_loss" in line else ""
        if line.get("skipped"):
            notes += f" | skipped: {'there are no targets' if line['grad_norm'] == 0 else 'the gradient is not finite'}"
        self._bar.update(self._task, completed=line["step"], description=status)
        if notes or not self._has_bar:
            _print(f"step {line['step']}/{self._total} | {status}{notes}", sys.stdout)

    def _time_left(self, step: int) -> str:
        self._recent.append((step, time.monotonic()))
        (first_step, first_time), (_, now) = self._recent[0], self._recent[-1]
        if step == first_step:
            return ""
        seconds = (now - first_time) / (step - first_step) * (self._total - step)
        return f" | {datetime.timedelta(seconds=round(seconds))} left"
