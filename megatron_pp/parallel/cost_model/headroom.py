"""The memory that a rank needs on top of its planned tensors. The fixed parts are round figures, not measurements."""

import math
from typing import NamedTuple

from megatron_pp.config.parallel import ParallelConfig

GB = 1e9

_ALLOCATOR_SHARE = 0.08
_WORKSPACES = 1 * GB
_FOR_A_COMMUNICATOR = 0.3 * GB


class Headroom(NamedTuple):
    allocator_share: float = _ALLOCATOR_SHARE
    """Of the tensors: blocks that are rounded up or lie free between others, and what the plan misses."""
    nccl: float = 0
    workspaces: float = 0
    """Those of cuBLAS, attention and other kernels, and their code."""

    @staticmethod
    def on_a_gpu(parallel: ParallelConfig, ranks: int) -> "Headroom":
        return Headroom(_ALLOCATOR_SHARE, _FOR_A_COMMUNICATOR * communicators(parallel, ranks), _WORKSPACES)

    def on_top_of(self, tensors: float) -> float:
        return self.allocator_share * tensors + self.nccl + self.workspaces

    def usable(self, memory: float) -> float:
        """The most bytes of tensors that fit into `memory` with their headroom."""
        return max(0.0, memory - self.nccl - self.workspaces) / (1 + self.allocator_share)


def communicators(parallel: ParallelConfig, ranks: int) -> int:
    """The process groups that `Mesh` gives a rank, and the pairs in which stages send."""
    pp, tp, cp, ep = parallel.pp, parallel.tp, parallel.cp, parallel.ep
    stage = ranks // pp
    spans = {parts: parallel.ranks_of_a_replica(stage, parts) for parts in (1, tp, ep)}
    # Each group as its size and its stride.
    brief = {(tp, 1), (cp, tp), (tp * cp, 1), (ep, 1), (stage // (tp * cp), tp * cp), (stage, 1)}
    brief.add((parallel.ranks_of_a_replica(stage, math.lcm(tp, ep)), 1))
    replicas = {(span // parts, parts) for parts, span in spans.items()}
    copies = {(stage // span, span) for span in spans.values()}
    groups = [(ranks, 1), (pp, stage), *brief, *replicas, *copies]
    return sum(size > 1 for size, _ in groups) + min(2, pp - 1)
