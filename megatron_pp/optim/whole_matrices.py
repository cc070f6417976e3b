"""Whole matrices from sharded state. Each is put together on one rank of its stage, changed there, and sent back."""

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
"""Works in place on `[matrices, rows, columns]` stacks, and is told whether those matrices decay."""
Observe = Callable[[Bucket, str, Tensor, Tensor], None]
"""Takes a bucket, the name of a parameter in it, and the old and new values of a part of that."""


def is_updated_whole(cfg: OptimConfig | None, declaration: Declaration) -> bool:
    """Whether the optimizer needs this parameter's matrices whole."""
    if cfg is None or declaration.role not in ("matrix", "expert_matrix"):
        return False
    return cfg.optimizer.whole_matrices if cfg.optimizer else cfg.name == "muon"


def bucket_kind(cfg: OptimConfig | None, declaration: Declaration) -> tuple[bool, bool]:
    """A bucket of such matrices holds nothing else, and either all of it decays or none."""
    return (True, declaration.decays) if is_updated_whole(cfg, declaration) else (False, False)


class _Part(NamedTuple):
    """A box of one projection of one expert, however the parameters stack them."""

    matrix: str
    shape: tuple[int, ...]
    region: tuple[slice, ...]
    decays: bool

    @property
    def numel(self) -> int:
        return math.prod(span.stop - span.start for span in self.region)


class _Place(NamedTuple):
    """Where a part lies in a shard. A view would not do, as offloading replaces the tensors."""

    bucket: int
    parameter: str
    size: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int

    def view(self, shards: Shards) -> Tensor:
        shard = shards[self.bucket]
        return shard.as_strided(self.size, self.stride, int(shard.storage_offset()) + self.offset)


class _Wave(NamedTuple):
    """One exchange between the ranks. Several keep the memory bounded."""

    sent: list[int]
    """By number among this rank's parts, in the order of the ranks that they go to."""
    received: list[_Part]
    sent_sizes: list[int]
    """Elements for each rank."""
    received_sizes: list[int]
    crosses_ranks: bool


class WholeMatrices:
    def __init__(self, buckets: Sequence[Bucket], mesh: Mesh, tensors_per_matrix: int = 1) -> None:
        self._buckets, self._peers, self._device = buckets, mesh.one_replica, mesh.device
        self._wave_elements = WAVE_ELEMENTS // tensors_per_matrix
        self._own_parts = [] if mesh.device.type == "meta" else list(_parts_of(buckets))
        self._waves = [] if mesh.device.type == "meta" else self._plan_waves()
        if any(wave.crosses_ranks for wave in self._waves):
            self._connect(mesh.device)

    def _connect(self, device: torch.device) -> None:
        """NCCL connects two ranks when they first trade, which should not be in the middle of a step."""
        waves = self._waves
        trades = [
            int(any(wave.sent_sizes[r] or wave.received_sizes[r] for wave in waves)) for r in range(self._peers.size)
        ]
        incoming, outgoing = torch.zeros(2, sum(trades), device=device)
        dist.all_to_all_single(incoming, outgoing, trades, trades, self._peers.group)

    def apply(
        self, change: Change, written: Sequence[Shards], read: Sequence[Shards] = (), observe: Observe | None = None
    ) -> None:
        """`change` gets a stack for each of `written`, then of `read`. Only the former are sent back.

        `observe` sees each of this rank's parts of the first of `written`, before that is overwritten.
        """
        for wave in self._waves:
            places = [self._own_parts[number][1] for number in wave.sent]
            views = [[place.view(shards) for place in places] for shards in (*written, *read)]
            nothing = torch.empty(0, dtype=torch.float32, device=self._device)
            outgoing = (torch.cat([nothing, *(view.to(self._device).flatten() for view in mine)]) for mine in views)
            incoming = [self._trade(wave, flat, wave.sent_sizes, wave.received_sizes) for flat in outgoing]
            _change_whole(change, wave.received, incoming, len(written))
            for mine, flat in zip(views[: len(written)], incoming, strict=False):
                returned = self._trade(wave, flat, wave.received_sizes, wave.sent_sizes)
                parts = returned.split([view.numel() for view in mine])
                for place, view, values in zip(places, mine, parts, strict=True):
                    if observe and mine is views[0]:
                        observe(self._buckets[place.bucket], place.parameter, view, values)
                    view.copy_(values.view_as(view))

    def _trade(self, wave: _Wave, outgoing: Tensor, sent_sizes: list[int], received_sizes: list[int]) -> Tensor:
        if not wave.crosses_ranks:
            return outgoing
        incoming = outgoing.new_empty(sum(received_sizes))
        dist.all_to_all_single(incoming, outgoing, received_sizes, sent_sizes, self._peers.group)
        return incoming

    def _plan_waves(self) -> list[_Wave]:
        size, me = self._peers.size, self._peers.rank
        everyones = [[part for part, _ in self._own_parts]] * size
        if size > 1:
            dist.all_gather_object(everyones, everyones[0], self._peers.group)
        places = dict(_assign(everyones, self._wave_elements))
        count = 1 + max((wave for _, wave in places.values()), default=-1)
        sent: list[list[list[int]]] = [[[] for _ in range(size)] for _ in range(count)]
        received: list[list[list[_Part]]] = [[[] for _ in range(size)] for _ in range(count)]
        crossing = set()
        for holder, parts in enumerate(everyones):
            for number, part in enumerate(parts):
                owner, wave = places[part.matrix]
                if holder == me:
                    sent[wave][owner].append(number)
                if owner == me:
                    received[wave][holder].append(part)
                if owner != holder:
                    crossing.add(wave)
        return [
            _Wave(
                [number for numbers in sent[wave] for number in numbers],
                [part for parts in received[wave] for part in parts],
                [sum(everyones[me][number].numel for number in numbers) for numbers in sent[wave]],
                [sum(part.numel for part in parts) for parts in received[wave]],
                wave in crossing,
            )
            for wave in range(count)
        ]


