"""Defines the requirements that many kernels share. Each returns the reason why it is not met, or None."""

from collections.abc import Callable
from typing import Any

import torch

from megatron_pp.autotune.table.libraries import TRITON
from megatron_pp.autotune.table.rows import Kernel, Need, ready
from megatron_pp.device.accelerator import capability
from megatron_pp.errors import ConfigError
from megatron_pp.kernels.linear import matmul
from megatron_pp.kernels.native import library as native_library
from megatron_pp.kernels.problem import Problem

AMPERE, ADA, HOPPER, BLACKWELL = (8, 0), (8, 9), (9, 0), (10, 0)


def cpu(problem: Problem) -> str | None:
    return None if problem.device.type == "cpu" else "it is for CPUs"


def gpu(least: tuple[int, int], below: tuple[int, int] = (99, 0)) -> Need:
    """Returns the requirement of a GPU whose compute capability is at least `least`, and less than `below`."""

    def need(problem: Problem) -> str | None:
        if problem.device.type == "cpu":
            return "it needs a GPU, and this run is on the CPU"
        found = capability(problem.device)
        return None if least <= found < below else f"it does not run on compute capability {found[0]}.{found[1]}"

    return need


def triton(problem: Problem) -> str | None:
    return gpu(AMPERE)(problem) or TRITON.why_missing()


def bf16(problem: Problem) -> str | None:
    return None if problem.shapes.dtype == torch.bfloat16 else "it needs params_dtype=bfloat16"


def from_check(require: Callable[[torch.device], None]) -> Need:
    """Turns a check that raises ConfigError into a requirement."""

    def need(problem: Problem) -> str | None:
        try:
            require(problem.device)
        except ConfigError as error:
            return str(error)
        return None

    return need


def compiler(problem: Problem) -> str | None:
    return None if problem.compile else "it needs model_cfg.compile, with the inductor backend"


def no_amx(problem: Problem) -> str | None:
    uses_amx = matmul.uses_amx(problem.shapes.dtype)
    return "PyTorch multiplies with this CPU's AMX units, and it does not" if uses_amx else None


def native(kernel: Any, *needs: Need) -> Kernel:
    """Returns the row of one of our C++ kernels, which are built only if the run compiles its blocks too."""
    return Kernel(ready(kernel), (cpu, compiler, lambda _: native_library.why_unavailable(), *needs))
