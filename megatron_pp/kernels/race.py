"""Tries one kernel on this rank: is it right, forward and backward, and how long does it take?"""

import math
import time
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from megatron_pp.errors import MegatronPPError
from megatron_pp.kernels.device import synchronize
from megatron_pp.kernels.problem import Problem
from megatron_pp.kernels.table import TABLE
from megatron_pp.kernels.trials import Results

# Several times the error that rounding causes. The fp32 tolerance allows for TF32, which a user may have turned on.
_TOLERANCES = {torch.bfloat16: 0.02, torch.float32: 0.003}
OUT_OF_MEMORY = "it ran out of memory"
_BLOCK_ELEMENTS = 2048
_ROUNDS, _CALLS_A_ROUND = 3, 3
_ENOUGH_SECONDS = 0.2


class Outcome(NamedTuple):
    fault: str | None
    error: float = math.nan
    seconds: float = math.nan


def try_kernel(operation: str, name: str, problem: Problem) -> Outcome:
    """Checks a kernel against fp32 PyTorch and times it. A failure is returned, unless it leaves the GPU unusable."""
    entry = TABLE[operation]
    tolerance = entry.tolerance or _TOLERANCES[problem.shapes.dtype]
    worst, seconds = 0.0, 0.0
    try:
        kernel = entry.kernels[name].make(problem)
        if kernel is None:  # this row turns the operation off, so there is nothing to try
            return Outcome(None, 0.0, 0.0)
        with torch.inference_mode(False), torch.no_grad():  # a trial needs autograd, whatever mode its caller is in
            for case in entry.trial(problem):
                run = case.prepare(kernel)
                found = run()
                for result, exact in case.exact().items():
                    error = worst_error(found[result], exact)
                    if not error <= tolerance:
                        fault = f"is off by {error:.2g}, where {tolerance:g} is allowed"
                        return Outcome(f"its {result} {fault if math.isfinite(error) else 'is not finite'}", error)
                    worst = max(worst, error)
                seconds += _best_seconds(run, problem.device)
    except torch.OutOfMemoryError:
        return Outcome(OUT_OF_MEMORY)
    except Exception as error:  # a kernel's library may raise anything
        fault = f"it raised {type(error).__name__}: {next(iter(str(error).strip().splitlines()), '')}"
        _require_working_card(problem.device, f"the {operation} kernel {name} left the card unusable ({fault})")
        return Outcome(fault)
    return Outcome(None, worst, seconds)


def worst_error(found: Tensor, exact: Tensor) -> float:
    """Returns the largest error of any block of elements, relative to that block's norm plus a typical block's.

    A norm over the whole tensor would hide one wrong document or expert, and a single row may be nearly zero.
    """
    if found.shape != exact.shape:
        raise ValueError(f"a result has shape {list(found.shape)}, not {list(exact.shape)}")
    errors, sizes = _block_norms(found - exact), _block_norms(exact)
    return (errors / (sizes + sizes.square().mean().sqrt() + 1e-4)).max().item()


def _block_norms(tensor: Tensor) -> Tensor:
    flat = tensor.flatten()
    whole = len(flat) - len(flat) % _BLOCK_ELEMENTS
    rest = [torch.linalg.vector_norm(flat[whole:])[None]] if whole < len(flat) else []
    return torch.cat([torch.linalg.vector_norm(flat[:whole].view(-1, _BLOCK_ELEMENTS), dim=1), *rest])


def _best_seconds(run: Callable[[], Results], device: torch.device) -> float:
    """Returns a call's time in the fastest round. It uses the host's clock, so that slow launches count too."""
    rounds: list[float] = []
    while len(rounds) < _ROUNDS and sum(rounds) < _ENOUGH_SECONDS:
        synchronize(device)
        started = time.perf_counter()
        for _ in range(_CALLS_A_ROUND):
            run()
        synchronize(device)
        rounds.append(time.perf_counter() - started)
    return min(rounds) / _CALLS_A_ROUND


def _require_working_card(device: torch.device, what_happened: str) -> None:
    """After an illegal memory access, every later call to the card fails in this process."""
    try:
        synchronize(device)
    except RuntimeError as error:
        raise MegatronPPError(
            f"{what_happened}; start again, as a kernel that ends two starts is left out, "
            "or pin another in model_cfg.kernels"
        ) from error
