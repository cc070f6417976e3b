"""Describes the machine. Run as a program, it also checks that the package and a GPU are there."""

import contextlib
import csv
import importlib.metadata
import os
import platform
import subprocess
import sys
from typing import Any

from gpu_check import figures

_LIBRARIES = (
    *("torch", "triton", "flash-attn-4", "quack-kernels", "fla-core", "nvidia-cudnn-frontend", "transformer-engine"),
    *("transformers", "peft", "liger-kernel", "torchtitan", "torchao", "megatron-core", "deepspeed"),
)
_GPU_FIELDS = {
    "index": "index",
    "uuid": "uuid",
    "driver_version": "driver",
    "clocks.sm": "sm_mhz",
    "clocks.max.sm": "max_sm_mhz",
    "clocks.mem": "memory_mhz",
    "power.draw": "watts",
    "power.limit": "max_watts",
    "temperature.gpu": "celsius",
    "utilization.gpu": "busy_percent",
    "memory.used": "used_mib",
    "clocks_throttle_reasons.active": "throttle_reasons",
}
_PROCESS_FIELDS = {"gpu_uuid": "uuid", "pid": "pid", "process_name": "name", "used_memory": "used_mib"}
_TEXT_FIELDS = "uuid", "driver", "throttle_reasons", "name"


def gpu_state() -> dict[str, Any]:
    """Returns each GPU's clocks and load, and the processes that use any. Either is None if nvidia-smi cannot tell."""
    return {"gpus": _query("gpu", _GPU_FIELDS), "processes": _query("compute-apps", _PROCESS_FIELDS)}


def _query(subject: str, fields: dict[str, str]) -> list[dict[str, Any]] | None:
    command = ["nvidia-smi", f"--query-{subject}={','.join(fields)}", "--format=csv,noheader,nounits"]
    try:
        lines = subprocess.run(command, capture_output=True, text=True, timeout=10, check=True).stdout.splitlines()
    except (OSError, subprocess.SubprocessError):
        return None
    rows = (row for row in csv.reader(lines, skipinitialspace=True) if len(row) == len(fields))
    return [{name: _value(name, text) for name, text in zip(fields.values(), row, strict=True)} for row in rows]


def _value(name: str, text: str) -> str | float | None:
    if name in _TEXT_FIELDS:
        return text
    with contextlib.suppress(ValueError):
        return int(text) if text.isdigit() else float(text)
    return None  # it says "[N/A]" for what a GPU does not report


def _version(library: str) -> str | None:
    with contextlib.suppress(importlib.metadata.PackageNotFoundError):
        return importlib.metadata.version(library)
    return None


def main() -> None:
    try:
        import torch

        import megatron_pp.lm_trainer  # noqa: F401 (the package imports its dependencies only as they are needed)
        from megatron_pp.device.fp8_support import why_no_matmul
        from megatron_pp.kernels.fp8.linear import RECIPES
    except ImportError as error:
        sys.exit(f"error: {sys.executable} cannot import {error.name or error}; bring its wheel along, or set PYTHON")
    on_cpu = "--on-cpu" in sys.argv
    if not on_cpu and not torch.cuda.is_available():
        cause = (
            "finds no GPU; check nvidia-smi" if torch.version.cuda else "is built without CUDA; install a CUDA build"
        )
        sys.exit(f"error: torch {torch.__version__} {cause}, or pass --on-cpu")
    gpu = None if on_cpu else torch.cuda.get_device_properties(0)
    figures.record(
        "machine",
        device=gpu.name if gpu else "CPU",
        gpus=torch.cuda.device_count() if gpu else 0,
        capability=gpu and f"{gpu.major}.{gpu.minor}",
        sms=gpu and gpu.multi_processor_count,
        memory_gib=gpu and round(gpu.total_memory / 2**30, 1),
        cores=len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count(),
        fp8_recipes=[each for each in RECIPES if not why_no_matmul(each, torch.device("cuda" if gpu else "cpu"))],
        python=platform.python_version(),
        cuda=torch.version.cuda,
        cudnn=torch.backends.cudnn.version() if gpu else None,
        libraries={library: _version(library) for library in _LIBRARIES},
    )


if __name__ == "__main__":
    main()
