"""Hooks into a run, for recipes and for the built-in monitors."""

import contextlib
import copy
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Self

from megatron_pp.config.schema.keys import flatten
from megatron_pp.errors import ConfigError, TrainingError
from megatron_pp.experiment.experiment import Experiment
from megatron_pp.packed_model import PackedModel

_FIXED_AT_START = (
    "model_cfg",
    "data_cfg",
    "optim_cfg",
    "trainer_cfg.global_batch_size",
    "trainer_cfg.train_tokens",
    "trainer_cfg.batch_ramp",
    "trainer_cfg.skip_steps",
    "trainer_cfg.seed",
    "trainer_cfg.loss",
    "trainer_cfg.callbacks",
    "trainer_cfg.replay_interval",
    "trainer_cfg.rollback_on_spike",
    "checkpoint_cfg.mirror",
)
_fixed_settings = operator.attrgetter(*_FIXED_AT_START)


@dataclass
class Run:
    """What a callback sees of the run. Setting its fields changes nothing."""

    experiment: Experiment
    model: PackedModel
    output_dir: Path
    step: int
    """Steps done, those before a resume included."""
    stop: Callable[[], None] = field(repr=False)
    """Called on any rank, it makes all save and end after this step."""
    loss: float = math.nan
    grad_norm: float = math.nan

    @property
    def rank(self) -> int:
        return self.model.mesh.rank


class Callback:
    """Override any of these. All but `on_checkpoint` run on every rank, so they may use the model."""

    def on_start(self, run: Run) -> None:
        """Before this job's first step."""

    def on_step(self, run: Run) -> None:
        """After each step, and its evaluation and line of metrics if it has them."""

    def on_log(self, run: Run, metrics: dict[str, Any]) -> None:
        """With each line of metrics.jsonl, before it is written. Numbers that are added to it are logged too."""

    def on_checkpoint(self, run: Run, folder: Path) -> None:
        """When a checkpoint is whole: on rank 0 only, and on the thread that saved it while training went on."""

    def on_rollback(self, run: Run) -> None:
        """The run has gone back to `run.step`, and its later steps and checkpoints no longer count."""

    def on_end(self, run: Run) -> None:
        """After this job's last checkpoint, also when it stops early, but not after an error."""


class Callbacks:
    """Calls each in turn. One that is a context manager is entered for the run, so that it closes after an error."""

    def __init__(self, callbacks: Sequence[Callback], run: Run) -> None:
        self._callbacks, self.run = callbacks, run
        self._as_started = copy.deepcopy(run.experiment)

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack:
            for callback in self._callbacks:
                if isinstance(callback, contextlib.AbstractContextManager):
                    stack.enter_context(callback)
                callback.on_start(self.run)
            self._require_unchanged()
            self._closing = stack.pop_all()
        return self

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        if error is not None:
            self._closing.__exit__(kind, error, traceback)
            return
        with self._closing:
            for callback in self._callbacks:
                callback.on_end(self.run)

    def on_step(self) -> None:
        for callback in self._callbacks:
            callback.on_step(self.run)
        self._require_unchanged()

    def on_rollback(self) -> None:
        for callback in self._callbacks:
            callback.on_rollback(self.run)

    def _require_unchanged(self) -> None:
        """These settings were used at start-up. A change would be ignored, yet saved as if it had been honoured."""
        before, now = self._as_started, self.run.experiment
        if _fixed_settings(before) != _fixed_settings(now):
            old, new = (flatten(asdict(exp)) for exp in (before, now))
            keys = [key for key in old | new if old.get(key) != new.get(key) and key.startswith(_FIXED_AT_START)]
            raise ConfigError(
                f"a callback changed {', '.join(keys)}, which a running job cannot follow",
                advice="stop the run with run.stop(), and resume it with the new value",
            )

    def on_log(self, metrics: dict[str, Any]) -> None:
        for callback in self._callbacks:
            callback.on_log(self.run, metrics)
            for key, value in metrics.items():
                if not isinstance(key, str) or not isinstance(value, int | float):
                    raise ConfigError(
                        f"{type(callback).__name__}.on_log set metrics[{key!r}] to a {type(value).__name__}",
                        advice="use text as the key and a Python number as the value, such as tensor.item()",
                    )

    def on_checkpoint(self, folder: Path) -> None:
        for callback in self._callbacks:
            try:
                callback.on_checkpoint(self.run, folder)
            except Exception as error:  # the other ranks wait for the save, and hear only of our own errors
                raise TrainingError(
                    f"{type(callback).__name__}.on_checkpoint raised {error!r}",
                    advice=f"{folder} itself is whole",
                    is_transient=True,  # it may be an upload's, so it must not forbid a restart
                ) from error
