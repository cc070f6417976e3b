"""Scores a model on validation data."""

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megatron_pp.distributed.mesh import Mesh
from megatron_pp.kernels.loss.cross_entropy import NO_TARGET

Batch = list[dict[str, Any]]


class Score(NamedTuple):
    loss: float
    targets: int
    """What the loss is the mean over: samples, if a plug-in's loss says so."""
    bits_per_byte: float | None


def score(
    batches: Iterable[Batch], evaluate: Callable[[Batch], tuple[float, int]], token_bytes: Tensor | None, mesh: Mesh
) -> Score | None:
    """Every rank calls it. None if there are no targets.

    `evaluate` gives the mean loss of one global batch, and its count. `token_bytes` is from `bytes_of_tokens`.
    """
    total, count, own_bytes = 0.0, 0, 0
    for batch in batches:
        mean, divisor = evaluate(batch)
        total, count = total + mean * divisor, count + divisor
        if token_bytes is not None:
            own_bytes += sum(int(token_bytes[it["targets"][it["targets"] != NO_TARGET]].sum()) for it in batch)
    if not count:
        return None
    size = 0 if token_bytes is None else int(mesh.sum_over_dp(torch.tensor(own_bytes, device=mesh.device)))
    return Score(total / count, count, total / math.log(2) / size if size else None)
