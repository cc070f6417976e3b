"""Quarantines the checkpoints that may hold silent data corruption (SDC), after an SDC check has failed."""

import logging

from megatron_pp.checkpoint.removal import tidy
from megatron_pp.checkpoint.step_folders import SUSPECT_SUFFIX, saved_steps
from megatron_pp.errors import FaultyRankError, MegatronPPError
from megatron_pp.train.state.job import Job, retry_on_all_ranks

logger = logging.getLogger(__name__)


def quarantine_unchecked(job: Job, checked_step: int, fault: FaultyRankError, minutes: float) -> None:
    """Renames the checkpoints after `checked_step`, so that no restart resumes from them. Every rank calls it.

    `checked_step` is the step of the last SDC check that passed. If renaming keeps failing for `minutes`, this raises
    `fault` as a permanent error, which forbids a restart.
    """
    root = job.folder.checkpoints

    def rename() -> None:
        if later := [step for step in saved_steps(root) if step > checked_step]:
            tidy(root, checked_step, keep_as=SUSPECT_SUFFIX)
            logger.warning("%s came after the last good check, and now end in %s", _names(later), SUSPECT_SUFFIX)

    try:
        # The other ranks wait for rank 0, or the launcher would end it before it is done.
        retry_on_all_ranks(
            lambda: job.folder.write_on_rank_0(rename), job, "quarantining the unchecked checkpoints", minutes
        )
    except MegatronPPError as error:
        permanent = FaultyRankError(
            f"{fault.problem}. The checkpoints in {root} after step {checked_step} may be wrong, "
            f"and cannot be quarantined ({error.problem})",
            advice="move them away, and their copies in any mirror, before the run goes on",
            is_transient=False,
        )
        permanent.nodes = fault.nodes
        raise permanent from None


def _names(steps: list[int]) -> str:
    return "the checkpoints " + ", ".join(f"step_{step}" for step in steps)
