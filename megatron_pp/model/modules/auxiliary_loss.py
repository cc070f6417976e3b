"""Auxiliary losses, such as a router's load-balancing loss, which a layer backpropagates on its own."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def with_auxiliary_loss(y: Tensor, loss: Tensor, in_backward: Callable[[], None] | None = None) -> Tensor:
    """Returns `y`, such that its backward also backpropagates the fp32 `loss` and calls `in_backward`.

    So the loss need not be sent to the last pipeline stage and added there. A layer below the lowest trained weight
    runs without gradients and has no backward, so there `in_backward` is called at once.
    """
    if in_backward and not torch.is_grad_enabled():
        in_backward()
    return _AuxiliaryLoss.apply(y, loss, in_backward)


class _AuxiliaryLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, y: Tensor, loss: Tensor, in_backward: Callable[[], None] | None) -> Tensor:
        ctx.in_backward = in_backward
        return y.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        if ctx.in_backward:
            ctx.in_backward()
        return grad, grad.new_ones((), dtype=torch.float32), None
