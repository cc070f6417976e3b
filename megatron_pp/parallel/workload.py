"""What a step will be like. Stages are cut before any batch is seen, and cut for this."""

from typing import NamedTuple

from megatron_pp.distributed.mesh import Mesh
from megatron_pp.experiment.experiment import Experiment
from megatron_pp.kernels.card_memory import card_gigabytes

GB = 1e9
USABLE_SHARE = 0.9  # the rest of a card goes to the CUDA context, NCCL and fragmentation


class Workload(NamedTuple):
    seq_len: int
    micro_batches: int
    micro_batch_size: int = 1
    data_ranks: int = 1
    usable_memory: float | None = None
    """The bytes of tensors that a card can hold, if the ranks have cards."""


def workload_of(exp: Experiment, dp: int, usable_memory: float | None = None) -> Workload:
    size = exp.trainer_cfg.micro_batch_size
    return Workload(exp.data_cfg.seq_len, exp.trainer_cfg.global_batch_size // (dp * size), size, dp, usable_memory)


def workload_on(exp: Experiment, mesh: Mesh) -> Workload:
    """With the memory of the job's smallest card. Every rank calls it."""
    own = card_gigabytes(mesh.device)
    return workload_of(exp, mesh.dp, None if own is None else -mesh.highest(-own)[0] * GB * USABLE_SHARE)
