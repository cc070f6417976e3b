"""The places where a mixer needs what other tensor ranks have. On one device these do nothing.

parallel/model_parallel/tensor_parallel.py replaces them.
"""

from torch import Tensor, nn


class FeatureSum(nn.Module):
    """Turns a sum over this rank's features into one over all."""

    def forward(self, partial: Tensor) -> Tensor:
        return partial


class WholeSequence(nn.Module):
    """Turns this rank's run of the sequence into the tokens that a column-split linear puts out."""

    def forward(self, run: Tensor) -> Tensor:
        return run


class OwnGroups(nn.Module):
    """Turns this rank's share of the key and value features into the whole heads that its queries attend to."""

    def __init__(self, groups: int) -> None:
        super().__init__()
        self.groups = groups

    def forward(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        return k, v
