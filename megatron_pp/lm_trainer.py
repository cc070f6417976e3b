"""Language-model pretraining: a short loop around one `PackedModel`."""

import contextlib
import functools
import logging
import math
import time
from collections.abc import Sequence
from pathlib import Path

from megatron_pp.checkpoint.history import Checkpoint, damage_of, find_checkpoint, newest_checkpoint, step_folder
from megatron_pp.data.corpus import Corpus
from megatron_pp.data.read_ahead import ReadAhead
from megatron_pp.distributed.mesh import Mesh
from megatron_pp.distributed.process import current_place, tune_process
from megatron_pp.errors import CheckpointError, MegatronPPError, TrainingError
from megatron_pp.experiment.experiment import Experiment
from megatron_pp.launch.command_line import run_recipe
from megatron_pp.packed_model import PackedModel
from megatron_pp.parallel.stage_split import workload_of
from megatron_pp.train.callbacks import Callback, Callbacks, Run, require_callbacks
from megatron_pp.train.curves import curve_writers
from megatron_pp.train.describe import describe_data, describe_model
from megatron_pp.train.loss_spikes import LossSpikes
from megatron_pp.train.metrics import Metrics
from megatron_pp.train.resume import Position, resumed_position
from megatron_pp.train.run_data import open_run_data
from megatron_pp.train.run_folder import RunFolder, default_output_dir, resolved_for_run
from megatron_pp.train.saving import Saving
from megatron_pp.train.stopping import Reason, StopRequests, sparing_child_processes
from megatron_pp.train.stragglers import Stragglers
from megatron_pp.train.terminal import ProgressDisplay
from megatron_pp.train.watchdog import Watchdog, collective_timeout

logger = logging.getLogger(__name__)


def main(experiment: Experiment, argv: Sequence[str] | None = None, *, callbacks: Sequence[Callback] = ()) -> None:
    """A recipe's command line: applies `key=value` overrides and trains. Bad input exits with one message."""
    run_recipe(experiment, argv, functools.partial(train, callbacks=callbacks))


def train(experiment: Experiment, *, callbacks: Sequence[Callback] = ()) -> PackedModel:
    """Runs or resumes the experiment on this rank, and returns the trained model. Raises MegatronPPError.

    A signal or a spent budget ends in a checkpoint, and then TrainingStopped, or KeyboardInterrupt for Ctrl-C.
    """
    exp = resolved_for_run(experiment, current_place().world_size)
    cfg = exp.trainer_cfg
    cfg.output_dir = cfg.output_dir or str(default_output_dir(exp))
    with StopRequests(cfg.exit_after_minutes) as stop:
        mesh = Mesh(exp.model_cfg.parallel, timeout=collective_timeout(cfg))
        tune_process(mesh.device, cfg.cpu_threads)
        with Watchdog(cfg, mesh) as watchdog, RunFolder(cfg.output_dir, mesh) as folder:
            return _train(exp, mesh, folder, callbacks, stop, watchdog)


def _train(
    exp: Experiment,
    mesh: Mesh,
    folder: RunFolder,
    callbacks: Sequence[Callback],
    stop: StopRequests,
    watchdog: Watchdog,
) -> PackedModel:
    cfg, monitor_cfg = exp.trainer_cfg, exp.monitor_cfg
    with mesh.failing_together():
        callbacks = [*require_callbacks(callbacks), LossSpikes(monitor_cfg.loss_spike_sigmas)]
    callbacks += curve_writers(monitor_cfg, mesh)

    resumed = newest_checkpoint(folder.checkpoints, mesh, with_base=False)
    start = resumed or _parent(exp, mesh)
    if start:
        exp.model_cfg.vocab_size = exp.model_cfg.vocab_size or start.manifest.model_cfg["vocab_size"]
    position = resumed_position(resumed, exp, mesh) if resumed else Position()
    corpus = open_run_data(exp, start, position if resumed else None, mesh)
    exp.model_cfg.vocab_size = corpus.vocab_size
    if mesh.rank == 0:
        for line in [*describe_model(exp, mesh.world_size, mesh.device), *describe_data(exp, corpus, position)]:
            logger.info("%s", line)
    logger.info("output: %s", folder.path)

    model = _resumed_model(exp, mesh, folder, resumed) if resumed else _new_model(exp, mesh, folder, start)
    _add_tokenizer(model, corpus)
    if resumed and position.step >= cfg.last_step:
        limit = "train_iters" if position.step >= cfg.train_iters else "exit_at_iter"
        logger.info("nothing is left to train; raise trainer_cfg.%s, or choose another output_dir", limit)
        return model

    folder.begin(exp, position.step if resumed else None)
    model.rehearse_save(folder.checkpoints, exp.checkpoint_cfg.background)
    run = Run(exp, model, folder.path, position.step, stop=lambda: stop.request(Reason.CALLBACK))
    stop.defer_signals()
    with ReadAhead(corpus, cfg) as batches, Callbacks(callbacks, run) as hooks:
        saving = Saving(hooks, position, corpus.history)
        try:
            _run_steps(hooks, batches, folder, position, saving, stop, watchdog)
            saving.at_the_end(lambda: watchdog.expect(f"the save after step {position.step}", is_slow=True))
        finally:
            model.wait_for_save()
        logger.info("saved %s", step_folder(folder.checkpoints, position.step))
        watchdog.relax("the end of the run")
    return model


