"""The callback that keeps a run's mirror up to date, and waits for it at the end of a job.

Training never waits for the mirror. The work is divided so:

- mirror_owner.py decides whether a mirror is this run's, and mirror_record.py holds what both places record of that.
- mirror_source.py offers the mirror's checkpoints to the search at a start or a rollback.
- mirror_sync.py works out what to send and remove, and mirror_uploader.py runs that on a thread of rank 0.
- checkpoint/remote/upload.py keeps each copy consistent, and checkpoint/remote/node_uploads.py shares its files among the nodes.
"""

import contextlib
import functools
import logging
import math
import time
from pathlib import Path
from typing import Self

from megatron_pp.checkpoint.remote.node_uploads import NodeUploads
from megatron_pp.checkpoint.step_folders import saved_steps
from megatron_pp.distributed import slurm
from megatron_pp.distributed.job_folder import has_job_folder
from megatron_pp.distributed.long_work import run_long_on_rank_0
from megatron_pp.errors import CheckpointError, FaultyRankError, MegatronPPError, StoreDownError
from megatron_pp.experiment.experiment import Experiment
from megatron_pp.fault_tolerance.signals import Reason
from megatron_pp.storage.faults import is_transient
from megatron_pp.storage.store import Store
from megatron_pp.train.callbacks.base import Callback, Run
from megatron_pp.train.mirror.sync import MirrorSync
from megatron_pp.train.mirror.uploader import Uploader
from megatron_pp.train.state.identity import MIRROR_KEY, Asked, Identity
from megatron_pp.train.state.job import Job

logger = logging.getLogger(__name__)

_SECONDS_IN_A_HURRY = 15  # less than a launcher gives between its SIGTERM and its SIGKILL
_SECONDS_TO_REQUEUE = 60
_POLL_SECONDS = 0.2
_REASONS_THAT_LEAVE_TIME = Reason.STORE_DOWN, Reason.BUDGET, Reason.WARNING  # no SIGKILL is on its way


