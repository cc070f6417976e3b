"""Builds a run's model, with the weights and state that the job starts from."""

from megatron_pp.checkpoint.history import Checkpoint, damage_of
from megatron_pp.config.model import MegatronPPModelConfig
from megatron_pp.config.optim import OptimConfig
from megatron_pp.errors import CheckpointError, MegatronPPError
from megatron_pp.experiment.experiment import Experiment
from megatron_pp.packed_model import PackedModel
from megatron_pp.parallel.workload import workload_on
from megatron_pp.train.job import Job
from megatron_pp.train.run_data import RunData
from megatron_pp.train.start import Start, parent_checkpoint


def open_run_model(exp: Experiment, start: Start, data: RunData, job: Job) -> PackedModel:
    """Its checkpoints will carry the tokenizer and stop tokens of `data`."""
    if start.checkpoint and start.is_resumed:
        model = _resumed_model(exp, start.checkpoint, job)
    else:
        model = starting_model(exp, exp.model_cfg, exp.scheduled_optim_cfg(), start.checkpoint, job)
    with job.mesh.failing_together():
        if job.mesh.rank == 0:
            model.assets = model.assets.trained_with(data.tokenizer, data.stop_ids)
    return model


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


def _resumed_model(exp: Experiment, checkpoint: Checkpoint, job: Job) -> PackedModel:
    """Every LoRA checkpoint of a run needs the same base, so a damaged one is made again as the run first made it."""
    cfg, optim_cfg = exp.model_cfg, exp.scheduled_optim_cfg()
    base = checkpoint.manifest.base_folder(checkpoint.folder)
    if base and (damage := damage_of(base, job.mesh)):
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
