"""A job's part in `parallel.auto`: its ranks agree on a layout, spare ones wait, and a lack of memory is recorded."""

import contextlib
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
from megatron_pp.errors import ConfigError, FaultyRankError, OutOfMemoryError, TrainingStopped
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
from megatron_pp.train.startup.start import new_start, peek_start
from megatron_pp.train.state.job import Job

logger = logging.getLogger(__name__)


class JobLayout:
    """The user's layout, or under `parallel.auto` the planner's. Every rank enters it before it opens the job.

    Entering it puts the planner's choice into `exp`. On a rank that is left idle, entering does not return: the process
    ends when the others have, since it has neither a model nor a process group to go on with.
    """

    def __init__(self, exp: Experiment, may_idle: bool) -> None:
        """`may_idle` is false if the caller made the process group, which must then stay as it is."""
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
            has_failed = error is not None and not isinstance(error, TrainingStopped | SavedAndInterrupted)
            self._idle.announce(str(error) or type(error).__name__ if has_failed else None)

    @property
    def most_memory(self) -> float:
        """The bytes of tensors that earlier failures leave a rank."""
        return self._plan.most_memory if self._plan else math.inf

    @contextlib.contextmanager
    def handling_oom(self, job: Job) -> Iterator[None]:
        """Passes on the stop signals of idle ranks, and says what would help if the body runs out of memory."""
        if self._plan is None:
            with (
                suggesting_what_fits(self._exp, job.mesh.device, job.mesh.world_size, current_place().local_size),
                _naming_a_lack_of_memory(job.mesh.rank),
            ):
                yield
            return
        job.stop.request(self._early_stop)
        if self._idle:
            self._idle.listen(lambda reason: job.stop.request(Reason(reason)))
        try:
            with _naming_a_lack_of_memory(job.mesh.rank):
                yield
        except OutOfMemoryError as error:
            self._record(self._plan, error, job.mesh.rank)
            raise

    def remember(self, job: Job) -> None:
        """Once the run is sure to start. The next start on as many ranks will then choose alike."""
        if self._plan and job.mesh.rank == 0:
            try:
                write_record(self._folder, self._plan.record)
            except OSError as error:
                logger.warning("cannot write %s (%s), so a restart plans anew", self._folder / RECORD_FILE, error)

    def _record(self, plan: Plan, error: OutOfMemoryError, rank: int) -> None:
        """It needs no other rank, since those may be waiting for this one."""
        failure = OutOfMemory(plan.cluster.kind, plan.choice.layout, plan.choice.peak_bytes)
        try:
            if rank == 0 or not error.on_every_rank:  # else this rank has only heard of it
                write_record(self._folder, plan.record.with_failure(failure))
        except OSError as fault:
            error.args = (
                f"{error.problem}, which cannot be recorded in {self._folder / RECORD_FILE}: {fault.strerror}",
            )
        else:
            error.args = (f"{error.problem}, under {plan.choice.layout}",)
            error.advice = "the next start looks for a leaner layout"  # in place of advice for a layout made by hand
            error.is_transient = True


@contextlib.contextmanager
def _naming_a_lack_of_memory(rank: int) -> Iterator[None]:
    """Raises OutOfMemoryError if an allocation fails outside the model's passes, such as that of a batch."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not (isinstance(error, MemoryError) or is_failed_allocation(error)):
            raise
        raise OutOfMemoryError(f"rank {rank} ran out of memory: {error}") from error


def _agree_on_a_plan(exp: Experiment, folder: Path, may_idle: bool) -> Plan:
    """Rank 0 decides, for what all ranks have."""
    try:
        mesh = FlatMesh(collective_timeout(exp.trainer_cfg))
    except FaultyRankError as error:  # some node has too few GPUs
        if torchrun_can_regroup():
            leave_torchrun(error.nodes)
        raise
    hardware = mesh.gather_object(nominal_hardware(mesh.device, current_place().local_size))
    start, vocab_size, plan = None, None, None
    with mesh.sync_errors():
        if mesh.rank == 0:
            start = peek_start(exp, folder)
            vocab_size = vocabulary_without_data(exp, start.checkpoint)
    vocab_size = mesh.broadcast_object(vocab_size) or _vocabulary_of_the_data(exp, mesh)
    refusal = None
    with mesh.sync_errors():
        try:
            if start:
                cluster = Cluster(mesh.world_size, common_to(hardware), may_idle)
                plan = plan_job(with_vocabulary(exp, vocab_size), start.batch_schedule, cluster, folder)
        except ConfigError as error:
            refusal = portable(error)
    plan, refusal = mesh.broadcast_object((plan, refusal))
    if refusal is not None:
        refusal.on_every_rank = True
        raise refusal
    assert plan is not None
    return plan


def _vocabulary_of_the_data(exp: Experiment, mesh: Mesh) -> int:
    """Only a run's first start needs it. The job opens the data again for its layout, and gives any warnings then."""
    of_the_package = logging.getLogger("megatron_pp")
    level = of_the_package.level
    of_the_package.setLevel(logging.ERROR)
    try:
        return open_run_data(exp, new_start(exp), mesh).vocab_size
    finally:
        of_the_package.setLevel(level)


def _wait_and_exit(idle: IdleRanks, stop: StopRequests, cfg: TrainerConfig) -> None:
    stop.defer_signals()
    alone = Mesh.alone()
    idle.wait(lambda: stop.agree(alone), silence=cfg.heartbeat_timeout or math.inf)
    sys.exit(0)
