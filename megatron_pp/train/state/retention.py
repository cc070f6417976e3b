"""The checkpoint retention policy. Pruning, rollbacks and the mirror all ask it what may be deleted.

A checkpoint expires once there are `keep` newer ones, unless it is protected for one of these reasons:

- It is a milestone (a multiple of `keep_every`), or an earlier job saved it under a higher `keep`.
- It is the last one that is known to be healthy, as loss_spikes.py judges that.
- A rollback, or a failed check for silent data corruption (SDC), may have to go back to it.

When a run goes back to an earlier step, its later checkpoints are quarantined, which means renamed and kept. Only those
that a rollback has found to be inside a loss spike are deleted. In the run's folder and in its mirror alike, a deletion
removes only the files that the step's manifest lists.
"""

import logging
from collections.abc import Collection
from pathlib import Path
from typing import Any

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
    saved_training_state,
)

logger = logging.getLogger(__name__)


def protected_steps(
    steps: Collection[int], saved: TrainingState, exp: Experiment, now: TrainingState | None = None
) -> set[int]:
    """Returns those of `steps` whose checkpoints are kept whatever `keep` is.

    `saved` is the training state of the newest of them, which a resume would start from. `now` is the run's current
    state, whose losses may have shown since then that the newest is healthy.
    """
    cfg = exp.trainer_cfg
    spared = {step for step in steps if saved.spares(KEEP_CHECKPOINTS, step)}
    if every := exp.checkpoint_cfg.keep_every:
        spared |= {step for step in steps if step and step % every == 0}
    return spared | fallback_steps(steps, saved, cfg) | healthy_steps(steps, now or saved, cfg)


def expired_checkpoints(
    steps: Collection[int], saved: TrainingState, exp: Experiment, now: TrainingState | None = None
) -> list[int]:
    """Returns those of `steps` whose checkpoints may be deleted. The arguments are those of `protected_steps`."""
    protected = protected_steps(steps, saved, exp, now)
    return [step for step in _older_than_kept(steps, exp.checkpoint_cfg.keep) if step not in protected]


def expired_adapters(steps: Collection[int], state: TrainingState, keep: int | None, keep_key: str) -> list[int]:
    """Returns those of `steps` whose published adapters may be deleted.

    Nothing falls back on a published adapter, so only milestones and a lowered `keep_key` protect one.
    """
    return [step for step in _older_than_kept(steps, keep) if not state.spares(keep_key, step)]


def _older_than_kept(steps: Collection[int], keep: int | None) -> list[int]:
    return sorted(steps)[:-keep] if keep else []


def needs_a_fallback(cfg: TrainerConfig) -> bool:
    """Returns whether an SDC check or a rollback may send the run back to an earlier checkpoint."""
    return bool(cfg.replay_interval or cfg.rollback_on_spike)


def fallback_steps(steps: Collection[int], state: TrainingState, cfg: TrainerConfig) -> set[int]:
    """Returns those of `steps` that a run in `state` may have to go back to, and that must be kept for that."""

    def newest_up_to(last: int) -> int:
        return max((step for step in steps if step <= last), default=-1)

    checked = newest_up_to(state.checked_step) if cfg.replay_interval else None
    before_spike = newest_up_to(earliest_step_to_skip(state.spikes, state.step, cfg) - 1)
    return {step for step in steps if step == checked or (cfg.rollback_on_spike and step >= before_spike)}


def healthy_steps(steps: Collection[int], state: TrainingState, cfg: TrainerConfig) -> set[int]:
    """Returns those of `steps` that must be kept because no later one is known to be healthy.

    These are the newest healthy one, and the last before each rise of the loss that a change of data or settings hid.
    """
    detector = state.spikes
    # The latest step's weights are judged only by the next loss. They are trusted if that loss could not tell, because
    # the noise is still unknown, or if there will be no next step.
    trusts_the_latest = not detector.is_elevated and (not detector.knows_the_noise or state.step >= cfg.train_iters)
    latest = state.step if trusts_the_latest else detector.healthy_step
    assert latest is not None

    def newest_up_to(last: int) -> int | None:
        earlier = [step for step in steps if step <= last]
        outside_spikes = [
            step for step in earlier if not any(low <= step <= high for low, high in detector.past_spikes)
        ]
        return max(outside_spikes or earlier, default=None)

    found = [newest_up_to(latest)]
    for setback in detector.setbacks:  # if no checkpoint is old enough, the oldest is the best hope
        before = newest_up_to(setback.healthy_step)
        found.append(min(steps, default=None) if before is None else before)
    return {step for step in found if step is not None}


def may_delete_at_a_rollback(manifest: Manifest) -> bool:
    """Returns whether a checkpoint that a rollback has left behind was saved inside a spike, and is no milestone."""
    state = saved_training_state(Checkpoint(Path(), manifest))
    return state is not None and bool(state.spikes.high_steps) and state.step not in state.milestones


def abandon_steps_after(root: Path, step: int) -> None:
    """Deletes or quarantines the local checkpoints after `step`, for a rollback to that step. Raises OSError."""
    for folder in [step_folder(root, later) for later in saved_steps(root) if later > step]:
        if (checkpoint := peek_checkpoint(folder)) and may_delete_at_a_rollback(checkpoint.manifest):
            remove_saved(folder)
        else:
            logger.info("%s gets the suffix %s, and stays until you delete it", folder, ABANDONED_SUFFIX)
    tidy(root, step, keep_as=ABANDONED_SUFFIX)


def protect_what_was_kept(state: TrainingState, changes: list[tuple[str, Any, Any]], steps: Collection[int]) -> None:
    """Updates `state` at a resume that changes the retention settings. `changes` comes from `changed_settings`.

    A lowered `keep` removes nothing that was saved before. A new `keep_every` applies to the existing `steps` too.
    """
    for key, old, new in changes:
        if key in (KEEP_CHECKPOINTS, KEEP_BROADCASTS) and new is not None and (old is None or new < old):
            state.spared_up_to[key] = state.step
            logger.info("%s counts from here: what was saved up to step %d stays until you delete it", key, state.step)
        if key == "checkpoint_cfg.keep_every" and new:
            existing = (step for step in steps if step % new == 0 and step <= state.step)
            state.milestones = sorted({*state.milestones, *existing})
