"""A job's steps and saves, from its first step to its last checkpoint, and what it does when they go wrong."""

import logging
import math
from collections.abc import Sequence

from megatron_pp.checkpoint.history import step_folder
from megatron_pp.distributed.elastic import keep_out, torchrun_can_regroup
from megatron_pp.errors import FaultyRankError, StoreDownError
from megatron_pp.packed_model import PackedModel
from megatron_pp.train.callbacks import Callback, Callbacks, Run
from megatron_pp.train.compile_cache import CompileCache
from megatron_pp.train.fallbacks import needs_a_fallback, set_unchecked_aside
from megatron_pp.train.identity import Identity
from megatron_pp.train.ledger import Ledger
from megatron_pp.train.loss import RunLoss
from megatron_pp.train.rollback import go_back, watch_anew, with_recorded_rollbacks
from megatron_pp.train.run_data import NamedSets, RunData
from megatron_pp.train.run_model import ModelMaker, schedule_of_run
from megatron_pp.train.saving import Saving
from megatron_pp.train.spike_rules import steps_to_skip
from megatron_pp.train.start import Start, trust_the_start
from megatron_pp.train.steps import Steps
from megatron_pp.train.stopping import Reason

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
    run = Run(exp, model, job.folder.path, start.position.step, stop=lambda: job.stop.request(Reason.CALLBACK))
    job.stop.is_elastic = exp.model_cfg.parallel.auto and torchrun_can_regroup()
    job.stop.defer_signals()
    callbacks = [*([CompileCache(job.folder.path)] if model.model_cfg.compile else []), *callbacks]
    try:
        with Ledger(run, job, start.kind == "resume") as ledger, Callbacks(callbacks, run) as hooks:
            loop = _Loop(maker, hooks, ledger, loss, data, named, identity)
            while skipped := loop.train_from(start):
                start = loop.roll_back(start, skipped)
            is_finished = run.step == exp.trainer_cfg.train_iters
            ledger.end("finished" if is_finished else str(job.stop.agreed) or "reached trainer_cfg.exit_at_iter")
            logger.info("%s", ledger.summary())
            logger.info("saved %s", step_folder(job.folder.checkpoints, run.step))
            job.watchdog.relax("the end of the run")
    except FaultyRankError as error:
        keep_out(error.nodes, job.stop.is_elastic)
        raise


class _Loop:
    """Every rank calls each method."""

    def __init__(
        self,
        maker: ModelMaker,
        hooks: Callbacks,
        ledger: Ledger,
        loss: RunLoss,
        data: RunData,
        named: NamedSets,
        identity: Identity,
    ) -> None:
        self._identity = identity
        self._hooks, self._ledger, self._loss, self._data, self._named = hooks, ledger, loss, data, named
        self._exp, self._job, self._model = maker.exp, maker.job, hooks.run.model
        self._cfg, self._first_step = maker.exp.trainer_cfg, maker.start.position.step + 1

    def train_from(self, start: Start) -> range | None:
        """Ends with a checkpoint, or else returns the steps of a loss spike, which the run should skip."""
        job, model = self._job, self._model
        model.use_schedule(schedule_of_run(self._exp, start.timetable))
        saving = Saving(self._hooks, start, self._data.history, self._identity, job.watchdog)
        try:
            try:
                if start.kind == "branch" or needs_a_fallback(self._cfg):  # a branch's parent may be deleted now
                    self._save_and_wait(saving)
                with Steps(self._hooks, self._data, self._named, self._loss, start, saving, job) as steps:
                    if skipped := self._take_steps(steps, saving, start):
                        saving.surviving_a_failed_save(model.wait_for_save)
                        return skipped
                self._save_and_wait(saving)
                return None
            finally:
                model.wait_for_save()
        except FaultyRankError:
            if job.mesh.rank == 0:
                set_unchecked_aside(job.folder.checkpoints, start.position.checked_step)
            job.mesh.raise_together(None)  # or a launcher would end rank 0 before it is done
            raise

    def roll_back(self, start: Start, skipped: range) -> Start:
        run = self._hooks.run
        self._job.watchdog.expect(f"the rollback after step {run.step}", is_slow=True)
        with self._ledger.spending("rolling back"):
            start = go_back(start.position, skipped, self._exp, self._job)
            assert start.checkpoint is not None
            self._model.load_checkpoint(start.checkpoint)
        run.step, run.loss, run.grad_norm = start.position.step, math.nan, math.nan
        self._ledger.begin_stretch()
        self._hooks.on_rollback()
        return start

    def _take_steps(self, steps: Steps, saving: Saving, start: Start) -> range | None:
        """Unless it returns steps to skip, the caller saves the step that this ends on."""
        cfg, job, position = self._cfg, self._job, start.position
        for step in range(position.step + 1, cfg.last_step + 1):
            if cfg.rollback_on_spike and step in start.timetable.first_steps_of_phases[1:]:
                watch_anew(position)
                self._save_and_wait(saving)
            try:
                self._take_step(steps, step)
            except StoreDownError as error:
                self._stop_for_the_store(error)
                break
            if cfg.rollback_on_spike and step not in start.timetable.skipped:
                sigmas = self._exp.monitor_cfg.loss_spike_sigmas
                assert sigmas is not None
                if skipped := steps_to_skip(position.spikes, step, self._hooks.run.loss, cfg, sigmas):
                    return skipped
            steps.require_finite_gradients()

            if step == cfg.last_step:
                break
            if reason := job.stop.agree(job.mesh):
                logger.info("stopping after step %d: %s", step, reason)
                break
            with self._ledger.spending("saving"):
                has_saved = saving.after_step()
            if has_saved:
                self._ledger.write()
        return None

    def _take_step(self, steps: Steps, step: int) -> None:
        with self._ledger.spending("training"):
            update = steps.train(step)
        try:
            with self._ledger.spending("evaluating"):
                scores = steps.evaluate_if_due(step)
        except StoreDownError:
            steps.report(step, update, {})  # the step stands, and a resume will not repeat it
            raise
        steps.report(step, update, scores)

    def _stop_for_the_store(self, error: StoreDownError) -> None:
        """A job that has done no step fails instead, or SLURM would requeue it for as long as the store is down."""
        if (step := self._hooks.run.step) < self._first_step:
            raise error
        if self._job.mesh.rank == 0:
            logger.warning("stopping after step %d: %s", step, error)
        self._job.stop.request(Reason.STORE_DOWN)
        self._job.stop.agree(self._job.mesh)

    def _save_and_wait(self, saving: Saving) -> None:
        with self._ledger.spending("saving"):
            saving.save_and_wait()
