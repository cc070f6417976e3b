"""Builds a run's model, with the weights and state that the job starts from."""

import math
from collections.abc import Callable

from megatron_pp.checkpoint.model_files import ModelFiles
from megatron_pp.checkpoint.step_folders import Checkpoint, damage_of
from megatron_pp.config.model import MegatronPPModelConfig
from megatron_pp.config.optim import OptimConfig
from megatron_pp.data.loader.blended_dataset import Corpus
from megatron_pp.errors import CheckpointError, MegatronPPError
from megatron_pp.experiment.batch_schedule import BatchSchedule
from megatron_pp.experiment.experiment import Experiment
from megatron_pp.optim.lr_schedule import schedule_of
from megatron_pp.packed_model import PackedModel, internals_of, optimizer_of
from megatron_pp.parallel.cost_model.workload import workload_on
from megatron_pp.train.startup.run_data import RunData
from megatron_pp.train.startup.start import Start
from megatron_pp.train.startup.starting_points import StartingPoints
from megatron_pp.train.state.identity import INIT_KEY
from megatron_pp.train.state.job import Job


class ModelBuilder:
    """Builds models on the job's ranks, with pipeline stages and kernels that are chosen for the job's batches.

    Every rank has one.
    """

    def __init__(self, exp: Experiment, start: Start, job: Job, most_memory: float = math.inf) -> None:
        """`most_memory` is the limit on the bytes of tensors on one GPU."""
        self.exp = exp
        self.start = start
        self.job = job
        self.workload = workload_on(exp, job.mesh, start.batch_schedule, most_memory)

    def model_to_train(self, data: RunData) -> PackedModel:
        """Returns the model that the job trains. Its checkpoints will carry the tokenizer and stop tokens of `data`."""
        exp, start = self.exp, self.start
        optim_cfg = exp.scheduled_optim_cfg(start.batch_schedule)
        if start.continued:
            model = self._resumed_model(optim_cfg, start.continued)
        else:
            model = self.initial_model(exp.model_cfg, optim_cfg, start.checkpoint)
        optimizer_of(model).schedule = schedule_of_run(exp, start.batch_schedule)
        self.job.mesh.run_on_rank_0(lambda: _record_tokenizer(internals_of(model).files, data))
        return model

    def initial_model(
        self, cfg: MegatronPPModelConfig, optim_cfg: OptimConfig | None, parent: Checkpoint | None
    ) -> PackedModel:
        """Returns the model before step 1.

        Its weights come from `parent`, else from `pretrained`, else from the seed.
        """
        model = self.new(cfg, optim_cfg, init_weights=parent is None)
        if parent:
            model.load_checkpoint(parent, weights_only=True)
            if cfg.lora and cfg.lora.adapter:
                model.load_adapter(cfg.lora.adapter)
        return model

    def new(self, cfg: MegatronPPModelConfig, optim_cfg: OptimConfig | None, init_weights: bool) -> PackedModel:
        """Builds a model without loading any checkpoint into it."""
        return PackedModel(
            cfg,
            optim_cfg,
            seed=self.exp.trainer_cfg.seed,
            init_weights=init_weights,
            mesh=self.job.mesh,
            workload=self.workload,
            run_folder=self.job.folder.path,
            kept_fp8_recipe=self.start.continued and self.start.continued.manifest.fp8_recipe(),
        )

    def _resumed_model(self, optim_cfg: OptimConfig, checkpoint: Checkpoint) -> PackedModel:
        """Returns the model with the weights and optimizer state of `checkpoint`, for a resume or a branch.

        All LoRA checkpoints of a run share one frozen base, so a damaged base is rebuilt the way the run first built
        it.
        """
        cfg = self.exp.model_cfg
        mesh = self.job.mesh
        base = checkpoint.manifest.base_folder(checkpoint.folder)
        if base and self.start.kind == "resume" and (damage := damage_of(base, mesh)):
            try:
                points = StartingPoints(self.exp, self.job.folder.path, "start")
                model = self.initial_model(cfg, optim_cfg, points.parent_checkpoint(mesh, INIT_KEY))
            except MegatronPPError as error:
                problem = f"the frozen base is damaged ({damage}), and cannot be made again: {error.problem}"
                raise CheckpointError(problem, advice=error.advice) from error
            internals_of(model).files.restore_base(checkpoint)
        else:
            model = self.new(cfg, optim_cfg, init_weights=False)
        model.load_checkpoint(checkpoint)
        return model


def _record_tokenizer(files: ModelFiles, data: RunData) -> None:
    """Makes the model's checkpoints carry the tokenizer, stop tokens and chat format of `data`."""
    stop_ids, own_format = data.chat_format
    files.assets = files.assets.trained_with(data.tokenizer, set(stop_ids)).with_own_chat_format(own_format)
    if data.tokenizer is None and isinstance(data, Corpus):
        files.assets = files.assets.with_records(dataset.record for dataset in data.datasets if dataset.record)


def schedule_of_run(exp: Experiment, batch_schedule: BatchSchedule) -> Callable[[int], float]:
    """Returns the learning-rate schedule, as a function from the number of an optimizer update to its rate."""
    # A schedule in tokens counts them in units of the first step's batch. With a constant batch, its rates are then
    # exactly those of a schedule in steps.
    tokens_of_first_step = batch_schedule.tokens_after(1) or 1

    def progress_at(step: int) -> float:
        return batch_schedule.tokens_after(step) / tokens_of_first_step if exp.follows_tokens else float(step)

    rate_of_step = schedule_of(exp.scheduled_optim_cfg(batch_schedule), progress_at)
    return lambda update: rate_of_step(batch_schedule.step_of_update(update))
