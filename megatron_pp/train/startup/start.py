"""Where a job starts: at its run's newest checkpoint or its mirror's, at a parent's, from `init_from`, or anew."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from megatron_pp.checkpoint.step_folders import Checkpoint
from megatron_pp.config.schema.origins import fill
from megatron_pp.distributed.mesh import Mesh
from megatron_pp.errors import CheckpointError
from megatron_pp.experiment.batch_schedule import BatchSchedule
from megatron_pp.experiment.experiment import Experiment
from megatron_pp.train.startup.past_edits import require_same_past
from megatron_pp.train.startup.starting_points import Kind, StartingPoints
from megatron_pp.train.state.branching import require_own_run, require_parent
from megatron_pp.train.state.identity import saved_identity
from megatron_pp.train.state.recorded_settings import keep_recorded
from megatron_pp.train.state.resume import (
    TrainingState,
    changed_settings,
    past_of,
    require_continues,
    saved_experiment,
    saved_training_state,
)
from megatron_pp.train.state.retention import protect_what_was_kept

logger = logging.getLogger(__name__)


class Start(NamedTuple):
    kind: Kind
    checkpoint: Checkpoint | None
    """Has the weights: the run's own, that of `branch_from`, or for a new run that of `init_from`."""
    position: TrainingState
    batch_schedule: BatchSchedule

    @property
    def continued(self) -> Checkpoint | None:
        """The checkpoint, if the job also takes its optimizer, step and data position."""
        return None if self.kind == "new" else self.checkpoint


def find_start(exp: Experiment, points: StartingPoints, mesh: Mesh) -> Start:
    """An unset `model_cfg.vocab_size` becomes the checkpoint's, and `train_tokens` sets `train_iters`."""
    kind, checkpoint = points.find(mesh)
    if checkpoint:
        fill(
            exp.model_cfg, "weights", vocab_size=exp.model_cfg.vocab_size or checkpoint.manifest.model_cfg["vocab_size"]
        )
    with mesh.sync_errors():
        start = start_at(kind, checkpoint, exp)
        if start.continued and (identity := saved_identity(start.continued)):  # it may have come from a store
            keep_recorded(exp, start.continued.manifest.extra["experiment"], identity)
        if start.continued:
            require_continues(start.continued, exp)
        check_start(start, exp, mesh.world_size)
        exp.trainer_cfg.train_iters = start.batch_schedule.end
        if start.continued:
            action = "resuming" if kind == "resume" else "branching"
            logger.info("%s from %s, after step %d", action, start.continued.folder, start.position.step)
            for change in changed_settings(start.continued, exp):
                logger.info("changed: %s %s -> %s", *change)
            if kind == "resume" and mesh.rank == 0:  # which alone prunes, and writes the position
                protect_what_was_kept(start.position, start.continued, exp, points.own_steps)
    return start


def trust_the_start(start: Start) -> None:
    """A run whose cards have not been checked so far has nothing better to fall back on than where it starts."""
    saved = start.continued and saved_experiment(start.continued)
    if start.kind == "branch" or not (saved and saved.trainer_cfg.replay_interval):
        start.position.checked_step = start.position.step


def peek_start(exp: Experiment, run: Path | None) -> Start:
    """Returns where a job would start, by a peek that changes and checks nothing. `run` is its folder, if any."""
    found = StartingPoints(exp, run, "look").peek()
    return start_at(found.kind, found.checkpoint, exp)


def new_start(exp: Experiment, parent: Checkpoint | None = None) -> Start:
    return Start("new", parent, TrainingState(), exp.batch_schedule())


def check_start(start: Start, exp: Experiment, world_size: int) -> None:
    """Refuses settings that contradict each other, the layout, or what has already run."""
    start.batch_schedule.validate()
    exp.validate_shapes(world_size, start.batch_schedule)
    if (checkpoint := start.continued) is None:
        return
    saved = saved_experiment(checkpoint)
    if start.kind == "branch":
        require_parent(checkpoint, saved, exp, start.batch_schedule)
    elif saved:
        require_own_run(saved, exp)
    if saved:
        require_same_past(exp, saved, start.batch_schedule, is_branch=start.kind == "branch")


def start_at(kind: Kind, checkpoint: Checkpoint | None, exp: Experiment) -> Start:
    if kind == "new" or checkpoint is None:
        return new_start(exp, checkpoint)
    position = saved_training_state(checkpoint)
    if position is None or (kind == "resume" and "imported" in checkpoint.manifest.extra):
        raise CheckpointError(
            f"{checkpoint.folder} was not saved by the trainer, so it has no data position",
            advice="start from it with checkpoint_cfg.init_from, in another trainer_cfg.output_dir",
        )
    if kind == "branch":
        position = replace(position, spared_up_to={}, milestones=[])
        # An import has no seed of ours, and the run's decides dropout.
        checkpoint = checkpoint._replace(manifest=replace(checkpoint.manifest, seed=exp.trainer_cfg.seed))
    return Start(kind, checkpoint, position, exp.batch_schedule(past_of(checkpoint, position)))
