"""Shows how far the run is: a progress bar on a terminal, and plain lines elsewhere."""

import contextlib
import datetime
import math
import sys
import time
from collections import deque
from typing import Any, Self

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from megatron_pp.train.callbacks.base import Callback, Run
from megatron_pp.utils.terminal import print_safely


class ProgressDisplay(Callback):
    """Prints the step, loss, throughput and time left. Only rank 0 has one."""

    def __init__(self) -> None:
        # The estimate of the time left uses only recent lines, so that compiling in the first step does not skew it.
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
            with contextlib.suppress(OSError):  # the terminal may be gone
                self._bar.stop()

    def on_start(self, run: Run) -> None:
        self._cfg = cfg = run.experiment.trainer_cfg
        self._total = cfg.last_step
        # Tokens tell the time left better than steps do, since steps may differ in size.
        if cfg.train_tokens and cfg.last_step == cfg.train_iters:
            self._measure, self._goal = "tokens", cfg.train_tokens
        else:
            self._measure, self._goal = "step", cfg.last_step
        self._task = self._bar.add_task("warming up", total=self._total, completed=run.step)
        if self._has_bar:
            self._bar.start()

    def on_log(self, run: Run, metrics: dict[str, Any]) -> None:
        status = f"loss {metrics['loss']:.4f} | {metrics['tokens_per_s']:,.0f} tokens/s"
        status += self._time_left(metrics[self._measure])
        if "expert_load_max" in metrics:
            status += f" | busiest expert {metrics['expert_load_max']:.1f}x"
        notes = "".join(f" | {key} {value:.4f}" for key, value in metrics.items() if key.split("/")[0] == "val_loss")
        was_passed_over = True
        if run.step in (self._cfg.skip_steps or ()):
            status = "skipped, as trainer_cfg.skip_steps asks"
        elif math.isnan(metrics["lr"]):
            status = "skipped, after a loss spike"
        else:
            was_passed_over = False
            if metrics.get("skipped"):
                cause = "there are no targets" if metrics["grad_norm"] == 0 else "the gradient is not finite"
                notes += f" | skipped: {cause}"
        self._bar.update(self._task, completed=metrics["step"], description=status)
        if notes or was_passed_over or not self._has_bar:  # above a bar, only a step of note gets a line
            print_safely(f"step {metrics['step']}/{self._total} | {status}{notes}".rstrip(), sys.stdout)
        if run.step == self._total:
            self._close()  # so that the lines about the last save come below the bar

    def on_rollback(self, run: Run) -> None:
        self._recent.clear()
        if self._has_bar:
            self._bar.start()

    def _time_left(self, done: int) -> str:
        """Returns the estimated time left as part of the status line, given the steps or tokens that are `done`."""
        now = time.monotonic()
        self._recent.append((done, now))
        done_first, first_time = self._recent[0]
        if done == done_first:
            return ""
        seconds = (now - first_time) / (done - done_first) * max(0, self._goal - done)
        return f" | {datetime.timedelta(seconds=round(seconds))} left"
