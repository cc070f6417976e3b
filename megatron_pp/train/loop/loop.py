"""A job's steps and saves, from its first step to its last checkpoint, and what it does when they go wrong."""

import functools
import logging
import math
import shlex
from collections.abc import Sequence
from typing import cast

from megatron_pp.checkpoint.step_folders import step_folder
from megatron_pp.config.monitor import MonitorConfig
from megatron_pp.distributed.elastic import keep_out, torchrun_can_regroup
from megatron_pp.errors import FaultyRankError, StoreError
from megatron_pp.fault_tolerance.signals import Reason
from megatron_pp.packed_model import PackedModel, internals_of, optimizer_of
from megatron_pp.storage.faults import is_transient
from megatron_pp.train.callbacks.base import Callback, Callbacks, Run
from megatron_pp.train.callbacks.compile_cache import CompileCache
from megatron_pp.train.callbacks.goodput_recorder import GoodputRecorder
from megatron_pp.train.loop.loss import RunLoss
from megatron_pp.train.loop.loss_changes import optim_id
from megatron_pp.train.loop.metrics import Update
from megatron_pp.train.loop.quarantine import quarantine_unchecked
from megatron_pp.train.loop.rollback import continue_the_watch, go_back, with_recorded_rollbacks
from megatron_pp.train.loop.saving import Saving
from megatron_pp.train.loop.steps import Steps
from megatron_pp.train.startup.run_data import NamedSets, RunData
from megatron_pp.train.startup.run_model import ModelMaker, schedule_of_run
from megatron_pp.train.startup.start import Start, trust_the_start
from megatron_pp.train.state.identity import Identity
from megatron_pp.train.state.job import retry_on_all_ranks
from megatron_pp.train.state.loss_spikes import Rollback, Spike, SpikeWatch, rollback_for
from megatron_pp.train.state.retention import needs_a_fallback

logger = logging.getLogger(__name__)


def train_to_the_end(
    maker: ModelMaker,
    model: PackedModel,
    loss: RunLoss,
    data: RunData,
    named: NamedSets,
    callbacks: Sequence[Callback],
    identity: Identity,
) -> None:
    exp, job = maker.exp, maker.job
    start = with_recorded_rollbacks(maker.start, exp, job)
    trust_the_start(start)
    continue_the_watch(start, exp, data.history)
    run = Run(exp, model, job.folder.path, start.position.step, stop=lambda: job.stop.request(Reason.CALLBACK))
    job.stop.is_elastic = exp.model_cfg.parallel.auto and torchrun_can_regroup()
    job.stop.defer_signals()
    callbacks = [*([CompileCache(job.folder.path)] if model.model_cfg.compile else []), *callbacks]
    try:
        with GoodputRecorder(run, job, start.kind == "resume") as ledger, Callbacks(callbacks, run) as hooks:
            loop = _Loop(maker, hooks, ledger, loss, data, named, identity)
            while rollback := loop.train_from(start):
                start = loop.roll_back(start, rollback)
            why_early = str(loop.store_refusal or job.stop.agreed) or "reached trainer_cfg.exit_at_iter"
            ledger.end("finished" if run.step == exp.trainer_cfg.train_iters else why_early)
            logger.info("%s", ledger.summary())
            logger.info("saved %s", step_folder(job.folder.checkpoints, run.step))
            job.watchdog.relax("the end of the run")
    except FaultyRankError as error:
        keep_out(error.nodes, job.stop.is_elastic)
        raise
    if loop.store_refusal:  # only now, so that the last checkpoint has reached the mirror too
        raise loop.store_refusal


