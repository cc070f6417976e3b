"""When the trainer saves, and how it trains on through a temporary storage fault."""

import copy
import functools
import logging
import time
from collections.abc import Callable
from typing import TypeVar

import msgspec

from megatron_pp.checkpoint.removal import prune
from megatron_pp.checkpoint.step_folders import CHECKPOINTS_FOLDER, step_folder
from megatron_pp.data.loader.loader_state import LoaderState
from megatron_pp.errors import CheckpointError
from megatron_pp.storage.faults import is_transient
from megatron_pp.train.callbacks.base import Callbacks
from megatron_pp.train.loop.adapter_publishing import publish_adapters
from megatron_pp.train.startup.start import Start
from megatron_pp.train.state.identity import Identity
from megatron_pp.train.state.job import Job, retry_on_all_ranks
from megatron_pp.train.state.resume import trainer_state
from megatron_pp.train.state.retention import expired_checkpoints

logger = logging.getLogger(__name__)

Result = TypeVar("Result")

_LONGEST_PAUSE_STEPS = 32


class Saving:
    """Every rank calls each method. A failed save is raised on all, and rank 0's clock decides what follows."""

    def __init__(self, hooks: Callbacks, start: Start, history: LoaderState, identity: Identity, job: Job) -> None:
        self._identity = msgspec.to_builtins(identity)
        self._hooks, self._position, self._history, self._job = hooks, start.position, history, job
        self._last_saved = copy.deepcopy(start.position)
        """On rank 0, the position of the newest checkpoint."""
        self._saved_step = start.position.step if start.kind == "resume" else None
        """The step of the last save, unless it is known to have failed."""
        self._saved_at = time.monotonic()
        self._exp, self._model = hooks.run.experiment, hooks.run.model
        self._retry_at_step: int | None = None
        self._failures = 0
        """Rank 0's count of failures since the last save that worked."""
        self._failing_since = 0.0
        self._owes_a_milestone = False
        """Rank 0's. If a milestone's save fails, the next that works stands in for it."""

    def surviving_a_failed_save(self, action: Callable[[], Result]) -> Result:
        """`action` first raises the error of a failed background save. That schedules a retry, and it runs again."""
        try:
            return action()
        except CheckpointError as error:
            self._schedule_retry(error)
        return action()

    @property
    def minutes_have_passed(self) -> bool:
        """Whether `interval_minutes` have passed since the last save, by this rank's clock."""
        minutes = self._exp.checkpoint_cfg.interval_minutes
        return minutes is not None and time.monotonic() - self._saved_at >= 60 * minutes

    def after_step(self, is_due_by_time: bool) -> bool:
        """Starts the checkpoint and writes the adapters that are due. Returns whether a checkpoint was.

        `is_due_by_time` says whether `minutes_have_passed` holds on any rank.
        """
        self._job.watchdog.expect(self._task, is_slow=True)
        step, interval = self._position.step, self._exp.checkpoint_cfg.interval
        is_retry = self._retry_at_step is not None and step >= self._retry_at_step
        is_due = is_retry or self._is_milestone or (bool(interval) and step % interval == 0) or is_due_by_time
        if is_due:
            self.surviving_a_failed_save(self._model.wait_for_save)
        try:
            self._save(is_due)
        except CheckpointError as error:
            self._schedule_retry(error)
        return is_due

    @property
    def _is_milestone(self) -> bool:
        every = self._exp.checkpoint_cfg.keep_every
        return every is not None and self._position.step % every == 0

    def save_and_wait(self) -> None:
        """Saves the step that the run is at, and waits until that checkpoint is whole.

        No later save would make up for this one, so it gets all of `retry_minutes`, even if others have just failed.
        """
        self.surviving_a_failed_save(self._model.wait_for_save)
        if self._saved_step == self._position.step:
            return

        def save() -> None:
            self._save(checkpoint=True)
            self._model.wait_for_save()

        minutes = self._exp.checkpoint_cfg.retry_minutes
        try:
            # A callback's error is of another kind. It comes after the save has worked, so nothing is repeated for it.
            retry_on_all_ranks(save, self._job, self._task, minutes, kind=CheckpointError)
        except CheckpointError as error:
            if is_transient(error):
                raise self._out_of_time(error) from error
            raise

    @property
    def _task(self) -> str:
        return f"the save after step {self._position.step}"

    def _out_of_time(self, error: CheckpointError) -> CheckpointError:
        limit = self._exp.checkpoint_cfg.retry_minutes
        return CheckpointError(
            f"no save has worked for checkpoint_cfg.retry_minutes={limit:g}: {error.problem}",
            advice=error.advice,
            on_every_rank=True,
        )

    def _schedule_retry(self, error: CheckpointError) -> None:
        """Schedules a save after 1, 2, 4... steps. Raises if the fault is permanent, or `retry_minutes` are spent."""
        self._saved_step = None
        if not is_transient(error):
            raise error
        mesh, limit = self._model.mesh, self._exp.checkpoint_cfg.retry_minutes
        if mesh.rank == 0:
            self._failing_since = self._failing_since if self._failures else time.monotonic()
            self._failures += 1
        failures, seconds = mesh.all_reduce_max(
            self._failures, time.monotonic() - self._failing_since if self._failures else 0
        )
        if seconds >= 60 * limit:
            raise self._out_of_time(error) from error
        if mesh.rank == 0:
            left = limit - seconds / 60
            logger.warning("%s; the run goes on, and tries again for %.3g more minutes", error.problem, left)
        self._retry_at_step = self._position.step + min(2 ** (int(failures) - 1), _LONGEST_PAUSE_STEPS)

    def _save(self, checkpoint: bool) -> None:
        """Writes the adapters that are due, and with `checkpoint` starts one."""
        position = self._position
        if checkpoint:
            self._retry_at_step = None
            self._saved_step, self._saved_at = position.step, time.monotonic()
            self._owes_a_milestone |= self._is_milestone
            if self._owes_a_milestone and position.step not in position.milestones:
                position.milestones.append(position.step)
        publish_adapters(self._exp, self._model, self._hooks.run.output_dir, position, checkpoint)
        if checkpoint:
            self._start_a_checkpoint()

    def _start_a_checkpoint(self) -> None:
        exp, position = self._exp, self._position
        root = self._hooks.run.output_dir / CHECKPOINTS_FOLDER
        path = step_folder(root, position.step)
        as_saved = copy.deepcopy(position)  # the run goes on while it is written
        if self._model.mesh.rank == 0:  # the last save may have left one more, while it was not known to be healthy
            prune(root, functools.partial(expired_checkpoints, saved=self._last_saved, exp=exp, now=position))

        def on_saved() -> None:
            self._failures = 0
            self._owes_a_milestone = False
            self._last_saved = as_saved
            prune(root, functools.partial(expired_checkpoints, saved=as_saved, exp=exp))
            self._hooks.on_checkpoint(path)

        extra = trainer_state(exp, position, self._history) | {"identity": self._identity}
        self._model.save_checkpoint(path, extra=extra, background=exp.checkpoint_cfg.background, on_saved=on_saved)
