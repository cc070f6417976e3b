"""Applies automatic parallelism (`parallel.auto`) when a job starts, and handles running out of memory (OOM).

The search for a layout is in plan/auto.py. This module does what the running job must do around it:

1. All ranks report their hardware. Rank 0 runs the planner, and broadcasts the plan.
2. If the plan uses fewer ranks than the job has, the spare ones wait until the others end (distributed/idle_ranks.py).
3. Once the run is sure to start, the plan is recorded in its folder, so that a restart chooses the same layout.
4. An OOM is recorded there too, so that the next start chooses a layout that needs less memory.

With a layout that the user chose, an OOM error only gains advice on settings that would fit.
"""

import contextlib
import functools
import logging
import math
import sys
from collections.abc import Iterator
from pathlib import Path

from megatron_pp.config.auto import adopt_plan
from megatron_pp.config.trainer import TrainerConfig
from megatron_pp.distributed.elastic import leave_torchrun, torchrun_can_regroup
from megatron_pp.distributed.idle_ranks import IdleRanks
from megatron_pp.distributed.mesh import FlatMesh, Mesh, portable
from megatron_pp.distributed.process import current_place
from megatron_pp.errors import ConfigError, FaultyRankError, MegatronPPError, OutOfMemoryError, TrainingStopped
from megatron_pp.experiment.experiment import Experiment
from megatron_pp.fault_tolerance.signals import Reason, SavedAndInterrupted, StopRequests
from megatron_pp.fault_tolerance.watchdog.watchdog import collective_timeout
from megatron_pp.parallel.runtime.oom import is_failed_allocation
from megatron_pp.plan.auto import Cluster, Plan, plan_job
from megatron_pp.plan.auto_record import RECORD_FILE, OutOfMemory, write_record
from megatron_pp.plan.hardware import common_to
from megatron_pp.plan.hardware_lookup import nominal_hardware
from megatron_pp.plan.oom_advice import suggesting_what_fits
from megatron_pp.plan.vocabulary import vocabulary_without_data, with_vocabulary
from megatron_pp.train.startup.run_data import open_run_data
from megatron_pp.train.startup.start import Start, new_start, peek_start
from megatron_pp.train.state.job import Job

logger = logging.getLogger(__name__)


class JobLayout:
    """A context manager that settles the job's layout. Every rank enters it before it opens the job.

    Under `parallel.auto`, entering it puts the planner's choice into `exp`. On a rank that is left idle, entering does
    not return: the process ends when the others have, since it has neither a model nor a process group to go on with.
    """

    def __init__(self, exp: Experiment, may_idle: bool) -> None:
        """Takes `may_idle=False` if the caller made the process group, which must then keep all of its ranks."""
        self._exp, self._may_idle = exp, may_idle
        self._folder = Path(str(exp.trainer_cfg.output_dir)).expanduser()
        self._plan: Plan | None = None
        self._idle: IdleRanks | None = None
        self._early_stop = Reason.NONE

    def __enter__(self) -> "JobLayout":
        if not self._exp.model_cfg.parallel.auto:
            return self
        cfg = self._exp.trainer_cfg
        with StopRequests(budget_minutes=None) as stop:  # so that a warning of preemption does not kill the process
            self._plan = plan = _agree_on_a_plan(self._exp, self._folder, self._may_idle)
            adopt_plan(self._exp, plan.choice.settings)
            for line in plan.lines:
                logger.info("%s", line)
            if plan.choice.ranks < plan.cluster.ranks:
                self._idle = IdleRanks(plan.choice.ranks, collective_timeout(cfg))
                if self._idle.is_idle:
                    _wait_and_exit(self._idle, stop, cfg)
        self._early_stop = stop.agree(Mesh.alone())
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        if self._idle:
            failure = None
            if error is not None and not isinstance(error, TrainingStopped | SavedAndInterrupted):
                failure = str(error) or type(error).__name__
            self._idle.announce(failure)

    @property
    def most_memory(self) -> float:
        """The most bytes of tensors that a rank may plan for, given the OOMs of earlier starts."""
        return self._plan.most_memory if self._plan else math.inf

    @contextlib.contextmanager
    def handling_oom(self, job: Job) -> Iterator[None]:
        """Records an OOM in the body, or adds advice to it. It also forwards the stop signals that idle ranks get."""
        if self._plan is None:
            with (
                suggesting_what_fits(self._exp, job.mesh.device, job.mesh.world_size, current_place().local_size),
                _raising_oom_errors(job.mesh.rank),
            ):
                yield
            return
        job.stop.request(self._early_stop)
        if self._idle:
            self._idle.listen(lambda reason: job.stop.request(Reason(reason)))
        try:
            with _raising_oom_errors(job.mesh.rank):
                yield
        except OutOfMemoryError as error:
            self._record_oom(self._plan, error, job.mesh.rank)
            raise

    def remember(self, job: Job) -> None:
        """Records the plan, so that the next start on as many ranks chooses it too. Call it once the run will start."""
        if self._plan and job.mesh.rank == 0:
            try:
                write_record(self._folder, self._plan.record)
            except OSError as error:
                logger.warning("cannot write %s (%s), so a restart plans anew", self._folder / RECORD_FILE, error)

    def _record_oom(self, plan: Plan, error: OutOfMemoryError, rank: int) -> None:
        """Records that the plan ran out of memory, and says so in `error`.

        It uses no collective, since the other ranks may be waiting for this one in another.
        """
        failure = OutOfMemory(plan.cluster.kind, plan.choice.layout, plan.choice.peak_bytes)
        try:
            if rank == 0 or not error.on_every_rank:  # else this rank has only heard of it
                write_record(self._folder, plan.record.with_failure(failure))
        except OSError as write_error:
            error.args = (
                f"{error.problem}, which cannot be recorded in {self._folder / RECORD_FILE}: {write_error.strerror}",
            )
        else:
            error.args = (f"{error.problem}, under {plan.choice.layout}",)
            error.advice = "the next start looks for a leaner layout"  # in place of advice for a layout made by hand
            error.is_transient = True


