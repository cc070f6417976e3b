"""Configures monitoring: TensorBoard, Weights & Biases, and warnings of loss spikes and stragglers."""

from dataclasses import dataclass
from typing import Annotated

from msgspec import Meta

from megatron_pp.config.schema.identity import same_curve
from megatron_pp.config.schema.keys import LARGEST_FLOAT, Count, Positive
from megatron_pp.config.schema.origins import Section

AboveOne = Annotated[float, Meta(gt=1, le=LARGEST_FLOAT, description="above 1")]


@dataclass(kw_only=True)
class MonitorConfig(Section):
    """These settings say where metrics go besides metrics.jsonl, and what a run warns of."""

    # Curves
    tensorboard: bool = same_curve(True)
    """Writes TensorBoard curves to tensorboard/ in the output_dir."""
    wandb_project: str | None = same_curve(None)
    """The Weights & Biases project that metrics are sent to. It needs the wandb package."""
    layer_stats_interval: Count | None = same_curve(None)
    """The number of steps between logs of the norms of each layer's weights, gradients and update. None never logs
    them."""

    # Warnings
    loss_spike_sigmas: Positive | None = same_curve(6.0, unless="trainer_cfg.rollback_on_spike")
    """Warns of a loss spike when the loss is this many standard deviations above its recent median. None never
    warns."""
    straggler_factor: AboveOne | None = same_curve(1.5)
    """Warns of a straggler when a rank's own work takes this many times as long as it should. None never warns."""
