"""Defines the z-loss of PaLM (arXiv 2204.02311), which keeps the logits from drifting.

It is the square of each token's log-sum-exp. The cross-entropy kernels have that number already, so they add this
gradient as they write their own.
"""

from typing import NamedTuple

from torch import Tensor


class ZLoss(NamedTuple):
    """The z-loss of some tokens. It adds to the gradient of their logits, but not to the loss that is returned."""

    weights: Tensor
    """The factor of each token's squared log-sum-exp, as [tokens]."""
    total: Tensor | None = None
    """An optional accumulator for the weighted z-loss, for logging."""

    def add_to_total(self, lse: Tensor) -> None:
        if self.total is not None:
            self.total.add_((lse.square() * self.weights).sum())


def z_loss_of_tokens(z_loss: ZLoss | None, tokens: slice) -> ZLoss | None:
    """Returns the z-loss restricted to a slice of the tokens, or None if there is no z-loss."""
    return z_loss and ZLoss(z_loss.weights[tokens], z_loss.total)
