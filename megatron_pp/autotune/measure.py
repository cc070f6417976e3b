"""Measures one candidate kernel on this rank: its correctness, its time and its workspace."""

import functools
import math
import statistics
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from megatron_pp.autotune.table import TABLE
from megatron_pp.autotune.table.correctness_checks import Results
from megatron_pp.device.accelerator import now_on, seconds_between, synchronize
from megatron_pp.device.tensor_memory import tensor_memory
from megatron_pp.errors import MegatronPPError
from megatron_pp.kernels.problem import Problem
from megatron_pp.kernels.selection import Candidate

Timer = Callable[[Callable[[], object]], float]
"""A function that returns the seconds that one call of its argument takes."""

# These are several times the error that rounding causes. That of fp32 allows for TF32, which a user may turn on.
_TOLERANCES = {torch.bfloat16: 0.02, torch.float32: 0.003}
_BLOCK_ELEMENTS = 2048
_ROUNDS, _ROUND_SECONDS, _MOST_CALLS_A_ROUND = 5, 0.005, 50
_ENOUGH_SECONDS = 0.2


class Outcome(NamedTuple):
    """The result of checking and timing one candidate on this rank."""

    fault: str | None
    """The reason why the candidate failed, or None if it is correct."""
    error: float = math.nan
    seconds: float = 0.0
    workspace_bytes: int = 0
    """The peak memory of its worst case, beyond its operands and results."""
    lacked_memory: bool = False


def timer_for(device: torch.device) -> Timer | None:
    """Returns the timer that autotuning uses. A CPU has none, so that its results depend on no clock."""
    return functools.partial(seconds_of_a_call, device) if device.type == "cuda" else None


def try_candidate(operation: str, candidate: Candidate, problem: Problem, timer: Timer | None = None) -> Outcome:
    """Checks a candidate against fp32 PyTorch at the problem's shape and direction, and with a `timer` times it.

    A failure is returned as the outcome's fault. It is raised only if it leaves the GPU unusable.
    """
    entry = TABLE[operation]
    tolerance = tolerance_of(operation, problem)
    worst, seconds, workspace = 0.0, 0.0, 0
    try:
        kernel = entry.make(candidate, problem)
        if kernel is None:  # this row turns the operation off, so there is nothing to try
            return Outcome(None, 0.0)
        with torch.inference_mode(False), torch.no_grad():  # a check needs autograd, whatever mode its caller is in
            for case in entry.check_cases(problem):
                run = case.prepare(kernel)
                found = run()
                for result, exact in case.exact().items():
                    error = worst_error(found[result], exact)
                    if not error <= tolerance:
                        fault = f"is off by {error:.2g}, where {tolerance:g} is allowed"
                        return Outcome(f"its {result} {fault if math.isfinite(error) else 'is not finite'}", error)
                    worst = max(worst, error)
                if timer and timer_for(problem.device):  # where nothing is tuned, the workspace decides nothing
                    workspace = max(workspace, _workspace_bytes(run, found, problem.device))
                if timer and case.weight:
                    seconds += case.weight * timer(run)
    except torch.OutOfMemoryError:
        return Outcome("it ran out of memory", lacked_memory=True)
    except Exception as error:  # a kernel's library may raise anything
        fault = f"it raised {type(error).__name__}: {next(iter(str(error).strip().splitlines()), '')}"
        _require_working_gpu(problem.device, f"the {operation} kernel {candidate} left the GPU unusable ({fault})")
        return Outcome(fault)
    return Outcome(None, worst, seconds, workspace)


def try_kernel(operation: str, name: str, problem: Problem, timer: Timer | None = None) -> Outcome:
    """Tries a kernel's first candidate at every shape and direction of its operation, and adds up their times."""
    entry = TABLE[operation]
    outcomes = []
    for narrowed in entry.problems(problem):
        outcomes.append(try_candidate(operation, entry.candidates(name, narrowed)[0], narrowed, timer))
        if outcomes[-1].fault:
            return outcomes[-1]
    return Outcome(
        fault=None,
        error=max(outcome.error for outcome in outcomes),
        seconds=sum(outcome.seconds for outcome in outcomes),
        workspace_bytes=max(outcome.workspace_bytes for outcome in outcomes),
    )


def why_not(operation: str, name: str, problem: Problem) -> str | None:
    """Returns the reason why a kernel cannot run at some shape or direction of its operation, or None."""
    entry = TABLE[operation]
    return next(filter(None, map(entry.kernels[name].why_not, entry.problems(problem))), None)


def tolerance_of(operation: str, problem: Problem) -> float:
    """Returns the highest `worst_error` that a kernel of this operation may have."""
    return TABLE[operation].tolerance or _TOLERANCES[problem.shapes.dtype]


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


def _workspace_bytes(run: Callable[[], Results], earlier: Results, device: torch.device) -> int:
    """Returns the peak memory of a call beyond its new results.

    It measures a second call, since the first may also compile. Results that overwrite the `earlier` ones take no new
    memory.
    """
    with tensor_memory(device) as memory:
        results = run()
    new = (tensor for name, tensor in results.items() if tensor.data_ptr() != earlier[name].data_ptr())
    return max(0, memory.peak - sum(tensor.nbytes for tensor in new))


def seconds_of_a_call(device: torch.device, run: Callable[[], object]) -> float:
    """Returns a call's time in the median of a few rounds. A GPU is timed by its own events.

    A round's calls are queued without waiting, so the host's time counts only where it keeps the GPU idle.
    """

    def one_round(calls: int) -> float:
        run()  # the GPU is busy with this one while the host queues the first that counts
        start = now_on(device)
        for _ in range(calls):
            run()
        return seconds_between(start, now_on(device)) / calls

    rounds = [max(one_round(1), 1e-6)]
    calls = min(_MOST_CALLS_A_ROUND, math.ceil(_ROUND_SECONDS / rounds[0]))
    while len(rounds) < _ROUNDS and calls * sum(rounds) < _ENOUGH_SECONDS:
        rounds.append(one_round(calls))
    return statistics.median(rounds)


def _require_working_gpu(device: torch.device, what_happened: str) -> None:
    """Raises if the GPU is unusable. After an illegal memory access, every later call in this process fails."""
    try:
        synchronize(device)
    except RuntimeError as error:
        raise MegatronPPError(
            what_happened,
            advice="start again, as a kernel that ends two starts is left out, or pin another in model_cfg.kernels",
        ) from error
