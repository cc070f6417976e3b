"""The z-loss of PaLM (arXiv 2204.02311): the square of each token's log-sum-exp, which keeps the logits from drifting.

The softmax of cross-entropy has that number already, so its kernels add this gradient as they write their own.
"""

from typing import NamedTuple

from torch import Tensor


class ZLoss(NamedTuple):
    """A term for some tokens' logits. It reaches their gradient, and stays out of the loss that is returned."""

    weights: Tensor
    """[tokens]: what each one's squared log-sum-exp is multiplied by."""
    total: Tensor | None = None
    """The weighted term is added to this."""

    def add_to_total(self, lse: Tensor) -> None:
        if self.total is not None:
            self.total.add_((lse.square() * self.weights).sum())


def z_loss_of_tokens(z_loss: ZLoss | None, tokens: slice) -> ZLoss | None:
    return z_loss and ZLoss(z_loss.weights[tokens], z_loss.total)
