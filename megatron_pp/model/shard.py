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
