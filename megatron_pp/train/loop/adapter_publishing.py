"""A LoRA run's adapters/ and broadcasts/ folders."""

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
    exp: Experiment, model: PackedModel, run_folder: Path, position: TrainingState, saves_checkpoint: bool
) -> None:
    """Writes what is due after a step. It comes before that step's checkpoint, so a resume finds it there."""
    lora, step, mesh = exp.model_cfg.lora, position.step, model.mesh
    if lora is None:
        return
    interval = lora.broadcast_interval
    broadcasts = saves_checkpoint
    if interval is not None:
        broadcasts = interval > 0 and (step % interval == 0 or step == exp.trainer_cfg.last_step)
    due = {
        ADAPTERS_FOLDER: (saves_checkpoint, exp.checkpoint_cfg.keep, KEEP_CHECKPOINTS),
        BROADCASTS_FOLDER: (broadcasts, lora.keep_broadcasts, KEEP_BROADCASTS),
    }
    for name, (is_due, keep, keep_key) in due.items():
        folder = step_folder(run_folder / name, step)
        # It is there already if this step's save is being tried again.
        if is_due and not any(mesh.all_reduce_max(mesh.rank == 0 and os.path.exists(folder))):
            model.save_adapter(folder)
            if mesh.rank == 0:
                prune(
                    folder.parent, functools.partial(expired_adapters, position=position, keep=keep, keep_key=keep_key)
                )
