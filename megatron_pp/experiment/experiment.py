"""A whole run as one value."""

import os
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from megatron_pp.config.checkpoint import CheckpointConfig
from megatron_pp.config.data import DataConfig
from megatron_pp.config.model import MegatronPPModelConfig
from megatron_pp.config.monitor import MonitorConfig
from megatron_pp.config.optim import OptimConfig
from megatron_pp.config.plugins import require_plug_ins
from megatron_pp.config.schema import checked, divisors, one_of
from megatron_pp.config.trainer import TrainerConfig
from megatron_pp.errors import ConfigError
from megatron_pp.experiment.model import resolve_model
from megatron_pp.experiment.moved_run import current_output_dir
from megatron_pp.experiment.yaml_file import read_yaml, yaml_of


@dataclass
class Experiment:
    """Everything that `lm_trainer` needs. A recipe is a function that returns one."""

    model_cfg: MegatronPPModelConfig = field(default_factory=MegatronPPModelConfig)
    """The model and its layout."""
    data_cfg: DataConfig = field(default_factory=DataConfig)
    """What to train on."""
    optim_cfg: OptimConfig = field(default_factory=OptimConfig)
    """The optimizer and its learning-rate schedule."""
    trainer_cfg: TrainerConfig = field(default_factory=TrainerConfig)
    """The training loop."""
    checkpoint_cfg: CheckpointConfig = field(default_factory=CheckpointConfig)
    """When the run saves, and what it starts from."""
    monitor_cfg: MonitorConfig = field(default_factory=MonitorConfig)
    """Curves and warnings."""

    def resolved(self, world_size: int = 1, saved: MegatronPPModelConfig | None = None) -> "Experiment":
        """A copy checked for a job of `world_size` processes, with derived defaults filled in.

        `saved` is the model of the checkpoint that the job resumes from.
        """
        exp = checked(Experiment, self)
        require_plug_ins(exp)
        exp.model_cfg = resolve_model(exp.model_cfg, saved)
        if exp.model_cfg.value_head and exp.trainer_cfg.loss is None:
            raise ConfigError(
                "model_cfg.value_head=true gives values, and cross-entropy needs logits; "
                "set trainer_cfg.loss to a plug-in over those values"
            )
        exp.scheduled_optim_cfg().resolved()
        exp.data_cfg.validate()
        exp._validate_batch(world_size)
        exp.model_cfg.parallel.validate_seq_len(exp.data_cfg.seq_len)
        if (last := max(exp.trainer_cfg.profile_steps or [0])) > exp.trainer_cfg.train_iters:
            raise ConfigError(
                f"trainer_cfg.profile_steps has step {last}, beyond train_iters={exp.trainer_cfg.train_iters}; lower it"
            )
        return exp

    def scheduled_optim_cfg(self) -> OptimConfig:
        """`optim_cfg` with its decay ending where the run does, unless it says otherwise."""
        cfg = self.optim_cfg
        decays = cfg.decay_style != "constant" and (cfg.schedule is None or "decay_iters" in cfg.schedule.reads)
        if cfg.decay_iters is not None or not decays:
            return cfg
        return replace(cfg, decay_iters=max(1, self.trainer_cfg.train_iters))

    def _validate_batch(self, world_size: int) -> None:
        parallel = self.model_cfg.parallel
        dp = parallel.data_parallel_size(world_size)
        batch, micro = self.trainer_cfg.global_batch_size, self.trainer_cfg.micro_batch_size
        if batch % (dp * micro):
            fix = f"use a multiple of {dp * micro}"
            if batch % dp == 0:
                fix += f", or micro_batch_size={one_of(divisors(batch // dp))}"
            raise ConfigError(
                f"trainer_cfg.global_batch_size={batch} does not split into micro_batch_size={micro} "
                f"on {dp} data-parallel rank{'s' * (dp > 1)}; {fix}"
            )
        count = batch // (dp * micro)
        runnable = parallel.runnable_micro_batches(count)
        if runnable != count:
            raise ConfigError(
                f"trainer_cfg.global_batch_size={batch} gives {count} micro-batches a step, which the "
                f"{parallel.sure_schedules()[0]} schedule cannot run at pp={parallel.pp}; use "
                f"global_batch_size={runnable * dp * micro}, another micro_batch_size, or schedule=gpipe"
            )

    def to_yaml(self) -> str:
        return yaml_of(asdict(self))

    @classmethod
    def from_yaml(cls, path: str | os.PathLike[str]) -> "Experiment":
        """Reads a run's `config.yaml`. Missing keys take their defaults.

        In a run that was copied or moved, `output_dir` becomes the folder that the file is in now.
        """
        values = read_yaml(Path(path), cls)
        try:
            exp = checked(cls, values)
        except ConfigError as error:
            raise ConfigError(f"{path}: {error}") from None
        exp.trainer_cfg.output_dir = current_output_dir(Path(path), exp.trainer_cfg.output_dir)
        return exp
