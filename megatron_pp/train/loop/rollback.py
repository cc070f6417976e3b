"""Rolls a run back to a checkpoint before a loss spike.

state/loss_spikes.py decides when to do so, and which steps to skip. Each decision is recorded in rollbacks.json, so
that a later job which resumes from an older checkpoint skips the same steps.
"""

import functools
import logging
from dataclasses import replace

from megatron_pp.checkpoint.step_folders import Checkpoint
from megatron_pp.data.loader.loader_state import LoaderState
from megatron_pp.errors import CheckpointError
from megatron_pp.experiment.experiment import Experiment
from megatron_pp.storage.versioned_json import read_record, write_record
from megatron_pp.train.loop.loss_changes import note_changes
from megatron_pp.train.startup.start import Start
from megatron_pp.train.startup.starting_points import StartingPoints
from megatron_pp.train.state.job import Job
from megatron_pp.train.state.loss_spikes import Rollback
from megatron_pp.train.state.resume import TrainingState, past_of, saved_training_state
from megatron_pp.train.state.retention import abandon_steps_after
from megatron_pp.train.state.rollback_record import ROLLBACKS_FILE, Rollbacks

logger = logging.getLogger(__name__)


def resume_spike_detection(start: Start, exp: Experiment, loader_state: LoaderState) -> None:
    """Tells the spike detector what has changed since the checkpoint that a resume or a branch starts from."""
    state = start.training_state
    detector = state.spikes
    if start.continued:
        note_changes(state, start.continued, exp, loader_state)
    if start.kind == "branch":  # it has none of its parent's earlier checkpoints
        detector.note_change(state.step, moves_the_loss=False)
        detector.healthy_step = state.step
        detector.setbacks = []


def with_recorded_rollbacks(start: Start, exp: Experiment, job: Job) -> Start:
    """Returns `start` with the rollbacks that were decided after its checkpoint was saved. Every rank calls it."""
    state = start.training_state
    checkpoint = start.continued

    def read_rollbacks() -> list[Rollback]:
        return read_record(job.folder.path / ROLLBACKS_FILE, Rollbacks).rollbacks

    recorded = job.mesh.broadcast_result(read_rollbacks)
    known = state.spikes.rollbacks
    ahead = []
    if start.kind == "resume":
        # A checkpoint from inside a spike knows of that spike, and reaches the same decision again by itself.
        ahead = [rollback for rollback in recorded if rollback not in known and rollback.first_skipped > state.step]
    known += ahead
    if recorded != known:
        _record(known, job)
    for rollback in known:
        if rollback.last_skipped > state.step:
            logger.info("as decided earlier: %s", rollback)
    if checkpoint and ahead:
        return start._replace(batch_schedule=exp.batch_schedule(past_of(checkpoint, state)))
    return start


def go_back(now: TrainingState, rollback: Rollback, exp: Experiment, loader_state: LoaderState, job: Job) -> Start:
    """Discards the checkpoints after the one to go back to, records the rollback, and returns where training continues.

    Every rank calls it, and it is safe to repeat. A job that is killed between discarding and recording meets the spike
    again, and makes the same decision.
    """
    checkpoint = _newest_before(rollback.first_skipped, now.spikes.since_step, exp, job)
    saved = saved_training_state(checkpoint)
    assert saved is not None
    rollback = replace(rollback, back_to_step=saved.step)
    state = replace(
        saved,
        spared_up_to=now.spared_up_to,
        milestones=[step for step in now.milestones if step <= saved.step],
        checked_step=min(now.checked_step, saved.step),
        spikes=replace(saved.spikes, rollbacks=[*now.spikes.rollbacks, rollback]),
    )
    note_changes(state, checkpoint, exp, loader_state)
    job.folder.write_on_rank_0(functools.partial(abandon_steps_after, job.folder.checkpoints, saved.step))
    _record(state.spikes.rollbacks, job)
    job.folder.begin(exp, saved.step)
    if job.mesh.rank == 0:
        logger.warning("%s", rollback)
    batch_schedule = exp.batch_schedule(past_of(checkpoint, state))
    # The run may be back in a stage of the batch schedule that first ran under another layout.
    exp.validate_shapes(job.mesh.world_size, batch_schedule)
    return Start("resume", checkpoint, state, batch_schedule)


def _newest_before(step: int, earliest: int, exp: Experiment, job: Job) -> Checkpoint:
    """Returns the newest usable checkpoint from step `earliest` up to, but not including, `step`."""
    root = job.folder.checkpoints
    if exp.checkpoint_cfg.mirror:  # a download has its own timeout for a silent store
        job.watchdog.relax("the search for a checkpoint to go back to")
    found = StartingPoints(exp, job.folder.path, "rollback").own_checkpoint_among(range(earliest, step), job.mesh)
    job.watchdog.expect(f"the rollback to before step {step}", is_slow=True)
    if found.checkpoint:
        return found.checkpoint
    found.require_all_listed()
    raise CheckpointError(
        f"the loss spiked after step {step - 1}, and {root} has no complete checkpoint from step {earliest} to there",
        advice="restore one, or set trainer_cfg.rollback_on_spike=false to train through the spike",
        on_every_rank=True,
    )


def _record(rollbacks: list[Rollback], job: Job) -> None:
    path = job.folder.path / ROLLBACKS_FILE
    job.folder.write_on_rank_0(functools.partial(write_record, path, Rollbacks(rollbacks=rollbacks)))
