"""Describes the training step that a layout is planned for, since stages are partitioned before any batch is seen."""

import math
from dataclasses import replace
from typing import NamedTuple

from megatron_pp.config.model import MegatronPPModelConfig
from megatron_pp.config.parallel import ParallelConfig
from megatron_pp.device.accelerator import gpu_gigabytes
from megatron_pp.distributed.mesh import Mesh
from megatron_pp.experiment.batch_schedule import BatchSchedule
from megatron_pp.experiment.experiment import Experiment
from megatron_pp.parallel.cost_model.headroom import GB, Headroom


class Workload(NamedTuple):
    """The shape of one rank's step, and the memory that it may use."""

    seq_len: int
    micro_batches: int
    micro_batch_size: int = 1
    data_ranks: int = 1
    usable_memory: float | None = None
    """The bytes of tensors that a GPU can hold, or None if the ranks have no GPUs."""
    planned_lengths: tuple[int, ...] = ()
    """These are all sequence lengths of the run. Each is compiled for once, and none is padded to another."""


def workload_of(exp: Experiment, dp: int, usable_memory: float | None = None) -> Workload:
    """Returns the workload of the experiment's heaviest step on `dp` data-parallel ranks."""
    size = exp.trainer_cfg.micro_batch_size
    heaviest = exp.heaviest_batching()
    lengths = tuple(sorted({phase.seq_len for phase in exp.data_cfg.by_phase()}))
    count = max(1, heaviest.size // (dp * size))
    parallel = exp.model_cfg.parallel
    if parallel.auto:  # count for the rank with the largest share, padded for the schedule
        count = parallel.runnable_micro_batches(-(-heaviest.size // (dp * size)))
    return Workload(heaviest.seq_len, count, size, dp, usable_memory, lengths)


def workload_on(
    exp: Experiment, mesh: Mesh, batch_schedule: BatchSchedule | None = None, most_memory: float = math.inf
) -> Workload:
    """Returns the workload in this job, with the memory of its smallest GPU, up to `most_memory` bytes of tensors.

    All ranks must call it. `batch_schedule` knows the steps that have already run.
    """
    usable = _usable_memory(exp.model_cfg.parallel, mesh)
    usable = usable and min(usable, most_memory)
    if not (usable or exp.model_cfg.parallel.memory_limit_gb):
        # Where memory has no bound, a job that stops early is planned as the whole run is, so that it rounds alike.
        exp = replace(exp, trainer_cfg=replace(exp.trainer_cfg, exit_at_iter=None))
    elif batch_schedule:
        exp = exp.with_changes_at_the_steps_of(batch_schedule)
    return workload_of(exp, mesh.dp, usable)


def guessed_workload(cfg: MegatronPPModelConfig, mesh: Mesh | None = None) -> Workload:
    """Returns a workload for when the batch is not known. All ranks must call it.

    Under `zero=3`, the weights that stay gathered leave half of the GPU's memory to that batch.
    """
    guess = Workload(cfg.hidden_size, 4 * cfg.parallel.pp)
    if mesh is None or cfg.parallel.zero < 3 or (usable := _usable_memory(cfg.parallel, mesh)) is None:
        return guess
    return guess._replace(data_ranks=mesh.dp, usable_memory=usable / 2)


def _usable_memory(parallel: ParallelConfig, mesh: Mesh) -> float | None:
    """Returns the bytes of tensors that fit on the job's smallest GPU, or None without GPUs."""
    own = gpu_gigabytes(mesh.device)
    if own is None:
        return None
    smallest = -mesh.all_reduce_max(-own)[0]
    return Headroom.on_a_gpu(parallel, mesh.world_size).usable(smallest * GB)
