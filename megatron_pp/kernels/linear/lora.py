"""Implements LoRA on a dense linear that may fuse several projections, in two matmuls for any number of adapters.

The adapters' A matrices are stacked, so the input is read once. Their B matrices make one block-diagonal matrix,
whose matmul adds onto the frozen linear's result in place. Each parameter stays a tensor of its own, and gets its
gradient through its weight-gradient hooks (see deferred_gradients.py), or through autograd if it has none.

The scale is the matmuls' alpha, and costs no pass. So `stacked_inner` and `add_stacked_term` only work together: the
gradient that goes from the second to the first is already scaled.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from megatron_pp.kernels.linear import matmul
from megatron_pp.kernels.linear.deferred_gradients import WeightGradientHooks
from megatron_pp.kernels.linear.matmul import Matmuls

Columns = tuple[tuple[int, int], ...]
"""The start and stop of each adapter's projection among the linear's output features."""


def stack_a(weights: Sequence[Tensor]) -> Tensor:
    """Joins [..., rank, inputs] matrices into one of [..., adapters * rank, inputs]."""
    return weights[0] if len(weights) == 1 else torch.cat(list(weights), dim=-2)


def stack_b(weights: Sequence[Tensor], columns: Columns, outputs: int) -> Tensor:
    """Makes the block-diagonal [..., outputs, adapters * rank] matrix. Projections without an adapter get zeros."""
    *experts, height, rank = weights[0].shape
    if height == outputs:
        return weights[0]
    stacked = weights[0].new_zeros(*experts, outputs, len(weights) * rank)
    for index, (weight, (start, stop)) in enumerate(zip(weights, columns, strict=True)):
        stacked[..., start:stop, index * rank : (index + 1) * rank] = weight
    return stacked


def stacked_inner(
    x: Tensor, weights: Sequence[Tensor], gradient_hooks: Sequence[WeightGradientHooks], matmuls: Matmuls, scale: float
) -> Tensor:
    """Returns `scale * x @ A.T` for each A, side by side. x is [tokens, inputs], and `gradient_hooks` may be empty."""
    return _Inner.apply(x, stack_a(_detached_if(gradient_hooks, weights)), matmuls, scale, *_flat(gradient_hooks))


def add_stacked_term(
    y: Tensor,
    inner: Tensor,
    kept: Tensor,
    weights: Sequence[Tensor],
    gradient_hooks: Sequence[WeightGradientHooks],
    columns: Columns,
    scale: float,
) -> Tensor:
    """Returns `y + inner @ B.T`.

    The hooks receive `kept` as the input. It is `inner`, or the shard from which that was all-gathered.
    """
    stacked = stack_b(_detached_if(gradient_hooks, weights), columns, y.shape[1])
    return _AddTerm.apply(y, inner, stacked, kept.detach(), scale, columns, *_flat(gradient_hooks))


def _detached_if(gradient_hooks: Sequence[WeightGradientHooks], weights: Sequence[Tensor]) -> Sequence[Tensor]:
    return [weight.detach() for weight in weights] if gradient_hooks else weights


def _flat(gradient_hooks: Sequence[WeightGradientHooks]) -> list[Tensor]:
    return [hook for pair in gradient_hooks for hook in pair]


def _scaled_matmul(left: Tensor, right: Tensor, scale: float) -> Tensor:
    out = right.new_empty(left.shape[0], right.shape[1])
    matmul.multiply_into(out, left, right, scale, False)
    return out


class _Inner(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, stacked: Tensor, matmuls: Matmuls, scale: float, *gradient_hooks: Tensor
    ) -> Tensor:
        ctx.save_for_backward(x, stacked)
        ctx.matmuls = matmuls
        ctx.adapters = len(gradient_hooks) // 2
        ctx.uses_autograd = stacked.requires_grad
        return _scaled_matmul(x, stacked.T, scale)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, stacked = ctx.saved_tensors
        grad_stacked = matmul.input_gradient(grad.T, x) if ctx.uses_autograd else None
        hook_grads = []
        if ctx.adapters:
            for part in grad.chunk(ctx.adapters, 1):
                hook_grads += [x, part]
        return ctx.matmuls.input_gradient(grad, stacked), grad_stacked, None, None, *hook_grads


class _AddTerm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        y: Tensor,
        inner: Tensor,
        stacked: Tensor,
        kept: Tensor,
        scale: float,
        columns: Columns,
        *gradient_hooks: Tensor,
    ) -> Tensor:
        ctx.save_for_backward(inner if stacked.requires_grad else kept, stacked)
        ctx.scale = scale
        ctx.columns = columns if gradient_hooks else ()
        ctx.uses_autograd = stacked.requires_grad
        total = y.clone()  # the compiler drops this copy, since nothing else reads `y`
        matmul.multiply_into(total, inner, stacked.T, 1.0, True)
        # The compiler drops this copy too. Tracing recreates the views of a tensor that was written in place where they
        # are first used, and cannot partition the graph if that is inside an activation checkpoint.
        return total.clone() if torch.compiler.is_compiling() else total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        inner, stacked = ctx.saved_tensors
        grad_stacked = matmul.input_gradient(grad.T, inner) if ctx.uses_autograd else None
        hook_grads = []
        for index, (start, stop) in enumerate(ctx.columns):
            hook_grads += [inner.chunk(len(ctx.columns), 1)[index], grad[:, start:stop]]
        grad_inner = _scaled_matmul(grad, stacked, ctx.scale)
        return grad, grad_inner, grad_stacked, None, None, None, *hook_grads
