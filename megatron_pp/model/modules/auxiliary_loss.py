"""Losses that a layer adds on its own, whatever becomes of the model's output."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def with_side_loss(y: Tensor, loss: Tensor, in_backward: Callable[[], None] | None = None) -> Tensor:
    """`y`, whose backward also backpropagates the fp32 `loss`. So that need not travel to the last stage's loss.

    A layer below the lowest trained weight runs without gradients and has no backward, so `in_backward` runs at once.
    """
    if in_backward and not torch.is_grad_enabled():
        in_backward()
    return _SideLoss.apply(y, loss, in_backward)


class _SideLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, y: Tensor, loss: Tensor, in_backward: Callable[[], None] | None) -> Tensor:
        ctx.in_backward = in_backward
        return y.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        if ctx.in_backward:
            ctx.in_backward()
        return grad, grad.new_ones((), dtype=torch.float32), None
