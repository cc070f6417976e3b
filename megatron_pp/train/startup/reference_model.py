"""A frozen copy of the model that a run started from, for losses such as DPO.

It is saved beside the checkpoints, because `pretrained` or `init_from` may have changed or gone before a resume.
A branch takes over its parent's.
"""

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
from megatron_pp.train.startup.run_model import ModelMaker
from megatron_pp.train.startup.starting_points import StartingPoints
from megatron_pp.train.state.identity import BRANCH_KEY, INIT_KEY, WEIGHTS_KEYS, Asked, Input, saved_identity
from megatron_pp.train.state.job import Job

logger = logging.getLogger(__name__)


def frozen_reference(maker: ModelMaker) -> PackedModel:
    """Every rank calls it."""
    exp, start, mesh = maker.exp, maker.start, maker.job.mesh
    folder = maker.job.folder.checkpoints / REFERENCE_FOLDER
    is_resumed = start.kind == "resume"
    if is_resumed and mesh.broadcast_object(folder.exists()):
        return _saved_reference(maker, folder)
    if is_resumed:
        with mesh.sync_errors():
            if mesh.rank == 0:
                _require_same_start(maker, folder)
    parent = start.checkpoint
    if is_resumed:
        parent = StartingPoints(exp, maker.job.folder.path, "start").parent_checkpoint(mesh)
    model = _new_reference(maker, parent)
    if is_resumed and mesh.rank == 0:
        logger.warning("%s does not exist, so the reference was made again as at the run's start", folder)
    with mesh.sync_errors(), maker.job.folder.writing():
        if mesh.rank == 0 and folder.exists():  # an earlier job left it, and ended before its first checkpoint
            remove_saved(folder)
    model.save_checkpoint(folder)
    return model


def _new_reference(maker: ModelMaker, parent: Checkpoint | None) -> PackedModel:
    """Returns the parent's reference for a branch whose parent has one, and else the run's starting weights."""
    exp = maker.exp
    if parent and exp.checkpoint_cfg.branch_from is not None:
        inherited = parent.folder.resolve().with_name(REFERENCE_FOLDER)
        if maker.job.mesh.broadcast_object(inherited.exists()):
            return _saved_reference(maker, inherited)
        if _had_a_reference(parent, exp):
            raise CheckpointError(
                f"a branch takes its parent's frozen reference, and {inherited} does not exist",
                advice=f"restore that folder, or start from the parent with {INIT_KEY}, which makes its present "
                "weights the reference",
                on_every_rank=True,
            )
    lora = exp.model_cfg.lora
    has_trained_adapter = bool((lora and lora.adapter) or (parent and parent.manifest.base))
    return maker.starting(_model_cfg(exp, has_trained_adapter), None, parent)


def keeps_a_reference(job: Job) -> bool:
    return (job.folder.checkpoints / REFERENCE_FOLDER).exists()


def _require_same_start(maker: ModelMaker, folder: Path) -> None:
    """A missing reference can be made again only from the weights that the run began with."""
    identity = maker.start.checkpoint and saved_identity(maker.start.checkpoint)
    recorded = identity.inputs if identity else {}
    asked = Asked(maker.exp)
    is_branch = BRANCH_KEY in recorded  # then all of its weights came from there
    for key in [BRANCH_KEY] if is_branch else [key for key in WEIGHTS_KEYS if key in recorded]:
        if key not in asked.names or _may_have_changed(recorded[key], asked.input(key), is_branch):
            copies = "its parent or a mirror" if is_branch else "a mirror"
            raise CheckpointError(
                f"the frozen reference {folder} does not exist, and {key} no longer gives the weights that the run "
                f"began with, from {recorded[key].name}",
                advice=f"restore that folder, of which {copies} may have a copy, or start a new run from this one with "
                f"{INIT_KEY}, which makes its present weights the reference",
            )


def _may_have_changed(then: Input, now: Input, is_branch: bool) -> bool:
    """A name on the hub has no known content, and is trusted. A branch's parent is not, since it usually trains on."""
    return then.content != now.content if then.content else is_branch


def _had_a_reference(parent: Checkpoint, exp: Experiment) -> bool:
    """Returns whether the parent's run kept a frozen reference."""
    if (identity := saved_identity(parent)) is None:
        return False
    if identity.has_reference is not None:
        return identity.has_reference
    loss = exp.trainer_cfg.loss
    return kept_a_reference(parent.manifest.extra, loss.tag if loss else None)


def _saved_reference(maker: ModelMaker, folder: Path) -> PackedModel:
    try:
        checkpoint = verified(folder, maker.job.mesh)
    except DamagedCheckpointError as error:
        raise DamagedCheckpointError(
            f"the frozen reference is damaged ({error})",
            advice=f"restore {folder}, or delete it to make it again from what the run started from",
            on_every_rank=True,
        ) from error
    model = maker.new(_model_cfg(maker.exp, checkpoint.manifest.base is not None), None, init_weights=False)
    model.load_checkpoint(checkpoint, weights_only=True)
    return model


def _model_cfg(exp: Experiment, has_trained_adapter: bool) -> MegatronPPModelConfig:
    """A new adapter adds nothing to the outputs, so the reference does without it."""
    return exp.model_cfg if has_trained_adapter else replace(exp.model_cfg, lora=None)
