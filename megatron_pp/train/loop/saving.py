"""Decides when the trainer saves a checkpoint, and keeps it training through a transient storage fault.

A checkpoint is due at `interval`, at `interval_minutes`, and at each milestone (a multiple of `keep_every`). It may be
written in the background, so its error can surface later: at the next optimizer step, or the next wait for the save.
After a transient error training continues, and the save is retried after 1, 2, 4... steps, until `retry_minutes` have
passed. The save that ends a job is retried on the spot, since no later one would make up for it.
"""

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

_MAX_BACKOFF_STEPS = 32


class Checkpointer:
    """Saves a job's checkpoints and adapters, and prunes the old ones.

    Every rank calls each method. A failed save is raised on all ranks, and rank 0's clock decides what follows.
    """

    def __init__(
        self, callbacks: Callbacks, start: Start, loader_state: LoaderState, identity: Identity, job: Job
    ) -> None:
        self._identity = msgspec.to_builtins(identity)
        self._callbacks = callbacks
        self._exp = callbacks.run.experiment
        self._model = callbacks.run.model
        self._job = job
        self._state = start.training_state
        self._loader_state = loader_state
        self._last_saved = copy.deepcopy(start.training_state)
        """The training state of the newest complete checkpoint. Only rank 0 keeps it up to date."""
        self._saved_step = start.step if start.kind == "resume" else None
        """The step of the last save, or None if that save is known to have failed."""
        self._saved_at = time.monotonic()
        self._retry_at_step: int | None = None
        self._failures = 0
        """The number of failures since the last save that worked. Only rank 0 counts them."""
        self._failing_since = 0.0
        self._owes_a_milestone = False
        """Whether a milestone is still unsaved, so that the next save that works takes its place.

        Only rank 0 keeps it up to date.
        """

    def surviving_a_failed_save(self, action: Callable[[], Result]) -> Result:
        """Runs `action`, which begins by raising the error of a background save if one has failed.

        After such an error, this schedules a retry of the save and runs `action` again.
        """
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
        """Starts the checkpoint and writes the adapters that are due. Returns whether a checkpoint was due.

        `is_due_by_time` says whether `minutes_have_passed` is true on any rank.
        """
        self._job.watchdog.expect(self._task, is_slow=True)
        step = self._state.step
        interval = self._exp.checkpoint_cfg.interval
        is_retry = self._retry_at_step is not None and step >= self._retry_at_step
        is_due_by_steps = bool(interval) and step % interval == 0
        is_due = is_retry or self._is_milestone or is_due_by_steps or is_due_by_time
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
        return every is not None and self._state.step % every == 0

    def save_and_wait(self) -> None:
        """Saves the step that the run is at, and waits until that checkpoint is complete.

        No later save would make up for this one, so it gets all of `retry_minutes`, even if others have just failed.
        """
        self.surviving_a_failed_save(self._model.wait_for_save)
        if self._saved_step == self._state.step:
            return

        def save() -> None:
            self._save(checkpoint=True)
            self._model.wait_for_save()

        minutes = self._exp.checkpoint_cfg.retry_minutes
        try:
            # A callback's error has another type, and is not retried: it comes after the save has worked.
            retry_on_all_ranks(save, self._job, self._task, minutes, kind=CheckpointError)
        except CheckpointError as error:
            if is_transient(error):
                raise self._out_of_time(error) from error
            raise

    @property
    def _task(self) -> str:
        return f"the save after step {self._state.step}"

    def _out_of_time(self, error: CheckpointError) -> CheckpointError:
        limit = self._exp.checkpoint_cfg.retry_minutes
        return CheckpointError(
            f"no save has worked for checkpoint_cfg.retry_minutes={limit:g}: {error.problem}",
            advice=error.advice,
            on_every_rank=True,
        )

    def _schedule_retry(self, error: CheckpointError) -> None:
        """Schedules a save after 1, 2, 4... steps. Raises if the fault is permanent, or `retry_minutes` have passed."""
        self._saved_step = None
        if not is_transient(error):
            raise error
        mesh = self._model.mesh
        limit = self._exp.checkpoint_cfg.retry_minutes
        if mesh.rank == 0:
            if not self._failures:
                self._failing_since = time.monotonic()
            self._failures += 1
        own_seconds = time.monotonic() - self._failing_since if self._failures else 0
        failures, seconds = mesh.all_reduce_max(self._failures, own_seconds)
        if seconds >= 60 * limit:
            raise self._out_of_time(error) from error
        if mesh.rank == 0:
            left = limit - seconds / 60
            logger.warning("%s; the run goes on, and tries again for %.3g more minutes", error.problem, left)
        self._retry_at_step = self._state.step + min(2 ** (int(failures) - 1), _MAX_BACKOFF_STEPS)

    def _save(self, checkpoint: bool) -> None:
        """Writes the adapters that are due, and starts a checkpoint if `checkpoint` is set."""
        state = self._state
        if checkpoint:
            self._retry_at_step = None
            self._saved_step = state.step
            self._saved_at = time.monotonic()
            self._owes_a_milestone |= self._is_milestone
            if self._owes_a_milestone and state.step not in state.milestones:
                state.milestones.append(state.step)
        publish_adapters(self._exp, self._model, self._callbacks.run.output_dir, state, checkpoint)
        if checkpoint:
            self._start_a_checkpoint()

    def _start_a_checkpoint(self) -> None:
        exp, state = self._exp, self._state
        root = self._callbacks.run.output_dir / CHECKPOINTS_FOLDER
        path = step_folder(root, state.step)
        as_saved = copy.deepcopy(state)  # training advances the state while the checkpoint is written
        # The last save may have kept an extra checkpoint, because the newest was not yet known to be healthy.
        if self._model.mesh.rank == 0:
            prune(root, functools.partial(expired_checkpoints, saved=self._last_saved, exp=exp, now=state))

        def on_saved() -> None:
            self._failures = 0
            self._owes_a_milestone = False
            self._last_saved = as_saved
            prune(root, functools.partial(expired_checkpoints, saved=as_saved, exp=exp))
            self._callbacks.on_checkpoint(path)

        extra = trainer_state(exp, state, self._loader_state) | {"identity": self._identity}
        self._model.save_checkpoint(path, extra=extra, background=exp.checkpoint_cfg.background, on_saved=on_saved)
