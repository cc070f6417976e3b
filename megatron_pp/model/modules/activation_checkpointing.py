"""Activation checkpointing, also called recomputation or gradient checkpointing.

Each module wraps its own work in `recomputed`, according to `model_cfg.recompute`:

- `full` recomputes each block from its input. model/block.py does that, and wraps a single sublayer where a pipeline
  stage ends inside the layer.
- `selective` recomputes only the inside of MLPs. model/block.py wraps a dense MLP, model/moe/layer.py the shared
  experts, and model/moe/experts.py the routed ones.

The modules tell the planner what that saves and costs through model/modules/described.py.
"""

from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

Result = TypeVar("Result")


def recomputed(is_on: bool, function: Callable[[Tensor], Result], x: Tensor) -> Result:
    """Returns `function(x)`. If `is_on`, only its inputs are saved, and the backward recomputes what it needs."""
    if not (is_on and torch.is_grad_enabled()):
        return function(x)
    # There is no random state to preserve, since dropout's masks are a hash of their seeds.
    return checkpoint(function, x, use_reentrant=False, preserve_rng_state=False)
