"""A job's steps and saves, from its first step to its last checkpoint."""

import logging
from collections.abc import Sequence

from megatron_pp.checkpoint.history import step_folder
from megatron_pp.packed_model import PackedModel
from megatron_pp.train.callbacks import Callback, Callbacks, Run
from megatron_pp.train.job import Job
from megatron_pp.train.loss import RunLoss
from megatron_pp.train.run_data import NamedSets, RunData
from megatron_pp.train.run_model import ModelMaker
from megatron_pp.train.saving import Saving
from megatron_pp.train.steps import Steps
from megatron_pp.train.stopping import Reason

logger = logging.getLogger(__name__)


def train_to_the_end(
    maker: ModelMaker, model: PackedModel, loss: RunLoss, data: RunData, named: NamedSets, callbacks: Sequence[Callback]
) -> None:
    exp, start, job = maker.exp, maker.start, maker.job
    position = start.position
    run = Run(exp, model, job.folder.path, position.step, stop=lambda: job.stop.request(Reason.CALLBACK))
    job.stop.defer_signals()
    with Callbacks(callbacks, run) as hooks:
        saving = Saving(hooks, position, data.history, job.watchdog)
        try:
            if start.kind == "branch":
                saving.save_and_wait()  # from here on, the parent may be deleted
            with Steps(hooks, data, named, loss, start, saving, job) as steps:
                _take_steps(steps, saving, range(position.step + 1, exp.trainer_cfg.last_step + 1), job)
            saving.save_and_wait()
        finally:
            model.wait_for_save()
        logger.info("saved %s", step_folder(job.folder.checkpoints, position.step))
        job.watchdog.relax("the end of the run")


def _take_steps(steps: Steps, saving: Saving, numbers: range, job: Job) -> None:
    """The caller saves the step that this ends on."""
    for step in numbers:
        update = steps.train(step)
        steps.report(step, update, steps.evaluate_if_due(step))
        steps.require_finite_gradients()

        if step == numbers[-1]:
            return
        if reason := job.stop.agree(job.mesh):
            logger.info("stopping after step %d: %s", step, reason)
            return
        saving.after_step()
