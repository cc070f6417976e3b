"""Runs the known-answer tests on all ranks, and decides whether a wrong result means faulty hardware.

A kernel and its reference run on the same rank, so a mismatch points to that rank whichever of the two was wrong.
Three rules keep a healthy node from being excluded:

1. A healthy kernel may round past its tolerance at an unusual shape. It then does so on every rank and at every
   check. So an error must also be over twice the lowest that any rank has had in that test.
2. One mismatch may be a transient fault. The rank repeats the test, and is named only at its second mismatch.
3. A test that every rank of a job fails points to the kernel, so the job stops without excluding a node.
"""

import logging
import math
from typing import NamedTuple

from megatron_pp.device.accelerator import release_cached_memory, synchronize
from megatron_pp.distributed.mesh import Mesh
from megatron_pp.distributed.process import node_name
from megatron_pp.fault_tolerance.sdc.faults import Fault, error_for_wrong_kernel
from megatron_pp.fault_tolerance.sdc.kernel_tests import KernelTest, Measurement
from megatron_pp.utils.liveness import note_progress
from megatron_pp.utils.seeds import derive_seed

logger = logging.getLogger(__name__)

_MOST_REPEATS = 32  # a fault in one call of ten comes back within these 97% of the time


class _Mismatch(NamedTuple):
    """A wrong result in one test on one rank."""

    test: int
    evidence: str


class KernelChecker:
    """Every rank makes one with the same tests, and calls `find_fault` at the same steps."""

    def __init__(self, tests: list[KernelTest], mesh: Mesh) -> None:
        self._tests, self._mesh = tests, mesh
        self._lowest_errors = [math.inf] * len(tests)
        """Each test's lowest error so far, on any rank."""
        self._step_of_mismatch: int | None = None
        """The step at which this rank had a mismatch that did not come back."""
        self._warned_of: set[str] = set()

    def find_fault(self, step: int) -> Fault | None:
        """Returns the ranks with a confirmed wrong result. Raises FaultyRankError if the kernel itself is wrong."""
        mesh = self._mesh
        with mesh.sync_errors():
            measurements = [self._try(test, derive_seed("sdc", step)) for test in self._tests]
        negated = mesh.all_reduce_max(*(-each.error if each else -math.inf for each in measurements))
        self._lowest_errors = [min(lowest, -new) for lowest, new in zip(self._lowest_errors, negated, strict=True)]
        with mesh.sync_errors():
            own = self._confirmed_mismatch(measurements, step)
        if (first := mesh.first_of(own)) is None:
            return None
        by_rank = mesh.gather(own)
        if mesh.world_size > 1 and all(each and each.test == first.value.test for each in by_rank):
            raise error_for_wrong_kernel(first.value.evidence, self._tests[first.value.test].operation, step)
        return Fault([rank for rank, each in enumerate(by_rank) if each], first.value.evidence)

    def _confirmed_mismatch(self, measurements: list[Measurement | None], step: int) -> _Mismatch | None:
        """Returns this rank's second mismatch, if it has one. It logs a warning for a first one that stays alone."""
        for number, measurement in enumerate(measurements):
            if (evidence := self._describe_if_wrong(number, measurement)) is None:
                continue
            if self._step_of_mismatch is not None:
                return _Mismatch(number, f"{evidence}, after another wrong result at step {self._step_of_mismatch}")
            if self._is_wrong_again(number, step):
                return _Mismatch(number, f"{evidence}, and was wrong again when the test was repeated")
            self._step_of_mismatch = step
            logger.warning(
                "possible silent data corruption at step %d, on rank %d on node %s: %s, but %d repeats were right. "
                "The run goes on, and stops if that rank has another wrong result",
                *(step, self._mesh.rank, node_name(), evidence, _MOST_REPEATS),
            )
        return None

    def _is_wrong_again(self, number: int, step: int) -> bool:
        """Repeats a test on the same inputs, since a fault may depend on the data."""
        repeats = (self._try(self._tests[number], derive_seed("sdc", step)) for _ in range(_MOST_REPEATS))
        return any(self._describe_if_wrong(number, measurement) for measurement in repeats)

    def _describe_if_wrong(self, number: int, measurement: Measurement | None) -> str | None:
        test = self._tests[number]
        allowed = min(max(test.tolerance, 2 * self._lowest_errors[number]), test.highest_tolerance)
        if measurement is None or measurement.error <= allowed:
            return None
        return (
            f"the {measurement.result} of {test} differed from {test.reference} by {measurement.error:.2g}, "
            f"where {allowed:.2g} is allowed"
        )

    def _try(self, test: KernelTest, seed: int) -> Measurement | None:
        """Runs a test. One that raises, as when it is out of memory (OOM), is skipped this time, with a warning."""
        note_progress()
        try:
            return test.run(seed)
        except Exception as error:  # a kernel's library may raise anything
            synchronize(self._mesh.device)  # this raises in turn if the GPU has become unusable
            reason = f"{type(error).__name__}: {next(iter(str(error).strip().splitlines()), '')}"
        release_cached_memory(test.winner.problem.device)
        if str(test) not in self._warned_of:
            self._warned_of.add(str(test))
            logger.warning("the SDC check on rank %d could not test %s (%s)", self._mesh.rank, test, reason)
        return None
