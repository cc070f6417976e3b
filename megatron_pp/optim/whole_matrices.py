"""Runs an optimizer that needs whole matrices, such as Muon, on sharded state.

ZeRO's shards and tensor parallelism divide a matrix among the ranks of a pipeline stage, but orthogonalisation needs
all of it. So each matrix is given one owner, and an update goes like this:

1. An all-to-all sends every part of a matrix to its owner.
2. The owner assembles its matrices, stacks those of equal shape, and changes them in place.
3. A second all-to-all returns the parts to their shards.

A matrix here is one projection of one expert, however the parameters fuse and stack them. One that lies on a single
rank stays there, and the others go to the least busy ranks. To bound the memory, the matrices are handled in waves,
each with its own all-to-alls. All of this is planned once, at start-up.
"""

import heapq
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from megatron_pp.config.optim import OptimConfig
from megatron_pp.distributed.mesh import Mesh
from megatron_pp.model.modules.described import Declaration, ProjectionRows
from megatron_pp.parallel.cost_model.state_memory import WAVE_ELEMENTS
from megatron_pp.parallel.zero.buckets import Bucket
from megatron_pp.parallel.zero.state_chunks import boxes, shard_chunks

Shards = Sequence[Tensor]
"""For each bucket, a flat tensor that is laid out like this rank's shard of it."""
Change = Callable[[list[Tensor], bool], None]
"""A function that changes stacks of [matrices, rows, columns] in place. It is told whether those matrices decay."""
Observe = Callable[[Bucket, str, Tensor, Tensor], None]
"""A function that is given a bucket, the name of a parameter in it, and the old and new values of a part of that."""


def is_updated_whole(cfg: OptimConfig | None, declaration: Declaration) -> bool:
    """Returns whether the optimizer needs this parameter's matrices whole."""
    if cfg is None or declaration.role not in ("matrix", "expert_matrix"):
        return False
    return cfg.optimizer.whole_matrices if cfg.optimizer else cfg.name == "muon"


def bucket_kind(cfg: OptimConfig | None, declaration: Declaration) -> tuple[bool, bool]:
    """Returns a key that parameters must share to share a bucket.

    A bucket of matrices that are updated whole holds nothing else, and either all of it decays or none of it.
    """
    return (True, declaration.decays) if is_updated_whole(cfg, declaration) else (False, False)


class _Part(NamedTuple):
    """A rectangular part of one matrix. `shape` is the whole matrix's, and `region` is the part's place in it."""

    matrix: str
    shape: tuple[int, ...]
    region: tuple[slice, ...]
    decays: bool

    @property
    def numel(self) -> int:
        return math.prod(span.stop - span.start for span in self.region)


class _Place(NamedTuple):
    """Where a part lies in a shard. A view cannot be kept instead, since offloading replaces the tensors."""

    bucket: int
    parameter: str
    size: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int

    def view(self, shards: Shards) -> Tensor:
        shard = shards[self.bucket]
        return shard.as_strided(self.size, self.stride, int(shard.storage_offset()) + self.offset)


class _Wave(NamedTuple):
    """The matrices that share one round of all-to-alls, as this rank sees them."""

    sent: list[int]
    """The indices of this rank's parts that it sends, in the order of the ranks that they go to."""
    received: list[_Part]
    sent_sizes: list[int]
    """The number of elements that go to each rank."""
    received_sizes: list[int]
    crosses_ranks: bool


class _Assignment(NamedTuple):
    """The rank that changes a matrix, and the wave in which it does."""

    owner: int
    wave: int


