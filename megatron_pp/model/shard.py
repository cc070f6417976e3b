"""Which part of a whole parameter a rank's tensor is."""

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from torch import Tensor


class Shard(NamedTuple):
    shape: tuple[int, ...]
    """Of the whole parameter."""
    dim: int
    runs: tuple[range, ...]
    """Indices along `dim`, laid end to end in the rank's tensor. A fused weight has a run of each projection."""
    split: Literal["none", "tensor", "expert"]

    @staticmethod
    def whole(parameter: Tensor) -> "Shard":
        return Shard(tuple(parameter.shape), 0, (range(len(parameter) if parameter.ndim else 1),), "none")

    def locate(self, values: Tensor, offsets: Sequence[int] | None = None) -> Iterator[tuple[tuple[int, ...], Tensor]]:
        """Cuts a box of the rank's tensor, at `offsets` in it, into views with their offsets in the whole."""
        if not values.ndim:
            yield (), values
            return
        at = list(offsets or [0] * values.ndim)
        start, before = at[self.dim], 0
        for run in self.runs:
            low, high = max(start, before), min(start + values.shape[self.dim], before + len(run))
            if low < high:
                at[self.dim] = run.start + low - before
                yield tuple(at), values.narrow(self.dim, low - start, high - low)
            before += len(run)


Shards = dict[Tensor, Shard]
"""By parameter; one that is absent is whole."""


def shard_of(parameter: Tensor, shards: Shards) -> Shard:
    return shards.get(parameter) or Shard.whole(parameter)


def region_at(offsets: Sequence[int], sizes: Sequence[int]) -> tuple[slice, ...]:
    return tuple(slice(at, at + size) for at, size in zip(offsets, sizes, strict=True))


def part_of(size: int, parts: int, index: int) -> range:
    """Parts differ by at most one where `parts` does not divide `size`."""
    return range(size * index // parts, size * (index + 1) // parts)


def cut(parameter: Tensor, shard: Shard, shards: Shards) -> None:
    """Shrinks a parameter on the meta device in place, so that ties hold."""
    shape = list(shard.shape)
    shape[shard.dim] = sum(map(len, shard.runs))
    parameter.data = parameter.new_empty(shape)
    shards[parameter] = shard


# The tensors that one parameter stacks: fused projections by rows, and experts in a first dimension.


class Stacked(NamedTuple):
    """One of them, as a box in the parameter."""

    name: str
    offsets: tuple[int, ...]
    box: tuple[int, ...]
    expert: int | None

    @property
    def shape(self) -> tuple[int, ...]:
        """Its own shape, which has no dimension for experts."""
        return self.box if self.expert is None else self.box[1:]

    def overlap(self, region: tuple[slice, ...]) -> tuple[tuple[slice, ...], tuple[slice, ...]] | None:
        """What it shares with a region of the parameter: the slices of that region, and those of this tensor."""
        in_region, in_tensor = [], []
        for span, at, size in zip(region, self.offsets, self.box, strict=True):
            start, stop = max(span.start, at), min(span.stop, at + size)
            if start >= stop:
                return None
            in_region.append(slice(start - span.start, stop - span.start))
            in_tensor.append(slice(start - at, stop - at))
        return tuple(in_region), tuple(in_tensor if self.expert is None else in_tensor[1:])

    def of(self, parameter: Tensor) -> Tensor:
        return parameter[region_at(self.offsets, self.box)].view(self.shape)


def unstack(shape: Sequence[int], has_experts: bool, rows_by_name: dict[str, int]) -> Iterator[Stacked]:
    """The named runs of rows, in order, and each once for every expert. A single name takes all rows."""
    matrix, first_row = tuple(shape[has_experts:]), 0
    for name, rows in rows_by_name.items():
        offsets, box = (0,) * len(matrix), matrix
        if len(rows_by_name) > 1:
            offsets, box = (first_row, *offsets[1:]), (rows, *matrix[1:])
        if has_experts:
            yield from (Stacked(name, (expert, *offsets), (1, *box), expert) for expert in range(shape[0]))
        else:
            yield Stacked(name, offsets, box, None)
        first_row += rows
