"""The silent data corruption (SDC) check that the trainer runs every `trainer_cfg.replay_interval` steps."""

from megatron_pp.fault_tolerance.sdc.faults import error_for
from megatron_pp.fault_tolerance.sdc.kernel_checker import KernelChecker
from megatron_pp.fault_tolerance.sdc.kernel_tests import kernel_tests
from megatron_pp.fault_tolerance.sdc.non_finite_tracker import NonFiniteTracker
from megatron_pp.fault_tolerance.sdc.replica_checksums import ReplicaChecksums
from megatron_pp.packed_model import PackedModel, internals_of
from megatron_pp.utils.liveness import limited


class SDCDetector:
    """Checks every rank's weights and kernels. It leaves the model, its optimizer and its random state unchanged."""

    def __init__(self, model: PackedModel) -> None:
        self._mesh, rank_model = model.mesh, internals_of(model).rank_model
        self._kernels = KernelChecker(kernel_tests(rank_model.kernels), model.mesh)
        self.checksums = ReplicaChecksums(rank_model, model.mesh)
        self.non_finite = NonFiniteTracker(rank_model, model.mesh)

    def check(self, step: int) -> None:
        """Raises FaultyRankError on every rank if any rank fails. Every rank calls it."""
        fault = self.checksums.compare()
        # Two replicas may differ with no sign of which is wrong. The kernel tests may then settle it.
        if fault is None or not fault.is_certain:
            with limited("the SDC check"):  # it gets the time of a slow task, as Triton may compile for its shapes
                fault = self._kernels.find_fault(step) or fault
        if fault:
            raise error_for(fault, step, self._mesh)
