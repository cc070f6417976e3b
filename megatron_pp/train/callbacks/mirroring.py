"""The callback that uploads a run's checkpoints to its mirror, and waits for the last upload at the end of a job.

A mirror is the copy of a run in an object store. train/mirror/__init__.py has an overview. Training never waits for the
mirror: this callback only tells a background thread when there is something new. At the end of the job it waits for as
long as the upload makes progress, or until the job must make way for a requeued one.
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
from megatron_pp.train.state.identity import MIRROR_KEY, Identity, RequestedExperiment
from megatron_pp.train.state.job import Job

logger = logging.getLogger(__name__)

_SECONDS_IN_A_HURRY = 15  # this is less than a launcher allows between its SIGTERM and its SIGKILL
_SECONDS_TO_REQUEUE = 60
_POLL_SECONDS = 0.2
_REASONS_THAT_LEAVE_TIME = Reason.STORE_DOWN, Reason.BUDGET, Reason.WARNING  # no SIGKILL follows these soon


class MirrorCallback(Callback):
    """Keeps the mirror up to date.

    Every rank has one: rank 0 decides what to copy, and each node uploads its shards.
    """

    def __init__(
        self, requested: RequestedExperiment, exp: Experiment, identity: Identity, job: Job, was_searched: bool
    ) -> None:
        """`was_searched` says whether the mirror answered when the job searched for its checkpoint."""
        self._requested = requested
        self._exp = exp
        self._identity = identity
        self._job = job
        self._may_be_ahead = not was_searched
        """Whether the mirror may hold later steps than this job started from, because it was down at the start."""
        self._uploads: NodeUploads | None = None
        self._uploader: Uploader | None = None
        self._sync: MirrorSync
        """The object that works out what to upload. Only rank 0 has it and the uploader, once the job has started."""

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

        def create_sync() -> None:
            assert self._uploads is not None
            was_searched = not self._may_be_ahead
            self._sync = MirrorSync(
                self._requested, self._exp, self._identity, self._job.folder.path, self._uploads, step, was_searched
            )

        self._job.mesh.run_on_rank_0(create_sync)

    def _start_uploader(self) -> None:
        def start() -> None:
            assert self._uploads is not None
            # Claiming the mirror now means that if two runs start together, one is refused before step 1.
            if not self._may_be_ahead:
                with contextlib.suppress(StoreDownError):
                    self._sync.claim()
            self._uploader = Uploader(self._sync, self._uploads)

        run_long_on_rank_0(self._job.mesh, start)

    def _stop_if_ahead(self) -> None:
        """Raises if the mirror, which was down when the job started, turns out to hold later steps than the job's.

        The job must not go on to replace those steps.
        """
        mesh = self._job.mesh
        is_rank_0 = mesh.rank == 0
        later_step_here = (self._sync.later_step or 0) if is_rank_0 else 0
        later_step, has_claimed = mesh.all_reduce_max(later_step_here, is_rank_0 and self._sync.has_claimed)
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
        """Waits for the last upload, and checks that the checkpoint of `step` has arrived."""
        job = self._job
        reason_before = job.stop.agreed
        job.watchdog.relax("the wait for the mirror")  # that wait has its own timeout
        self._wait_for_the_uploader()
        if self._may_be_ahead:
            self._stop_if_ahead()
        if run_long_on_rank_0(job.mesh, lambda: self._has_arrived(step)):
            job.stop.agreed = reason_before  # a signal during the upload does not make a finished run a stopped one

    def _wait_for_the_uploader(self) -> None:
        """Waits until the upload ends or stalls, or until the job has to make way for the one that follows it."""
        job, uploader = self._job, self._uploader
        deadline_for = functools.cache(self._deadline)
        if uploader:
            uploader.ask_for_the_last_time()
        while True:
            reason = job.stop.agree(job.mesh)
            is_over = uploader is not None and (
                uploader.wait(_POLL_SECONDS)
                or uploader.seconds_without_progress() >= self._stall_timeout(reason)
                or time.monotonic() >= deadline_for(reason)
            )
            if any(job.mesh.all_reduce_max(is_over)):
                return

    def _stall_timeout(self, reason: Reason) -> float:
        """Returns how many seconds the job waits for an upload that makes no progress."""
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
        """Returns whether SLURM or an elastic launcher will start another job, after this one stops for `reason`."""
        if reason in (Reason.NONE, Reason.CALLBACK, Reason.INTERRUPT):
            return False
        is_leaving = self._job.stop.is_elastic and reason not in _REASONS_THAT_LEAVE_TIME
        return is_leaving or has_job_folder() or slurm.job_id() is not None

    def _has_arrived(self, step: int) -> bool:
        """Returns True if the mirror is complete up to `step`.

        Otherwise it returns False if a job follows that will continue the upload, and raises if none does.
        """
        uploader = self._uploader
        reason = self._job.stop.agreed
        assert uploader is not None
        store = uploader.sync.store
        newest = uploader.sync.newest_step
        fault = uploader.fault
        is_done = uploader.wait(0)
        if is_done and not fault and newest == step:
            logger.info("step_%d is in %s", step, store)
            return True
        if newest == step:
            problem = f"step_{step} is in {store}, but earlier steps or the run's small files may not be"
        else:
            has = "" if newest is None else f", whose newest checkpoint is step_{newest}"
            problem = f"step_{step} did not arrive in {store}{has}"
        if self._another_job_follows(reason):
            logger.warning("%s; the next job goes on with the copy", problem)
            return False
        advice = f"keep {self._job.folder.path}, and run the same command again to copy it"
        if is_done and fault:
            raise CheckpointError(f"{problem}: {fault.problem}", advice=f"{fault.advice or 'fix that'}; then {advice}")
        if is_done:
            raise CheckpointError(
                f"{problem}, since it is damaged", advice="run the same command again to save it anew"
            )
        why = fault.problem if fault else "it does not answer"
        raise StoreDownError(
            f"{problem}: {why}, and nothing has moved for {self._stall_timeout(reason):g} s", advice=advice
        )

    def _let_the_upload_end(self, uploader: Uploader) -> None:
        """Gives the upload a moment to finish after a permanent error, which no restart follows.

        The other ranks may be gone, so the wait is short and uses no collective.
        """
        if uploader.fault is None and not uploader.wait(_SECONDS_IN_A_HURRY):
            logger.warning("%s may lack the newest checkpoint, so keep %s", uploader.sync.store, self._job.folder.path)

    def _withdraw_suspects(self, uploader: Uploader) -> None:
        """Withdraws the mirror's copies of the checkpoints that the trainer quarantined after a failed SDC check."""
        sync = uploader.sync
        try:
            trusted = max(saved_steps(self._job.folder.checkpoints), default=-1)
        except OSError:  # the trainer has already reported this
            return
        sync.record.go_back_to(trusted, keeps_later=True)
        uploader.ask()
        deadline = time.monotonic() + _SECONDS_IN_A_HURRY
        while sync.has_void_steps and time.monotonic() < deadline and not uploader.wait(_POLL_SECONDS):
            pass
        if sync.has_void_steps:
            logger.warning(
                "%s may still hold steps after %d, which are suspect. The next job in %s quarantines them; "
                "if that folder is lost before then, delete them yourself",
                sync.store,
                trusted,
                self._job.folder.path,
            )