def _parts_of(buckets: Sequence[Bucket]) -> Iterator[tuple[_Part, _Place]]:
    for number, bucket in enumerate(buckets):
        declarations = {slot.name: slot.declaration for slot in bucket.slots}
        shard = bucket.own_weights
        for chunk in shard_chunks("", bucket, shard):
            declaration, (*experts, rows, columns) = declarations[chunk.name], chunk.region
            matrices = enumerate(chunk.values, experts[0].start) if experts else [(0, chunk.values)]
            projections = enumerate(declaration.projections(chunk.shape[-2]))
            for (index, projection), (expert, values) in itertools.product(projections, matrices):
                name, shape = f"{chunk.name}:{index}:{expert}", (projection.height, chunk.shape[-1])
                row_stride, column_stride = values.stride()
                stride = projection.period * row_stride, row_stride, column_stride
                for own_rows, first, runs, length in _runs_in(rows, projection):
                    offset = int(values.storage_offset() - shard.storage_offset()) + (first - rows.start) * row_stride
                    place = _Place(number, chunk.name, (runs, length, values.shape[1]), stride, offset)
                    yield _Part(name, shape, (own_rows, columns), declaration.decays), place


def _runs_in(rows: slice, projection: ProjectionRows) -> Iterator[tuple[slice, int, int, int]]:
    """Cuts a projection's share of these rows of a weight into groups of equal runs.

    Yields each group's rows in the projection, its first row in the weight, and the count and length of its runs.
    """

    def own_rows_before(row: int) -> int:
        turns, within = divmod(max(row - projection.first, 0), projection.period)
        return min(turns * projection.length + min(within, projection.length), projection.height)

    grid = projection.runs, projection.length
    for (run, within), (runs, length) in boxes(grid, own_rows_before(rows.start), own_rows_before(rows.stop)):
        start = run * projection.length + within
        yield slice(start, start + runs * length), projection.first + run * projection.period + within, runs, length


def _change_whole(change: Change, parts: list[_Part], flats: list[Tensor], written: int) -> None:
    """Each of `flats` holds the values of `parts` end to end. The first `written` of them get the changed values."""
    pieces = [flat.split([part.numel for part in parts]) for flat in flats]
    alike: dict[tuple[tuple[int, ...], bool], list[int]] = defaultdict(list)
    for number, part in enumerate(parts):
        alike[part.shape, part.decays].append(number)
    for (shape, decays), numbers in alike.items():
        index = {name: place for place, name in enumerate(dict.fromkeys(parts[n].matrix for n in numbers))}
        stacks = [flat.new_empty(len(index), *shape) for flat in flats]
        pairs = [
            (stack[index[parts[n].matrix]][parts[n].region], values[n])
            for stack, values in zip(stacks, pieces, strict=True)
            for n in numbers
        ]
        for box, piece in pairs:
            box.copy_(piece.view_as(box))
        change(stacks, decays)
        for box, piece in pairs[: written * len(numbers)]:
            piece.view_as(box).copy_(box)


def _assign(everyones: Sequence[Sequence[_Part]], wave_elements: int) -> Iterator[tuple[str, tuple[int, int]]]:
    """Each matrix's rank and wave: its holder if it has only one, else the least busy rank."""
    holders: dict[tuple[str, tuple[int, ...]], set[int]] = defaultdict(set)
    for rank, parts in enumerate(everyones):
        for part in parts:
            holders[part.matrix, part.shape].add(rank)
    work, elements = [0] * len(everyones), [0] * len(everyones)

    def give(shape: tuple[int, ...], rank: int) -> tuple[int, int]:
        wave = elements[rank] // wave_elements
        elements[rank] += min(math.prod(shape), wave_elements)
        work[rank] += math.prod(shape) * min(shape)
        return rank, wave

    yield from ((name, give(shape, min(ranks))) for (name, shape), ranks in holders.items() if len(ranks) == 1)
    idlest = sorted((busy, rank) for rank, busy in enumerate(work))
    for name, shape in sorted(
        (key for key, ranks in holders.items() if len(ranks) > 1), key=lambda k: -math.prod(k[1])
    ):
        rank = idlest[0][1]
        yield name, give(shape, rank)
        heapq.heapreplace(idlest, (work[rank], rank))
