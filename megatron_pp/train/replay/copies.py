"""Compares the copies of weights that should be equal, by checksums.

Each update overwrites the copies with their owner's shard, so a flipped bit spoils one gradient and is then gone, or
is in all copies alike. So every step adds the weights that it used to a running checksum, which a check compares.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_pp.distributed.mesh import Mesh
from megatron_pp.kernels.collectives import Peers
from megatron_pp.model.router import Router
from megatron_pp.parallel.buckets import Bucket
from megatron_pp.parallel.rank_model import RankModel
from megatron_pp.parallel.sharded_weights import ShardedBucket
from megatron_pp.train.replay.faults import Fault
from megatron_pp.train.replay.insides import own_weights_at_once

_LOWEST = torch.iinfo(torch.int64).min
_ODD = 0x2545F4914F6CDD1D


def _checksums(flat: Tensor, parts: int = 1) -> Tensor:
    """[parts]. The sums wrap around, so their order does not matter, and any one flipped bit changes them."""
    return flat.detach().view(torch.int64).view(parts, -1).sum(1)


def _chained(running: Tensor, sums: Tensor) -> Tensor:
    """Not a plain sum, in which a flipped top bit would cancel itself every second step."""
    return (running ^ (running >> 29 & (1 << 35) - 1)) * _ODD + sums


class _Held:
    """Equal parts of some weights, of which this rank updates one. Other ranks hold the same."""

    def __init__(self, name: str, parts: int, own: int, changes: bool) -> None:
        self.name, self.parts, self.own = name, parts, own
        self.changes = changes
        """False for frozen weights, in which a flipped bit stays until the check."""
        self.as_updated = self.own_checksum()
        self.start_over()

    def checksums(self) -> Tensor:
        raise NotImplementedError

    def own_checksum(self) -> Tensor:
        raise NotImplementedError

    def start_over(self) -> None:
        self.running = self.as_updated.new_zeros(self.parts)
        self.expected = self.as_updated.new_zeros(1)
        """What `running[own]` is if that part changed only in updates."""

    def note_use(self) -> None:
        self.running, self.expected = _chained(self.running, self.checksums()), _chained(self.expected, self.as_updated)


class _HeldBucket(_Held):
    def __init__(self, bucket: Bucket) -> None:
        self.bucket, self.is_whole = bucket, not isinstance(bucket, ShardedBucket)
        first, last = bucket.slots[-1].name, bucket.slots[0].name
        name = first if first == last else f"the weights from {first} to {last}"
        parts, own = (bucket.replicas.size, bucket.replicas.rank) if self.is_whole else (1, 0)
        super().__init__(name, parts, own, bucket.is_trained)

    def checksums(self) -> Tensor:
        return _checksums(self.bucket.weights, self.parts) if self.is_whole else self.own_checksum()

    def own_checksum(self) -> Tensor:
        return _checksums(own_weights_at_once(self.bucket) if self.is_whole else self.bucket.own_weights)


class _HeldBiases(_Held):
    def __init__(self, routers: list[Router]) -> None:
        self._routers = routers
        super().__init__("the routers' selection biases", 1, 0, changes=True)

    def checksums(self) -> Tensor:
        return self.own_checksum()

    def own_checksum(self) -> Tensor:
        return _checksums(torch.cat([router.selection_bias for router in self._routers]).view(torch.int32).long())


class _Copy(NamedTuple):
    """One rank's copy of a part on which its holders disagree."""

    part: tuple[int, int, int]
    """Names the part alike on all its holders: the comparison's number, its first rank, and the place in it."""
    name: str
    checksum: int
    is_as_updated: bool | None
    """None on a rank that does not update it."""


class _Comparison(NamedTuple):
    peers: Peers
    parts: list[tuple[_Held, range]]
    """What all the peers hold, in one order. Empty on a stage between the two ends of a tied embedding."""


