"""The machines that can be planned for."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from megatron_pp.config.parallel import ParallelConfig
from megatron_pp.parallel.cost_model.headroom import GB, Headroom


class Hardware(NamedTuple):
    """For one rank. Bandwidths are bytes a second, each way."""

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
    """Of a whole node."""
    to_host: float = 25 * GB
    host_bandwidth: float = 30 * GB
    """A rank's share of its host's memory bandwidth."""
    latency: float = 0
    """Seconds that each exchange within a pass takes, whatever its size."""
    most_tensors: float = math.inf
    """Bytes that a rank's tensors must stay within, whatever its memory."""

    @property
    def is_cpu(self) -> bool:
        return self.name == "CPU"

    def bandwidth(self, ranks_spanned: int) -> float:
        return self.within_node if ranks_spanned <= self.ranks_per_node else self.between_nodes

    def headroom(self, parallel: ParallelConfig, ranks: int) -> Headroom:
        return Headroom() if self.is_cpu else Headroom.on_a_gpu(parallel, ranks)


def _card(name: str, bf16_tflops: float, fp32_tflops: float, *gigabytes: float) -> Hardware:
    memory, hbm, nvlink, network, to_host, host_memory = (GB * figure for figure in gigabytes)
    flops = {"bfloat16": bf16_tflops * 1e12, "float32": fp32_tflops * 1e12}
    return Hardware(name, flops, memory, hbm, nvlink, network, host_memory=host_memory, to_host=to_host)


# The SXM cards, in nodes with a network adapter for each, where two cards share a PCIe link to the host.
GPUS = {
    "a100-40gb": _card("A100 40GB", 312, 19.5, 40, 1555, 300, 25, 12, 1000),
    "a100": _card("A100 80GB", 312, 19.5, 80, 2039, 300, 25, 12, 2000),
    "h100": _card("H100", 989, 67, 80, 3350, 450, 50, 25, 2000),
    "h200": _card("H200", 989, 67, 141, 4800, 450, 50, 25, 2000),
}


def common_to(ranks: Sequence[Hardware]) -> Hardware:
    """What all of a job's ranks have at least, in nodes as large as its largest."""
    slowest, node = min(ranks, key=lambda it: it.flops["bfloat16"]), max(it.ranks_per_node for it in ranks)
    host_memory = node * min(it.host_memory / it.ranks_per_node for it in ranks)
    return slowest._replace(memory=min(it.memory for it in ranks), host_memory=host_memory, ranks_per_node=node)
