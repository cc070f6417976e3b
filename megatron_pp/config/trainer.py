"""The training loop."""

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
    """A batch size that holds from the end of the stage before. Give one of the two ends."""

    batch_size: Sequences = field(kw_only=False)
    """Sequences in a step, over all data-parallel ranks."""
    until_step: Count | None = None
    """The last step of this size."""
    until_tokens: Tokens | None = None
    """The step that reaches this many tokens, counted from the start of the run, is the last of this size."""


@dataclass(kw_only=True)
class TrainerConfig(Section):
    """Length, batch size and bookkeeping of a run."""

    # The run
    output_dir: str | None = same_curve(None)
    """Where the run is written. Unset is a folder under runs/ that belongs to this experiment alone."""
    seed: Natural = 1234
    """Decides initial weights, data order and dropout."""
    cpu_threads: Threads | None = same_curve(None)
    """Compute threads of each process. Unset shares the machine's cores among its ranks."""

    # Length
    train_iters: Natural = 1000
    """Steps in the whole run, unless train_tokens is set. 0 only saves the starting weights."""
    train_tokens: Tokens | None = None
    """In place of train_iters: the run ends with the step that reaches this many tokens, such as 300B or 1.5e12."""
    exit_at_iter: Natural | None = same_curve(None)
    """Save and stop after this step, leaving the learning-rate schedule as it is."""
    exit_after_minutes: Positive | None = same_curve(None)
    """Save and stop after the first step that ends this long after the job began. A SLURM job requeues."""

    # Batch size and gradient accumulation
    global_batch_size: Sequences = 8
    """Sequences in a step, over all data-parallel ranks, once any batch_ramp has ended."""
    micro_batch_size: Sequences = same_curve(1)
    """Sequences in one forward pass. Gradient accumulation makes up the global batch, so the result is the same."""
    batch_ramp: list[RampStage] | None = None
    """The batch sizes that come before global_batch_size, as in '[{batch_size: 64, until_tokens: 2B}]'."""

    # Logging, evaluation and profiling
    log_interval: Count = same_curve(1)
    """Steps between lines of metrics.jsonl. Evaluated, skipped and final steps always get one."""
    eval_interval: Natural = same_curve(100)
    """Steps between evaluations; the last step is evaluated too. 0 turns evaluation off."""
    eval_iters: Count = same_curve(4)
    """Global batches in an evaluation, at most. Every evaluation sees the same ones."""
    profile_steps: list[Count] | None = same_curve(None)
    """Steps for which profile/ gets profiler traces and a picture of the pipeline's timeline. Step 1 compiles."""

    # Training stability
    max_skipped_steps: Count = same_curve(5)
    """Stop after this many steps in a row with a non-finite gradient. With rollback_on_spike they are a spike."""
    skip_steps: Steps | None = None
    """Steps whose batch is passed over with no update, such as [812,900-920]. Their samples and tokens count."""
    rollback_on_spike: bool = False
    """When the loss spikes and stays up, go back to a checkpoint before it, and skip the batches of the spike."""
    spike_steps: Count = 5
    """With rollback_on_spike, the steps in a row with a high loss that make a run go back."""
    max_rollbacks: Count = 3
    """With rollback_on_spike, how often a run may go back within 1,000 steps. The next spike ends it."""

    # Fault tolerance
    heartbeat_timeout: Positive | None = same_curve(60.0)
    """End the job when a rank has been frozen or cut off for this many seconds. None sends no heartbeats."""
    step_timeout: Positive | None = same_curve(540.0)
    """End the job when no rank has finished a micro-batch for this many seconds. Compiling and saving get ten times."""
    replay_interval: Count | None = same_curve(None)
    """Steps between checks for silent data corruption (SDC). It retries a step with a non-finite loss or gradient."""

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
        """Where this job stops."""
        return self.train_iters if self.exit_at_iter is None else min(self.exit_at_iter, self.train_iters)
