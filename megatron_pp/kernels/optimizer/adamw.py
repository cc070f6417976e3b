"""Implements AdamW over lists of fp32 tensors, in PyTorch."""

from collections.abc import Sequence

from torch import Tensor
from torch.optim.adamw import adamw


def adamw_step(
    masters: Sequence[Tensor],
    grads: Sequence[Tensor],
    exp_avgs: Sequence[Tensor],
    exp_avg_sqs: Sequence[Tensor],
    *,
    update: int,
    lr: float,
    betas: tuple[float, float],
    eps: float,
    weight_decay: float,
    divisor: float | None,
) -> None:
    """Takes one step with PyTorch's fused kernel. `update` counts steps from 1. Gradients are divided by `divisor`."""
    if not masters:
        return
    adamw(
        list(masters),
        list(grads),
        list(exp_avgs),
        list(exp_avg_sqs),
        [],
        list(masters[0].new_full((len(masters),), update - 1)),
        fused=True,
        grad_scale=None if divisor is None else masters[0].new_full((), divisor),
        amsgrad=False,
        beta1=betas[0],
        beta2=betas[1],
        lr=lr,
        weight_decay=weight_decay,
        eps=eps,
        maximize=False,
    )


def plain_adamw_step(
    masters: Sequence[Tensor],
    grads: Sequence[Tensor],
    exp_avgs: Sequence[Tensor],
    exp_avg_sqs: Sequence[Tensor],
    *,
    update: int,
    lr: float,
    betas: tuple[float, float],
    eps: float,
    weight_decay: float,
    divisor: float | None,
) -> None:
    """Does what `adamw_step` does with ordinary tensor operations, as a fallback."""
    for master, grad, mean, square in zip(masters, grads, exp_avgs, exp_avg_sqs, strict=True):
        grad = grad / (divisor or 1)
        mean.lerp_(grad, 1 - betas[0])
        square.lerp_(grad.square_(), 1 - betas[1])
        denominator = (square / (1 - betas[1] ** update)).sqrt_().add_(eps)
        master.mul_(1 - lr * weight_decay).addcdiv_(mean, denominator, value=-lr / (1 - betas[0] ** update))
