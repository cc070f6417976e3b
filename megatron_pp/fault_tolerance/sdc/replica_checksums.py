"""Compares checksums of the weights that several ranks hold, and that should therefore be equal.

One rank, the owner, updates each shard of a weight, and the all-gather then overwrites the other replicas. A flipped
bit thus corrupts one gradient and is gone, or spreads from the owner to all replicas. So comparing the weights only
at a check would miss it. Instead, every step adds the weights that it used to a running checksum.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_pp.distributed.collectives import Peers
from megatron_pp.distributed.mesh import Mesh
from megatron_pp.fault_tolerance.sdc.faults import Fault
from megatron_pp.model.moe.router import Router
from megatron_pp.parallel.runtime.rank_model import RankModel
from megatron_pp.parallel.zero.buckets import Bucket
from megatron_pp.parallel.zero.fsdp import ShardedBucket

_LOWEST = torch.iinfo(torch.int64).min
_ODD = 0x2545F4914F6CDD1D


def _checksums(flat: Tensor, parts: int = 1) -> Tensor:
    """Returns a checksum of each equal part. Integer sums are exact in any order, and any flipped bit changes them."""
    return flat.detach().view(torch.int64).view(parts, -1).sum(1)


def _chained(running: Tensor, sums: Tensor) -> Tensor:
    """Adds a step to a running checksum. In a plain sum, a flipped top bit would cancel itself every second step."""
    return (running ^ (running >> 29 & (1 << 35) - 1)) * _ODD + sums


class _Replicated:
    """Weights that other ranks hold too, in equal parts, of which this rank updates the one numbered `own`."""

    def __init__(self, name: str, parts: int, own: int, changes: bool) -> None:
        self.name, self.parts, self.own = name, parts, own
        self.changes = changes
        """False for frozen weights, in which a flipped bit stays until the check."""
        self.after_update = self.own_checksum()
        self.reset()

    def checksums(self) -> Tensor:
        raise NotImplementedError

    def own_checksum(self) -> Tensor:
        raise NotImplementedError

    def reset(self) -> None:
        self.running = self.after_update.new_zeros(self.parts)
        self.expected = self.after_update.new_zeros(1)
        """The value that `running[own]` has if only updates changed that part."""

    def record_use(self) -> None:
        self.running = _chained(self.running, self.checksums())
        self.expected = _chained(self.expected, self.after_update)


class _ReplicatedBucket(_Replicated):
    def __init__(self, bucket: Bucket) -> None:
        self.bucket, self.has_all_shards = bucket, not isinstance(bucket, ShardedBucket)
        first, last = bucket.slots[-1].name, bucket.slots[0].name
        name = first if first == last else f"the weights from {first} to {last}"
        parts, own = (bucket.replicas.size, bucket.replicas.rank) if self.has_all_shards else (1, 0)
        super().__init__(name, parts, own, bucket.is_trained)

    def checksums(self) -> Tensor:
        return _checksums(self.bucket.weights, self.parts) if self.has_all_shards else self.own_checksum()

    def own_checksum(self) -> Tensor:
        return _checksums(self.bucket.own_weights_without_waiting if self.has_all_shards else self.bucket.own_weights)


class _ReplicatedBiases(_Replicated):
    def __init__(self, routers: list[Router]) -> None:
        self._routers = routers
        super().__init__("the routers' selection biases", 1, 0, changes=True)

    def checksums(self) -> Tensor:
        return self.own_checksum()

    def own_checksum(self) -> Tensor:
        return _checksums(torch.cat([router.selection_bias for router in self._routers]).view(torch.int32).long())


class _Replica(NamedTuple):
    """One rank's replica of a part on which the ranks disagree."""

    part: tuple[int, int, int]
    """Identifies the part on all ranks that hold it: the comparison's number, its first rank, and the place in it."""
    name: str
    checksum: int
    is_intact: bool | None
    """Whether only updates have changed it. None on a rank that does not update it."""


class _Comparison(NamedTuple):
    """A process group, and the weights that should be equal across it."""

    peers: Peers
    parts: list[tuple[_Replicated, range]]
    """The same list on all peers. It is empty on a stage between the two ends of a tied embedding."""


