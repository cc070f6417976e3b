"""Checks and times every candidate for the experts' matmuls at Qwen3-30B-A3B's widths, and names the winners.

It uses the autotuner's own correctness checks and timer, with no time limit. A winner belongs first in
megatron_pp/kernels/moe/tilings.py.
"""

import argparse
import sys

from gpu_check import figures
from gpu_check.plan import TILING_CASES, TILING_OPERATIONS
from gpu_check.work import problem_of, work_named
from megatron_pp.autotune.measure import seconds_of_a_call, try_candidate
from megatron_pp.autotune.table import TABLE
from megatron_pp.autotune.tasks import Task
from megatron_pp.device.accelerator import select_device
from megatron_pp.kernels.problem import FORWARD, FusedExpertsShape, Problem

_TOKENS = 4096  # each goes to 8 experts, which makes 32,768 rows


def flops_of(problem: Problem) -> int:
    """Counts the matmul alone, without an epilogue or an adapter's term."""
    shape = problem.shape
    if isinstance(shape, FusedExpertsShape):
        weights = shape.hidden * shape.ffn * (2 if problem.direction == FORWARD else 1)
    else:
        weights = shape.outputs * shape.inputs
    return 2 * problem.shapes.expert_rows * weights


def try_all(operation: str, problem: Problem, is_timed: bool) -> list[str]:
    """Records each candidate of one task, and then the fastest of each kernel. Returns the faults."""
    entry, task, faults = TABLE[operation], str(Task(operation, problem, None)), []
    timer = (lambda run: seconds_of_a_call(problem.device, run)) if is_timed else None
    for name in (name for name, row in entry.kernels.items() if not row.why_not(problem)):
        times = {}
        for candidate in entry.candidates(name, problem):
            outcome = try_candidate(operation, candidate, problem, timer)
            found = {"error": outcome.error, "fault": outcome.fault}
            if outcome.fault:
                faults.append(f"{task}, {candidate}: {outcome.fault}")
            elif is_timed:
                times[str(candidate)] = outcome.seconds
                speed = {"ms": 1e3 * outcome.seconds, "tflops": flops_of(problem) / outcome.seconds / 1e12}
                found = speed | {"workspace_mb": outcome.workspace_bytes / 1e6} | found
            figures.show_and_record("candidate", task=task, candidate=str(candidate), **found)
        if times:
            first, best = next(iter(times)), min(times, key=times.__getitem__)
            gain = times[first] / times[best]
            figures.show_and_record("winner", task=task, winner=best, ms=1e3 * times[best], speedup_over_first=gain)
    return faults


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=TILING_CASES, help="experts x rows for each, or 16x2048 with adapters")
    parser.add_argument("--operations", nargs="+", choices=TILING_OPERATIONS, default=TILING_OPERATIONS)
    parser.add_argument("--tiny", action="store_true", help="tiny sizes, for a CPU")
    parser.add_argument("--warm-up", action="store_true", help="only fills the compile caches")
    args = parser.parse_args()
    # The pin only makes the experts one operation on a CPU too. Every kernel is tried.
    sizes = [*TILING_CASES[args.case], "kernels.fused_experts=plain", *([] if args.tiny else [f"seq_len={_TOKENS}"])]
    whole = problem_of(work_named("moe", args.tiny, sizes), select_device(0))
    tasks = [(operation, problem) for operation in args.operations for problem in TABLE[operation].problems(whole)]
    if faults := [fault for task in tasks for fault in try_all(*task, is_timed=not args.warm_up)]:
        sys.exit("\n".join(["error: these candidates failed:", *faults]))


if __name__ == "__main__":
    main()
