"""Runs `megatron-pp average`, which picks the checkpoints to average and writes the mean of their weights."""

import argparse
import logging
from pathlib import Path

from megatron_pp.checkpoint.averaging import average
from megatron_pp.checkpoint.manifest import MANIFEST_FILE
from megatron_pp.checkpoint.search import find_checkpoint
from megatron_pp.checkpoint.step_folders import Checkpoint, quarantine_reason, real_name, step_of
from megatron_pp.checkpoint.streamed_save import free_output
from megatron_pp.distributed.mesh import Mesh
from megatron_pp.errors import ConfigError
from megatron_pp.launch.recipes import load_plug_ins

logger = logging.getLogger(__name__)


def run(args: argparse.Namespace) -> None:
    if len(args.checkpoints) < 2:
        raise ConfigError(
            f"{args.checkpoints[0]} stands for one checkpoint, and an average needs two or more",
            advice="name each, as in RUN_DIR/checkpoints/step_*",
        )
    output = free_output(args.output)
    load_plug_ins(args.plugins)
    checkpoints = _find_each_once(args.checkpoints)
    if not args.include_step_0:
        checkpoints = _without_untrained(checkpoints)
    if len(checkpoints) < 2:
        raise ConfigError(
            f"an average needs two or more checkpoints, and of those named it can take {len(checkpoints)}",
            advice="name more, which a run keeps with checkpoint_cfg.keep_every, or take a step_0 with "
            "--include-step-0",
        )
    for checkpoint in checkpoints:
        logger.info("taking %s", checkpoint.folder)
    average(checkpoints, output)
    logger.info("averaged %d checkpoints into %s", len(checkpoints), args.output)


def _was_pruned(path: Path) -> bool:
    """Returns whether `path` is a step's folder that pruning left behind because a user had put files into it."""
    is_a_step = step_of(path.name) is not None and path.is_dir()
    return is_a_step and not (path / MANIFEST_FILE).exists() and not any(path.glob("*.distcp"))


def _find_each_once(paths: list[Path]) -> list[Checkpoint]:
    """Returns the checkpoints at `paths`, and raises ConfigError if one is named twice.

    The shell pattern `step_*` also matches quarantined and pruned folders, so those are skipped.
    """
    found: dict[Path, Checkpoint] = {}
    for path in paths:
        if reason := quarantine_reason(real_name(path)):
            logger.info("leaving out %s, which %s", path, reason)
            continue
        if _was_pruned(path):
            logger.info("leaving out %s, whose checkpoint was pruned", path)
            continue
        checkpoint = find_checkpoint(path, Mesh.alone())
        if found.setdefault(checkpoint.folder.resolve(), checkpoint) is not checkpoint:
            raise ConfigError(f"{checkpoint.folder} is named twice, so it would count double", advice="name it once")
    return list(found.values())


def _without_untrained(checkpoints: list[Checkpoint]) -> list[Checkpoint]:
    """Drops the checkpoints of step 0, which the shell pattern `step_*` matches along with a run's later steps.

    Raises ConfigError for a step 0 that comes without a later step of its run, since the user may have meant it.
    """
    trained = [checkpoint for checkpoint in checkpoints if not _is_untrained(checkpoint)]
    trained_runs = {checkpoint.folder.resolve().parent for checkpoint in trained}
    untrained_folders = [checkpoint.folder for checkpoint in checkpoints if _is_untrained(checkpoint)]
    for folder in untrained_folders:
        if folder.resolve().parent not in trained_runs:
            raise ConfigError(
                f"{folder} holds the weights that its run started from",
                advice="drop it, or take it with --include-step-0",
            )
        logger.info("leaving out %s, which holds the weights that its run started from", folder)
    return trained


def _is_untrained(checkpoint: Checkpoint) -> bool:
    """Returns whether the trainer saved `checkpoint` before its first optimizer step.

    An import without Adam's moments also counts no updates, but it has no training state (`position`).
    """
    return "position" in checkpoint.manifest.extra and not checkpoint.manifest.updates
