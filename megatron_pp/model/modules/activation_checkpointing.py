"""Activation recompute."""

from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

Result = TypeVar("Result")


def recomputed(is_on: bool, function: Callable[[Tensor], Result], x: Tensor) -> Result:
    """`function(x)`. If on, only its inputs are kept, and the backward runs as much of it again as it needs."""
    if not (is_on and torch.is_grad_enabled()):
        return function(x)
    return checkpoint(function, x, use_reentrant=False, preserve_rng_state=False)  # dropout is a hash
