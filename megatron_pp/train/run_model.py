"""Builds a run's model, with the weights and state that the job starts from."""

from collections.abc import Callable

from megatron_pp.checkpoint.history import Checkpoint, damage_of
from megatron_pp.config.model import MegatronPPModelConfig
from megatron_pp.config.optim import OptimConfig
from megatron_pp.errors import CheckpointError, MegatronPPError
from megatron_pp.experiment.experiment import Experiment
from megatron_pp.experiment.timetable import Timetable
from megatron_pp.optim.lr_schedule import schedule_of
from megatron_pp.packed_model import PackedModel
from megatron_pp.parallel.workload import workload_on
from megatron_pp.train.job import Job
from megatron_pp.train.run_data import RunData
from megatron_pp.train.start import Start, parent_checkpoint


def open_run_model(exp: Experiment, start: Start, data: RunData, job: Job) -> PackedModel:
    """Its checkpoints will carry the tokenizer and stop tokens of `data`."""
    optim_cfg = exp.scheduled_optim_cfg(start.timetable)
    if start.continued:
        model = _continued_model(exp, optim_cfg, start.continued, start.kind == "resume", job)
    else:
        model = starting_model(exp, exp.model_cfg, optim_cfg, start.checkpoint, job)
    model.use_schedule(schedule_of_run(exp, start.timetable))
    with job.mesh.failing_together():
        if job.mesh.rank == 0:
            model.assets = model.assets.trained_with(data.tokenizer, data.stop_ids)
    return model


def schedule_of_run(exp: Experiment, timetable: Timetable) -> Callable[[int], float]:
    """The rate of each update."""
    unit = timetable.tokens_after(1) or 1  # so that equal steps give exactly the rates that counting them does
    clock = (lambda step: timetable.tokens_after(step) / unit) if exp.follows_tokens else float
    rate_of_step = schedule_of(exp.scheduled_optim_cfg(timetable), clock)
    return lambda update: rate_of_step(timetable.step_of_update(update))


def starting_model(
    exp: Experiment, cfg: MegatronPPModelConfig, optim_cfg: OptimConfig | None, parent: Checkpoint | None, job: Job
) -> PackedModel:
    """The model before step 1: with the weights of `parent`, else those of `pretrained`, else drawn from the seed."""
    model = packed_model(exp, cfg, optim_cfg, job, init_weights=parent is None)
    if parent:
        model.load_checkpoint(parent, weights_only=True)
        if cfg.lora and cfg.lora.adapter:
            model.load_adapter(cfg.lora.adapter)
    return model


def packed_model(
    exp: Experiment, cfg: MegatronPPModelConfig, optim_cfg: OptimConfig | None, job: Job, init_weights: bool
) -> PackedModel:
    """On the job's ranks, with its stages and kernels chosen for the run's batches."""
    return PackedModel(
        cfg,
        optim_cfg,
        seed=exp.trainer_cfg.seed,
        init_weights=init_weights,
        mesh=job.mesh,
        workload=workload_on(exp, job.mesh),
        run_folder=job.folder.path,
    )


def _continued_model(
    exp: Experiment, optim_cfg: OptimConfig, checkpoint: Checkpoint, is_own: bool, job: Job
) -> PackedModel:
    """Every LoRA checkpoint of a run needs the same base, so a damaged one is made again as the run first made it."""
    cfg, base = exp.model_cfg, checkpoint.manifest.base_folder(checkpoint.folder)
    if base and is_own and (damage := damage_of(base, job.mesh)):
        try:
            model = starting_model(exp, cfg, optim_cfg, parent_checkpoint(exp, job.mesh), job)
        except MegatronPPError as error:
            message = f"the frozen base is damaged ({damage}), and cannot be made again: {error}"
            raise CheckpointError(message) from error
        model.restore_base(checkpoint)
    else:
        model = packed_model(exp, cfg, optim_cfg, job, init_weights=False)
    model.load_checkpoint(checkpoint)
    return model