class Mirror(Callback):
    """Every rank has one. Rank 0 decides what is copied, and each node sends its own shards."""

    def __init__(self, asked: Asked, exp: Experiment, identity: Identity, job: Job, was_searched: bool) -> None:
        """`was_searched` says whether the mirror answered when the job searched for its checkpoint."""
        self._asked, self._exp, self._identity, self._job = asked, exp, identity, job
        self._may_be_ahead = not was_searched
        self._uploads: NodeUploads | None = None
        self._uploader: Uploader | None = None
        self._sync: MirrorSync
        """Only rank 0 has this and an uploader, from the start of the job on."""

    def __enter__(self) -> Self:
        return self

    def on_start(self, run: Run) -> None:
        self._open(run.step)
        self._start_uploader()

    def on_step(self, run: Run) -> None:
        if self._uploader:
            self._uploader.sync.job_step = run.step
        if self._may_be_ahead:
            self._stop_if_ahead()

    def on_checkpoint(self, run: Run, folder: Path) -> None:
        if self._uploader:
            self._uploader.ask()

    def on_rollback(self, run: Run) -> None:
        if self._uploader:
            self._uploader.sync.record.go_back_to(run.step, keeps_later=False)
            self._uploader.ask()

    def on_end(self, run: Run) -> None:
        self._finish(run.step)

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        try:
            if self._uploader and isinstance(error, FaultyRankError):
                self._withdraw_suspects(self._uploader)
            elif self._uploader and isinstance(error, MegatronPPError) and not is_transient(error):
                self._let_the_upload_end(self._uploader)
        finally:
            if self._uploads:
                self._uploads.close()
            if self._uploader:
                self._uploader.close()

    def catch_up(self, step: int) -> None:
        """Completes the mirror for a job that has nothing to train, and so runs no callbacks.

        A mirror that lacks nothing is left alone, since another job of the run may be using it.
        """
        with self:
            self._open(step)
            if self._may_be_ahead or run_long_on_rank_0(self._job.mesh, self._has_work):
                self._start_uploader()
                self._finish(step)

    def _has_work(self) -> bool:
        with contextlib.suppress(StoreDownError):
            return self._sync.has_work()
        return True

    def _open(self, step: int) -> None:
        assert self._exp.checkpoint_cfg.mirror is not None
        self._uploads = NodeUploads(Store(self._exp.checkpoint_cfg.mirror, MIRROR_KEY), self._job.mesh)
        with self._job.mesh.sync_errors():
            if self._job.mesh.rank == 0:
                run, was_searched = self._job.folder.path, not self._may_be_ahead
                self._sync = MirrorSync(self._asked, self._exp, self._identity, run, self._uploads, step, was_searched)

    def _start_uploader(self) -> None:
        def start() -> None:
            assert self._uploads is not None
            if not self._may_be_ahead:  # so that of two runs which start together, one is refused before step 1
                with contextlib.suppress(StoreDownError):
                    self._sync.claim()
            self._uploader = Uploader(self._sync, self._uploads)

        run_long_on_rank_0(self._job.mesh, start)

    def _stop_if_ahead(self) -> None:
        """A job that started while its mirror was down must not go on to replace later steps there."""
        known_here = (0, False) if self._job.mesh.rank else (self._sync.later_step or 0, self._sync.has_claimed)
        later_step, has_claimed = self._job.mesh.all_reduce_max(*known_here)
        self._may_be_ahead = not has_claimed
        if later_step:
            assert self._uploads is not None
            raise CheckpointError(
                f"{self._uploads.store} answers again, and is ahead of this job, with step_{later_step:.0f}",
                advice="run the same command again to resume from there",
                on_every_rank=True,
                is_transient=True,
            )

    def _finish(self, step: int) -> None:
        job, reason_before = self._job, self._job.stop.agreed
        job.watchdog.relax("the wait for the mirror")  # which has a limit of its own
        self._wait_for_the_uploader()
        if self._may_be_ahead:
            self._stop_if_ahead()
        if run_long_on_rank_0(job.mesh, lambda: self._has_arrived(step)):
            job.stop.agreed = reason_before  # a signal during the upload does not make a finished run a stopped one

    def _wait_for_the_uploader(self) -> None:
        """Waits while bytes move, or until the job has to make way for the one that follows it."""
        job, uploader = self._job, self._uploader
        deadline_for = functools.cache(self._deadline)
        if uploader:
            uploader.ask_for_the_last_time()
        while True:
            reason = job.stop.agree(job.mesh)
            is_over = uploader is not None and (
                uploader.wait(_POLL_SECONDS)
                or uploader.seconds_without_progress() >= self._patience(reason)
                or time.monotonic() >= deadline_for(reason)
            )
            if any(job.mesh.all_reduce_max(is_over)):
                return

    def _patience(self, reason: Reason) -> float:
        """Returns how many seconds the job waits while no byte moves."""
        seconds = 60 * self._exp.checkpoint_cfg.mirror_wait_minutes
        return seconds if reason in (Reason.NONE, Reason.CALLBACK) else min(seconds, _SECONDS_IN_A_HURRY)

    def _deadline(self, reason: Reason) -> float:
        """Returns the time at which a job that is stopping must end, so that it can still be requeued."""
        if not self._another_job_follows(reason):
            return math.inf
        seconds = float(_SECONDS_IN_A_HURRY)
        if reason in _REASONS_THAT_LEAVE_TIME and (left := slurm.seconds_until_the_time_limit()):
            seconds = max(seconds, left - _SECONDS_TO_REQUEUE)
        return time.monotonic() + seconds

    def _another_job_follows(self, reason: Reason) -> bool:
        if reason in (Reason.NONE, Reason.CALLBACK, Reason.INTERRUPT):
            return False
        is_leaving = self._job.stop.is_elastic and reason not in _REASONS_THAT_LEAVE_TIME
        return is_leaving or has_job_folder() or slurm.job_id() is not None

    def _has_arrived(self, step: int) -> bool:
        """Raises if the mirror lacks something, unless a job follows that will go on with the copy."""
        uploader, reason = self._uploader, self._job.stop.agreed
        assert uploader is not None
        store, newest, fault = uploader.sync.store, uploader.sync.newest_step, uploader.fault
        is_done = uploader.wait(0)
        if is_done and not fault and newest == step:
            logger.info("step_%d is in %s", step, store)
            return True
        if newest == step:
            lack = f"step_{step} is in {store}, but earlier steps or the run's small files may not be"
        else:
            has = "" if newest is None else f", whose newest checkpoint is step_{newest}"
            lack = f"step_{step} did not arrive in {store}{has}"
        if self._another_job_follows(reason):
            logger.warning("%s; the next job goes on with the copy", lack)
            return False
        advice = f"keep {self._job.folder.path}, and run the same command again to copy it"
        if is_done and fault:
            raise CheckpointError(f"{lack}: {fault.problem}", advice=f"{fault.advice or 'fix that'}; then {advice}")
        if is_done:
            raise CheckpointError(f"{lack}, since it is damaged", advice="run the same command again to save it anew")
        why = fault.problem if fault else "it does not answer"
        raise StoreDownError(f"{lack}: {why}, and nothing has moved for {self._patience(reason):g} s", advice=advice)

    def _let_the_upload_end(self, uploader: Uploader) -> None:
        """No restart follows this error. The other ranks may be gone, so the wait is short and uses no collective."""
        if uploader.fault is None and not uploader.wait(_SECONDS_IN_A_HURRY):
            logger.warning("%s may lack the newest checkpoint, so keep %s", uploader.sync.store, self._job.folder.path)

    def _withdraw_suspects(self, uploader: Uploader) -> None:
        """The trainer has set aside what it saved after the last good check."""
        sync = uploader.sync
        try:
            trusted = max(saved_steps(self._job.folder.checkpoints), default=-1)
        except OSError:  # the trainer has told of it
            return
        sync.record.go_back_to(trusted, keeps_later=True)
        uploader.ask()
        deadline = time.monotonic() + _SECONDS_IN_A_HURRY
        while sync.has_void_steps and time.monotonic() < deadline and not uploader.wait(_POLL_SECONDS):
            pass
        if sync.has_void_steps:
            logger.warning(
                "%s may still hold steps after %d, which are suspect. The next job in %s sets them aside; "
                "if that folder is lost before then, delete them yourself",
                *(sync.store, trusted, self._job.folder.path),
            )
