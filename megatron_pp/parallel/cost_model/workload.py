"""What a step will be like. Stages are cut before any batch is seen, and cut for this."""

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
    seq_len: int
    micro_batches: int
    micro_batch_size: int = 1
    data_ranks: int = 1
    usable_memory: float | None = None
    """The bytes of tensors that a card can hold, if the ranks have cards."""
    planned_lengths: tuple[int, ...] = ()
    """Every sequence length of the run. Each is compiled for once, and none is padded to another."""


def workload_of(exp: Experiment, dp: int, usable_memory: float | None = None) -> Workload:
    size, heaviest = exp.trainer_cfg.micro_batch_size, exp.heaviest_batching()
    lengths = tuple(sorted({phase.seq_len for phase in exp.data_cfg.by_phase()}))
    count, parallel = max(1, heaviest.size // (dp * size)), exp.model_cfg.parallel
    if parallel.auto:  # of the rank with the largest share, filled up for the schedule
        count = parallel.runnable_micro_batches(-(-heaviest.size // (dp * size)))
    return Workload(heaviest.seq_len, count, size, dp, usable_memory, lengths)


def workload_on(
    exp: Experiment, mesh: Mesh, batch_schedule: BatchSchedule | None = None, most_memory: float = math.inf
) -> Workload:
    """With the memory of the job's smallest card, up to `most_memory` bytes of tensors. Every rank calls it.

    `batch_schedule` knows the steps that have run.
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
    """For a batch that is not known. Under `zero=3`, kept weights leave half of the card to it. Every rank calls it."""
    guess = Workload(cfg.hidden_size, 4 * cfg.parallel.pp)
    if mesh is None or cfg.parallel.zero < 3 or (usable := _usable_memory(cfg.parallel, mesh)) is None:
        return guess
    return guess._replace(data_ranks=mesh.dp, usable_memory=usable / 2)


def _usable_memory(parallel: ParallelConfig, mesh: Mesh) -> float | None:
    own = gpu_gigabytes(mesh.device)
    return (
        None if own is None else Headroom.on_a_gpu(parallel, mesh.world_size).usable(-mesh.all_reduce_max(-own)[0] * GB)
    )
