"""The checkpoints that a run falls back on when a card computes wrongly or the loss spikes."""

import logging
from collections.abc import Callable
from pathlib import Path

from megatron_pp.checkpoint.history import saved_steps, tidy
from megatron_pp.config.trainer import TrainerConfig
from megatron_pp.train.resume import Position, saved_experiment
from megatron_pp.train.spike_rules import earliest_step_to_skip
from megatron_pp.train.start import Start

logger = logging.getLogger(__name__)

SUSPECT_SUFFIX = ".suspect"


def needs_a_fallback(cfg: TrainerConfig) -> bool:
    return bool(cfg.replay_interval or cfg.rollback_on_spike)


def fallback_test(position: Position, cfg: TrainerConfig, root: Path) -> Callable[[int], bool]:
    """Tells whether a step's checkpoint must outlive `keep`, by where the run is at the time of this call."""
    checked, first_to_skip = position.checked_step, earliest_step_to_skip(position.spikes, position.step, cfg)

    def newest_up_to(step: int) -> int:
        return max((saved for saved in saved_steps(root) if saved <= step), default=-1)

    def is_fallback(step: int) -> bool:
        if cfg.rollback_on_spike and step >= newest_up_to(first_to_skip - 1):  # the later ones will have their turn
            return True
        return bool(cfg.replay_interval) and step == newest_up_to(checked)

    return is_fallback


def trust_the_start(start: Start) -> None:
    """A run that has had no checks so far has nothing better to fall back on than where it begins them."""
    saved = start.continued and saved_experiment(start.continued)
    if start.kind == "branch" or not (saved and saved.trainer_cfg.replay_interval):
        start.position.checked_step = start.position.step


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