class Copies:
    """Every rank calls each method. Only `compare` communicates or waits for the card."""

    def __init__(self, model: RankModel, mesh: Mesh) -> None:
        self._mesh, self._comparisons = mesh, list[_Comparison]()
        buckets = [_HeldBucket(bucket) for bucket in model.buckets]
        for split, replicas in mesh.replicas.items():
            alike = [held for held in buckets if held.bucket.slots[0].shard.split == split]
            whole = [(held, range(held.parts)) for held in alike if held.is_whole]
            self._comparisons += [_Comparison(replicas, [*whole]), _Comparison(mesh.copies[split], _own_parts(alike))]
        routers = [module for module in model.modules() if isinstance(module, Router)]
        self._comparisons.append(_Comparison(mesh.stage, _own_parts([_HeldBiases(routers)] if routers else [])))
        tied = [held for held in buckets if held.bucket.tied_rank is not None]
        self._ends = _Comparison(Peers(mesh.pp, mesh.pp_rank, mesh.pp_group), _own_parts(tied))
        self._comparisons.append(self._ends)
        used = (held for each in self._comparisons if each.peers.size > 1 for held, _ in each.parts)
        self._held = list(dict.fromkeys(used))

    def note_use(self) -> None:
        """After a step's passes, and before its update."""
        for held in self._held:
            if held.changes:
                held.note_use()

    def note_update(self) -> None:
        for held in self._held:
            if held.changes:
                held.as_updated = held.own_checksum()

    def compare(self) -> Fault | None:
        """Covers the weights as they are, and as each step used them since the last comparison."""
        for held in self._held:
            held.note_use()
        differences = [self._differences(comparison) for comparison in self._comparisons]
        fault = None
        if any(self._mesh.highest(any(differences))):
            fault = self._judge(differences)
        for held in self._held:
            held.as_updated = held.own_checksum()  # a callback may have changed all copies alike
            held.start_over()
        return fault

    def _differences(self, comparison: _Comparison) -> list[int]:
        """The places in the comparison at which some peers differ."""
        peers, parts = comparison
        if peers.size == 1 or not (parts or comparison is self._ends):
            return []
        if parts:
            sums = torch.cat([held.running[which.start : which.stop] for held, which in parts])
            bounds = torch.stack([sums, ~sums])
        else:
            bounds = torch.full((2, 1), _LOWEST, device=self._mesh.device)
        dist.all_reduce(bounds, op=dist.ReduceOp.MAX, group=peers.group)
        return (bounds[0] != ~bounds[1]).nonzero().flatten().tolist() if parts else []

    def _judge(self, differences: list[list[int]]) -> Fault:
        own = []
        for number, ((peers, parts), places) in enumerate(zip(self._comparisons, differences, strict=True)):
            listed = [(held, index) for held, which in parts for index in which]
            for place in places[:1]:
                (held, index), first = listed[place], dist.get_global_rank(peers.group, 0)
                checksum = int(held.running[index])
                is_as_updated = checksum == int(held.expected) if index == held.own else None
                own.append(_Copy((number, first, place), held.name, checksum, is_as_updated))
        by_part: defaultdict[object, dict[int, _Copy]] = defaultdict(dict)
        for rank, copies in enumerate(self._mesh.gather(own)):
            for copy in copies:
                by_part[copy.part][rank] = copy
        return max(map(_fault_among, by_part.values()), key=lambda fault: fault.is_decided)


def _own_parts(held: Iterable[_Held]) -> list[tuple[_Held, range]]:
    return [(each, range(each.own, each.own + 1)) for each in held]


def _fault_among(copies: dict[int, _Copy]) -> Fault:
    """The right value is that of a majority, or else that of an owner whose copy is still as its update left it."""
    name = next(iter(copies.values())).name
    ((commonest, count),) = Counter(copy.checksum for copy in copies.values()).most_common(1)
    intact = {copy.checksum for copy in copies.values() if copy.is_as_updated}
    changed = [rank for rank, copy in copies.items() if copy.is_as_updated is False]
    if 2 * count > len(copies) or len(intact) == 1:
        right = commonest if 2 * count > len(copies) else intact.pop()
        wrong = [rank for rank, copy in copies.items() if copy.checksum != right]
        return Fault(wrong, f"its copy of {name} has differed from the others since the last check")
    if len(changed) == 1:
        return Fault(changed, f"its copy of {name} changed outside an update, and the others did not follow")
    return Fault(list(copies), f"their copies of {name} have differed since the last check", is_decided=False)