class WholeMatrices:
    """The plan by which the matrices of these buckets are assembled and returned. Every rank must build it."""

    def __init__(self, buckets: Sequence[Bucket], mesh: Mesh, tensors_per_matrix: int = 1) -> None:
        self._buckets = buckets
        self._peers = mesh.one_replica
        self._device = mesh.device
        self._wave_elements = WAVE_ELEMENTS // tensors_per_matrix
        self._own_parts = [] if mesh.device.type == "meta" else list(_parts_of(buckets))
        self._waves = [] if mesh.device.type == "meta" else self._plan_waves()
        if any(wave.crosses_ranks for wave in self._waves):
            self._connect(mesh.device)

    def _connect(self, device: torch.device) -> None:
        """Runs a tiny all-to-all, so that NCCL connects the ranks now and not in the middle of the first step."""
        sizes = [
            int(any(wave.sent_sizes[rank] or wave.received_sizes[rank] for wave in self._waves))
            for rank in range(self._peers.size)
        ]
        incoming, outgoing = torch.zeros(2, sum(sizes), device=device)
        dist.all_to_all_single(incoming, outgoing, sizes, sizes, self._peers.group)

    def apply(
        self, change: Change, written: Sequence[Shards], read: Sequence[Shards] = (), observe: Observe | None = None
    ) -> None:
        """Assembles the matrices, calls `change` on them, and writes the results back to the shards.

        `change` gets a stack for each of `written`, and then one for each of `read`. Only the former are sent back.
        `observe` sees each of this rank's parts of the first of `written`, before that is overwritten.
        """
        for wave in self._waves:
            places = [self._own_parts[number][1] for number in wave.sent]
            views = [[place.view(shards) for place in places] for shards in (*written, *read)]
            nothing = torch.empty(0, dtype=torch.float32, device=self._device)
            outgoing = (
                torch.cat([nothing, *(view.to(self._device).flatten() for view in own_views)]) for own_views in views
            )
            incoming = [self._all_to_all(wave, flat, wave.sent_sizes, wave.received_sizes) for flat in outgoing]
            _change_whole(change, wave.received, incoming, len(written))
            for own_views, flat in zip(views[: len(written)], incoming, strict=False):
                returned = self._all_to_all(wave, flat, wave.received_sizes, wave.sent_sizes)
                parts = returned.split([view.numel() for view in own_views])
                for place, view, values in zip(places, own_views, parts, strict=True):
                    if observe and own_views is views[0]:
                        observe(self._buckets[place.bucket], place.parameter, view, values)
                    view.copy_(values.view_as(view))

    def _all_to_all(self, wave: _Wave, outgoing: Tensor, sent_sizes: list[int], received_sizes: list[int]) -> Tensor:
        if not wave.crosses_ranks:
            return outgoing
        incoming = outgoing.new_empty(sum(received_sizes))
        dist.all_to_all_single(incoming, outgoing, received_sizes, sent_sizes, self._peers.group)
        return incoming

    def _plan_waves(self) -> list[_Wave]:
        size = self._peers.size
        me = self._peers.rank
        parts_by_rank = [[part for part, _ in self._own_parts]] * size
        if size > 1:
            dist.all_gather_object(parts_by_rank, parts_by_rank[0], self._peers.group)
        assignments = _assign(parts_by_rank, self._wave_elements)
        count = 1 + max((assignment.wave for assignment in assignments.values()), default=-1)
        sent: list[list[list[int]]] = [[[] for _ in range(size)] for _ in range(count)]
        received: list[list[list[_Part]]] = [[[] for _ in range(size)] for _ in range(count)]
        crossing = set()
        for holder, parts in enumerate(parts_by_rank):
            for number, part in enumerate(parts):
                owner, wave = assignments[part.matrix]
                if holder == me:
                    sent[wave][owner].append(number)
                if owner == me:
                    received[wave][holder].append(part)
                if owner != holder:
                    crossing.add(wave)
        return [
            _Wave(
                sent=[number for numbers in sent[wave] for number in numbers],
                received=[part for parts in received[wave] for part in parts],
                sent_sizes=[sum(parts_by_rank[me][number].numel for number in numbers) for numbers in sent[wave]],
                received_sizes=[sum(part.numel for part in parts) for parts in received[wave]],
                crosses_ranks=wave in crossing,
            )
            for wave in range(count)
        ]


