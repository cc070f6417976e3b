"""The training loop, from a job's first step to its last checkpoint, with its fault tolerance.

Each step trains on a batch, evaluates if that is due, reports to the callbacks, and may start a checkpoint. The loop
ends at the job's last step, or when the ranks agree to stop for a signal, a time limit or a callback. It then saves,
and waits until that checkpoint is complete. Three things can interrupt it:

- A lasting loss spike, with `rollback_on_spike`. The run loads an earlier checkpoint, and the loop begins again from
  there, skipping the steps around the spike (rollback.py).
- A failure of the object store that holds the data. The job saves the steps that it has done. It then stops so that it
  can be restarted, or fails if the error is permanent.
- A failed check for silent data corruption (SDC). The checkpoints since the last check that passed are quarantined
  (quarantine.py), and the job fails.
"""

import functools
import logging
import math
import shlex
from collections.abc import Sequence
from typing import cast

from megatron_pp.checkpoint.step_folders import step_folder
from megatron_pp.config.monitor import MonitorConfig
from megatron_pp.distributed.elastic import exclude_faulty_nodes, torchrun_can_regroup
from megatron_pp.errors import FaultyRankError, StoreError
from megatron_pp.fault_tolerance.signals import Reason
from megatron_pp.packed_model import PackedModel, internals_of, optimizer_of
from megatron_pp.storage.faults import is_transient
from megatron_pp.train.callbacks.base import Callback, Callbacks, Run
from megatron_pp.train.callbacks.compile_cache import CompileCache
from megatron_pp.train.callbacks.goodput_recorder import GoodputRecorder
from megatron_pp.train.loop.loss import RunLoss
from megatron_pp.train.loop.loss_changes import optim_id
from megatron_pp.train.loop.metrics import StepOutcome
from megatron_pp.train.loop.quarantine import quarantine_unchecked
from megatron_pp.train.loop.rollback import go_back, resume_spike_detection, with_recorded_rollbacks
from megatron_pp.train.loop.saving import Checkpointer
from megatron_pp.train.loop.steps import StepRunner
from megatron_pp.train.startup.run_data import NamedSets, RunData
from megatron_pp.train.startup.run_model import ModelBuilder, schedule_of_run
from megatron_pp.train.startup.start import Start, mark_start_as_sdc_checked
from megatron_pp.train.state.identity import Identity
from megatron_pp.train.state.job import retry_on_all_ranks
from megatron_pp.train.state.loss_spikes import Rollback, Spike, SpikeDetector, rollback_for
from megatron_pp.train.state.retention import needs_a_fallback

logger = logging.getLogger(__name__)

_REACHED_EXIT = "reached trainer_cfg.exit_at_iter"


def train_to_the_end(
    builder: ModelBuilder,
    model: PackedModel,
    loss: RunLoss,
    data: RunData,
    named_sets: NamedSets,
    callbacks: Sequence[Callback],
    identity: Identity,
) -> None:
    """Trains until the job's last step or an agreed stop, and saves there. Every rank calls it."""
    exp, job = builder.exp, builder.job
    start = with_recorded_rollbacks(builder.start, exp, job)
    mark_start_as_sdc_checked(start)
    resume_spike_detection(start, exp, data.loader_state)
    run = Run(exp, model, job.folder.path, start.step, stop=lambda: job.stop.request(Reason.CALLBACK))
    job.stop.is_elastic = exp.model_cfg.parallel.auto and torchrun_can_regroup()
    job.stop.defer_signals()
    if model.model_cfg.compile:
        callbacks = [CompileCache(job.folder.path), *callbacks]
    try:
        with GoodputRecorder(run, job, start.kind == "resume") as goodput, Callbacks(callbacks, run) as dispatcher:
            loop = _Loop(builder, dispatcher, goodput, loss, data, named_sets, identity)
            while rollback := loop.train_from(start):
                start = loop.roll_back(start, rollback)
            if run.step == exp.trainer_cfg.train_iters:
                goodput.end("finished")
            else:
                goodput.end(str(loop.permanent_store_error or job.stop.agreed) or _REACHED_EXIT)
            logger.info("%s", goodput.summary())
            logger.info("saved %s", step_folder(job.folder.checkpoints, run.step))
            job.watchdog.relax("the end of the run")
    except FaultyRankError as error:
        exclude_faulty_nodes(error.nodes, job.stop.is_elastic)
        raise
    if loop.permanent_store_error:  # it is raised only now, when the last checkpoint has reached the mirror too
        raise loop.permanent_store_error


