"""Configures the training loop: its length, batch size, evaluation, stability and fault tolerance."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from megatron_pp.config.schema.amounts import Steps, Tokens
from megatron_pp.config.schema.identity import same_curve
from megatron_pp.config.schema.keys import Count, Natural, Positive
from megatron_pp.config.schema.limits import Sequences, Threads
from megatron_pp.config.schema.origins import Section
from megatron_pp.config.schema.plugins import PlugIn
from megatron_pp.errors import ConfigError


@dataclass
class LossPlugIn(PlugIn):
    """Supplies the loss of training and evaluation, in place of cross-entropy."""

    def build(self, frozen_reference: Callable[[], Any]) -> Any:
        """Returns a `Loss`. `frozen_reference()` gives the model that the run started from, as a `PackedModel`."""
        raise NotImplementedError


@dataclass
class CallbackPlugIn(PlugIn):
    """Supplies a callback whose settings are part of the config."""

    def build(self) -> Any:
        """Returns a `Callback`. Every rank builds its own."""
        raise NotImplementedError


@dataclass(kw_only=True)
class RampStage(Section):
    """A stage of the batch-size ramp begins where the one before ends. Give either `until_step` or `until_tokens`."""

    batch_size: Sequences = field(kw_only=False)
    """The global batch size of the stage, in sequences."""
    until_step: Count | None = None
    """The last step of the stage."""
    until_tokens: Tokens | None = None
    """The stage ends with the step that reaches this many tokens, counted from the start of the run."""


@dataclass(kw_only=True)
class TrainerConfig(Section):
    """These settings give a run's length and batch size, and say how it is logged and guarded."""

    # The run
    output_dir: str | None = same_curve(None)
    """The folder that the run is written to. Unset is a folder under runs/ that belongs to this experiment alone."""
    seed: Natural = 1234
    """The random seed, which decides the initial weights, the data order and dropout."""
    cpu_threads: Threads | None = same_curve(None)
    """The number of compute threads of each process. Unset shares the machine's cores among its ranks."""

    # Length
    train_iters: Natural = 1000
    """The number of steps in the whole run, unless train_tokens is set. 0 only saves the starting weights."""
    train_tokens: Tokens | None = None
    """The token budget, in place of train_iters: the run ends with the step that reaches this many tokens, such as 300B
    or 1.5e12."""
    exit_at_iter: Natural | None = same_curve(None)
    """Saves and stops after this step, and leaves the learning-rate schedule as it is."""
    exit_after_minutes: Positive | None = same_curve(None)
    """Saves and stops after the first step that ends this many minutes after the job began. A SLURM job then
    requeues."""

    # Batch size and gradient accumulation
    global_batch_size: Sequences = 8
    """The number of sequences in a step, over all data-parallel ranks, once any batch_ramp has ended."""
    micro_batch_size: Sequences = same_curve(1)
    """The number of sequences in one forward pass. Gradient accumulation makes up the global batch, so the result is
    the same at any size."""
    batch_ramp: list[RampStage] | None = None
    """The batch-size ramp-up: the sizes that come before global_batch_size, as in '[{batch_size: 64, until_tokens:
    2B}]'."""

    # Logging, evaluation and profiling
    log_interval: Count = same_curve(1)
    """The number of steps between lines of metrics.jsonl. Evaluated, skipped and final steps always get one."""
    eval_interval: Natural = same_curve(100)
    """The number of steps between evaluations. The last step is evaluated too, and 0 turns evaluation off."""
    eval_iters: Count = same_curve(4)
    """The most global batches in an evaluation. Every evaluation sees the same ones."""
    profile_steps: list[Count] | None = same_curve(None)
    """The steps to profile. Their traces and a picture of the pipeline's timeline go to profile/. Step 1 includes
    compilation."""

    # Training stability
    max_skipped_steps: Count = same_curve(5)
    """Stops the run after this many steps in a row with a NaN or infinite gradient. With rollback_on_spike, they count
    as a loss spike instead."""
    skip_steps: Steps | None = None
    """The steps whose batch is skipped with no update, such as [812,900-920]. Their samples and tokens still count."""
    rollback_on_spike: bool = False
    """When the loss spikes and stays up, rolls back to a checkpoint before the spike and skips its batches."""
    spike_steps: Count = 5
    """With rollback_on_spike, the number of steps in a row with a high loss that trigger a rollback."""
    max_rollbacks: Count = 3
    """With rollback_on_spike, the most rollbacks within 1,000 steps. One more spike ends the run."""

    # Fault tolerance
    heartbeat_timeout: Positive | None = same_curve(60.0)
    """Aborts the job when a rank has been frozen or unreachable for this many seconds. None sends no heartbeats."""
    step_timeout: Positive | None = same_curve(540.0)
    """Aborts a hung job when no rank has finished a micro-batch for this many seconds. Compiling and saving get ten
    times as long."""
    replay_interval: Count | None = same_curve(None)
    """The number of steps between checks for silent data corruption (SDC). With it, a step with a non-finite loss or
    gradient is also retried."""

    # Plug-ins
    loss: LossPlugIn | None = None
    """A plug-in that supplies the loss of training and evaluation. Unset is cross-entropy."""
    callbacks: list[CallbackPlugIn] = field(default_factory=list)
    """Plug-ins that each supply a callback. They are called in this order."""

    def validate_rollbacks(self, loss_spike_sigmas: float | None) -> None:
        if self.rollback_on_spike and loss_spike_sigmas is None:
            raise ConfigError(
                "trainer_cfg.rollback_on_spike tells a spike by monitor_cfg.loss_spike_sigmas, which is None",
                advice="set that to a number, such as 6",
            )

    @property
    def last_step(self) -> int:
        """The step after which this job stops."""
        return self.train_iters if self.exit_at_iter is None else min(self.exit_at_iter, self.train_iters)
