"""The reference model for losses such as DPO, which is a frozen copy of the model that a run started from.

It is saved beside the checkpoints, because `pretrained` or `init_from` may have changed or gone before a resume. A
branch takes over its parent's reference model.
"""

import functools
import logging
from dataclasses import replace
from pathlib import Path

from megatron_pp.checkpoint.removal import remove_saved
from megatron_pp.checkpoint.step_folders import REFERENCE_FOLDER, Checkpoint, verified
from megatron_pp.config.model import MegatronPPModelConfig
from megatron_pp.errors import CheckpointError, DamagedCheckpointError
from megatron_pp.experiment.experiment import Experiment
from megatron_pp.migrations.checkpoint import kept_a_reference
from megatron_pp.packed_model import PackedModel
from megatron_pp.train.startup.run_model import ModelBuilder
from megatron_pp.train.startup.starting_points import StartingPoints
from megatron_pp.train.state.identity import (
    BRANCH_KEY,
    INIT_KEY,
    WEIGHTS_KEYS,
    Input,
    RequestedExperiment,
    saved_identity,
)
from megatron_pp.train.state.job import Job

logger = logging.getLogger(__name__)


def frozen_reference(builder: ModelBuilder) -> PackedModel:
    """Returns the run's reference model. It loads the saved one on a resume, or else builds and saves one.

    Every rank calls it.
    """
    start = builder.start
    mesh = builder.job.mesh
    folder = builder.job.folder.checkpoints / REFERENCE_FOLDER
    is_resumed = start.kind == "resume"
    if is_resumed and mesh.broadcast_object(folder.exists()):
        return _saved_reference(builder, folder)
    parent = start.checkpoint
    if is_resumed:
        mesh.run_on_rank_0(functools.partial(_require_same_start, builder, folder))
        parent = StartingPoints(builder.exp, builder.job.folder.path, "start").parent_checkpoint(mesh)
    model = _new_reference(builder, parent)
    if is_resumed and mesh.rank == 0:
        logger.warning("%s does not exist, so the reference was made again as at the run's start", folder)

    def remove_leftover() -> None:
        if folder.exists():  # an earlier job saved it, and ended before its first checkpoint
            remove_saved(folder)

    builder.job.folder.write_on_rank_0(remove_leftover)
    model.save_checkpoint(folder)
    return model


def _new_reference(builder: ModelBuilder, parent: Checkpoint | None) -> PackedModel:
    """Returns the parent's reference model for a branch whose parent has one, or else the run's initial model."""
    exp = builder.exp
    if parent and exp.checkpoint_cfg.branch_from is not None:
        inherited = parent.folder.resolve().with_name(REFERENCE_FOLDER)
        if builder.job.mesh.broadcast_object(inherited.exists()):
            return _saved_reference(builder, inherited)
        if _had_a_reference(parent, exp):
            raise CheckpointError(
                f"a branch takes its parent's frozen reference, and {inherited} does not exist",
                advice=f"restore that folder, or start from the parent with {INIT_KEY}, which makes its present "
                "weights the reference",
                on_every_rank=True,
            )
    lora = exp.model_cfg.lora
    has_trained_adapter = bool((lora and lora.adapter) or (parent and parent.manifest.base))
    return builder.initial_model(_model_cfg(exp, has_trained_adapter), None, parent)


def keeps_a_reference(job: Job) -> bool:
    """Returns whether the run's folder holds a reference model."""
    return (job.folder.checkpoints / REFERENCE_FOLDER).exists()


def _require_same_start(builder: ModelBuilder, folder: Path) -> None:
    """Raises CheckpointError unless the run's starting weights are unchanged, so that they can give the reference."""
    identity = builder.start.checkpoint and saved_identity(builder.start.checkpoint)
    recorded = identity.inputs if identity else {}
    requested = RequestedExperiment(builder.exp)
    is_branch = BRANCH_KEY in recorded  # then all of its weights came from there
    keys = [BRANCH_KEY] if is_branch else [key for key in WEIGHTS_KEYS if key in recorded]
    for key in keys:
        if key not in requested.names or _may_have_changed(recorded[key], requested.input(key), is_branch):
            other_places = "its parent or a mirror" if is_branch else "a mirror"
            raise CheckpointError(
                f"the frozen reference {folder} does not exist, and {key} no longer gives the weights that the run "
                f"began with, from {recorded[key].name}",
                advice=f"restore that folder, of which {other_places} may have a copy, or start a new run from this "
                f"one with {INIT_KEY}, which makes its present weights the reference",
            )


def _may_have_changed(then: Input, now: Input, is_branch: bool) -> bool:
    """Returns whether starting weights may differ from what they were when the run began.

    Weights without a digest are trusted, as for a name on the hub. A branch's parent is not, since it usually trains
    on.
    """
    return then.content != now.content if then.content else is_branch


def _had_a_reference(parent: Checkpoint, exp: Experiment) -> bool:
    """Returns whether the parent's run kept a frozen reference."""
    if (identity := saved_identity(parent)) is None:
        return False
    if identity.has_reference is not None:
        return identity.has_reference
    loss = exp.trainer_cfg.loss
    return kept_a_reference(parent.manifest.extra, loss.tag if loss else None)


def _saved_reference(builder: ModelBuilder, folder: Path) -> PackedModel:
    try:
        checkpoint = verified(folder, builder.job.mesh)
    except DamagedCheckpointError as error:
        raise DamagedCheckpointError(
            f"the frozen reference is damaged ({error})",
            advice=f"restore {folder}, or delete it to make it again from what the run started from",
            on_every_rank=True,
        ) from error
    model = builder.new(_model_cfg(builder.exp, checkpoint.manifest.base is not None), None, init_weights=False)
    model.load_checkpoint(checkpoint, weights_only=True)
    return model


def _model_cfg(exp: Experiment, has_trained_adapter: bool) -> MegatronPPModelConfig:
    """Returns the reference model's config. It leaves out a new LoRA adapter, which adds nothing to the outputs."""
    return exp.model_cfg if has_trained_adapter else replace(exp.model_cfg, lora=None)
