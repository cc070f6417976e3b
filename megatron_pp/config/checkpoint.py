"""When a run saves, and what it starts from."""

from dataclasses import dataclass

from megatron_pp.config.schema.identity import same_curve
from megatron_pp.config.schema.keys import Count, Natural, NonNegative, Positive
from megatron_pp.config.schema.origins import Section
from megatron_pp.errors import ConfigError
from megatron_pp.utils.urls import without_credentials


@dataclass(kw_only=True)
class CheckpointConfig(Section):
    """A run resumes by itself from the newest complete checkpoint in its output_dir."""

    # Saving
    interval: Natural = same_curve(500)
    """Steps between checkpoints. The last step is always saved; 0 saves only that one."""
    interval_minutes: Positive | None = same_curve(30.0)
    """Also save after the first step that ends this long after the last save began. None saves by steps alone."""
    background: bool = same_curve(True)
    """Write while training goes on, from a copy of each rank's shard in host memory."""
    retry_minutes: NonNegative = same_curve(30.0)
    """After a transient storage fault, training goes on and saves are tried again for this long."""

    # Retention
    keep: Count | None = same_curve(3)
    """Newest checkpoints to keep; None keeps all. The last healthy one stays, as do those of a higher earlier keep."""
    keep_every: Count | None = same_curve(None)
    """Steps between milestones: checkpoints that are saved whatever the interval, and that keep never removes."""

    # Starting from another run
    init_from: str | None = None
    """Another run's folder, or one checkpoint, whose weights a new run starts from. It may be a URL."""
    branch_from: str | None = None
    """Another run's folder, checkpoint or URL, whose weights, optimizer, step and data position a new run takes."""

    # Mirror
    mirror: str | None = same_curve(None)
    """An fsspec URL or a folder that gets a copy of each checkpoint. A job resumes from there if it is ahead."""
    mirror_wait_minutes: NonNegative = same_curve(10.0)
    """At its end, a job waits for the mirror while bytes move. It fails once none have moved for this long."""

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
