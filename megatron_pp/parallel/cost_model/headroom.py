"""The memory that a rank needs on top of its planned tensors. The fixed parts are round figures, not measurements."""

import math
from typing import NamedTuple

from megatron_pp.config.parallel import ParallelConfig

GB = 1e9

_ALLOCATOR_SHARE = 0.08
_WORKSPACES = 1 * GB
_FOR_A_COMMUNICATOR = 0.3 * GB


class Headroom(NamedTuple):
    """The GPU memory that goes to fragmentation, NCCL's buffers and kernel workspaces."""

    allocator_share: float = _ALLOCATOR_SHARE
    """The share of the tensors' bytes that is lost to rounding and fragmentation, or that the plan misses."""
    nccl: float = 0
    workspaces: float = 0
    """The bytes of the workspaces and the code of cuBLAS, attention and other kernels."""

    @staticmethod
    def on_a_gpu(parallel: ParallelConfig, ranks: int) -> "Headroom":
        """Returns the headroom of one GPU in a job of `ranks` processes."""
        return Headroom(_ALLOCATOR_SHARE, _FOR_A_COMMUNICATOR * communicators(parallel, ranks), _WORKSPACES)

    def on_top_of(self, tensors: float) -> float:
        """Returns the bytes of headroom for this many bytes of tensors."""
        return self.allocator_share * tensors + self.nccl + self.workspaces

    def usable(self, memory: float) -> float:
        """Returns the most bytes of tensors that fit into `memory` with their headroom."""
        return max(0.0, memory - self.nccl - self.workspaces) / (1 + self.allocator_share)


def communicators(parallel: ParallelConfig, ranks: int) -> int:
    """Counts a rank's NCCL communicators: one for each group of `Mesh`, and one for each pipeline neighbour."""
    pp, tp, cp, ep = parallel.pp, parallel.tp, parallel.cp, parallel.ep
    stage = ranks // pp
    spans = {parts: parallel.ranks_of_a_replica(stage, parts) for parts in (1, tp, ep)}
    # Each group is written as (size, stride). Equal groups within one of the three sets share a communicator.
    for_activations = {(tp, 1), (cp, tp), (tp * cp, 1), (ep, 1), (stage // (tp * cp), tp * cp), (stage, 1)}
    for_activations.add((parallel.ranks_of_a_replica(stage, math.lcm(tp, ep)), 1))
    replicas = {(span // parts, parts) for parts, span in spans.items()}
    hsdp_replicas = {(stage // span, span) for span in spans.values()}
    groups = [(ranks, 1), (pp, stage), *for_activations, *replicas, *hsdp_replicas]
    return sum(size > 1 for size, _ in groups) + min(2, pp - 1)
