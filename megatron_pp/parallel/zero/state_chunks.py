"""Describes a rank's shard of the weights and optimizer state as chunks, which checkpoints store."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch import Tensor

from megatron_pp.model.shard import region_at
from megatron_pp.parallel.zero.buckets import Bucket

WEIGHTS = "model"
MASTER_WEIGHTS = "optimizer.master"

# A reader loads a stored chunk whole, so this bounds its extra memory.
_MAX_CHUNK_ELEMENTS = 1 << 22


class Chunk(NamedTuple):
    """A rectangular box of values inside a tensor that has a global name and shape."""

    group: str
    """The group is `model`, or `optimizer.` and then `master`, `exp_avg`, `exp_avg_sq`, `momentum` or `TAG.NAME`.

    The last form is for the state of a plug-in optimizer.
    """
    name: str
    shape: tuple[int, ...]
    """The shape of the global tensor."""
    offsets: tuple[int, ...]
    values: Tensor

    @property
    def key(self) -> str:
        return f"{self.group}.{self.name}"

    @property
    def region(self) -> tuple[slice, ...]:
        return region_at(self.offsets, self.values.shape)


def whole_chunk(name: str, weights: Tensor) -> Chunk:
    """Returns one chunk that covers all of a weight."""
    return Chunk(WEIGHTS, name, tuple(weights.shape), (0,) * weights.ndim, weights.detach())


def shard_chunks(group: str, bucket: Bucket, shard: Tensor) -> Iterator[Chunk]:
    """Yields views of `shard`, a flat tensor laid out like this rank's shard of `bucket`. Padding is left out."""
    for slot, in_parameter, in_shard in bucket.pieces():
        shape = tuple(slot.parameter.shape)
        position = in_shard.start
        for offsets, sizes in boxes(shape, in_parameter.start, in_parameter.stop):
            end = position + math.prod(sizes)
            for in_whole, values in slot.shard.locate(shard[position:end].view(sizes), offsets):
                yield Chunk(group, slot.name, slot.shard.shape, in_whole, values)
            position = end


def boxes(shape: Sequence[int], start: int, stop: int) -> Iterator[tuple[tuple[int, ...], tuple[int, ...]]]:
    """Yields the (offsets, sizes) of boxes that cover elements `start` to `stop` of a flattened tensor, in order."""
    if not shape:  # a single number
        yield (), ()
        return
    row_size = math.prod(shape[1:])
    while start < stop:
        row, within = divmod(start, row_size)
        rows = 0 if within else min(stop - start, _MAX_CHUNK_ELEMENTS) // row_size
        if rows:
            yield (row, *[0] * len(shape[1:])), (rows, *shape[1:])
            start += rows * row_size
        else:
            end = min(row_size, within + stop - start)
            for offsets, sizes in boxes(shape[1:], within, end):
                yield (row, *offsets), (1, *sizes)
            start += end - within
