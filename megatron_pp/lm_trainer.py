"""Language-model training, from top to bottom: start, branch or resume, take steps, save. The details are in train/."""

import functools
from collections.abc import Sequence

import torch.distributed as dist

from megatron_pp.distributed.process import current_place
from megatron_pp.experiment.experiment import Experiment
from megatron_pp.launch.auto_layout import JobLayout
from megatron_pp.launch.command_line import run_recipe
from megatron_pp.packed_model import PackedModel, internals_of
from megatron_pp.train.callbacks.base import Callback
from megatron_pp.train.callbacks.builtin import callbacks_of_run
from megatron_pp.train.callbacks.mirroring import Mirror
from megatron_pp.train.loop.loop import train_to_the_end
from megatron_pp.train.loop.loss import build_loss
from megatron_pp.train.startup.describe import log_description
from megatron_pp.train.startup.prepare import identity_of_job, prepare_run, report_nothing_left
from megatron_pp.train.startup.reference_model import frozen_reference, keeps_a_reference
from megatron_pp.train.startup.run_data import open_named_sets, open_run_data
from megatron_pp.train.startup.run_model import ModelMaker
from megatron_pp.train.startup.start import find_start
from megatron_pp.train.state.identity import Asked
from megatron_pp.train.state.job import open_job


def main(experiment: Experiment, argv: Sequence[str] | None = None, *, callbacks: Sequence[Callback] = ()) -> None:
    """A recipe's command line: applies `key=value` overrides and trains. Bad input exits with one message."""
    run_recipe(experiment, argv, functools.partial(train, callbacks=callbacks))


def train(experiment: Experiment, *, callbacks: Sequence[Callback] = ()) -> PackedModel:
    """Runs or resumes the experiment on this rank, and returns the trained model. Raises MegatronPPError.

    A signal or a spent budget ends in a checkpoint, and then TrainingStopped, or KeyboardInterrupt for Ctrl-C.
    On a rank that `parallel.auto` leaves idle, it waits for the others and then raises SystemExit(0).
    """
    asked, may_idle = Asked(experiment), not dist.is_initialized()
    exp, points = prepare_run(asked, current_place().world_size)
    with JobLayout(exp, may_idle) as layout, open_job(exp) as job, layout.handling_oom(job):
        callbacks = callbacks_of_run(exp, callbacks, job)
        start = find_start(exp, points, job.mesh)
        identity = identity_of_job(asked, start, job.mesh)
        data = open_run_data(exp, start, job.mesh)
        exp.model_cfg.vocab_size = data.vocab_size
        named_sets = open_named_sets(exp, data, job.mesh)
        maker = ModelMaker(exp, start, job, layout.most_memory)
        log_description(exp, data, named_sets, start, maker.workload, job)

        mirror = Mirror(asked, exp, identity, job, points.mirror_was_searched) if exp.checkpoint_cfg.mirror else None
        if start.kind == "resume" and start.position.step >= exp.trainer_cfg.last_step:
            report_nothing_left(asked, exp, start, data)
            if mirror:
                mirror.catch_up(start.position.step)
            return maker.model_to_train(data)
        if mirror:  # it comes last, so that its wait at the end holds up no other callback
            callbacks.append(mirror)
        model = maker.model_to_train(data)
        loss = build_loss(exp.trainer_cfg.loss, model, functools.partial(frozen_reference, maker))
        identity.has_reference = keeps_a_reference(job)

        job.folder.begin(exp, start.position.step if start.kind == "resume" else None)
        layout.remember(job)
        internals_of(model).files.preflight_save(job.folder.checkpoints, exp.checkpoint_cfg.background)
        train_to_the_end(maker, model, loss, data, named_sets, callbacks, identity)
    return model
