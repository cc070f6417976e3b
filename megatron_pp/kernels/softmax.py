"""The softmax of cross-entropy over [tokens, vocab] logits, which it overwrites with their gradient."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from megatron_pp.kernels.collectives import Peers, stack_over

# A CPU walks the softmax's passes over this many logits at a time, so that they stay in its cache.
_CPU_ELEMENTS = 1 << 19

SoftmaxStep = Callable[[Tensor, Tensor, Tensor], Tensor]
"""(logits, targets, each token's weight) -> the weighted loss."""


def rows_at_a_time(logits: Tensor) -> int:
    return max(1, _CPU_ELEMENTS // logits.shape[1]) if logits.is_cpu else len(logits)


def eager_softmax_step(logits: Tensor, targets: Tensor, weights: Tensor) -> Tensor:
    rows = rows_at_a_time(logits)
    losses = []
    for part, target, weight in zip(
        *(t.split(rows) for t in (logits, targets[:, None], weights[:, None])), strict=True
    ):
        scores = part.float().contiguous()
        # The target's probability may underflow, and the highest cannot, so the loss is measured from that one.
        below_highest = scores.amax(1, keepdim=True) - scores.gather(1, target)
        torch.softmax(scores, 1, out=scores)
        losses.append((below_highest - scores.amax(1, keepdim=True).log()) * weight)
        scores.mul_(weight).scatter_add_(1, target, -weight)
        if scores is not part:
            part.copy_(scores)
    return torch.cat(losses).sum()


def statistics(logits: Tensor, columns: Tensor) -> Tensor:
    """[2, tokens]: the log-sum-exp, and the logit in each token's column, or 0 where that is outside."""
    scores, held = logits.float(), columns.clamp(0, logits.shape[1] - 1)
    return torch.stack([scores.logsumexp(1), logits.gather(1, held[:, None])[:, 0].float().where(held == columns, 0)])


def to_gradient(logits: Tensor, columns: Tensor, weights: Tensor, lse: Tensor) -> None:
    is_target = torch.arange(logits.shape[1], device=logits.device) == columns[:, None]
    logits.copy_((logits.float() - lse[:, None]).exp_().sub_(is_target.float()).mul_(weights[:, None]))


class Softmax(NamedTuple):
    """Two passes, between which ranks that split the vocabulary trade two numbers a token."""

    statistics: Callable[[Tensor, Tensor], Tensor]
    to_gradient: Callable[[Tensor, Tensor, Tensor, Tensor], None]
    unsplit: SoftmaxStep | None = None
    """A faster form for a rank that has the whole vocabulary."""

    def step(self, logits: Tensor, targets: Tensor, weights: Tensor, peers: Peers, first_id: int) -> Tensor:
        """The weighted loss, the same on all peers, from this rank's logits of the ids from `first_id` on."""
        if self.unsplit and peers.size == 1:
            return self.unsplit(logits, targets, weights)
        rows = rows_at_a_time(logits)
        parts = list(zip(logits.split(rows), (targets - first_id).split(rows), strict=True))
        lse, picked = own = torch.cat([self.statistics(*part) for part in parts], dim=1)
        if peers.size > 1:
            everyones = stack_over(own, peers)
            lse, picked = everyones[:, 0].logsumexp(0), everyones[:, 1].sum(0)
        for part, part_weights, part_lse in zip(parts, weights.split(rows), lse.split(rows), strict=True):
            self.to_gradient(*part, part_weights, part_lse)
        return ((lse - picked) * weights).sum()


EAGER = Softmax(statistics, to_gradient, eager_softmax_step)
