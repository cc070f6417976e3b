"""The machines that can be planned for."""

import os
from typing import NamedTuple

import torch

from megatron_pp.config.schema import one_of
from megatron_pp.errors import ConfigError
from megatron_pp.kernels.device import HOST
from megatron_pp.kernels.peak_flops import peak_flops
from megatron_pp.parallel.workload import GB, USABLE_SHARE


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

    def bandwidth(self, ranks_spanned: int) -> float:
        return self.within_node if ranks_spanned <= self.ranks_per_node else self.between_nodes

    @property
    def usable_memory(self) -> float:
        return USABLE_SHARE * self.memory


def _card(name: str, bf16_tflops: float, fp32_tflops: float, *gigabytes: float) -> Hardware:
    memory, hbm, nvlink, network = (GB * figure for figure in gigabytes)
    return Hardware(name, {"bfloat16": bf16_tflops * 1e12, "float32": fp32_tflops * 1e12}, memory, hbm, nvlink, network)


# The SXM cards, in nodes with a network adapter for each.
CARDS = {
    "a100-40gb": _card("A100 40GB", 312, 19.5, 40, 1555, 300, 25),
    "a100": _card("A100 80GB", 312, 19.5, 80, 2039, 300, 25),
    "h100": _card("H100", 989, 67, 80, 3350, 450, 50),
    "h200": _card("H200", 989, 67, 141, 4800, 450, 50),
}


def hardware_named(name: str, ranks: int) -> Hardware:
    if name.lower() == "cpu":
        return _this_machine(ranks)
    if name.lower() not in CARDS:
        raise ConfigError(f"--gpu {name} is not known; use {one_of([*CARDS, 'cpu'])}, and --memory-gb for a like card")
    return CARDS[name.lower()]


def _this_machine(ranks: int) -> Hardware:
    threads = torch.get_num_threads()
    torch.set_num_threads(max(1, threads // ranks))
    flops = {"bfloat16": peak_flops(HOST, torch.bfloat16), "float32": peak_flops(HOST, torch.float32)}
    torch.set_num_threads(threads)
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / ranks
    return Hardware(
        "CPU", flops, memory, 10 * GB, 1 * GB, 1 * GB, ranks_per_node=ranks, efficiency=0.85, attends_in_fp32=True
    )
