"""Implements linear layers and embeddings whose weight gradients bypass autograd, so that they can be deferred.

Zero-bubble pipeline schedules need the weight gradient apart from the input gradient. And gradient accumulation is
more exact, and cheaper, if `grad.T @ x` is added straight into fp32 with no bf16 weight gradient in between.

So a linear takes two extra zero-stride inputs, its weight-gradient hooks. Its backward returns its input and its output
gradient as the "gradients" of those two, so both leave a compiled graph like any other gradient. The code that made the
hooks then runs the matmul when it likes.
"""

from typing import Any

import torch
from torch import Tensor

from megatron_pp.kernels.linear import matmul
from megatron_pp.kernels.linear.gradient_accumulation import MainGrad
from megatron_pp.kernels.linear.matmul import Matmuls, add_rows

WeightGradientHooks = tuple[Tensor, Tensor]
"""The two placeholder inputs of a linear, whose "gradients" are its input and its output gradient."""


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


class _DeferredLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        input_hook: Tensor,
        grad_hook: Tensor,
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
    """Returns `x @ weight.T` for x of [tokens, in].

    The hooks receive `kept` as the input. It is x, or the shard from which x was all-gathered.
    """
    if gradient_hooks is None:
        return _Linear.apply(x, weight, matmuls, *converted)
    return _DeferredLinear.apply(x, *gradient_hooks, kept.detach(), weight.detach(), matmuls, *converted)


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
    """Looks up embeddings. With `main_grad`, the backward adds to only the rows that were read."""
    if main_grad is None:
        return torch.nn.functional.embedding(ids, weight)
    return _Embedding.apply(ids, weight, main_grad)
