"""Defines `Experiment`, the config of a whole training run, and validates its sections against each other."""

import math
import os
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from megatron_pp.config.auto import keep_only_pins
from megatron_pp.config.checkpoint import CheckpointConfig
from megatron_pp.config.data import DataConfig, phase_key
from megatron_pp.config.model import MegatronPPModelConfig
from megatron_pp.config.monitor import MonitorConfig
from megatron_pp.config.optim import SCHEDULE_KEYS_IN_TOKENS, OptimConfig
from megatron_pp.config.overrides.url_keys import with_checked_urls
from megatron_pp.config.schema.keys import checked, divisors, one_of
from megatron_pp.config.schema.limits import MAX_CHANGES, MAX_TOKENS_IN_A_STEP
from megatron_pp.config.schema.origins import Section
from megatron_pp.config.schema.plugins import require_plug_ins
from megatron_pp.config.trainer import TrainerConfig
from megatron_pp.errors import ConfigError
from megatron_pp.experiment.batch_schedule import Batching, BatchSchedule, Past, ramp_key
from megatron_pp.experiment.model import resolve_model
from megatron_pp.experiment.moved_run import current_output_dir
from megatron_pp.experiment.yaml_file import read_yaml, yaml_of
from megatron_pp.utils.text import counted
from megatron_pp.utils.urls import path_on_disk, require_no_url, without_credentials


