"""Describes the parts of a parameter.

`Shard` says which part of a whole parameter a rank holds under tensor or expert parallelism. `Stacked` says where one
tensor of a Hugging Face file lies in a parameter that fuses several projections or stacks several experts. A box is a
rectangular slice of a tensor, given by its offsets and its sizes.
"""

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from torch import Tensor


class Shard(NamedTuple):
    """The part of a whole parameter that one rank's tensor holds."""

    shape: tuple[int, ...]
    """The shape of the whole parameter."""
    dim: int
    ranges: tuple[range, ...]
    """The indices along `dim` that the rank's tensor concatenates. A fused weight has a range for each projection."""
    split: Literal["none", "tensor", "expert"]

    @staticmethod
    def whole(parameter: Tensor) -> "Shard":
        """Returns the description of a parameter that is not sharded."""
        return Shard(tuple(parameter.shape), 0, (range(len(parameter) if parameter.ndim else 1),), "none")

    def locate(self, values: Tensor, offsets: Sequence[int] | None = None) -> Iterator[tuple[tuple[int, ...], Tensor]]:
        """Yields views of `values`, a box at `offsets` in the rank's tensor, each with its offsets in the whole."""
        if not values.ndim:
            yield (), values
            return
        at = list(offsets or [0] * values.ndim)
        start = at[self.dim]
        before = 0  # the length of the earlier ranges
        for indices in self.ranges:
            low = max(start, before)
            high = min(start + values.shape[self.dim], before + len(indices))
            if low < high:
                at[self.dim] = indices.start + low - before
                yield tuple(at), values.narrow(self.dim, low - start, high - low)
            before += len(indices)


Shards = dict[Tensor, Shard]
"""The shard of each parameter. A parameter that is absent is not sharded."""


def shard_of(parameter: Tensor, shards: Shards) -> Shard:
    return shards.get(parameter) or Shard.whole(parameter)


def region_at(offsets: Sequence[int], sizes: Sequence[int]) -> tuple[slice, ...]:
    """Returns the slices that select a box."""
    return tuple(slice(at, at + size) for at, size in zip(offsets, sizes, strict=True))


def part_of(size: int, parts: int, index: int) -> range:
    """Returns the indices of part `index` when `size` is divided into `parts`, whose lengths differ by at most one."""
    return range(size * index // parts, size * (index + 1) // parts)


def shrink_to_shard(parameter: Tensor, shard: Shard, shards: Shards) -> None:
    """Shrinks a parameter on the meta device to `shard`, and records that. It works in place, so ties are kept."""
    shape = list(shard.shape)
    shape[shard.dim] = sum(map(len, shard.ranges))
    parameter.data = parameter.new_empty(shape)
    shards[parameter] = shard


class Stacked(NamedTuple):
    """One of the tensors that a parameter stacks: fused projections by rows, and experts in a first dimension."""

    name: str
    offsets: tuple[int, ...]
    box: tuple[int, ...]
    """Its sizes inside the parameter, with a dimension of 1 for its expert if it has one."""
    expert: int | None

    @property
    def shape(self) -> tuple[int, ...]:
        """Returns its own shape, which has no dimension for experts."""
        return self.box if self.expert is None else self.box[1:]

    def overlap(self, region: tuple[slice, ...]) -> tuple[tuple[slice, ...], tuple[slice, ...]] | None:
        """Returns its overlap with a region of the parameter, as slices of that region and of itself, or None."""
        in_region, in_tensor = [], []
        for span, at, size in zip(region, self.offsets, self.box, strict=True):
            start, stop = max(span.start, at), min(span.stop, at + size)
            if start >= stop:
                return None
            in_region.append(slice(start - span.start, stop - span.start))
            in_tensor.append(slice(start - at, stop - at))
        return tuple(in_region), tuple(in_tensor if self.expert is None else in_tensor[1:])

    def of(self, parameter: Tensor) -> Tensor:
        """Returns it as a view of the whole parameter."""
        return parameter[region_at(self.offsets, self.box)].view(self.shape)


def unstack(shape: Sequence[int], has_experts: bool, rows_by_name: dict[str, int]) -> Iterator[Stacked]:
    """Yields the tensors in a parameter of `shape`: each named group of rows in order, once for every expert.

    A single name takes all rows.
    """
    matrix = tuple(shape[1:] if has_experts else shape)
    first_row = 0
    for name, rows in rows_by_name.items():
        offsets, box = (0,) * len(matrix), matrix
        if len(rows_by_name) > 1:
            offsets, box = (first_row, *offsets[1:]), (rows, *matrix[1:])
        if has_experts:
            yield from (Stacked(name, (expert, *offsets), (1, *box), expert) for expert in range(shape[0]))
        else:
            yield Stacked(name, offsets, box, None)
        first_row += rows