@contextlib.contextmanager
def _raising_oom_errors(rank: int) -> Iterator[None]:
    """Raises OutOfMemoryError if an allocation fails outside the model's passes, such as that of a batch."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not (isinstance(error, MemoryError) or is_failed_allocation(error)):
            raise
        raise OutOfMemoryError(f"rank {rank} ran out of memory: {error}") from error


def _agree_on_a_plan(exp: Experiment, folder: Path, may_idle: bool) -> Plan:
    """Returns the same plan on every rank. Rank 0 makes it, for the hardware that all ranks have in common."""
    try:
        mesh = FlatMesh(collective_timeout(exp.trainer_cfg))
    except FaultyRankError as error:  # some node has too few GPUs
        if torchrun_can_regroup():
            leave_torchrun(error.nodes)
        raise
    hardware = mesh.gather_object(nominal_hardware(mesh.device, current_place().local_size))

    @functools.cache
    def start() -> Start:
        return peek_start(exp, folder)

    def known_vocabulary() -> int | None:
        return vocabulary_without_data(exp, start().checkpoint)

    vocab_size = mesh.broadcast_result(known_vocabulary) or _vocabulary_of_the_data(exp, mesh)

    def plan_or_refusal() -> Plan | MegatronPPError:
        """Returns a ConfigError instead of raising it, since it concerns the whole job and not only rank 0."""
        try:
            cluster = Cluster(mesh.world_size, common_to(hardware), may_idle)
            return plan_job(with_vocabulary(exp, vocab_size), start().batch_schedule, cluster, folder)
        except ConfigError as error:
            return portable(error)

    outcome = mesh.broadcast_result(plan_or_refusal)
    if isinstance(outcome, MegatronPPError):
        outcome.on_every_rank = True
        raise outcome
    return outcome


def _vocabulary_of_the_data(exp: Experiment, mesh: Mesh) -> int:
    """Opens the data to find its vocabulary size, which only a run's first start may need.

    Warnings are muted here, because the job opens the data again for its layout and gives them then.
    """
    package_logger = logging.getLogger("megatron_pp")
    level = package_logger.level
    package_logger.setLevel(logging.ERROR)
    try:
        return open_run_data(exp, new_start(exp), mesh).vocab_size
    finally:
        package_logger.setLevel(level)


def _wait_and_exit(idle: IdleRanks, stop: StopRequests, cfg: TrainerConfig) -> None:
    """Waits on an idle rank until the working ranks have ended, and then exits the process."""
    stop.defer_signals()
    alone = Mesh.alone()
    idle.wait(lambda: stop.agree(alone), heartbeat_timeout=cfg.heartbeat_timeout or math.inf)
    sys.exit(0)
