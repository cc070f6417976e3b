"""Lists the known-answer tests of the kernels that a run chose, and runs one test on this rank.

A test keeps the run's widths, heads and dtypes. It has fewer tokens and experts than a micro-batch, so that its time
and memory do not grow with the sequence length, the batch or the number of experts.
"""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from megatron_pp.autotune import measure
from megatron_pp.autotune.table import TABLE
from megatron_pp.autotune.table.correctness_checks import Case
from megatron_pp.autotune.tasks import Task
from megatron_pp.fault_tolerance.sdc import exact_matmuls
from megatron_pp.kernels.problem import Problem
from megatron_pp.kernels.selection import Winner, Winners

_MOST_TOKENS_ON_A_GPU = 2048  # at a width of 2,048, that makes 256 tiles of 128 x 128, for the 132 SMs of an H100
_MOST_TOKENS_ON_A_CPU = 256
_LONGEST_DELTA_RULE_ROW = 128  # its reference takes one token at a time, and this spans more than one chunk
_MOST_EXPERT_WEIGHTS = 1 << 26  # elements in one grouped matmul, of which a test holds several fp32 copies
_UPDATED_ELEMENTS_PER_TOKEN = 1024
_FIRST_CASE_ONLY = ("attention", "delta_rule")  # their other cases only pack the documents differently
_LARGEST_ROUNDING = 4  # times the table's tolerance


class Measurement(NamedTuple):
    """The largest error of one run of a test, and the name of the result that had it."""

    error: float
    result: str


class KernelTest(NamedTuple):
    """One chosen kernel, with inputs whose results are known."""

    operation: str
    winner: Winner
    reference: str
    """What the results are compared with, for messages."""
    cases: Callable[[int], Iterable[Case]]
    """Returns the inputs and their reference results, given a seed that it may ignore."""
    error_of: Callable[[Tensor, Tensor], float]
    tolerance: float
    highest_tolerance: float
    """No rounding explains a larger error, even if every rank has it."""

    def __str__(self) -> str:
        return f"the kernel {self.winner.candidate} for {Task(self.operation, self.winner.problem, None)}"

    def run(self, seed: int) -> Measurement:
        """Runs the kernel once on each case. A result that is not finite has an infinite error."""
        measurements = []
        with torch.no_grad(), _without_compiling(self.winner.problem):
            for case in self.cases(seed):
                found = case.prepare(self.winner.kernel)()
                for result, expected in case.exact().items():
                    error = self.error_of(found[result], expected)
                    measurements.append(Measurement(math.inf if math.isnan(error) else error, result))
        return max(measurements)


def kernel_tests(kernels: Mapping[str, Winners]) -> list[KernelTest]:
    """Returns the tests for each operation, shape and direction of a run. All ranks get the same list."""
    tests = []
    for operation, winners in kernels.items():
        for winner in winners:
            if winner.kernel is None:  # this row of the table turns the operation off
                continue
            problem = _smaller(operation, winner.problem)
            if operation in exact_matmuls.OPERATIONS:
                tests.append(_exact_matmul_test(operation, winner, problem))
            tests.append(_table_test(operation, winner, problem))
    return tests


def _table_test(operation: str, winner: Winner, problem: Problem) -> KernelTest:
    def cases(_seed: int) -> Iterable[Case]:
        """The table's inputs never change, so a healthy kernel has about the same error at every check."""
        return itertools.islice(TABLE[operation].check_cases(problem), 1 if operation in _FIRST_CASE_ONLY else None)

    tolerance = measure.tolerance_of(operation, problem)
    highest = _LARGEST_ROUNDING * tolerance
    return KernelTest(operation, winner, "the fp32 reference", cases, measure.worst_error, tolerance, highest)


def _exact_matmul_test(operation: str, winner: Winner, problem: Problem) -> KernelTest:
    cases = functools.partial(exact_matmuls.cases, operation, problem)
    tolerance = exact_matmuls.tolerance_of(operation, problem)
    return KernelTest(operation, winner, "the exact answer", cases, exact_matmuls.worst_error, tolerance, tolerance)


def _smaller(operation: str, problem: Problem) -> Problem:
    """Returns the problem with its tokens and experts capped."""
    shapes = problem.shapes
    most_tokens = _MOST_TOKENS_ON_A_CPU if problem.device.type == "cpu" else _MOST_TOKENS_ON_A_GPU
    if operation == "update":
        return problem._replace(shape=most_tokens * _UPDATED_ELEMENTS_PER_TOKEN)
    seq_len = min(shapes.seq_len, _LONGEST_DELTA_RULE_ROW if operation == "delta_rule" else most_tokens)
    largest_expert_matrix = max(map(math.prod, shapes.expert_linears), default=1)
    smaller = shapes._replace(
        seq_len=seq_len,
        batch=min(shapes.batch * shapes.seq_len, most_tokens) // seq_len,
        tokens=min(shapes.tokens, most_tokens),
        expert_rows=min(shapes.expert_rows, most_tokens * shapes.top_k),
        experts=min(shapes.experts, max(1, _MOST_EXPERT_WEIGHTS // largest_expert_matrix)),
    )
    return problem._replace(shapes=smaller)


def _without_compiling(problem: Problem) -> contextlib.AbstractContextManager[object]:
    """Makes a kernel that `torch.compile` built use a graph that it already has, or else run eagerly."""
    return torch.compiler.set_stance("eager_on_recompile") if problem.compile else contextlib.nullcontext()
