"""The checkpoints that a run falls back on when a GPU computes wrongly or the loss spikes."""

import logging
from collections.abc import Collection

from megatron_pp.checkpoint.history import saved_steps
from megatron_pp.checkpoint.removal import tidy
from megatron_pp.config.trainer import TrainerConfig
from megatron_pp.errors import FaultyRankError, MegatronPPError
from megatron_pp.train.job import Job
from megatron_pp.train.joint_retry import retried_together
from megatron_pp.train.resume import Position
from megatron_pp.train.spike_rules import earliest_step_to_skip

logger = logging.getLogger(__name__)

SUSPECT_SUFFIX = ".suspect"


def needs_a_fallback(cfg: TrainerConfig) -> bool:
    return bool(cfg.replay_interval or cfg.rollback_on_spike)


def fallback_steps(steps: Collection[int], position: Position, cfg: TrainerConfig) -> set[int]:
    """Returns those of `steps` that a run at `position` may go back to, and that must outlive `keep`."""

    def newest_up_to(last: int) -> int:
        return max((step for step in steps if step <= last), default=-1)

    checked = newest_up_to(position.checked_step) if cfg.replay_interval else None
    before_spike = newest_up_to(earliest_step_to_skip(position.spikes, position.step, cfg) - 1)
    return {step for step in steps if step == checked or (cfg.rollback_on_spike and step >= before_spike)}


def healthy_steps(steps: Collection[int], position: Position, cfg: TrainerConfig) -> set[int]:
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


def set_unchecked_aside(job: Job, checked_step: int, fault: FaultyRankError, minutes: float) -> None:
    """Renames the checkpoints after the last good check, so that no restart resumes from them. Every rank calls it.

    If that fails for `minutes`, it raises `fault` in a form that forbids a restart.
    """
    root = job.folder.checkpoints

    def rename() -> None:
        # The other ranks wait, or a launcher would end rank 0 before it is done.
        with job.mesh.failing_together(), job.folder.writing():
            if job.mesh.rank == 0 and (later := [step for step in saved_steps(root) if step > checked_step]):
                tidy(root, checked_step, keep_as=SUSPECT_SUFFIX)
                logger.warning("%s came after the last good check, and now end in %s", _names(later), SUSPECT_SUFFIX)

    try:
        retried_together(rename, job, "setting aside the unchecked checkpoints", minutes)
    except MegatronPPError as error:
        final = FaultyRankError(
            f"{fault.problem}. The checkpoints in {root} after step {checked_step} may be wrong, "
            f"and cannot be set aside ({error.problem})",
            advice="move them away before the run goes on",
        )
        final.nodes, final.is_transient = fault.nodes, False
        raise final from None


def _names(steps: list[int]) -> str:
    return "the checkpoints " + ", ".join(f"step_{step}" for step in steps)
