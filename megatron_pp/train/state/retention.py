"""The one policy for deleting checkpoints. Pruning, rollbacks and the mirror all ask it.

A checkpoint expires once there are `keep` newer ones, unless it is protected:

- It is a milestone, or an earlier job saved it under a higher `keep`.
- It is the last one that is known to be healthy.
- A rollback, or a failed check of the GPUs, may have to go back to it.

When a run goes back to an earlier step, its later checkpoints are set aside. Only those that a rollback has found to be
inside a loss spike are deleted. In either place, a deletion removes only the files that the step's manifest lists.
"""

import logging
from collections.abc import Collection
from pathlib import Path

from megatron_pp.checkpoint.manifest import Manifest
from megatron_pp.checkpoint.removal import remove_saved, tidy
from megatron_pp.checkpoint.search import peek_checkpoint
from megatron_pp.checkpoint.step_folders import ABANDONED_SUFFIX, Checkpoint, saved_steps, step_folder
from megatron_pp.config.trainer import TrainerConfig
from megatron_pp.experiment.experiment import Experiment
from megatron_pp.train.state.loss_spikes import earliest_step_to_skip
from megatron_pp.train.state.resume import (
    KEEP_BROADCASTS,
    KEEP_CHECKPOINTS,
    TrainingState,
    changed_settings,
    saved_training_state,
)

logger = logging.getLogger(__name__)


def protected_steps(
    steps: Collection[int], saved: TrainingState, exp: Experiment, now: TrainingState | None = None
) -> set[int]:
    """Returns those of `steps` that stay whatever `keep` is.

    `saved` is the position of the newest of them, which a resume would start from. `now` is the run's own, whose losses
    may have shown since then that the newest is healthy.
    """
    every, cfg = exp.checkpoint_cfg.keep_every, exp.trainer_cfg
    spared = {step for step in steps if saved.spares(KEEP_CHECKPOINTS, step) or (every and step and step % every == 0)}
    return spared | fallback_steps(steps, saved, cfg) | healthy_steps(steps, now or saved, cfg)


def expired_checkpoints(
    steps: Collection[int], saved: TrainingState, exp: Experiment, now: TrainingState | None = None
) -> list[int]:
    protected = protected_steps(steps, saved, exp, now)
    return [step for step in _older_than_kept(steps, exp.checkpoint_cfg.keep) if step not in protected]


def expired_adapters(steps: Collection[int], position: TrainingState, keep: int | None, keep_key: str) -> list[int]:
    """Nothing falls back on a published adapter, so only milestones and a lowered `keep_key` protect one."""
    return [step for step in _older_than_kept(steps, keep) if not position.spares(keep_key, step)]


def _older_than_kept(steps: Collection[int], keep: int | None) -> list[int]:
    return sorted(steps)[:-keep] if keep else []


def needs_a_fallback(cfg: TrainerConfig) -> bool:
    return bool(cfg.replay_interval or cfg.rollback_on_spike)


def fallback_steps(steps: Collection[int], position: TrainingState, cfg: TrainerConfig) -> set[int]:
    """Returns those of `steps` that a run at `position` may go back to, and that must outlive `keep`."""

    def newest_up_to(last: int) -> int:
        return max((step for step in steps if step <= last), default=-1)

    checked = newest_up_to(position.checked_step) if cfg.replay_interval else None
    before_spike = newest_up_to(earliest_step_to_skip(position.spikes, position.step, cfg) - 1)
    return {step for step in steps if step == checked or (cfg.rollback_on_spike and step >= before_spike)}


def healthy_steps(steps: Collection[int], position: TrainingState, cfg: TrainerConfig) -> set[int]:
    """Returns those of `steps` that must stay because no later one is known to be healthy.

    That is the newest healthy one, and the last before each rise of the loss that a change of data or settings hid.
    """
    watch = position.spikes
    # No loss has vouched for the latest step. It gets the benefit of the doubt if the next could not, or never comes.
    trusts_the_latest = not watch.is_up and (not watch.knows_the_noise or position.step >= cfg.train_iters)
    latest = position.step if trusts_the_latest else watch.healthy_step
    assert latest is not None

    def newest_up_to(last: int) -> int | None:
        earlier = [step for step in steps if step <= last]
        outside_spikes = [step for step in earlier if not any(low <= step <= high for low, high in watch.past_spikes)]
        return max(outside_spikes or earlier, default=None)

    found = [newest_up_to(latest)]
    for setback in watch.setbacks:  # if no checkpoint is old enough, the oldest is the best hope
        before = newest_up_to(setback.healthy_step)
        found.append(min(steps, default=None) if before is None else before)
    return {step for step in found if step is not None}


def may_delete_at_a_rollback(manifest: Manifest) -> bool:
    """Returns whether a checkpoint that a rollback has left behind was saved inside a spike, and is no milestone."""
    position = saved_training_state(Checkpoint(Path(), manifest))
    return position is not None and bool(position.spikes.high_steps) and position.step not in position.milestones


def abandon_steps_after(root: Path, step: int) -> None:
    """Frees the names of the local checkpoints that a rollback leaves behind. Raises OSError."""
    for folder in [step_folder(root, later) for later in saved_steps(root) if later > step]:
        if (checkpoint := peek_checkpoint(folder)) and may_delete_at_a_rollback(checkpoint.manifest):
            remove_saved(folder)
        else:
            logger.info("%s gets the suffix %s, and stays until you delete it", folder, ABANDONED_SUFFIX)
    tidy(root, step, keep_as=ABANDONED_SUFFIX)


def protect_what_was_kept(
    position: TrainingState, checkpoint: Checkpoint, exp: Experiment, steps: Collection[int]
) -> None:
    """At a resume, a lowered `keep` removes nothing from before, and a new `keep_every` applies to `steps` too."""
    for key, old, new in changed_settings(checkpoint, exp):
        if key in (KEEP_CHECKPOINTS, KEEP_BROADCASTS) and new is not None and (old is None or new < old):
            position.spared_up_to[key] = position.step
            logger.info(
                "%s counts from here: what was saved up to step %d stays until you delete it", key, position.step
            )
        if key == "checkpoint_cfg.keep_every" and new:
            there = (step for step in steps if step % new == 0 and step <= position.step)
            position.milestones = sorted({*position.milestones, *there})
