"""Where a job starts: at its run's newest checkpoint or its mirror's, at a parent's, from `init_from`, or anew."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Literal, NamedTuple

from megatron_pp.checkpoint.history import (
    Checkpoint,
    find_checkpoint,
    newest_checkpoint,
    peek_checkpoint,
    step_of,
    verified,
)
from megatron_pp.config.origins import fill
from megatron_pp.distributed.mesh import Mesh
from megatron_pp.errors import CheckpointError, DamagedCheckpointError
from megatron_pp.experiment.experiment import Experiment
from megatron_pp.experiment.timetable import Timetable
from megatron_pp.train.branching import require_own_run, require_parent
from megatron_pp.train.first_rank import patiently_on_first
from megatron_pp.train.identity import BRANCH_KEY, INIT_KEY, peek_named, saved_identity
from megatron_pp.train.job import Job
from megatron_pp.train.mirror_record import MIRROR_KEY
from megatron_pp.train.mirroring import Mirror
from megatron_pp.train.past_edits import require_same_past
from megatron_pp.train.recorded_settings import keep_recorded
from megatron_pp.train.remote_parent import fetched_parent, peek_remote
from megatron_pp.train.restore import restore_from_mirror
from megatron_pp.train.resume import (
    Position,
    changed_settings,
    past_of,
    require_continues,
    saved_experiment,
    saved_position,
    spare_what_was_kept,
)
from megatron_pp.urls import is_url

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
    checkpoint = _own_checkpoint(exp, job)
    kind: Kind = "resume" if checkpoint else "branch" if branch_from else "new"
    if checkpoint is None:
        checkpoint = starting_checkpoint(exp, mesh)
    if checkpoint:
        fill(
            exp.model_cfg, "weights", vocab_size=exp.model_cfg.vocab_size or checkpoint.manifest.model_cfg["vocab_size"]
        )
    with mesh.failing_together():
        start = _start_at(kind, checkpoint, exp)
        if start.continued and (identity := saved_identity(start.continued)):  # it may have come from a store
            keep_recorded(exp, start.continued.manifest.extra["experiment"], identity)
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
    if exp.checkpoint_cfg.mirror and kind == "resume" and start.position.step >= exp.trainer_cfg.last_step:
        Mirror(exp, job).catch_up(start.position.step)
    return start


def trust_the_start(start: Start) -> None:
    """A run whose cards have not been checked so far has nothing better to fall back on than where it starts."""
    saved = start.continued and saved_experiment(start.continued)
    if start.kind == "branch" or not (saved and saved.trainer_cfg.replay_interval):
        start.position.checked_step = start.position.step


def _own_checkpoint(exp: Experiment, job: Job) -> Checkpoint | None:
    """The newest whole one of the run's folder and its mirror together."""
    own, all_damaged = None, None
    try:
        own = newest_checkpoint(job.folder.checkpoints, job.mesh, with_base=False)
    except DamagedCheckpointError as error:
        all_damaged = error
    if exp.checkpoint_cfg.mirror:
        step = step_of(own.folder.name) if own else None
        if restored := patiently_on_first(job.mesh, lambda: restore_from_mirror(exp, job.folder.path, step)):
            if all_damaged and job.mesh.rank == 0:
                logger.warning("%s; the mirror's %s is used", str(all_damaged).rpartition(";")[0], restored.name)
            return verified(restored, job.mesh, with_base=False)
    if all_damaged:
        raise all_damaged
    return own


def _named_checkpoint(named: str, key: str, exp: Experiment, mesh: Mesh) -> Checkpoint:
    return fetched_parent(named, key, exp, mesh) if is_url(named) else find_checkpoint(Path(named), mesh)


def peek_start(exp: Experiment, run: Path | None) -> Start:
    """Returns where a job would start, by a quick look that changes and checks nothing. `run` is its folder, if any."""
    cfg = exp.checkpoint_cfg
    if own := run and peek_checkpoint(run):
        return _start_at("resume", own, exp)
    if mirrored := cfg.mirror and peek_remote(cfg.mirror, MIRROR_KEY):
        return _start_at("resume", mirrored, exp)
    if cfg.branch_from:
        return _start_at("branch", peek_named(cfg.branch_from, BRANCH_KEY), exp)
    return new_start(exp, peek_named(cfg.init_from, INIT_KEY) if cfg.init_from else None)


def new_start(exp: Experiment, parent: Checkpoint | None = None) -> Start:
    return Start("new", parent, Position(), exp.timetable())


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
        return new_start(exp, checkpoint)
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


def starting_checkpoint(exp: Experiment, mesh: Mesh) -> Checkpoint | None:
    """Returns the checkpoint that `branch_from` names, or else that of `init_from`."""
    if exp.checkpoint_cfg.branch_from:
        return _named_checkpoint(exp.checkpoint_cfg.branch_from, BRANCH_KEY, exp, mesh)
    return parent_checkpoint(exp, mesh)


def parent_checkpoint(exp: Experiment, mesh: Mesh) -> Checkpoint | None:
    """Returns the checkpoint that `init_from` names."""
    if exp.checkpoint_cfg.init_from is None:
        return None
    parent = _named_checkpoint(exp.checkpoint_cfg.init_from, INIT_KEY, exp, mesh)
    logger.info("starting from the weights of %s", parent.folder)
    return parent
