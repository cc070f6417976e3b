"""The language-model trainer, from top to bottom: start, branch or resume, train, and save. Details are in train/."""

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
from megatron_pp.train.callbacks.mirroring import MirrorCallback
from megatron_pp.train.loop.loop import train_to_the_end
from megatron_pp.train.loop.loss import build_loss
from megatron_pp.train.startup.describe import log_description
from megatron_pp.train.startup.prepare import identity_of_job, prepare_run, report_nothing_left
from megatron_pp.train.startup.reference_model import frozen_reference, keeps_a_reference
from megatron_pp.train.startup.run_data import open_named_sets, open_run_data
from megatron_pp.train.startup.run_model import ModelBuilder
from megatron_pp.train.startup.start import find_start
from megatron_pp.train.state.identity import RequestedExperiment
from megatron_pp.train.state.job import open_job


def main(experiment: Experiment, argv: Sequence[str] | None = None, *, callbacks: Sequence[Callback] = ()) -> None:
    """Runs a recipe from the command line: applies `key=value` overrides, and trains.

    Bad input exits with a message.
    """
    run_recipe(experiment, argv, functools.partial(train, callbacks=callbacks))


def train(experiment: Experiment, *, callbacks: Sequence[Callback] = ()) -> PackedModel:
    """Runs or resumes the experiment on this rank, and returns the trained model. Raises MegatronPPError.

    On a signal, or when the time budget is used up, it saves a checkpoint and raises TrainingStopped (KeyboardInterrupt
    for Ctrl-C). On a rank that `parallel.auto` leaves idle, it waits for the others and then raises SystemExit(0).
    """
    requested = RequestedExperiment(experiment)
    may_idle = not dist.is_initialized()
    exp, starting_points = prepare_run(requested, current_place().world_size)
    with JobLayout(exp, may_idle) as layout, open_job(exp) as job, layout.handling_oom(job):
        callbacks = callbacks_of_run(exp, callbacks, job)
        start = find_start(exp, starting_points, job.mesh)
        identity = identity_of_job(requested, start, job.mesh)
        data = open_run_data(exp, start, job.mesh)
        exp.model_cfg.vocab_size = data.vocab_size
        named_sets = open_named_sets(exp, data, job.mesh)
        builder = ModelBuilder(exp, start, job, layout.most_memory)
        log_description(exp, data, named_sets, start, builder.workload, job)

        mirror = None
        if exp.checkpoint_cfg.mirror:
            mirror = MirrorCallback(requested, exp, identity, job, starting_points.mirror_was_searched)
        if start.kind == "resume" and start.step >= exp.trainer_cfg.last_step:
            report_nothing_left(requested, exp, start, data)
            if mirror:
                mirror.catch_up(start.step)
            return builder.model_to_train(data)
        if mirror:  # it comes last, so that its wait for the final upload holds up no other callback
            callbacks.append(mirror)
        model = builder.model_to_train(data)
        loss = build_loss(exp.trainer_cfg.loss, model, functools.partial(frozen_reference, builder))
        identity.has_reference = keeps_a_reference(job)

        job.folder.begin(exp, start.step if start.kind == "resume" else None)
        layout.remember(job)
        internals_of(model).files.preflight_save(job.folder.checkpoints, exp.checkpoint_cfg.background)
        train_to_the_end(builder, model, loss, data, named_sets, callbacks, identity)
    return model
