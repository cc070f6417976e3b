"""When the trainer saves, and how it trains on through a temporary storage fault."""

import copy
import logging
import time
from collections.abc import Callable
from typing import TypeVar

import msgspec

from megatron_pp.checkpoint.history import CHECKPOINTS_FOLDER, prune, saved_steps, step_folder
from megatron_pp.data.history import History
from megatron_pp.errors import CheckpointError
from megatron_pp.storage.retry import is_transient
from megatron_pp.train.callbacks import Callbacks
from megatron_pp.train.fallbacks import fallback_steps
from megatron_pp.train.identity import Identity
from megatron_pp.train.publishing import publish_adapters
from megatron_pp.train.resume import KEEP_CHECKPOINTS, trainer_state
from megatron_pp.train.start import Start
from megatron_pp.train.watchdog import Watchdog

logger = logging.getLogger(__name__)

Result = TypeVar("Result")

_LONGEST_PAUSE_STEPS = 32
_LONGEST_PAUSE_SECONDS = 30


class Saving:
    """Every rank calls each method. A failed save is raised on all, and rank 0's clock decides what follows."""

    def __init__(
        self, hooks: Callbacks, start: Start, history: History, identity: Identity, watchdog: Watchdog
    ) -> None:
        self._identity = msgspec.to_builtins(identity)
        self._hooks, self._position, self._history, self._watchdog = hooks, start.position, history, watchdog
        self._saved_step = start.position.step if start.kind == "resume" else None
        """That of the last save, unless it is known to have failed."""
        self._saved_at = time.monotonic()
        self._exp, self._model = hooks.run.experiment, hooks.run.model
        self._retry_at_step: int | None = None
        self._failures, self._failing_since = 0, 0.0
        """Rank 0's count of failures since the last save that worked, and the time of the first."""
        self._owes_a_milestone = False
        """Rank 0's. If a milestone's save fails, the next that works stands in for it."""

    def surviving_a_failed_save(self, action: Callable[[], Result]) -> Result:
        """`action` first raises the error of a failed background save. That schedules a retry, and it runs again."""
        try:
            return action()
        except CheckpointError as error:
            self._schedule_retry(error)
        return action()

    def after_step(self) -> bool:
        """Starts the checkpoint and writes the adapters that are due. Returns whether a checkpoint was."""
        self._tell_watchdog()
        step, interval = self._position.step, self._exp.checkpoint_cfg.interval
        is_retry = self._retry_at_step is not None and step >= self._retry_at_step
        is_due = is_retry or self._is_milestone or (bool(interval) and step % interval == 0) or self._is_time()
        if is_due:
            self.surviving_a_failed_save(self._model.wait_for_save)
        try:
            self._save(is_due)
        except CheckpointError as error:
            self._schedule_retry(error)
        return is_due

    def _is_time(self) -> bool:
        if (minutes := self._exp.checkpoint_cfg.interval_minutes) is None:
            return False
        return any(self._model.mesh.highest(time.monotonic() - self._saved_at >= 60 * minutes))

    @property
    def _is_milestone(self) -> bool:
        every = self._exp.checkpoint_cfg.keep_every
        return every is not None and self._position.step % every == 0

    def save_and_wait(self) -> None:
        """Saves the step that the run is at, and waits until that checkpoint is whole."""
        self.surviving_a_failed_save(self._model.wait_for_save)
        while self._saved_step != self._position.step:
            self._tell_watchdog()
            try:
                self._save(checkpoint=True)
                return self._model.wait_for_save()
            except CheckpointError as error:
                time.sleep(min(0.1 * self._schedule_retry(error), _LONGEST_PAUSE_SECONDS))

    def _tell_watchdog(self) -> None:
        self._watchdog.expect(f"the save after step {self._position.step}", is_slow=True)

    def _schedule_retry(self, error: CheckpointError) -> int:
        """Schedules a retry, and returns the pause: 1, 2, 4... for failures in a row.

        Raises if the fault is permanent, or if `retry_minutes` are spent.
        """
        self._saved_step = None
        if not is_transient(error):
            raise error
        mesh, limit = self._model.mesh, self._exp.checkpoint_cfg.retry_minutes
        if mesh.rank == 0:
            self._failing_since = self._failing_since if self._failures else time.monotonic()
            self._failures += 1
        failures, seconds = mesh.highest(
            self._failures, time.monotonic() - self._failing_since if self._failures else 0
        )
        if seconds >= 60 * limit:
            raise CheckpointError(
                f"no save has worked for checkpoint_cfg.retry_minutes={limit:g}: {error}", on_every_rank=True
            ) from error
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
            self._retry_at_step, self._saved_step, self._saved_at = None, position.step, time.monotonic()
            self._owes_a_milestone |= self._is_milestone
            if self._owes_a_milestone and position.step not in position.milestones:
                position.milestones.append(position.step)
        publish_adapters(exp, self._model, run_folder, position, checkpoint)
        if checkpoint:
            path = step_folder(run_folder / CHECKPOINTS_FOLDER, position.step)
            as_saved = copy.deepcopy(position)  # the run goes on while it is written

            def stays(step: int) -> bool:
                is_spared = position.spares(KEEP_CHECKPOINTS, step)
                return is_spared or step in fallback_steps(saved_steps(path.parent), as_saved, exp.trainer_cfg)

            def on_saved() -> None:
                self._failures, self._owes_a_milestone = 0, False
                prune(path.parent, exp.checkpoint_cfg.keep, stays)
                self._hooks.on_checkpoint(path)

            extra = trainer_state(exp, position, self._history) | {"identity": self._identity}
            self._model.save_checkpoint(path, extra=extra, background=exp.checkpoint_cfg.background, on_saved=on_saved)
