"""Decides whether a job resumes its run, branches from another, or starts a new one, and checks that it can.

starting_points.py finds the checkpoint. This module reads the training state from it, and validates the settings.
"""

import logging
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from megatron_pp.checkpoint.step_folders import Checkpoint
from megatron_pp.config.schema.keys import is_section, section_type, walk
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
    """The point from which a job trains."""

    kind: Kind
    checkpoint: Checkpoint | None
    """The source of the weights: the run's own checkpoint, that of `branch_from`, or for a new run that of `init_from`.
    """
    training_state: TrainingState
    batch_schedule: BatchSchedule

    @property
    def continued(self) -> Checkpoint | None:
        """The checkpoint, if the job also takes its optimizer state, step and data-loader state, or else None."""
        return None if self.kind == "new" else self.checkpoint

    @property
    def step(self) -> int:
        """The number of steps that the run has done."""
        return self.training_state.step


def find_start(exp: Experiment, points: StartingPoints, mesh: Mesh) -> Start:
    """Finds and verifies the checkpoint that the job starts from, and checks the settings against it.

    Every rank calls it. It also updates `exp`: an unset `model_cfg.vocab_size` becomes the checkpoint's, and
    `train_tokens` sets `train_iters`.
    """
    kind, checkpoint = points.find(mesh)
    if checkpoint:
        vocab_size = exp.model_cfg.vocab_size or checkpoint.manifest.model_cfg["vocab_size"]
        fill(exp.model_cfg, "weights", vocab_size=vocab_size)
    with mesh.sync_errors():
        start = start_at(kind, checkpoint, exp)
        # This was done when the experiment was resolved, but the checkpoint may only now have come from a store.
        if start.continued and (identity := saved_identity(start.continued)):
            keep_recorded(exp, start.continued.manifest.extra["experiment"], identity)
        if start.continued:
            require_continues(start.continued, exp)
        check_start(start, exp, mesh.world_size)
        exp.trainer_cfg.train_iters = start.batch_schedule.end
        if start.continued:
            action = "resuming" if kind == "resume" else "branching"
            logger.info("%s from %s, after step %d", action, start.continued.folder, start.step)
            changes = list(changed_settings(start.continued, exp))
            for change in _with_sections_as_switches(changes, saved_experiment(start.continued), exp):
                logger.info("changed: %s %s -> %s", *change)
            if kind == "resume" and mesh.rank == 0:  # only rank 0 prunes, and writes the training state
                protect_what_was_kept(start.training_state, changes, points.own_steps)
    return start


def _with_sections_as_switches(
    changes: list[tuple[str, Any, Any]], saved: Experiment | None, exp: Experiment
) -> Iterator[tuple[str, Any, Any]]:
    """Yields the changes for the log. A section that was turned on or off is one change, in place of all its keys."""
    before = _section_states(saved or exp)
    now = _section_states(exp)
    switched = [name for name, state in now.items() if before.get(name, state) != state]
    for name in switched:
        yield name, before[name], now[name]
    for key, old, new in changes:
        if not any(f"{key}.".startswith(f"{name}.") for name in switched):
            yield key, old, new


def _section_states(exp: Experiment) -> dict[str, str]:
    """Returns "on" or "off" for each section of the config, by its key."""
    return {key.name: "on" if is_section(key.value) else "off" for key in walk(exp) if section_type(key.annotation)}


def mark_start_as_sdc_checked(start: Start) -> None:
    """Marks the starting step as free of silent data corruption (SDC), for a branch or a run without SDC checks so far.

    Such a run has nothing better to fall back on than where it starts.
    """
    saved = start.continued and saved_experiment(start.continued)
    if start.kind == "branch" or not (saved and saved.trainer_cfg.replay_interval):
        start.training_state.checked_step = start.step


def peek_start(exp: Experiment, run: Path | None) -> Start:
    """Returns where a job would start, without changing or verifying anything. `run` is the run's folder, if any."""
    found = StartingPoints(exp, run, "look").peek()
    return start_at(found.kind, found.checkpoint, exp)


def new_start(exp: Experiment, parent: Checkpoint | None = None) -> Start:
    """Returns the start of a new run, at step 0, with the weights of `parent` if that is given."""
    return Start("new", parent, TrainingState(), exp.batch_schedule())


def check_start(start: Start, exp: Experiment, world_size: int) -> None:
    """Raises if the settings contradict each other, the layout, or the steps that have already run."""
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
    """Returns the start of the given `kind` from a checkpoint that has already been found."""
    if kind == "new" or checkpoint is None:
        return new_start(exp, checkpoint)
    state = saved_training_state(checkpoint)
    if state is None or (kind == "resume" and "imported" in checkpoint.manifest.extra):
        raise CheckpointError(
            f"{checkpoint.folder} was not saved by the trainer, so it has no data-loader state",
            advice="start from it with checkpoint_cfg.init_from, in another trainer_cfg.output_dir",
        )
    if kind == "branch":
        state = replace(state, spared_up_to={}, milestones=[])
        # An imported checkpoint has no seed from this trainer, so the run's own seed decides the dropout masks.
        checkpoint = checkpoint._replace(manifest=replace(checkpoint.manifest, seed=exp.trainer_cfg.seed))
    return Start(kind, checkpoint, state, exp.batch_schedule(past_of(checkpoint, state)))
