"""Takes a run back to a checkpoint before a loss spike, and keeps the record that later jobs repeat."""

import logging
import statistics
from dataclasses import replace

import msgspec

from megatron_pp.checkpoint.history import Checkpoint, saved_steps, step_folder, tidy, verified
from megatron_pp.errors import CheckpointError, DamagedCheckpointError
from megatron_pp.experiment.experiment import Experiment
from megatron_pp.train.job import Job
from megatron_pp.train.records import read_record, write_record
from megatron_pp.train.resume import Position, Rollback, SpikeWatch, changed_settings, past_of, saved_position
from megatron_pp.train.start import Start

logger = logging.getLogger(__name__)

ROLLBACKS_FILE = "rollbacks.json"

_KEYS_THAT_MOVE_THE_LOSS = (
    *(f"data_cfg.{key}" for key in ("paths", "weights", "seq_len", "source", "tokenizer", "val_fraction")),
    *(f"trainer_cfg.{key}" for key in ("loss", "global_batch_size", "rollback_on_spike")),
)


class Rollbacks(msgspec.Struct):
    version: int = 1
    rollbacks: list[Rollback] = []


def with_recorded_rollbacks(start: Start, exp: Experiment, job: Job) -> Start:
    """Adds those that were decided after the checkpoint was saved. Every rank calls it."""
    position, mesh, path = start.position, job.mesh, job.folder.path / ROLLBACKS_FILE
    if (checkpoint := start.continued) is not None and (
        start.kind == "branch"
        or any(key.startswith(_KEYS_THAT_MOVE_THE_LOSS) for key, *_ in changed_settings(checkpoint, exp))
    ):
        watch_anew(position)
    with mesh.failing_together():
        recorded = read_record(path, Rollbacks).rollbacks if mesh.rank == 0 else []
    recorded, known = mesh.from_first(recorded), position.spikes.rollbacks
    # A checkpoint from inside a spike knows of the spike, and comes to the decision again by itself.
    ahead = [it for it in recorded if it not in known and start.kind == "resume" and it.first_skipped > position.step]
    known += ahead
    if recorded != known:
        _record(known, job)
    for rollback in known:
        if rollback.last_skipped > position.step:
            logger.info("as decided earlier: %s", rollback)
    return start._replace(timetable=exp.timetable(past_of(checkpoint, position))) if checkpoint and ahead else start


def watch_anew(position: Position) -> None:
    """Other data has another loss, so that a jump here is no spike."""
    position.spikes = SpikeWatch(position.step, rollbacks=position.spikes.rollbacks)


def go_back(now: Position, skipped: range, exp: Experiment, job: Job) -> Start:
    """Removes what was saved in the spike, records the decision, and returns where to go on. Every rank calls it.

    A job that is killed between the two meets the spike again, and decides the same.
    """
    checkpoint = _newest_before(skipped.start, now.spikes.since_step, job)
    saved, watch = saved_position(checkpoint), now.spikes
    assert saved is not None
    rollback = Rollback(watch.high_steps[0], statistics.median(watch.usual_losses), saved.step, skipped[0], skipped[-1])
    position = replace(
        saved,
        spared_up_to=now.spared_up_to,
        milestones=[step for step in now.milestones if step <= saved.step],
        checked_step=min(now.checked_step, saved.step),
        spikes=replace(saved.spikes, rollbacks=[*watch.rollbacks, rollback]),
    )
    if saved.step == watch.since_step:
        watch_anew(position)
    with job.mesh.failing_together(), job.folder.writing():
        if job.mesh.rank == 0:
            tidy(job.folder.checkpoints, saved.step, keep_as=None)
    _record(position.spikes.rollbacks, job)
    job.folder.begin(exp, saved.step)
    if job.mesh.rank == 0:
        logger.warning("%s", rollback)
    timetable = exp.timetable(past_of(checkpoint, position))
    exp.validate_shapes(job.mesh.world_size, timetable)  # it may be back in a stage that ran under another layout
    return Start("resume", checkpoint, position, timetable)


def _newest_before(step: int, earliest: int, job: Job) -> Checkpoint:
    root, mesh = job.folder.checkpoints, job.mesh
    with mesh.failing_together(), job.folder.writing():
        steps = saved_steps(root) if mesh.rank == 0 else []
    for saved in mesh.from_first([saved for saved in reversed(steps) if earliest <= saved < step]):
        try:
            return verified(step_folder(root, saved), mesh, with_base=False)
        except DamagedCheckpointError as error:
            if mesh.rank == 0:
                logger.warning("step_%d is damaged, so the rollback goes further: %s", saved, error)
    raise CheckpointError(
        f"the loss spiked after step {step - 1}, and {root} has no whole checkpoint from step {earliest} to there; "
        "restore one, or set trainer_cfg.rollback_on_spike=false to train through the spike",
        on_every_rank=True,
    )


def _record(rollbacks: list[Rollback], job: Job) -> None:
    with job.mesh.failing_together(), job.folder.writing():
        if job.mesh.rank == 0:
            write_record(job.folder.path / ROLLBACKS_FILE, Rollbacks(rollbacks=rollbacks))