class _Loop:
    """Every rank calls each method."""

    def __init__(
        self,
        maker: ModelMaker,
        hooks: Callbacks,
        ledger: GoodputRecorder,
        loss: RunLoss,
        data: RunData,
        named: NamedSets,
        identity: Identity,
    ) -> None:
        self._identity = identity
        self._hooks, self._ledger, self._loss, self._data, self._named = hooks, ledger, loss, data, named
        self._exp, self._job, self._model = maker.exp, maker.job, hooks.run.model
        self._cfg, self._first_step = maker.exp.trainer_cfg, maker.start.position.step + 1
        self._optim_id = optim_id(maker.exp)
        self.store_refusal: StoreError | None = None
        """A permanent error of a store, for the caller to raise once the run is saved."""

    def train_from(self, start: Start) -> Rollback | None:
        """Ends with a checkpoint, or else returns the rollback that a loss spike calls for."""
        job, model = self._job, self._model
        optimizer_of(model).schedule = schedule_of_run(self._exp, start.batch_schedule)
        saving = Saving(self._hooks, start, self._data.history, self._identity, job)
        try:
            try:
                if start.kind == "branch" or needs_a_fallback(self._cfg):  # a branch's parent may be deleted now
                    self._save_and_wait(saving)
                with Steps(self._hooks, self._data, self._named, self._loss, start, saving, job) as steps:
                    if rollback := self._take_steps(steps, saving, start):
                        saving.surviving_a_failed_save(model.wait_for_save)
                        return rollback
                self._save_and_wait(saving)
                return None
            finally:
                model.wait_for_save()
        except FaultyRankError as fault:
            quarantine_unchecked(job, start.position.checked_step, fault, self._exp.checkpoint_cfg.retry_minutes)
            raise

    def roll_back(self, start: Start, rollback: Rollback) -> Start:
        run, job = self._hooks.run, self._job
        try_to_go_back = functools.partial(go_back, start.position, rollback, self._exp, self._data.history, job)
        with self._ledger.spending("rolling back"):
            task = f"the rollback after step {run.step}"
            start = retry_on_all_ranks(try_to_go_back, job, task, self._exp.checkpoint_cfg.retry_minutes)
            assert start.checkpoint is not None
            files = internals_of(self._model).files
            assets = files.assets  # this job's tokenizer and stop tokens, which the checkpoint may not have
            self._model.load_checkpoint(start.checkpoint)
            files.assets = assets
        run.step, run.loss, run.grad_norm = start.position.step, math.nan, math.nan
        self._ledger.begin_stretch()
        self._hooks.on_rollback()
        return start

    def _take_steps(self, steps: Steps, saving: Saving, start: Start) -> Rollback | None:
        """Unless it returns a rollback, the caller saves the step that this ends on."""
        cfg, job, watch = self._cfg, self._job, start.position.spikes
        for step in range(start.position.step + 1, cfg.last_step + 1):
            if step in start.batch_schedule.first_steps_of_phases[1:]:
                if cfg.rollback_on_spike:
                    self._save_and_wait(saving)
                watch.note_change(step - 1, moves_the_loss=True)
            spike, store_error = self._take_step(steps, step, watch)
            if not cfg.rollback_on_spike:  # with it, steps that are not finite are a spike
                steps.require_finite_gradients()
            elif spike and (rollback := rollback_for(spike, watch, cfg, self._optim_id)):
                return rollback

            if store_error:
                self._stop_for_the_store(store_error)
                break
            if step == cfg.last_step:
                break
            reason, is_due_by_time = job.stop.agree_along_with(job.mesh, saving.minutes_have_passed)
            if reason:
                logger.info("stopping after step %d: %s", step, reason)
                break
            with self._ledger.spending("saving"):
                has_saved = saving.after_step(is_due_by_time)
            if has_saved:
                self._ledger.write()
        return None

    def _take_step(self, steps: Steps, step: int, watch: SpikeWatch) -> tuple[Spike | None, StoreError | None]:
        """Returns the spike that the step is in or has ended, and the error of a store that cut the step short."""
        spike = None
        try:
            with self._ledger.spending("training"):
                update = steps.train(step)
            spike = self._watch_the_loss(step, update, watch) if update.had_a_pass else None
            self._evaluate_and_report(steps, step, update)
        except StoreError as error:
            if self._job.mesh.world_size > 1 and not error.on_every_rank:  # a save takes all ranks
                raise
            return spike, error
        return spike, None

    def _watch_the_loss(self, step: int, update: Update, watch: SpikeWatch) -> Spike | None:
        sigmas = self._exp.monitor_cfg.loss_spike_sigmas
        loss = update.loss if math.isfinite(update.grad_norm) else math.nan
        spike = watch.observe(step, loss, sigmas or cast(float, MonitorConfig.loss_spike_sigmas))
        # A step that is not finite is reported as skipped.
        if spike and spike.first_step == step and math.isfinite(loss) and sigmas and self._job.mesh.rank == 0:
            logger.warning(
                "loss spike at step %d: %.4f after a recent median of %.4f, with gradient norm %.3g; "
                "`megatron-pp data %s --step %d` shows its text",
                *(step, loss, spike.usual_loss, update.grad_norm),
                *(shlex.quote(str(self._job.folder.path)), step),
            )
        return spike

    def _evaluate_and_report(self, steps: Steps, step: int, update: Update) -> None:
        try:
            with self._ledger.spending("evaluating"):
                scores = steps.evaluate_if_due(step)
        except StoreError:
            steps.report(step, update, {})  # the step stands, and a resume will not repeat it
            raise
        steps.report(step, update, scores)

    def _stop_for_the_store(self, error: StoreError) -> None:
        """A job that has done no step fails instead, or SLURM would requeue it for as long as the store is down."""
        if (step := self._hooks.run.step) < self._first_step:
            raise error
        if self._job.mesh.rank == 0:
            logger.warning("stopping after step %d: %s", step, error)
        if is_transient(error):
            self._job.stop.request(Reason.STORE_DOWN)
            self._job.stop.agree(self._job.mesh)
        else:
            self.store_refusal = error

    def _save_and_wait(self, saving: Saving) -> None:
        with self._ledger.spending("saving"):
            saving.save_and_wait()
