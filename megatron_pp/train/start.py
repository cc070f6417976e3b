"""Where a job starts: at its run's newest checkpoint, at a parent's, from the weights of `init_from`, or anew."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Literal, NamedTuple

from megatron_pp.checkpoint.history import Checkpoint, find_checkpoint, newest_checkpoint, peek_checkpoint
from megatron_pp.distributed.mesh import Mesh
from megatron_pp.errors import CheckpointError
from megatron_pp.experiment.experiment import Experiment
from megatron_pp.experiment.timetable import Timetable
from megatron_pp.train.branching import require_own_run, require_parent
from megatron_pp.train.job import Job
from megatron_pp.train.past_edits import require_same_past
from megatron_pp.train.resume import (
    Position,
    changed_settings,
    past_of,
    require_continues,
    saved_experiment,
    saved_position,
    spare_what_was_kept,
)

logger = logging.getLogger(__name__)

Kind = Literal["new", "resume", "branch"]


class Start(NamedTuple):
    kind: Kind
    checkpoint: Checkpoint | None
    """Has the weights: the run's own, that of `branch_from`, or for a new run that of `init_from`."""
    position: Position
    timetable: Timetable

    @property
    def continued(self) -> Checkpoint | None:
        """The checkpoint, if the job also takes its optimizer, step and data position."""
        return None if self.kind == "new" else self.checkpoint


def find_start(exp: Experiment, job: Job) -> Start:
    """An unset `model_cfg.vocab_size` becomes the checkpoint's, and `train_tokens` sets `train_iters`."""
    mesh, branch_from = job.mesh, exp.checkpoint_cfg.branch_from
    checkpoint = newest_checkpoint(job.folder.checkpoints, mesh, with_base=False)
    kind: Kind = "resume" if checkpoint else "branch" if branch_from else "new"
    if checkpoint is None:
        checkpoint = find_checkpoint(Path(branch_from), mesh) if branch_from else parent_checkpoint(exp, mesh)
    if checkpoint:
        exp.model_cfg.vocab_size = exp.model_cfg.vocab_size or checkpoint.manifest.model_cfg["vocab_size"]
    with mesh.failing_together():
        start = _start_at(kind, checkpoint, exp)
        if start.continued:
            require_continues(start.continued, exp)
        check_start(start, exp, mesh.world_size)
        exp.trainer_cfg.train_iters = start.timetable.end
        if start.continued:
            action = "resuming" if kind == "resume" else "branching"
            logger.info("%s from %s, after step %d", action, start.continued.folder, start.position.step)
            for change in changed_settings(start.continued, exp):
                logger.info("changed: %s %s -> %s", *change)
            if kind == "resume" and mesh.rank == 0:  # which alone prunes, and writes the position
                spare_what_was_kept(start.position, start.continued, exp)
    return start


def peek_start(exp: Experiment, run: Path | None) -> Start:
    """Where a job on the folder `run` would start, by a quick look that changes and checks nothing."""
    cfg = exp.checkpoint_cfg
    if own := run and peek_checkpoint(run):
        return _start_at("resume", own, exp)
    parent = peek_checkpoint(Path(named)) if (named := cfg.branch_from or cfg.init_from) else None
    return _start_at("branch" if parent and cfg.branch_from else "new", parent, exp)


def check_start(start: Start, exp: Experiment, world_size: int) -> None:
    """Refuses settings that contradict each other, the layout, or what has already run."""
    start.timetable.validate()
    exp.validate_shapes(world_size, start.timetable)
    if (checkpoint := start.continued) is None:
        return
    saved = saved_experiment(checkpoint)
    if start.kind == "branch":
        require_parent(checkpoint, saved, exp, start.timetable)
    elif saved:
        require_own_run(saved, exp)
    if saved:
        require_same_past(exp, saved, start.timetable, is_branch=start.kind == "branch")


def _start_at(kind: Kind, checkpoint: Checkpoint | None, exp: Experiment) -> Start:
    if kind == "new" or checkpoint is None:
        return Start(kind, checkpoint, Position(), exp.timetable())
    position = saved_position(checkpoint)
    if position is None or (kind == "resume" and "imported" in checkpoint.manifest.extra):
        raise CheckpointError(
            f"{checkpoint.folder} was not saved by the trainer, so it has no data position; "
            "start from it with checkpoint_cfg.init_from, in another trainer_cfg.output_dir"
        )
    if kind == "branch":
        position = replace(position, spared_up_to={}, milestones=[])
        # An import has no seed of ours, and the run's decides dropout.
        checkpoint = checkpoint._replace(manifest=replace(checkpoint.manifest, seed=exp.trainer_cfg.seed))
    return Start(kind, checkpoint, position, exp.timetable(past_of(checkpoint, position)))


def parent_checkpoint(exp: Experiment, mesh: Mesh) -> Checkpoint | None:
    """The one that `checkpoint_cfg.init_from` names."""
    if exp.checkpoint_cfg.init_from is None:
        return None
    parent = find_checkpoint(Path(exp.checkpoint_cfg.init_from), mesh)
    logger.info("starting from the weights of %s", parent.folder)
    return parent
