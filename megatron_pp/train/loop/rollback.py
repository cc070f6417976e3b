"""Takes a run back to a checkpoint before a loss spike, and keeps the record that later jobs repeat."""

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


def continue_the_watch(start: Start, exp: Experiment, history: LoaderState) -> None:
    """Tells the watch of the loss what has changed since the checkpoint that a resume or a branch starts from."""
    position, watch = start.position, start.position.spikes
    if start.continued:
        note_changes(position, start.continued, exp, history)
    if start.kind == "branch":  # it has none of its parent's earlier checkpoints
        watch.note_change(position.step, moves_the_loss=False)
        watch.healthy_step, watch.setbacks = position.step, []


def with_recorded_rollbacks(start: Start, exp: Experiment, job: Job) -> Start:
    """Adds those that were decided after the checkpoint was saved. Every rank calls it."""
    position, mesh, path = start.position, job.mesh, job.folder.path / ROLLBACKS_FILE
    checkpoint = start.continued
    with mesh.sync_errors():
        recorded = read_record(path, Rollbacks).rollbacks if mesh.rank == 0 else []
    recorded, known = mesh.broadcast_object(recorded), position.spikes.rollbacks
    # A checkpoint from inside a spike knows of the spike, and comes to the decision again by itself.
    ahead = [it for it in recorded if it not in known and start.kind == "resume" and it.first_skipped > position.step]
    known += ahead
    if recorded != known:
        _record(known, job)
    for rollback in known:
        if rollback.last_skipped > position.step:
            logger.info("as decided earlier: %s", rollback)
    return (
        start._replace(batch_schedule=exp.batch_schedule(past_of(checkpoint, position)))
        if checkpoint and ahead
        else start
    )


def go_back(now: TrainingState, rollback: Rollback, exp: Experiment, history: LoaderState, job: Job) -> Start:
    """Removes what was saved in the spike, records the decision, and returns where to go on. Every rank calls it.

    It is safe to repeat. A job that is killed between the two meets the spike again, and decides the same.
    """
    checkpoint = _newest_before(rollback.first_skipped, now.spikes.since_step, exp, job)
    saved, watch = saved_training_state(checkpoint), now.spikes
    assert saved is not None
    rollback = replace(rollback, back_to_step=saved.step)
    position = replace(
        saved,
        spared_up_to=now.spared_up_to,
        milestones=[step for step in now.milestones if step <= saved.step],
        checked_step=min(now.checked_step, saved.step),
        spikes=replace(saved.spikes, rollbacks=[*watch.rollbacks, rollback]),
    )
    note_changes(position, checkpoint, exp, history)
    with job.mesh.sync_errors(), job.folder.writing():
        if job.mesh.rank == 0:
            abandon_steps_after(job.folder.checkpoints, saved.step)
    _record(position.spikes.rollbacks, job)
    job.folder.begin(exp, saved.step)
    if job.mesh.rank == 0:
        logger.warning("%s", rollback)
    batch_schedule = exp.batch_schedule(past_of(checkpoint, position))
    exp.validate_shapes(job.mesh.world_size, batch_schedule)  # it may be back in a stage that ran under another layout
    return Start("resume", checkpoint, position, batch_schedule)


def _newest_before(step: int, earliest: int, exp: Experiment, job: Job) -> Checkpoint:
    root = job.folder.checkpoints
    if exp.checkpoint_cfg.mirror:  # a download has a limit of its own on silence
        job.watchdog.relax("the search for a checkpoint to go back to")
    found = StartingPoints(exp, job.folder.path, "rollback").own_checkpoint_among(range(earliest, step), job.mesh)
    job.watchdog.expect(f"the rollback to before step {step}", is_slow=True)
    if found.checkpoint:
        return found.checkpoint
    found.require_all_listed()
    raise CheckpointError(
        f"the loss spiked after step {step - 1}, and {root} has no whole checkpoint from step {earliest} to there",
        advice="restore one, or set trainer_cfg.rollback_on_spike=false to train through the spike",
        on_every_rank=True,
    )


def _record(rollbacks: list[Rollback], job: Job) -> None:
    with job.mesh.sync_errors(), job.folder.writing():
        if job.mesh.rank == 0:
            write_record(job.folder.path / ROLLBACKS_FILE, Rollbacks(rollbacks=rollbacks))