def _parts_of(buckets: Sequence[Bucket]) -> Iterator[tuple[_Part, _Place]]:
    """Yields the parts of matrices that this rank's shards hold, each with its place in the shard."""
    for number, bucket in enumerate(buckets):
        declarations = {slot.name: slot.declaration for slot in bucket.slots}
        shard = bucket.own_weights
        for chunk in shard_chunks("", bucket, shard):
            declaration = declarations[chunk.name]
            *experts, rows, columns = chunk.region
            matrices = enumerate(chunk.values, experts[0].start) if experts else [(0, chunk.values)]
            projections = enumerate(declaration.projections(chunk.shape[-2]))
            for (index, projection), (expert, values) in itertools.product(projections, matrices):
                name = f"{chunk.name}:{index}:{expert}"
                shape = (projection.height, chunk.shape[-1])
                row_stride, column_stride = values.stride()
                stride = projection.period * row_stride, row_stride, column_stride
                for own_rows, first, blocks, length in _blocks_in(rows, projection):
                    offset = int(values.storage_offset() - shard.storage_offset()) + (first - rows.start) * row_stride
                    place = _Place(number, chunk.name, (blocks, length, values.shape[1]), stride, offset)
                    yield _Part(name, shape, (own_rows, columns), declaration.decays), place


def _blocks_in(rows: slice, projection: ProjectionRows) -> Iterator[tuple[slice, int, int, int]]:
    """Divides the rows that a projection has among these `rows` of a weight into groups of equally long blocks.

    Yields each group's rows in the projection, its first row in the weight, and the number and length of its blocks.
    """

    def own_rows_before(row: int) -> int:
        cycles, within = divmod(max(row - projection.first, 0), projection.period)
        return min(cycles * projection.length + min(within, projection.length), projection.height)

    grid = projection.blocks, projection.length
    for (block, within), (blocks, length) in boxes(grid, own_rows_before(rows.start), own_rows_before(rows.stop)):
        start = block * projection.length + within
        first_in_weight = projection.first + block * projection.period + within
        yield slice(start, start + blocks * length), first_in_weight, blocks, length


def _change_whole(change: Change, parts: list[_Part], flats: list[Tensor], written: int) -> None:
    """Assembles whole matrices from their parts, and calls `change` on those of each shape.

    Each of `flats` holds the values of `parts` end to end. The first `written` of them get the changed values.
    """
    pieces = [flat.split([part.numel for part in parts]) for flat in flats]
    alike: dict[tuple[tuple[int, ...], bool], list[int]] = defaultdict(list)
    for number, part in enumerate(parts):
        alike[part.shape, part.decays].append(number)
    for (shape, decays), numbers in alike.items():
        index = {name: place for place, name in enumerate(dict.fromkeys(parts[n].matrix for n in numbers))}
        stacks = [flat.new_empty(len(index), *shape) for flat in flats]
        copies = [
            (stack[index[parts[n].matrix]][parts[n].region], values[n])
            for stack, values in zip(stacks, pieces, strict=True)
            for n in numbers
        ]
        for box, piece in copies:
            box.copy_(piece.view_as(box))
        change(stacks, decays)
        for box, piece in copies[: written * len(numbers)]:
            piece.view_as(box).copy_(box)


def _assign(parts_by_rank: Sequence[Sequence[_Part]], wave_elements: int) -> dict[str, _Assignment]:
    """Gives each matrix an owner and a wave. The owner is its holder if it has only one, else the least busy rank."""
    holders: dict[str, set[int]] = defaultdict(set)
    shapes = {}
    for rank, parts in enumerate(parts_by_rank):
        for part in parts:
            holders[part.matrix].add(rank)
            shapes[part.matrix] = part.shape
    assignments = {}
    work = [0] * len(parts_by_rank)
    elements = [0] * len(parts_by_rank)

    def give(matrix: str, rank: int) -> None:
        shape = shapes[matrix]
        assignments[matrix] = _Assignment(owner=rank, wave=elements[rank] // wave_elements)
        elements[rank] += min(math.prod(shape), wave_elements)
        work[rank] += math.prod(shape) * min(shape)

    for matrix, ranks in holders.items():
        if len(ranks) == 1:
            give(matrix, min(ranks))
    sharded = [matrix for matrix, ranks in holders.items() if len(ranks) > 1]
    least_busy = sorted((busy, rank) for rank, busy in enumerate(work))
    for matrix in sorted(sharded, key=lambda matrix: -math.prod(shapes[matrix])):
        _, rank = least_busy[0]
        give(matrix, rank)
        heapq.heapreplace(least_busy, (work[rank], rank))
    return assignments
