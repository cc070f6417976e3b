"""When the trainer saves, and how it trains on through a storage fault that may pass."""

import logging
import time
from collections.abc import Callable
from typing import TypeVar

from megatron_pp.checkpoint.history import CHECKPOINTS_FOLDER, prune, step_folder
from megatron_pp.data.history import History
from megatron_pp.errors import CheckpointError
from megatron_pp.retries import may_pass
from megatron_pp.train.callbacks import Callbacks
from megatron_pp.train.publishing import publish_adapters
from megatron_pp.train.resume import KEEP_CHECKPOINTS, Position, trainer_state

logger = logging.getLogger(__name__)

Result = TypeVar("Result")

_LONGEST_PAUSE_STEPS = 32
_LONGEST_PAUSE_SECONDS = 30


class Saving:
    """Every rank calls each method. A failed save is raised on all, and rank 0's clock decides what follows."""

    def __init__(self, hooks: Callbacks, position: Position, history: History) -> None:
        self._hooks, self._position, self._history = hooks, position, history
        self._exp, self._model = hooks.run.experiment, hooks.run.model
        self._retry_at_step: int | None = None
        self._failures, self._failing_since = 0, 0.0
        """Since the last save that worked, on rank 0."""

    def despite_a_failed_save(self, action: Callable[[], Result]) -> Result:
        """For a call that begins by raising the error of a background save."""
        try:
            return action()
        except CheckpointError as error:
            self._try_later(error)
        return action()

    def after_step(self) -> None:
        step, interval = self._position.step, self._exp.checkpoint_cfg.interval
        is_retry = self._retry_at_step is not None and step >= self._retry_at_step
        is_due = is_retry or (bool(interval) and step % interval == 0)
        if is_due:
            self.despite_a_failed_save(self._model.wait_for_save)
        try:
            self._save(is_due)
        except CheckpointError as error:
            self._try_later(error)

    def at_the_end(self, before_each_try: Callable[[], None]) -> None:
        self.despite_a_failed_save(self._model.wait_for_save)
        while True:
            before_each_try()
            try:
                self._save(checkpoint=True)
                return self._model.wait_for_save()
            except CheckpointError as error:
                time.sleep(min(0.1 * self._try_later(error), _LONGEST_PAUSE_SECONDS))

    def _try_later(self, error: CheckpointError) -> int:
        """Returns a count that doubles with each failure in a row. Raises once there is no more hope."""
        if not may_pass(error):
            raise error
        mesh, limit = self._model.mesh, self._exp.checkpoint_cfg.retry_minutes
        if mesh.rank == 0:
            self._failing_since = self._failing_since if self._failures else time.monotonic()
            self._failures += 1
        failures, seconds = mesh.highest(
            self._failures, time.monotonic() - self._failing_since if self._failures else 0
        )
        if seconds >= 60 * limit:
            given_up = CheckpointError(f"no save has worked for checkpoint_cfg.retry_minutes={limit:g}: {error}")
            given_up.on_every_rank = True
            raise given_up from error
        if mesh.rank == 0:
            left = limit - seconds / 60
            logger.warning(
                "%s; the run goes on, and tries again for %.3g more minutes", str(error).partition(";")[0], left
            )
        pause = 2 ** min(int(failures) - 1, 16)
        self._retry_at_step = self._position.step + min(pause, _LONGEST_PAUSE_STEPS)
        return pause

    def _save(self, checkpoint: bool) -> None:
        exp, position, run_folder = self._exp, self._position, self._hooks.run.output_dir
        if checkpoint:
            self._retry_at_step = None
        publish_adapters(exp, self._model, run_folder, position, checkpoint)
        if checkpoint:
            path = step_folder(run_folder / CHECKPOINTS_FOLDER, position.step)

            def on_saved() -> None:
                self._failures = 0
                prune(path.parent, exp.checkpoint_cfg.keep, position.spared_up_to.get(KEEP_CHECKPOINTS, -1))
                self._hooks.on_checkpoint(path)

            extra = trainer_state(exp, position, self._history)
            self._model.save_checkpoint(path, extra=extra, background=exp.checkpoint_cfg.background, on_saved=on_saved)
