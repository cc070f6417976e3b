"""Shows how far the run is: a progress bar on a terminal, and plain lines elsewhere."""

import datetime
import sys
import time
from collections import deque
from typing import Any, Self

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from megatron_pp.train.callbacks import Callback, Run
from megatron_pp.train.terminal import print_safely


class ProgressDisplay(Callback):
    """Only rank 0 has one."""

    def __init__(self) -> None:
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
        self._has_bar = sys.stdout.isatty() and self._bar.console.is_interactive

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._close()

    def _close(self) -> None:
        if self._bar.live.is_started:
            self._bar.stop()

    def on_start(self, run: Run) -> None:
        self._total = run.experiment.trainer_cfg.last_step
        self._task = self._bar.add_task("warming up", total=self._total, completed=run.step)
        if self._has_bar:
            self._bar.start()

    def on_log(self, run: Run, metrics: dict[str, Any]) -> None:
        status = f"loss {metrics['loss']:.4f} | {metrics['tokens_per_s']:,.0f} tokens/s{self._time_left(run.step)}"
        if "expert_load_max" in metrics:
            status += f" | busiest expert {metrics['expert_load_max']:.1f}x"
        notes = f" | val_loss {metrics['val_loss']:.4f}" if "val_loss" in metrics else ""
        if metrics.get("skipped"):
            cause = "there are no targets" if metrics["grad_norm"] == 0 else "the gradient is not finite"
            notes += f" | skipped: {cause}"
        self._bar.update(self._task, completed=metrics["step"], description=status)
        if notes or not self._has_bar:
            print_safely(f"step {metrics['step']}/{self._total} | {status}{notes}", sys.stdout)
        if run.step == self._total:
            self._close()  # so that the lines about the last save come below the bar

    def _time_left(self, step: int) -> str:
        self._recent.append((step, time.monotonic()))
        (first_step, first_time), (_, now) = self._recent[0], self._recent[-1]
        if step == first_step:
            return ""
        seconds = (now - first_time) / (step - first_step) * (self._total - step)
        return f" | {datetime.timedelta(seconds=round(seconds))} left"
