"""Curves and warnings."""

from dataclasses import dataclass
from typing import Annotated

from msgspec import Meta

from megatron_pp.config.schema.identity import same_curve
from megatron_pp.config.schema.keys import LARGEST_FLOAT, Count, Positive
from megatron_pp.config.schema.origins import Section

AboveOne = Annotated[float, Meta(gt=1, le=LARGEST_FLOAT, description="above 1")]


@dataclass(kw_only=True)
class MonitorConfig(Section):
    """Where metrics go besides metrics.jsonl, and what is warned of."""

    # Curves
    tensorboard: bool = same_curve(True)
    """Write curves to tensorboard/ in the output_dir."""
    wandb_project: str | None = same_curve(None)
    """Send curves to this Weights & Biases project. It needs the wandb package."""
    layer_stats_interval: Count | None = same_curve(None)
    """Every this many steps, log the norms of each layer's weights, gradients and update. None never does."""

    # Warnings
    loss_spike_sigmas: Positive | None = same_curve(6.0, unless="trainer_cfg.rollback_on_spike")
    """Warn of a loss this many standard deviations above the recent median. None never warns."""
    straggler_factor: AboveOne | None = same_curve(1.5)
    """Warn of a rank whose own work takes this many times as long as it should. None never warns."""
