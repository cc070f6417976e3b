"""Loads a checkpoint into a model for scoring, in the layout of this job."""

from collections.abc import Collection
from dataclasses import replace

from megatron_pp.checkpoint.step_folders import REFERENCE_FOLDER, Checkpoint, verified
from megatron_pp.distributed.mesh import Mesh
from megatron_pp.errors import CheckpointError
from megatron_pp.experiment.experiment import Experiment
from megatron_pp.packed_model import PackedModel
from megatron_pp.parallel.cost_model.workload import workload_on
from megatron_pp.storage.files import user_cache_dir

MICRO_BATCHES_A_STAGE = 8
"""A pass has this many micro-batches for each pipeline rank, which keeps the pipeline full for most of it."""


def frozen_model(exp: Experiment, checkpoint: Checkpoint, lengths: Collection[int], mesh: Mesh) -> PackedModel:
    """Returns the checkpoint's model without an optimizer. Every rank calls it.

    The model compiles once for each of the sequence `lengths` that it meets.
    """
    cfg = exp.model_cfg if checkpoint.manifest.base else replace(exp.model_cfg, lora=None)
    workload = workload_on(exp, mesh)._replace(
        seq_len=splitting_evenly(exp.data_cfg.seq_len, mesh),
        micro_batches=MICRO_BATCHES_A_STAGE * mesh.pp,
        planned_lengths=tuple(sorted({*lengths, *(splitting_evenly(length, mesh) for length in lengths)})),
    )
    # The record of autotuning goes to the user's cache, since nothing may be written into the run.
    folder = user_cache_dir()
    recipe = checkpoint.manifest.fp8_recipe()
    model = PackedModel(
        cfg, init_weights=False, mesh=mesh, workload=workload, run_folder=folder, kept_fp8_recipe=recipe
    )
    model.load_checkpoint(checkpoint, weights_only=True)
    return model


def saved_reference(checkpoint: Checkpoint, mesh: Mesh) -> Checkpoint:
    """Returns the checkpoint of the run's reference model, which a loss such as DPO compares with."""
    folder = checkpoint.folder.resolve().with_name(REFERENCE_FOLDER)
    with mesh.sync_errors():
        if not folder.exists():
            raise CheckpointError(
                f"trainer_cfg.loss needs the run's frozen reference, and {folder} does not exist",
                advice="copy it there from the run's checkpoints, or score cross-entropy with trainer_cfg.loss=None",
            )
    return verified(folder, mesh)


def splitting_evenly(length: int, mesh: Mesh) -> int:
    """Returns `length` rounded up, so that it divides evenly among the tensor- and context-parallel ranks."""
    return length + -length % mesh.sequence.size