def _parent(exp: Experiment, mesh: Mesh) -> Checkpoint | None:
    if exp.checkpoint_cfg.init_from is None:
        return None
    parent = find_checkpoint(Path(exp.checkpoint_cfg.init_from), mesh)
    logger.info("starting from the weights of %s", parent.folder)
    return parent


def _empty_or_fresh_model(exp: Experiment, mesh: Mesh, folder: RunFolder, init_weights: bool) -> PackedModel:
    return PackedModel(
        exp.model_cfg,
        exp.scheduled_optim_cfg(),
        seed=exp.trainer_cfg.seed,
        init_weights=init_weights,
        mesh=mesh,
        workload=workload_of(exp, mesh.dp),
        run_folder=folder.path,
    )


def _new_model(exp: Experiment, mesh: Mesh, folder: RunFolder, parent: Checkpoint | None) -> PackedModel:
    model = _empty_or_fresh_model(exp, mesh, folder, init_weights=parent is None)
    if parent:
        model.load_checkpoint(parent, weights_only=True)
        if exp.model_cfg.lora and exp.model_cfg.lora.adapter:
            model.load_adapter(exp.model_cfg.lora.adapter)
    return model


def _resumed_model(exp: Experiment, mesh: Mesh, folder: RunFolder, checkpoint: Checkpoint) -> PackedModel:
    """Every LoRA checkpoint of a run needs the same base, so a damaged one is made again as the run first made it."""
    base = checkpoint.manifest.base_folder(checkpoint.folder)
    if base and (damage := damage_of(base, mesh)):
        try:
            model = _new_model(exp, mesh, folder, _parent(exp, mesh))
        except MegatronPPError as error:
            message = f"the frozen base is damaged ({damage}), and cannot be made again: {error}"
            raise CheckpointError(message) from error
        model.restore_base(checkpoint)
    else:
        model = _empty_or_fresh_model(exp, mesh, folder, init_weights=False)
    model.load_checkpoint(checkpoint)
    return model


def _add_tokenizer(model: PackedModel, corpus: Corpus) -> None:
    with model.mesh.failing_together():
        if model.mesh.rank == 0:
            model.assets = model.assets.trained_with(corpus.tokenizer, corpus.stop_ids)


def _run_steps(
    hooks: Callbacks,
    batches: ReadAhead,
    folder: RunFolder,
    position: Position,
    saving: Saving,
    stop: StopRequests,
    watchdog: Watchdog,
) -> None:
    run, exp, model = hooks.run, hooks.run.experiment, hooks.run.model
    cfg, batch_size, seq_len = exp.trainer_cfg, exp.trainer_cfg.global_batch_size, exp.data_cfg.seq_len
    metrics, first_step = Metrics(exp, model), position.step + 1
    with (
        ProgressDisplay(position.step, cfg.last_step, model.mesh.rank) as display,
        Stragglers(exp.monitor_cfg.straggler_factor, model) as stragglers,
    ):
        for step in range(first_step, cfg.last_step + 1):
            watchdog.expect(f"step {step}", is_slow=step == first_step)
            started, lr = time.perf_counter(), model.lr
            with stragglers.own_work():
                batch = batches.train_batch(position.samples)
            profile = model.profile(step_folder(folder.path / "profile", step))
            with sparing_child_processes(), profile if step in (cfg.profile_steps or ()) else contextlib.nullcontext():
                loss, _ = model.forward_backward(batch)
                success, grad_norm, _ = saving.despite_a_failed_save(model.optimizer_step)
            position.advance(batch_size, seq_len, math.isfinite(grad_norm))
            run.step, run.loss, run.grad_norm = step, loss, grad_norm
            seconds = time.perf_counter() - started
            metrics.count_step(seconds)
            stragglers.count_step(step, seconds)

            val_loss = None
            if cfg.eval_interval and (step % cfg.eval_interval == 0 or step == cfg.train_iters):
                is_first = step < first_step + cfg.eval_interval
                val_loss = _validation_loss(model, batches, watchdog, f"the evaluation of step {step}", is_first)

            if step % cfg.log_interval == 0 or step == cfg.last_step or val_loss is not None or not success:
                line = metrics.line(step, loss, grad_norm, lr, position.tokens, val_loss, success)
                hooks.on_log(line)
                folder.log(line)
                display.show(line)
            with stragglers.own_work():
                hooks.on_step()

            if position.skipped_in_a_row >= cfg.max_skipped_steps:
                raise TrainingError(
                    f"the gradient was not finite for {position.skipped_in_a_row} steps in a row, up to step {step}; "
                    "lower optim_cfg.lr, lengthen the warm-up, or set model_cfg.check_nan=true to find the layer"
                )

            if step == cfg.last_step:
                break
            if reason := stop.agree(model.mesh):
                logger.info("stopping after step %d: %s", step, reason)
                break
            watchdog.expect(f"the save after step {step}", is_slow=True)
            saving.after_step()


def _validation_loss(
    model: PackedModel, batches: ReadAhead, watchdog: Watchdog, name: str, is_first: bool
) -> float | None:
    results = []
    for batch in batches.validation_batches():
        watchdog.expect(name, is_slow=is_first)
        with sparing_child_processes():
            results.append(model.evaluate(batch))
    targets = sum(result.num_targets for result in results)
    return sum(result.loss * result.num_targets for result in results) / targets if targets else None
