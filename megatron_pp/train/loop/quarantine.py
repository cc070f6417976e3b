"""Sets aside the checkpoints that were saved after the last good check of the GPUs."""

import logging

from megatron_pp.checkpoint.removal import tidy
from megatron_pp.checkpoint.step_folders import SUSPECT_SUFFIX, saved_steps
from megatron_pp.errors import FaultyRankError, MegatronPPError
from megatron_pp.train.state.job import Job, retry_on_all_ranks

logger = logging.getLogger(__name__)


def quarantine_unchecked(job: Job, checked_step: int, fault: FaultyRankError, minutes: float) -> None:
    """Renames the checkpoints after the last good check, so that no restart resumes from them. Every rank calls it.

    If that fails for `minutes`, it raises `fault` in a form that forbids a restart.
    """
    root = job.folder.checkpoints

    def rename() -> None:
        # The other ranks wait, or a launcher would end rank 0 before it is done.
        with job.mesh.sync_errors(), job.folder.writing():
            if job.mesh.rank == 0 and (later := [step for step in saved_steps(root) if step > checked_step]):
                tidy(root, checked_step, keep_as=SUSPECT_SUFFIX)
                logger.warning("%s came after the last good check, and now end in %s", _names(later), SUSPECT_SUFFIX)

    try:
        retry_on_all_ranks(rename, job, "setting aside the unchecked checkpoints", minutes)
    except MegatronPPError as error:
        final = FaultyRankError(
            f"{fault.problem}. The checkpoints in {root} after step {checked_step} may be wrong, "
            f"and cannot be set aside ({error.problem})",
            advice="move them away, and their copies in any mirror, before the run goes on",
            is_transient=False,
        )
        final.nodes = fault.nodes
        raise final from None


def _names(steps: list[int]) -> str:
    return "the checkpoints " + ", ".join(f"step_{step}" for step in steps)
