"""The checkpoints that a run falls back on when a card computes wrongly or the loss spikes."""

import logging
from collections.abc import Collection
from pathlib import Path

from megatron_pp.checkpoint.history import saved_steps, tidy
from megatron_pp.config.trainer import TrainerConfig
from megatron_pp.train.resume import Position
from megatron_pp.train.spike_rules import earliest_step_to_skip

logger = logging.getLogger(__name__)

SUSPECT_SUFFIX = ".suspect"


def needs_a_fallback(cfg: TrainerConfig) -> bool:
    return bool(cfg.replay_interval or cfg.rollback_on_spike)


def fallback_steps(steps: Collection[int], position: Position, cfg: TrainerConfig) -> set[int]:
    """Those of `steps` that a run at `position` may go back to, and that must outlive `keep`."""

    def newest_up_to(last: int) -> int:
        return max((step for step in steps if step <= last), default=-1)

    checked = newest_up_to(position.checked_step) if cfg.replay_interval else None
    before_spike = newest_up_to(earliest_step_to_skip(position.spikes, position.step, cfg) - 1)
    return {step for step in steps if step == checked or (cfg.rollback_on_spike and step >= before_spike)}


def set_unchecked_aside(root: Path, checked_step: int) -> None:
    """After a fault, so that no restart resumes from them."""
    try:
        if later := [step for step in saved_steps(root) if step > checked_step]:
            tidy(root, checked_step, keep_as=SUSPECT_SUFFIX)
            logger.warning("%s came after the last good check, and now end in %s", _names(later), SUSPECT_SUFFIX)
    except OSError as error:
        logger.warning(
            "cannot set aside the checkpoints in %s after step %d (%s); move them away before the run goes on",
            *(root, checked_step, error.strerror),
        )


def _names(steps: list[int]) -> str:
    return "the checkpoints " + ", ".join(f"step_{step}" for step in steps)


def healthy_steps(steps: Collection[int], position: Position, cfg: TrainerConfig) -> set[int]:
    """Returns those of `steps` that must stay because no later one is known to be healthy."""
    first_high = position.spikes.high_steps[0] if position.spikes.high_steps else position.step + 2
    return set(sorted(step for step in steps if step < first_high - 1)[-1:])
