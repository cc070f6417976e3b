"""Finds a device's peak FLOP/s, which is the denominator of model FLOPs utilisation (MFU)."""

import re
import time

import torch

from megatron_pp.device.accelerator import device_name, synchronize
from megatron_pp.kernels.linear.matmul import compute_dtype

# Dense bf16 TFLOP/s by the makers' data sheets; those from GB200 on as torchtitan 0.4.0 cites them.
# The first key found in the GPU's name is used, so "H100 NVL" comes before "H100".
_BF16_TFLOPS = {
    "H100 NVL": 835,
    "H100 PCIe": 756,
    "H100": 989,
    "H200 NVL": 835,
    "H200": 989,
    "A100": 312,
    "GB200": 2500,
    "GB300": 2500,
    "B200": 2250,
    "B300": 2250,
    "L40S": 362,
    "RTX A6000": 154.85,
}


def listed_flops(gpu_name: str) -> float | None:
    """Returns the bf16 FLOP/s on the data sheet of the GPU with this name, or None if it is not in the table."""
    for model, tflops in _BF16_TFLOPS.items():
        if re.search(rf"{model}(?!\d)", gpu_name):  # an RTX A1000 is no A100
            return tflops * 1e12
    return None


def peak_flops(device: torch.device, dtype: torch.dtype) -> float:
    """Returns the peak FLOP/s: from the table for a listed GPU in bf16, or else the best of a few timed matmuls."""
    if dtype == torch.bfloat16 and (listed := listed_flops(device_name(device))):
        return listed
    size = 768 if device.type == "cpu" else 4096
    matrix = torch.ones(size, size, device=device, dtype=dtype)
    matrix = matrix.to(compute_dtype(matrix))
    result = torch.empty_like(matrix)
    seconds = []
    for _ in range(5):
        started = time.perf_counter()
        torch.mm(matrix, matrix, out=result)
        synchronize(device)
        seconds.append(time.perf_counter() - started)
    return 2 * size**3 / min(seconds)
