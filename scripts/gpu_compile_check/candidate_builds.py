"""Builds each candidate that the autotuner may try for the experts, in Triton and in QuACK, with no GPU.

A candidate is called as its correctness check calls it, on meta tensors. QuACK compiles for one kind of GPU in a
process, so each target gets a process of its own.
"""

import argparse
import os
import sys
import time
from collections.abc import Iterator
from unittest import mock

import torch

from gpu_compile_check import report
from gpu_compile_check.binaries import Source, catching_launches
from gpu_compile_check.steps import CASES
from gpu_compile_check.targets import passes_on_each
from megatron_pp.autotune.shapes import shapes_of
from megatron_pp.autotune.table import TABLE
from megatron_pp.autotune.tasks import Task, find_tasks
from megatron_pp.distributed.mesh import Mesh
from megatron_pp.experiment.model import resolve_model
from megatron_pp.kernels.problem import Problem
from megatron_pp.kernels.selection import Candidate
from megatron_pp.parallel.partition.pipeline_stages import Workload

MODELS = "qwen", "qwen-lora", "gpt-oss"
"""Between them they have each epilogue, an adapter's term, and widths that no tile divides."""
FP8_MODELS = "qwen-fp8", "qwen-fp8-row"
KERNELS = "quack", "triton"
OPERATIONS = "fused_experts", "grouped", "grouped_weight_gradient"


def tasks_on(target: int, is_short: bool) -> Iterator[tuple[str, Task]]:
    """Yields each autotuning task with a title. The short form has only one model's two matmuls with an epilogue."""
    work = dict.fromkeys(MODELS, OPERATIONS) | dict.fromkeys(FP8_MODELS, ("fp8_grouped",))
    mesh = Mesh.alone(torch.device("cuda", 0))
    for model, operations in ({MODELS[0]: OPERATIONS[:1]} if is_short else work).items():
        cfg, tokens = CASES[model].model_and_tokens()
        problem = Problem(shapes_of(resolve_model(cfg), Workload(tokens, micro_batches=1), mesh), mesh.device, None)
        with mock.patch.object(torch.cuda, "get_device_capability", lambda _: divmod(target, 10)):
            tasks = find_tasks(operations, problem, {}, True, mesh)
        yield from ((f"sm_{target} {model} {task}", task) for task in tasks)


def build(task: Task, candidate: Candidate, target: int) -> tuple[str, list[str]]:
    """Returns a summary of the candidate's binaries, and what is wrong with them."""
    problem, launched = task.problem._replace(device=torch.device("meta")), []
    try:
        with catching_launches(lambda source, _: launched.append(source), builds_quack=True):
            for case in TABLE[task.operation].check_cases(problem):
                case.prepare(TABLE[task.operation].make(candidate, problem))()
    except Exception as error:  # QuACK, its compiler and ptxas each raise their own
        return "", [f"it does not build: {type(error).__name__}: {str(error).strip()[-300:]}"]
    built = [
        report.Built(each, {target: report.try_build(each, target)}) for each in launched if isinstance(each, Source)
    ]
    faults = list(report.faults_of_binaries(built)) if launched else ["it launches nothing"]
    registers = [each.binaries[target].registers for each in built] if not faults else []
    return f", {max(registers)} registers" if candidate.name == "triton" and registers else "", faults


def build_for(target: int, words: str, is_short: bool) -> bool:
    """Prints each candidate's outcome, and returns whether all were built."""
    os.environ |= {"QUACK_ARCH": str(target), "CUTE_DSL_ARCH": f"sm_{target}a"}
    count = failures = 0
    for title, task in tasks_on(target, is_short):
        for name in KERNELS:
            if name in task.reasons and not words:
                print(f"{title}: {name} is no candidate, as {task.reasons[name]}")
            for candidate in [each for each in task.tiers[0] if each.name == name][: 1 if is_short else None]:
                started, label = time.monotonic(), f"{title}: {candidate}"
                if all(word in label for word in words.split()):
                    summary, faults = build(task, candidate, target)
                    built = f"built in {time.monotonic() - started:.0f} s{summary}"
                    print(f"{label}: {'error: ' + '; '.join(faults) if faults else built}", flush=True)
                    count, failures = count + 1, failures + bool(faults)
    print(f"sm_{target}: {count - failures} of {count} candidates for the experts built")
    return count > 0 and failures == 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--short", action="store_true", help="only the first candidates of the fused matmuls")
    parser.add_argument("--only", metavar="WORDS", default="", help="the candidates with these words in their line")
    parser.add_argument("--target", type=int, choices=report.TARGETS, help="by default each in turn")
    args = parser.parse_args()
    targets = [args.target] if args.target else report.TARGETS
    sys.exit(not passes_on_each(targets, lambda target: build_for(target, args.only, args.short)))


if __name__ == "__main__":
    main()