class _Loop:
    """The training loop of one job. Every rank calls each method."""

    def __init__(
        self,
        builder: ModelBuilder,
        callbacks: Callbacks,
        goodput: GoodputRecorder,
        loss: RunLoss,
        data: RunData,
        named_sets: NamedSets,
        identity: Identity,
    ) -> None:
        self._identity = identity
        self._callbacks = callbacks
        self._goodput = goodput
        self._loss = loss
        self._data = data
        self._named_sets = named_sets
        self._exp = builder.exp
        self._cfg = builder.exp.trainer_cfg
        self._job = builder.job
        self._model = callbacks.run.model
        self._first_step = builder.start.step + 1
        self._optim_id = optim_id(builder.exp)
        self.permanent_store_error: StoreError | None = None
        """A permanent error of the data's object store, which the caller raises once the run is saved."""

    def train_from(self, start: Start) -> Rollback | None:
        """Trains from `start` until the job ends, and saves.

        If a loss spike calls for a rollback, returns that instead.
        """
        job, model = self._job, self._model
        optimizer_of(model).schedule = schedule_of_run(self._exp, start.batch_schedule)
        checkpointer = Checkpointer(self._callbacks, start, self._data.loader_state, self._identity, job)
        try:
            try:
                # A branch saves first so that its parent may be deleted. A rollback or a failed SDC check needs a
                # checkpoint to go back to.
                if start.kind == "branch" or needs_a_fallback(self._cfg):
                    self._save_and_wait(checkpointer)
                with StepRunner(
                    self._callbacks, self._data, self._named_sets, self._loss, start, checkpointer, job
                ) as runner:
                    if rollback := self._take_steps(runner, checkpointer, start):
                        checkpointer.surviving_a_failed_save(model.wait_for_save)
                        return rollback
                self._save_and_wait(checkpointer)
                return None
            finally:
                model.wait_for_save()
        except FaultyRankError as fault:
            quarantine_unchecked(job, start.training_state.checked_step, fault, self._exp.checkpoint_cfg.retry_minutes)
            raise

    def roll_back(self, start: Start, rollback: Rollback) -> Start:
        """Loads the checkpoint from before the spike, and returns the point from which training continues."""
        run, job = self._callbacks.run, self._job
        try_to_go_back = functools.partial(
            go_back, start.training_state, rollback, self._exp, self._data.loader_state, job
        )
        with self._goodput.timing("rolling back"):
            task = f"the rollback after step {run.step}"
            start = retry_on_all_ranks(try_to_go_back, job, task, self._exp.checkpoint_cfg.retry_minutes)
            assert start.checkpoint is not None
            files = internals_of(self._model).files
            assets = files.assets  # this job's tokenizer and stop tokens, which the checkpoint may not have
            self._model.load_checkpoint(start.checkpoint)
            files.assets = assets
        run.step = start.step
        run.loss = run.grad_norm = math.nan
        self._goodput.begin_stretch()
        self._callbacks.on_rollback()
        return start

    def _take_steps(self, runner: StepRunner, checkpointer: Checkpointer, start: Start) -> Rollback | None:
        """Runs steps until the job ends or a rollback is due, and returns the rollback, if any.

        If it returns None, the caller must save the step that it ended on.
        """
        cfg, job = self._cfg, self._job
        detector = start.training_state.spikes
        for step in range(start.step + 1, cfg.last_step + 1):
            if step in start.batch_schedule.first_steps_of_phases[1:]:
                if cfg.rollback_on_spike:  # no rollback goes back across the start of a phase
                    self._save_and_wait(checkpointer)
                detector.note_change(step - 1, moves_the_loss=True)
            spike, store_error = self._take_step(runner, step, detector)
            if not cfg.rollback_on_spike:  # with rollbacks, non-finite steps count as a spike instead
                runner.require_finite_gradients()
            elif spike and (rollback := rollback_for(spike, detector, cfg, self._optim_id)):
                return rollback

            if store_error:
                self._stop_for_the_store(store_error)
                break
            if step == cfg.last_step:
                if step < cfg.train_iters:
                    logger.info("stopping after step %d: %s", step, _REACHED_EXIT)
                break
            reason, is_due_by_time = job.stop.agree_along_with(job.mesh, checkpointer.minutes_have_passed)
            if reason:
                logger.info("stopping after step %d: %s", step, reason)
                break
            with self._goodput.timing("saving"):
                has_saved = checkpointer.after_step(is_due_by_time)
            if has_saved:
                self._goodput.write()
        return None

    def _take_step(
        self, runner: StepRunner, step: int, detector: SpikeDetector
    ) -> tuple[Spike | None, StoreError | None]:
        """Runs one step. Returns the spike that it is in or has ended, and any store error that cut it short."""
        spike = None
        try:
            with self._goodput.timing("training"):
                outcome = runner.train(step)
            spike = self._detect_spike(step, outcome, detector) if outcome.ran_forward_backward else None
            self._evaluate_and_report(runner, step, outcome)
        except StoreError as error:
            if self._job.mesh.world_size > 1 and not error.on_every_rank:  # saving needs every rank
                raise
            return spike, error
        return spike, None

    def _detect_spike(self, step: int, outcome: StepOutcome, detector: SpikeDetector) -> Spike | None:
        """Passes the step's loss to the spike detector, and warns at the first step of a spike."""
        sigmas = self._exp.monitor_cfg.loss_spike_sigmas
        loss = outcome.loss if math.isfinite(outcome.grad_norm) else math.nan
        spike = detector.observe(step, loss, sigmas or cast(float, MonitorConfig.loss_spike_sigmas))
        spike_begins = spike is not None and spike.first_step == step
        # A non-finite step needs no warning, since it is reported as skipped.
        if spike and spike_begins and math.isfinite(loss) and sigmas and self._job.mesh.rank == 0:
            logger.warning(
                "loss spike at step %d: %.4f after a recent median of %.4f, with gradient norm %.3g; "
                "`megatron-pp data %s --step %d` shows its text",
                step,
                loss,
                spike.usual_loss,
                outcome.grad_norm,
                shlex.quote(str(self._job.folder.path)),
                step,
            )
        return spike

    def _evaluate_and_report(self, runner: StepRunner, step: int, outcome: StepOutcome) -> None:
        try:
            with self._goodput.timing("evaluating"):
                scores = runner.evaluate_if_due(step)
        except StoreError:
            runner.report(step, outcome, {})  # the update was applied, and a resume will not repeat it
            raise
        runner.report(step, outcome, scores)

    def _stop_for_the_store(self, error: StoreError) -> None:
        """Arranges for the job to save and end, because the object store that holds its data has failed.

        A job that has done no step raises instead, or SLURM would requeue it for as long as the store is down.
        """
        if (step := self._callbacks.run.step) < self._first_step:
            raise error
        if self._job.mesh.rank == 0:
            logger.warning("stopping after step %d: %s", step, error)
        if is_transient(error):
            self._job.stop.request(Reason.STORE_DOWN)
            self._job.stop.agree(self._job.mesh)
        else:
            self.permanent_store_error = error

    def _save_and_wait(self, checkpointer: Checkpointer) -> None:
        with self._goodput.timing("saving"):
            checkpointer.save_and_wait()
