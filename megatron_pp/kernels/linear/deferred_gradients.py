"""Linear layers and embeddings whose weight gradients bypass autograd.

A tapped linear has two extra zero-stride inputs. Its backward returns its input and its output gradient as
their "gradients", so the pair leaves a compiled graph like any other gradient. Whoever made the taps then
adds `grad.T @ x` straight into fp32, with no bf16 weight gradient in between.
"""

from typing import Any

import torch
from torch import Tensor

from megatron_pp.kernels.linear import matmul
from megatron_pp.kernels.linear.gradient_accumulation import MainGrad
from megatron_pp.kernels.linear.matmul import Matmuls, add_rows

WeightGradientHooks = tuple[Tensor, Tensor]


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, matmuls: Matmuls, *converted: Tensor) -> Tensor:
        ctx.matmuls = matmuls
        ctx.save_for_backward(x if weight.requires_grad else None, weight, *converted)
        return matmuls.project(x, weight, *converted)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, *converted = ctx.saved_tensors
        grad_weight = None if x is None else matmul.input_gradient(grad.T, x)
        return ctx.matmuls.input_gradient(grad, weight, *converted), grad_weight, None, *[None] * len(converted)


class _TappedLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        x_tap: Tensor,
        grad_tap: Tensor,
        kept: Tensor,
        weight: Tensor,
        matmuls: Matmuls,
        *converted: Tensor,
    ) -> Tensor:
        ctx.save_for_backward(kept, weight, *converted)
        ctx.matmuls = matmuls
        return matmuls.project(x, weight, *converted)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        kept, weight, *converted = ctx.saved_tensors
        grad_x = ctx.matmuls.input_gradient(grad, weight, *converted)
        return grad_x, kept, grad, None, None, None, *[None] * len(converted)


def linear(
    x: Tensor,
    weight: Tensor,
    gradient_hooks: WeightGradientHooks | None,
    kept: Tensor,
    matmuls: Matmuls,
    converted: tuple[Tensor, ...],
) -> Tensor:
    """`x @ weight.T` for x of [tokens, in]. The taps get `kept`: x, or the part from which x was gathered."""
    if gradient_hooks is None:
        return _Linear.apply(x, weight, matmuls, *converted)
    return _TappedLinear.apply(x, *gradient_hooks, kept.detach(), weight.detach(), matmuls, *converted)


class _Embedding(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, ids: Tensor, weight: Tensor, main_grad: MainGrad) -> Tensor:
        ctx.ids, ctx.main_grad = ids, main_grad
        return torch.nn.functional.embedding(ids, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None, None]:
        ctx.main_grad.add_soon(add_rows, ctx.ids.flatten(), grad.flatten(0, -2))
        return None, None, None


def embedding(ids: Tensor, weight: Tensor, main_grad: MainGrad | None) -> Tensor:
    """A look-up whose backward touches only the rows that were read."""
    if main_grad is None:
        return torch.nn.functional.embedding(ids, weight)
    return _Embedding.apply(ids, weight, main_grad)
