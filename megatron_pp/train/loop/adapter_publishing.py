"""Publishes a LoRA run's adapter: in adapters/ with each checkpoint, and in broadcasts/ for an inference server."""

import functools
import os
from pathlib import Path

from megatron_pp.checkpoint.removal import prune
from megatron_pp.checkpoint.step_folders import ADAPTERS_FOLDER, BROADCASTS_FOLDER, step_folder
from megatron_pp.experiment.experiment import Experiment
from megatron_pp.packed_model import PackedModel
from megatron_pp.train.state.resume import KEEP_BROADCASTS, KEEP_CHECKPOINTS, TrainingState
from megatron_pp.train.state.retention import expired_adapters


def publish_adapters(
    exp: Experiment, model: PackedModel, run_folder: Path, state: TrainingState, saves_checkpoint: bool
) -> None:
    """Writes the adapters that are due after a step, and prunes the old ones.

    It is called before that step's checkpoint is saved, so a run that resumes from the checkpoint finds them there.
    """
    lora = exp.model_cfg.lora
    if lora is None:
        return
    step, mesh = state.step, model.mesh

    def publish(folder_name: str, keep: int | None, keep_key: str) -> None:
        folder = step_folder(run_folder / folder_name, step)
        # The folder exists already if this step's save is being retried.
        if any(mesh.all_reduce_max(mesh.rank == 0 and os.path.exists(folder))):
            return
        model.save_adapter(folder)
        if mesh.rank == 0:
            prune(folder.parent, functools.partial(expired_adapters, state=state, keep=keep, keep_key=keep_key))

    interval = lora.broadcast_interval
    if interval is None:
        is_broadcast_due = saves_checkpoint
    else:
        is_broadcast_due = interval > 0 and (step % interval == 0 or step == exp.trainer_cfg.last_step)
    if saves_checkpoint:
        publish(ADAPTERS_FOLDER, exp.checkpoint_cfg.keep, KEEP_CHECKPOINTS)
    if is_broadcast_due:
        publish(BROADCASTS_FOLDER, lora.keep_broadcasts, KEEP_BROADCASTS)
