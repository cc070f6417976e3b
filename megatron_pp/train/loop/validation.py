"""Computes a model's validation loss and bits per byte."""

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megatron_pp.distributed.mesh import Mesh
from megatron_pp.kernels.loss.cross_entropy import NO_TARGET

Batch = list[dict[str, Any]]


class Score(NamedTuple):
    """The result of one validation set."""

    loss: float
    targets: int
    """The number of targets that the loss is the mean over, or of samples if a custom loss is per sample."""
    bits_per_byte: float | None


def score(
    batches: Iterable[Batch], evaluate: Callable[[Batch], tuple[float, int]], token_bytes: Tensor | None, mesh: Mesh
) -> Score | None:
    """Returns the mean loss over `batches`, or None if they have no targets. Every rank calls it.

    `evaluate` returns the mean loss of one global batch, and the count that it is the mean over. `token_bytes` comes
    from `bytes_of_tokens`. Without it, the score has no bits per byte.
    """
    total = 0.0
    count = 0
    own_bytes = 0
    for batch in batches:
        mean, divisor = evaluate(batch)
        total += mean * divisor
        count += divisor
        if token_bytes is not None:
            for micro_batch in batch:
                targets = micro_batch["targets"]
                own_bytes += int(token_bytes[targets[targets != NO_TARGET]].sum())
    if not count:
        return None
    total_bytes = 0 if token_bytes is None else int(mesh.sum_over_dp(torch.tensor(own_bytes, device=mesh.device)))
    bits_per_byte = total / math.log(2) / total_bytes if total_bytes else None
    return Score(total / count, count, bits_per_byte)
