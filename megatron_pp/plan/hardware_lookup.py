"""Finds the hardware to plan for: by its name in the table of GPUs, or from this machine's own device."""

import torch

from megatron_pp.config.schema.keys import one_of
from megatron_pp.device.accelerator import HOST, device_name, gpu_gigabytes
from megatron_pp.device.host_memory import host_bytes
from megatron_pp.errors import ConfigError
from megatron_pp.kernels.linear.peak_flops import peak_flops
from megatron_pp.parallel.cost_model.headroom import GB
from megatron_pp.plan.hardware import GPUS, Hardware

# These are round figures for one core, and for a collective on loopback.
_CPU_FLOPS = 50e9
_GLOO_LATENCY = 2e-4


def hardware_named(name: str, ranks: int) -> Hardware:
    if name.lower() == "cpu":
        return _this_machine(ranks)
    if name.lower() not in GPUS:
        raise ConfigError(
            f"--gpu {name} is not known", advice=f"use {one_of([*GPUS, 'cpu'])}, and --memory-gb for a similar GPU"
        )
    return GPUS[name.lower()]


def hardware_like(device: torch.device, ranks_per_node: int) -> Hardware:
    """Returns the hardware of `device`, with the memory that this job has. An unknown GPU gets an H100's speeds."""
    if (gigabytes := gpu_gigabytes(device)) is None:
        return _this_machine(ranks_per_node)
    name = device_name(device)
    known = next((gpu for key, gpu in GPUS.items() if key in name.lower()), GPUS["h100"])
    return known._replace(name=name, memory=gigabytes * GB, host_memory=host_bytes(), ranks_per_node=ranks_per_node)


def nominal_hardware(device: torch.device, ranks_per_node: int) -> Hardware:
    """Returns what `hardware_like` does, but times nothing, so that every start makes the same plan."""
    if gpu_gigabytes(device) is None:
        return _cpu(dict.fromkeys(("bfloat16", "float32"), _CPU_FLOPS), ranks_per_node)._replace(latency=_GLOO_LATENCY)
    return hardware_like(device, ranks_per_node)


def _this_machine(ranks: int) -> Hardware:
    """Returns this machine's CPU as shared by `ranks`, with its measured matmul speed."""
    threads = torch.get_num_threads()
    torch.set_num_threads(max(1, threads // ranks))
    flops = {"bfloat16": peak_flops(HOST, torch.bfloat16), "float32": peak_flops(HOST, torch.float32)}
    torch.set_num_threads(threads)
    return _cpu(flops, ranks)


def _cpu(flops: dict[str, float], ranks: int) -> Hardware:
    return Hardware(
        name="CPU",
        flops=flops,
        memory=host_bytes() / ranks,
        memory_bandwidth=10 * GB,
        within_node=1 * GB,
        between_nodes=1 * GB,
        ranks_per_node=ranks,
        efficiency=0.85,
        attends_in_fp32=True,
        host_memory=host_bytes(),
        to_host=5 * GB,
        host_bandwidth=10 * GB,
    )
