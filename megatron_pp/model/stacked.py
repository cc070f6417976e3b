"""The tensors that one parameter stacks: fused projections by rows, and experts in a first dimension."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch import Tensor

from megatron_pp.model.shard import region_at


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
