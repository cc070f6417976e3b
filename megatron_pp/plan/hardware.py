"""Describes the machines that the planner can plan for, and lists the known GPUs."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from megatron_pp.config.parallel import ParallelConfig
from megatron_pp.parallel.cost_model.headroom import GB, Headroom


class Hardware(NamedTuple):
    """This describes the hardware of one rank. Memory is in bytes, and bandwidths in bytes a second, each way."""

    name: str
    flops: dict[str, float]
    memory: float
    memory_bandwidth: float
    within_node: float
    between_nodes: float
    ranks_per_node: int = 8
    efficiency: float = 0.7
    """The share of `flops` that matmuls reach."""
    attends_in_fp32: bool = False
    host_memory: float = 2000 * GB
    """The host memory of a whole node."""
    to_host: float = 25 * GB
    host_bandwidth: float = 30 * GB
    """A rank's share of its host's memory bandwidth."""
    latency: float = 0
    """The seconds that each collective or send within a pass takes, whatever its size."""
    most_tensors: float = math.inf
    """A limit on the bytes of a rank's tensors, however much memory it has."""

    @property
    def is_cpu(self) -> bool:
        return self.name == "CPU"

    def bandwidth(self, ranks_spanned: int) -> float:
        return self.within_node if ranks_spanned <= self.ranks_per_node else self.between_nodes

    def headroom(self, parallel: ParallelConfig, ranks: int) -> Headroom:
        return Headroom() if self.is_cpu else Headroom.on_a_gpu(parallel, ranks)


def _gpu(name: str, bf16_tflops: float, fp32_tflops: float, *gigabytes: float) -> Hardware:
    memory, hbm, nvlink, network, to_host, host_memory = (GB * figure for figure in gigabytes)
    flops = {"bfloat16": bf16_tflops * 1e12, "float32": fp32_tflops * 1e12}
    return Hardware(name, flops, memory, hbm, nvlink, network, host_memory=host_memory, to_host=to_host)


# These are the SXM GPUs, in nodes with a network adapter for each, where two GPUs share a PCIe link to the host.
# The columns are TFLOP/s in bf16 and fp32; GB of memory; GB/s of HBM, NVLink, the network and PCIe; GB of the host.
GPUS = {
    "a100-40gb": _gpu("A100 40GB", 312, 19.5, 40, 1555, 300, 25, 12, 1000),
    "a100": _gpu("A100 80GB", 312, 19.5, 80, 2039, 300, 25, 12, 2000),
    "h100": _gpu("H100", 989, 67, 80, 3350, 450, 50, 25, 2000),
    "h200": _gpu("H200", 989, 67, 141, 4800, 450, 50, 25, 2000),
}


def common_to(ranks: Sequence[Hardware]) -> Hardware:
    """Returns the hardware that all of a job's ranks have at least, in nodes as large as its largest."""
    slowest = min(ranks, key=lambda rank: rank.flops["bfloat16"])
    memory = min(rank.memory for rank in ranks)
    ranks_per_node = max(rank.ranks_per_node for rank in ranks)
    host_memory = ranks_per_node * min(rank.host_memory / rank.ranks_per_node for rank in ranks)
    return slowest._replace(memory=memory, host_memory=host_memory, ranks_per_node=ranks_per_node)