@dataclass(kw_only=True)
class Experiment(Section):
    """An experiment holds everything that `lm_trainer` needs. A recipe is a function that returns one."""

    model_cfg: MegatronPPModelConfig = field(default_factory=MegatronPPModelConfig)
    """The model, its precision and its parallel layout."""
    data_cfg: DataConfig = field(default_factory=DataConfig)
    """The training and validation data."""
    optim_cfg: OptimConfig = field(default_factory=OptimConfig)
    """The optimizer and its learning-rate schedule."""
    trainer_cfg: TrainerConfig = field(default_factory=TrainerConfig)
    """The length, batch size and other settings of the training loop."""
    checkpoint_cfg: CheckpointConfig = field(default_factory=CheckpointConfig)
    """The checkpointing settings: when the run saves, and what it starts from."""
    monitor_cfg: MonitorConfig = field(default_factory=MonitorConfig)
    """The logging to TensorBoard and Weights & Biases, and the warnings of loss spikes and stragglers."""

    def check_as_given(self) -> None:
        with_checked_urls(self)

    def resolved(self, world_size: int = 1, saved: MegatronPPModelConfig | None = None) -> "Experiment":
        """Returns a copy that is validated for a job of `world_size` processes, with derived defaults filled in.

        `saved` is the model of the checkpoint that the job resumes from. Under `parallel.auto` the copy has the pinned
        settings alone, and the planner checks them against the ranks.
        """
        exp = checked(Experiment, self)
        require_plug_ins(exp)
        if exp.model_cfg.parallel.auto:
            keep_only_pins(exp)
        exp.model_cfg = resolve_model(exp.model_cfg, saved)
        if exp.model_cfg.value_head and exp.trainer_cfg.loss is None:
            raise ConfigError(
                "model_cfg.value_head=true gives values, and cross-entropy needs logits",
                advice="set trainer_cfg.loss to a plug-in over those values",
            )
        exp._require_within_limits()
        exp.data_cfg.validate()
        exp.checkpoint_cfg.validate()
        exp.trainer_cfg.validate_rollbacks(exp.monitor_cfg.loss_spike_sigmas)
        exp._validate_optimizer()
        exp.validate_shapes(world_size, batch_schedule=None)
        if not (exp.follows_tokens or exp.trainer_cfg.skip_steps):  # else it depends on what the run has done
            exp.batch_schedule().validate()
        if exp.data_cfg.validation and not exp.trainer_cfg.eval_interval:
            raise ConfigError(
                "data_cfg.validation is never scored at trainer_cfg.eval_interval=0",
                advice="raise that, or unset the sets",
            )
        return exp

    def _require_within_limits(self) -> None:
        ramp = self.trainer_cfg.batch_ramp or []
        phases = self.data_cfg.phases or []
        for key, changes in ("trainer_cfg.batch_ramp", len(ramp)), ("data_cfg.phases", len(phases)):
            if changes > MAX_CHANGES:
                raise ConfigError(f"{key} has {changes:,} items, and the limit is {MAX_CHANGES:,}", advice="join some")
        for batching in self.batch_schedule().batchings:
            if batching.step_tokens > MAX_TOKENS_IN_A_STEP:
                raise ConfigError(
                    f"a batch of {batching.size:,} sequences of {batching.seq_len:,} tokens is above the limit of "
                    f"{MAX_TOKENS_IN_A_STEP:,} tokens in a step",
                    advice="lower global_batch_size or seq_len",
                )

    def batch_schedule(self, past: Past | None = None) -> BatchSchedule:
        return BatchSchedule(self.trainer_cfg, self.data_cfg, past)

    def with_changes_at_the_steps_of(self, batch_schedule: BatchSchedule) -> "Experiment":
        """Returns a copy whose ramp stages and phases are given in steps, as they fall in `batch_schedule`.

        The step of a change that is given in tokens depends on what the run has done so far.
        """
        stages = zip(self.trainer_cfg.batch_ramp or (), batch_schedule.last_steps_of_stages, strict=True)
        phases = zip(self.data_cfg.phases or (), batch_schedule.first_steps_of_phases[1:], strict=True)
        ramp = [replace(stage, until_step=step, until_tokens=None) for stage, step in stages]
        starts = [replace(phase, start_step=step, start_tokens=None) for phase, step in phases]
        return replace(
            self, trainer_cfg=replace(self.trainer_cfg, batch_ramp=ramp), data_cfg=replace(self.data_cfg, phases=starts)
        )

    def heaviest_batching(self) -> Batching:
        """Returns the batching that pipeline stages and memory are planned for.

        It has the longest sequences up to `exit_at_iter`, and among those the largest batch.
        """
        first, *later = self.batch_schedule().batchings
        stop = math.inf if self.trainer_cfg.exit_at_iter is None else self.trainer_cfg.exit_at_iter
        reached = [first, *(batching for batching in later if batching.first_step <= stop)]
        return max(reached, key=lambda batching: (batching.seq_len, batching.size))

    @property
    def follows_tokens(self) -> bool:
        """Whether the learning-rate schedule counts tokens. Without any of the keys below, it counts steps."""
        cfg = self.trainer_cfg
        in_tokens = [getattr(self.optim_cfg, key) for key in SCHEDULE_KEYS_IN_TOKENS]
        return any([cfg.train_tokens, cfg.batch_ramp, self.data_cfg.phases, *in_tokens])

    def scheduled_optim_cfg(self, batch_schedule: BatchSchedule | None = None) -> OptimConfig:
        """Returns `optim_cfg` with its lengths in steps. Unless it says otherwise, its decay ends with the run."""
        cfg = replace(self.optim_cfg)
        schedule = batch_schedule or self.batch_schedule()
        for key, in_steps in SCHEDULE_KEYS_IN_TOKENS.items():
            if getattr(cfg, key) and getattr(cfg, in_steps):
                raise ConfigError(f"optim_cfg.{key} and {in_steps} both set one length", advice="drop one of the two")
        if cfg.warmup_tokens:
            cfg.warmup_iters = schedule.step_reaching(cfg.warmup_tokens)
        if cfg.decay_tokens:
            cfg.decay_iters = schedule.step_reaching(cfg.decay_tokens)
        if cfg.decay_style != "constant" and (cfg.schedule is None or "decay_iters" in cfg.schedule.reads):
            cfg.decay_iters = cfg.decay_iters or max(1, schedule.end)
        if cfg.wsd_decay_tokens:
            last = cfg.decay_iters or schedule.end
            first = schedule.step_reaching(schedule.tokens_after(last) - cfg.wsd_decay_tokens + 1)
            cfg.wsd_decay_iters = last + 1 - first
        return replace(cfg, warmup_tokens=None, decay_tokens=None, wsd_decay_tokens=None)

    def _validate_optimizer(self) -> None:
        scheduled = self.scheduled_optim_cfg()
        try:
            scheduled.resolved()
        except ConfigError as error:
            for key, in_steps in SCHEDULE_KEYS_IN_TOKENS.items():
                if getattr(self.optim_cfg, key) and in_steps in str(error):
                    error.add_remark(f"{in_steps} comes from optim_cfg.{key}")
                    break
            raise

    def validate_shapes(self, world_size: int, batch_schedule: BatchSchedule | None) -> None:
        """Raises ConfigError unless the layout suits the batch sizes and sequence lengths that this job will run.

        Other ramp stages and phases may have had, or may get, another layout. Without a `batch_schedule` it is not
        known where the job starts, so stages and phases are not checked.
        """
        cfg = self.trainer_cfg
        phases = self.data_cfg.by_phase()
        steps = batch_schedule.first_steps_of_the_job() if batch_schedule else []
        if not self.model_cfg.parallel.auto:  # under auto, data-parallel ranks take unequal shares of any batch
            self._validate_batch(world_size, "trainer_cfg", "global_batch_size", cfg.global_batch_size)
            for number, stage in enumerate(cfg.batch_ramp or ()):
                if batch_schedule and number in map(batch_schedule.stage_of, steps):
                    self._validate_batch(world_size, ramp_key(number), "batch_size", stage.batch_size)
        for number, phase in enumerate(phases):
            if len(phases) == 1 or (batch_schedule and number in map(batch_schedule.phase_of, steps)):
                self.model_cfg.parallel.validate_seq_len(phase.seq_len, f"{phase_key(number)}.seq_len")

    def _validate_batch(self, world_size: int, section: str, key: str, batch: int) -> None:
        parallel = self.model_cfg.parallel
        micro = self.trainer_cfg.micro_batch_size
        dp = parallel.data_parallel_size(world_size)
        if batch % (dp * micro):
            fix = f"use a multiple of {dp * micro}"
            if batch % dp == 0:
                fix += f", or micro_batch_size={one_of(divisors(batch // dp))}"
            ranks = counted(dp, "data-parallel rank")
            raise ConfigError(
                f"{section}.{key}={batch} does not split into micro_batch_size={micro} on {ranks}",
                advice=fix,
            )
        count = batch // (dp * micro)
        runnable = parallel.runnable_micro_batches(count)
        if runnable != count:
            micro_batches = counted(count, "micro-batch", "micro-batches")
            raise ConfigError(
                f"{section}.{key}={batch} gives {micro_batches} a step, which the {parallel.sure_schedules()[0]} "
                f"schedule cannot run at pp={parallel.pp}",
                advice=f"use {key}={runnable * dp * micro}, another micro_batch_size, or schedule=gpipe",
            )

    def as_stored(self) -> dict[str, Any]:
        """Returns the experiment as the dict that config.yaml and checkpoints store, without any credentials.

        A token budget is stored without `train_iters`, which would contradict it under another batch size.
        """
        values = without_credentials(asdict(self))
        if self.trainer_cfg.train_tokens:
            del values["trainer_cfg"]["train_iters"]
        return values

    def to_yaml(self) -> str:
        return yaml_of(self.as_stored())

    @classmethod
    def from_yaml(cls, path: str | os.PathLike[str]) -> "Experiment":
        """Reads a run's `config.yaml`. Missing keys take their defaults.

        In a run that was copied or moved, `output_dir` becomes the folder that the file is in now.
        """
        require_no_url(path, "Experiment.from_yaml")
        values = read_yaml(Path(path), cls)
        try:
            exp = checked(cls, values)
        except ConfigError as error:
            raise ConfigError(f"{path}: {error.problem}", advice=error.advice) from None
        mirror = path_on_disk(exp.checkpoint_cfg.mirror) if exp.checkpoint_cfg.mirror else None
        if mirror is None or mirror.resolve() != Path(path).parent.resolve():  # a mirror is no moved run
            exp.trainer_cfg.output_dir = current_output_dir(Path(path), exp.trainer_cfg.output_dir)
        return exp
