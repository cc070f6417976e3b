"""The callback interface, through which recipes and the built-in monitors hook into a run."""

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
    """The view of the run that a callback gets. Setting its fields changes nothing."""

    experiment: Experiment
    model: PackedModel
    output_dir: Path
    step: int
    """The number of steps done, including those before a resume."""
    stop: Callable[[], None] = field(repr=False)
    """A function that any rank may call, to make all ranks save and end after this step."""
    loss: float = math.nan
    grad_norm: float = math.nan

    @property
    def rank(self) -> int:
        return self.model.mesh.rank


class Callback:
    """The base class of callbacks. Override any of its methods.

    All but `on_checkpoint` run on every rank, so they may use the model.
    """

    def on_start(self, run: Run) -> None:
        """Runs before this job's first step."""

    def on_step(self, run: Run) -> None:
        """Runs after each step, and after its evaluation and its line of metrics if it has them."""

    def on_log(self, run: Run, metrics: dict[str, Any]) -> None:
        """Receives each line of metrics.jsonl before it is written. Numbers that are added to it are logged too."""

    def on_checkpoint(self, run: Run, folder: Path) -> None:
        """Runs when a checkpoint is complete, on rank 0 only.

        It is called on the thread that saved the checkpoint, while training may be continuing.
        """

    def on_rollback(self, run: Run) -> None:
        """Runs when the run has rolled back to `run.step`. Its later steps and checkpoints no longer count."""

    def on_end(self, run: Run) -> None:
        """Runs after this job's last checkpoint, also when the job stops early, but not after an error."""


class Callbacks:
    """Passes each event to a run's callbacks, in order.

    A callback that is a context manager is entered for the whole run, so that it is closed even after an error.
    """

    def __init__(self, callbacks: Sequence[Callback], run: Run) -> None:
        self._callbacks = callbacks
        self.run = run
        self._as_started = copy.deepcopy(run.experiment)

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack:
            for callback in self._callbacks:
                if isinstance(callback, contextlib.AbstractContextManager):
                    stack.enter_context(callback)
                callback.on_start(self.run)
            self._require_unchanged()
            self._exit_stack = stack.pop_all()
        return self

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        if error is not None:
            self._exit_stack.__exit__(kind, error, traceback)
            return
        with self._exit_stack:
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
        """Raises ConfigError if a callback has changed a setting that is read only at start-up.

        Such a change would be ignored, yet saved in checkpoints as if it had been honoured.
        """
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
            except Exception as error:  # the other ranks wait for the save, and receive only this package's errors
                raise TrainingError(
                    f"{type(callback).__name__}.on_checkpoint raised {error!r}",
                    advice=f"{folder} itself is complete",
                    is_transient=True,  # it may be a failed upload, so it must not forbid a restart
                ) from error
