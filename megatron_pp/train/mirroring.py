"""The callback that keeps a run's mirror up to date, from a thread that training never waits for."""

import logging
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Self

from megatron_pp.checkpoint.history import saved_steps
from megatron_pp.errors import FaultyRankError, MegatronPPError
from megatron_pp.experiment.experiment import Experiment
from megatron_pp.train.callbacks import Callback, Run
from megatron_pp.train.first_rank import patiently_on_first
from megatron_pp.train.job import Job
from megatron_pp.train.mirror_sync import MirrorSync
from megatron_pp.train.stopping import Reason

logger = logging.getLogger(__name__)

_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.5, 60
_LAST_TRIES = 5  # with the pauses between them, they outlast a server's restart
_SECONDS_AFTER_A_FAULT = 15  # less than a launcher gives between its SIGTERM and its SIGKILL


class Mirror(Callback):
    """Every rank has one, and rank 0 copies."""

    def __init__(self, exp: Experiment, job: Job) -> None:
        self._exp, self._job = exp, job
        self._uploader: _Uploader | None = None

    def __enter__(self) -> Self:
        return self

    def on_start(self, run: Run) -> None:
        self._begin(run.step)

    def on_checkpoint(self, run: Run, folder: Path) -> None:
        if self._uploader:
            self._uploader.ask()

    def on_rollback(self, run: Run) -> None:
        if self._uploader:
            self._uploader.sync.go_back_to(run.step, keeps_later=False)
            self._uploader.ask()

    def on_end(self, run: Run) -> None:
        self._finish(run.step)

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        if self._uploader is None:
            return
        try:
            if isinstance(error, FaultyRankError):
                self._withdraw_suspects(self._uploader)
        finally:
            self._uploader.close()

    def catch_up(self, step: int) -> None:
        """For a job that has nothing to train, and so runs no callbacks."""
        with self:
            self._begin(step)
            self._finish(step)

    def _begin(self, step: int) -> None:
        with self._job.mesh.failing_together():
            if self._job.mesh.rank == 0:
                sync = MirrorSync(self._exp, self._job.folder.path)
                sync.go_back_to(step, keeps_later=True)
                self._uploader = _Uploader(sync)

    def _finish(self, step: int) -> None:
        self._job.watchdog.relax("the wait for the mirror")  # which has a limit of its own
        patiently_on_first(self._job.mesh, lambda: self._wait_for(step))

    def _wait_for(self, step: int) -> None:
        assert self._uploader is not None
        uploader, minutes = self._uploader, self._exp.checkpoint_cfg.mirror_wait_minutes
        is_hurried = self._job.stop.agreed not in (Reason.NONE, Reason.CALLBACK)
        is_done = uploader.wait(60 * minutes, tries=1 if is_hurried else _LAST_TRIES)
        sync, newest = uploader.sync, uploader.sync.newest_step
        if is_done and newest == step:
            logger.info("step_%d is in %s", step, sync.store)
            return
        why = uploader.fault or (
            "it is damaged" if is_done else f"checkpoint_cfg.mirror_wait_minutes={minutes:g} is spent"
        )
        if newest == step:
            lack = f"step_{step} is in {sync.store}, but earlier steps or the run's small files may not be"
        else:
            has = "" if newest is None else f", whose newest checkpoint is step_{newest}"
            lack = f"step_{step} did not arrive in {sync.store}{has}"
        logger.warning("%s: %s. Keep %s, and run the same command again to copy it", lack, why, self._job.folder.path)

    def _withdraw_suspects(self, uploader: "_Uploader") -> None:
        """The trainer has set aside what it saved after the last good check."""
        sync = uploader.sync
        try:
            trusted = max(saved_steps(self._job.folder.checkpoints), default=-1)
        except OSError:  # the trainer has warned of it
            return
        sync.go_back_to(trusted, keeps_later=True)
        uploader.wait(_SECONDS_AFTER_A_FAULT, tries=1, is_enough=lambda: sync.void_after is None)
        if sync.void_after is not None:
            logger.warning(
                "%s may still hold steps after %d, which are suspect. The next job in %s sets them aside; "
                "if that folder is lost before then, delete them yourself",
                *(sync.store, trusted, self._job.folder.path),
            )


class _Uploader:
    """Runs `sync` whenever asked, until all is copied. After a failure it pauses, and tries again."""

    def __init__(self, sync: MirrorSync) -> None:
        self.sync = sync
        self.fault: str | None = None
        """That of the last try."""
        self._changed = threading.Condition()
        self._asked, self._answered, self._failures = 1, 0, 0
        self._pause, self._is_closed = _FIRST_PAUSE_SECONDS, False
        self._next_try = 0.0
        self._thread = threading.Thread(target=self._work, name="mirror", daemon=True)
        self._thread.start()

    def ask(self) -> None:
        with self._changed:
            self._asked += 1
            self._changed.notify_all()

    def wait(self, seconds: float, tries: int, is_enough: Callable[[], bool] = lambda: False) -> bool:
        """Returns whether all is copied. It gives up after `seconds`, or after so many failed tries in a row."""
        deadline = time.monotonic() + seconds
        with self._changed:
            self._pause, self._next_try, self._failures = _FIRST_PAUSE_SECONDS, 0.0, 0
            self.ask()
            while self._answered != self._asked and self._failures < tries and time.monotonic() < deadline:
                if is_enough():
                    break
                self._changed.wait(0.05)
            return self._answered == self._asked

    def close(self) -> None:
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()
        self.sync.store.close()
        self._thread.join(1)  # for it to drop its links. A call to a frozen store is left behind

    def _work(self) -> None:
        while (asked := self._await_work()) is not None:
            try:
                has_more = self.sync.advance()
            except Exception as error:  # whatever it is, training goes on
                self._note_failure(error)
                continue
            with self._changed:
                if self.fault:
                    logger.info("%s works again", self.sync.store)
                self.fault, self._failures, self._pause = None, 0, _FIRST_PAUSE_SECONDS
                self._answered = self._answered if has_more else asked
                self._changed.notify_all()

    def _await_work(self) -> int | None:
        with self._changed:
            while not self._is_closed:
                pause = self._next_try - time.monotonic()
                if self._answered != self._asked and pause <= 0:
                    return self._asked
                self._changed.wait(pause if pause > 0 else None)
        return None

    def _note_failure(self, error: Exception) -> None:
        fault = str(error).rpartition(";")[0] or str(error) if isinstance(error, MegatronPPError) else repr(error)
        with self._changed:
            if not self.fault and not self._is_closed:
                logger.warning("%s; training goes on, and the mirror is tried again until it works", fault)
            self.fault, self._failures = fault, self._failures + 1
            self._next_try = time.monotonic() + self._pause
            self._pause = min(2 * self._pause, _LONGEST_PAUSE_SECONDS)
            self._changed.notify_all()
