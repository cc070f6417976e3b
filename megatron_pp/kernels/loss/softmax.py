"""Implements vocab-parallel cross-entropy over [tokens, vocab] logits, which it overwrites with their gradient."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from megatron_pp.distributed.collectives import Peers, all_gather_stacked
from megatron_pp.kernels.loss.z_loss import ZLoss

# A CPU walks the softmax's passes over this many logits at a time, so that they stay in its cache.
_CPU_ELEMENTS = 1 << 19

UnsplitStep = Callable[[Tensor, Tensor, Tensor, Tensor | None], tuple[Tensor, Tensor]]
"""A kernel for the whole vocabulary.

It maps (logits, targets, each token's weight, each token's z-loss weight or None) to the weighted cross-entropy and
each token's log-sum-exp.
"""


def rows_at_a_time(logits: Tensor) -> int:
    """Returns the number of rows to process at a time: what fits in a CPU's cache, or all of them on a GPU."""
    return max(1, _CPU_ELEMENTS // logits.shape[1]) if logits.is_cpu else len(logits)


def _row_slices(logits: Tensor) -> Iterator[slice]:
    rows = rows_at_a_time(logits)
    return (slice(start, start + rows) for start in range(0, len(logits), rows))


def eager_softmax_step(
    logits: Tensor, targets: Tensor, weights: Tensor, z_weights: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Implements `UnsplitStep` with PyTorch's softmax."""
    losses, lses = [], []
    for rows in _row_slices(logits):
        part, target, weight = logits[rows], targets[rows, None], weights[rows, None]
        scores = part.float().contiguous()
        # The target's probability may underflow, and the highest cannot, so the loss is measured from that one.
        highest = scores.amax(1, keepdim=True)
        below_highest = highest - scores.gather(1, target)
        torch.softmax(scores, 1, out=scores)
        log_of_likeliest = scores.amax(1, keepdim=True).log()
        losses.append((below_highest - log_of_likeliest) * weight)
        lses.append(highest - log_of_likeliest)
        prob_weights = weight if z_weights is None else weight + 2 * z_weights[rows, None] * lses[-1]
        scores.mul_(prob_weights).scatter_add_(1, target, -weight)
        if scores is not part:
            part.copy_(scores)
    return torch.cat(losses).sum(), torch.cat(lses)[:, 0]


def statistics(logits: Tensor, columns: Tensor) -> Tensor:
    """Returns [2, tokens]: the log-sum-exp, and the logit in each token's column, or 0 if that is out of range."""
    scores = logits.float()
    clamped = columns.clamp(0, logits.shape[1] - 1)
    lse = scores.logsumexp(1)
    target_logits = logits.gather(1, clamped[:, None])[:, 0].float().where(clamped == columns, 0)
    return torch.stack([lse, target_logits])


def to_gradient(logits: Tensor, columns: Tensor, weights: Tensor, lse: Tensor, z_weights: Tensor | None) -> None:
    """Overwrites each logit with weight * (prob - is_target), plus 2 * z_weight * lse * prob for a z-loss."""
    is_target = torch.arange(logits.shape[1], device=logits.device) == columns[:, None]
    probs = (logits.float() - lse[:, None]).exp_()
    if z_weights is None:
        logits.copy_(probs.sub_(is_target.float()).mul_(weights[:, None]))
    else:
        logits.copy_(probs.mul_((weights + 2 * z_weights * lse)[:, None]).sub_(is_target * weights[:, None]))


class Softmax(NamedTuple):
    """A cross-entropy kernel in two passes. Between them, tensor-parallel ranks all-gather two numbers a token."""

    statistics: Callable[[Tensor, Tensor], Tensor]
    to_gradient: Callable[[Tensor, Tensor, Tensor, Tensor, Tensor | None], None]
    unsplit: UnsplitStep | None = None
    """A faster form for a rank that has the whole vocabulary."""

    @property
    def is_compiled(self) -> bool:
        """Returns whether `torch.compile` made its passes, so that each new token count would recompile them."""
        return hasattr(self.statistics, "get_compiler_config")

    def step(
        self, logits: Tensor, targets: Tensor, weights: Tensor, peers: Peers, first_id: int, z_loss: ZLoss | None = None
    ) -> Tensor:
        """Returns the weighted cross-entropy, and overwrites the logits with their gradient.

        `logits` are this rank's, for the token ids from `first_id` on. The result is the same on all peers.
        """
        z_weights = z_loss.weights if z_loss else None
        if self.unsplit and peers.size == 1:
            loss, lse = self.unsplit(logits, targets, weights, z_weights)
        else:
            columns = targets - first_id
            own = torch.cat([self.statistics(logits[rows], columns[rows]) for rows in _row_slices(logits)], dim=1)
            lse, picked = over_the_vocabulary(own, peers)
            self.write_gradient(logits, columns, weights, lse, z_weights)
            loss = ((lse - picked) * weights).sum()
        if z_loss:
            z_loss.add_to_total(lse)
        return loss

    def write_gradient(
        self, logits: Tensor, columns: Tensor, weights: Tensor, lse: Tensor, z_weights: Tensor | None
    ) -> None:
        """Calls `to_gradient` on as many rows at a time as suit the device."""
        for rows in _row_slices(logits):
            own_z_weights = None if z_weights is None else z_weights[rows]
            self.to_gradient(logits[rows], columns[rows], weights[rows], lse[rows], own_z_weights)


def over_the_vocabulary(own: Tensor, peers: Peers) -> tuple[Tensor, Tensor]:
    """Returns each token's log-sum-exp and target logit, from the `statistics` of every peer's vocabulary shard."""
    if peers.size == 1:
        return own[0], own[1]
    gathered = all_gather_stacked(own, peers)  # [peer, 2, tokens]
    return gathered[:, 0].logsumexp(0), gathered[:, 1].sum(0)


EAGER = Softmax(statistics, to_gradient, eager_softmax_step)