class ReplicaChecksums:
    """Keeps the running checksums. Every rank calls each method. Only `compare` communicates or waits for the GPU."""

    def __init__(self, model: RankModel, mesh: Mesh) -> None:
        self._mesh, self._comparisons = mesh, list[_Comparison]()
        buckets = [_ReplicatedBucket(bucket) for bucket in model.buckets]
        for split, replicas in mesh.replicas.items():
            alike = [weights for weights in buckets if weights.bucket.slots[0].shard.split == split]
            unsharded = [(weights, range(weights.parts)) for weights in alike if weights.has_all_shards]
            self._comparisons += [
                _Comparison(replicas, [*unsharded]),
                _Comparison(mesh.hsdp_peers[split], _own_parts(alike)),
            ]
        routers = [module for module in model.modules() if isinstance(module, Router)]
        self._comparisons.append(_Comparison(mesh.stage, _own_parts([_ReplicatedBiases(routers)] if routers else [])))
        tied = [weights for weights in buckets if weights.bucket.tied_rank is not None]
        self._ends = _Comparison(Peers(mesh.pp, mesh.pp_rank, mesh.pp_group), _own_parts(tied))
        self._comparisons.append(self._ends)
        used = (weights for each in self._comparisons if each.peers.size > 1 for weights, _ in each.parts)
        self._replicated = list(dict.fromkeys(used))

    def record_use(self) -> None:
        """Adds the weights to the running checksums. Call it after a step's backward, and before its update."""
        for weights in self._replicated:
            if weights.changes:
                weights.record_use()

    def record_update(self) -> None:
        """Records the shards that this rank has just updated."""
        for weights in self._replicated:
            if weights.changes:
                weights.after_update = weights.own_checksum()

    def compare(self) -> Fault | None:
        """Compares the weights as they are now, and as each step has used them since the last comparison."""
        for weights in self._replicated:
            weights.record_use()
        differences = [self._differences(comparison) for comparison in self._comparisons]
        fault = None
        if any(self._mesh.all_reduce_max(any(differences))):
            fault = self._locate_fault(differences)
        for weights in self._replicated:
            weights.after_update = weights.own_checksum()  # a callback may have changed all replicas alike
            weights.reset()
        return fault

    def _differences(self, comparison: _Comparison) -> list[int]:
        """Returns the places in the comparison at which some peers differ."""
        peers, parts = comparison
        if peers.size == 1 or not (parts or comparison is self._ends):
            return []
        if parts:
            sums = torch.cat([weights.running[which.start : which.stop] for weights, which in parts])
            bounds = torch.stack([sums, ~sums])
        else:
            bounds = torch.full((2, 1), _LOWEST, device=self._mesh.device)
        dist.all_reduce(bounds, op=dist.ReduceOp.MAX, group=peers.group)
        return (bounds[0] != ~bounds[1]).nonzero().flatten().tolist() if parts else []

    def _locate_fault(self, differences: list[list[int]]) -> Fault:
        own = []
        for number, ((peers, parts), places) in enumerate(zip(self._comparisons, differences, strict=True)):
            listed = [(weights, index) for weights, which in parts for index in which]
            for place in places[:1]:
                (weights, index), first = listed[place], dist.get_global_rank(peers.group, 0)
                checksum = int(weights.running[index])
                is_intact = checksum == int(weights.expected) if index == weights.own else None
                own.append(_Replica((number, first, place), weights.name, checksum, is_intact))
        by_part: defaultdict[object, dict[int, _Replica]] = defaultdict(dict)
        for rank, of_rank in enumerate(self._mesh.gather(own)):
            for replica in of_rank:
                by_part[replica.part][rank] = replica
        return max(map(_fault_among, by_part.values()), key=lambda fault: fault.is_certain)


def _own_parts(weights: Iterable[_Replicated]) -> list[tuple[_Replicated, range]]:
    return [(each, range(each.own, each.own + 1)) for each in weights]


def _fault_among(replicas: dict[int, _Replica]) -> Fault:
    """Names the wrong replicas. The majority is right, or else an owner whose replica only updates have changed."""
    name = next(iter(replicas.values())).name
    ((commonest, count),) = Counter(replica.checksum for replica in replicas.values()).most_common(1)
    intact = {replica.checksum for replica in replicas.values() if replica.is_intact}
    changed = [rank for rank, replica in replicas.items() if replica.is_intact is False]
    if 2 * count > len(replicas) or len(intact) == 1:
        right = commonest if 2 * count > len(replicas) else intact.pop()
        wrong = [rank for rank, replica in replicas.items() if replica.checksum != right]
        return Fault(wrong, f"its replica of {name} has differed from the others since the last check")
    if len(changed) == 1:
        return Fault(changed, f"its replica of {name} changed outside an update, and the others did not follow")
    return Fault(list(replicas), f"their replicas of {name} have differed since the last check", is_certain=False)
