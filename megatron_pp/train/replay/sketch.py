"""Small summaries of a trial's results, which show a wrong element and forgive rounding."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

_LINE = 64  # sums that share a measure of their size
_MOST_SUMS = 1 << 20
_LARGEST = 1e30
ABSURD = 2.0**30
"""No sum of a trial comes near it, as its operands are about 1."""


def sketch_of(tensor: Tensor) -> Tensor:
    """[lines, _LINE + 1]: sums of neighbouring elements, and last the size that is usual for that line's sums.

    Up to `_MOST_SUMS` elements, each sum is a single one.
    """
    flat, block = tensor.detach().flatten(), 1 << max(0, math.ceil(math.log2(tensor.numel() / _MOST_SUMS)))
    if spare := -len(flat) % (_LINE * block):
        flat = torch.nn.functional.pad(flat, (0, spare))
    lines = flat.view(-1, _LINE, block)
    sums = lines.sum(2, dtype=torch.float32) if block > 1 else lines[..., 0].float()
    sizes = torch.linalg.vector_norm(lines, dim=(1, 2), dtype=torch.float32) / _LINE**0.5
    sizes += sizes.square().mean().sqrt()  # a line near zero may be the difference of larger numbers
    return torch.cat([sums, sizes[:, None]], dim=1).nan_to_num_(_LARGEST).clamp_(-_LARGEST, _LARGEST)


class Gap(NamedTuple):
    """Where results that should be equal lie furthest apart."""

    excess: float
    """The distance over what rounding may cause."""
    place: int
    """In the flattened sums."""


class Envelope(NamedTuple):
    """The lowest and the highest of several sketches, element by element."""

    low: Tensor
    high: Tensor

    def including(self, sketch: Tensor) -> "Envelope":
        return Envelope(self.low.minimum(sketch), self.high.maximum(sketch))

    def widest_gap(self, tolerance: float) -> Gap:
        low, high = self.low[:, :_LINE], self.high[:, :_LINE]
        # By the smaller result, so that a huge error does not widen its own allowance.
        allowed = tolerance * (self.low[:, _LINE:] + low.abs().minimum(high.abs())) + 1 / _LARGEST
        excess, place = ((high - low) / allowed).flatten().max(0)
        return Gap(float(excess), int(place))

    def at(self, place: int) -> tuple[float, float]:
        line, column = divmod(place, _LINE)
        return float(self.low[line, column]), float(self.high[line, column])


def line_of(place: int) -> int:
    return place // _LINE
