"""When a run saves, and what it starts from."""

from dataclasses import dataclass

from megatron_pp.config.schema import Count, Natural, NonNegative, Positive
from megatron_pp.errors import ConfigError
from megatron_pp.urls import is_url


@dataclass
class CheckpointConfig:
    """A run resumes by itself from the newest whole checkpoint in its output_dir."""

    interval: Natural = 500
    """Steps between checkpoints. The last step is always saved; 0 saves only that one."""
    keep: Count | None = 3
    """Newest checkpoints to keep. None keeps all. Those that an earlier job saved under a higher value stay."""
    background: bool = True
    """Write while training goes on, from a copy of each rank's shard in host memory."""
    init_from: str | None = None
    """Another run's folder, or one checkpoint, whose weights a new run starts from."""
    retry_minutes: NonNegative = 30.0
    """While storage fails in a way that may pass, training goes on and saves are tried again for this long."""
    keep_every: Count | None = None
    """Steps between milestones: checkpoints that are saved whatever the interval, and that keep never removes."""
    branch_from: str | None = None
    """Another run's folder, or one checkpoint, whose weights, optimizer, step and data position a new run takes."""
    interval_minutes: Positive | None = None
    """Also save after the first step that ends this long after the last save began."""
    mirror: str | None = None
    """An fsspec URL that gets a copy of each checkpoint. A job whose output_dir has none resumes from there."""

    def validate(self) -> None:
        if self.branch_from and is_url(self.branch_from):
            raise ConfigError("checkpoint_cfg.branch_from takes a folder, not a URL; copy the checkpoint to one")
