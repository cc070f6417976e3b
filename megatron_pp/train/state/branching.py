"""The checks on a branch, which is a new run that continues another run's checkpoint (`checkpoint_cfg.branch_from`).

A branch takes its parent's weights, optimizer state, step and data-loader state. It never writes to its parent.
"""

import os
from pathlib import Path

from megatron_pp.checkpoint.step_folders import CHECKPOINTS_FOLDER, Checkpoint
from megatron_pp.errors import CheckpointError, ConfigError
from megatron_pp.experiment.batch_schedule import BatchSchedule
from megatron_pp.experiment.experiment import Experiment
from megatron_pp.experiment.moved_run import config_file_of
from megatron_pp.parallel.zero.state_chunks import WEIGHTS
from megatron_pp.utils.urls import path_on_disk, without_credentials


def require_apart_from_parent(exp: Experiment) -> None:
    """Raises ConfigError if a branch's `output_dir` lies inside its parent's run.

    It must be called before anything is written to `output_dir`, even the lock.
    """
    named, output_dir = exp.checkpoint_cfg.branch_from, exp.trainer_cfg.output_dir
    if named is None or output_dir is None or (path := path_on_disk(named)) is None:
        return
    output = Path(output_dir).expanduser()
    ours = {output.resolve(), (output / CHECKPOINTS_FOLDER).resolve()}  # the second may be a link to another disk
    theirs = {_run_folder(spelling).resolve() for spelling in (Path(os.path.abspath(path)), path.resolve())}
    is_inside = any(folder.is_relative_to(parent) for folder in ours for parent in theirs)
    holds_the_parent = path.resolve().parent in ours or (path / CHECKPOINTS_FOLDER).resolve() in ours
    if is_inside or holds_the_parent:
        raise ConfigError(
            f"trainer_cfg.output_dir={output_dir} is in the run of checkpoint_cfg.branch_from={named}, which a branch "
            "never writes to",
            advice="set output_dir to a new folder outside it, or unset branch_from to resume what is there",
            on_every_rank=True,
        )


def _run_folder(path: Path) -> Path:
    """Returns the run folder that holds a checkpoint or a folder of checkpoints, or `path` itself if there is none.

    Only a config file marks a run here, since a checkpoint may have been copied into any folder's checkpoints/.
    """
    holders = (folder.parent for folder in (path, path.parent) if folder.name == CHECKPOINTS_FOLDER)
    return next((folder for folder in holders if config_file_of(folder).exists()), path)


def require_parent(
    parent: Checkpoint, saved: Experiment | None, exp: Experiment, batch_schedule: BatchSchedule
) -> None:
    """Raises unless a branch can continue from the checkpoint `parent`, whose experiment is `saved`."""
    cfg = exp.trainer_cfg
    done = batch_schedule.past.steps
    if parent.manifest.groups == [WEIGHTS]:
        raise CheckpointError(
            f"checkpoint_cfg.branch_from: {parent.folder} has no optimizer state to go on with",
            advice="start from its weights with checkpoint_cfg.init_from",
        )
    # The parent's own init_from is allowed, since a fine-tuning recipe keeps it in every branch.
    if without_credentials(exp.checkpoint_cfg.init_from) not in (None, saved and saved.checkpoint_cfg.init_from):
        raise ConfigError(
            "checkpoint_cfg.init_from and branch_from both give the starting weights", advice="drop one of the two"
        )
    if batch_schedule.end <= done:
        key = "train_tokens" if cfg.train_tokens else "train_iters"
        raise ConfigError(
            f"trainer_cfg.{key}={getattr(cfg, key)} leaves the branch nothing to train: it counts from the parent's "
            f"start, and {parent.folder} has had {done:,} steps and {batch_schedule.past.tokens:,} tokens",
            advice="raise it",
        )
    if cfg.exit_at_iter is not None and cfg.exit_at_iter <= done:
        raise ConfigError(
            f"trainer_cfg.exit_at_iter={cfg.exit_at_iter} leaves the branch nothing to train after step {done}",
            advice="raise it, or unset it",
        )


def require_own_run(saved: Experiment, exp: Experiment) -> None:
    """Raises ConfigError if a branch's folder holds another run, which the job would otherwise resume and train on."""
    requested = without_credentials(exp.checkpoint_cfg.branch_from)
    actual = without_credentials(saved.checkpoint_cfg.branch_from)
    if requested and (actual is None or Path(requested).expanduser().resolve() != Path(actual).expanduser().resolve()):
        origin = f"branched from {actual}" if actual else "is no branch"
        raise ConfigError(
            f"trainer_cfg.output_dir={exp.trainer_cfg.output_dir} holds a run that {origin}, "
            f"and checkpoint_cfg.branch_from is {requested}",
            advice="choose a new output_dir to branch, or unset branch_from to resume that run",
        )
