"""Configures checkpointing: when a run saves, what it keeps, and what it starts from."""

from dataclasses import dataclass

from megatron_pp.config.schema.identity import same_curve
from megatron_pp.config.schema.keys import Count, Natural, NonNegative, Positive
from megatron_pp.config.schema.origins import Section
from megatron_pp.errors import ConfigError
from megatron_pp.utils.urls import without_credentials


@dataclass(kw_only=True)
class CheckpointConfig(Section):
    """These settings control checkpoints. A run resumes by itself from the newest complete one in its output_dir."""

    # Saving
    interval: Natural = same_curve(500)
    """The number of steps between checkpoints. The last step is always saved, and 0 saves only that one."""
    interval_minutes: Positive | None = same_curve(30.0)
    """Also saves after the first step that ends this many minutes after the last save began. None saves by steps
    alone."""
    background: bool = same_curve(True)
    """Turns on asynchronous checkpointing: training goes on while a copy of each rank's shard is written from host
    memory."""
    retry_minutes: NonNegative = same_curve(30.0)
    """The minutes for which a save is retried after a transient storage fault. Training goes on meanwhile."""

    # Retention
    keep: Count | None = same_curve(3)
    """The number of newest checkpoints to keep; None keeps all. The last healthy one always stays, and so do those
    saved under a higher earlier value."""
    keep_every: Count | None = same_curve(None)
    """The number of steps between permanent checkpoints, which are saved whatever the interval and which keep never
    removes."""

    # Starting from another run
    init_from: str | None = None
    """Another run's folder, checkpoint or URL. A new run starts from its weights alone, as for fine-tuning."""
    branch_from: str | None = None
    """Another run's folder, checkpoint or URL. A new run continues from its weights, optimizer state, step and
    data-loader state."""

    # Mirror
    mirror: str | None = same_curve(None)
    """An fsspec URL (such as s3://) or a folder that gets a copy of each checkpoint. A job resumes from the mirror if
    that is ahead of output_dir."""
    mirror_wait_minutes: NonNegative = same_curve(10.0)
    """At its end, a job waits for its uploads to the mirror. It fails once they have made no progress for this many
    minutes."""

    def validate(self) -> None:
        if self.mirror is None:
            return
        if not self.mirror.strip():
            raise ConfigError("checkpoint_cfg.mirror is empty", advice="name a URL or a folder, or set it to null")
        mirror = without_credentials(self.mirror).rstrip("/")
        for key in ("init_from", "branch_from"):
            parent = without_credentials(getattr(self, key) or "").rstrip("/")
            if parent and (parent == mirror or f"{parent}/".startswith(f"{mirror}/checkpoints/")):
                raise ConfigError(
                    f"checkpoint_cfg.mirror={mirror} holds the run of checkpoint_cfg.{key}",
                    advice=f"give the new run a mirror of its own, or unset {key} to resume that run",
                )
