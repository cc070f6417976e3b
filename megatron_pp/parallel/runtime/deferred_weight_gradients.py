"""Deferred weight gradients: takes the weight-gradient matmuls out of a block's backward, so that they can run later.

Before a block's forward, each of its trained linears gets two placeholder tensors, its gradient hooks. In the backward
the linear returns its input and its output gradient as the "gradients" of those. They arrive here, outside the compiled
graph, where their matmul is queued to be added to the fp32 gradient. Zero-bubble schedules and the overlap of
communication with weight gradients rely on this.
"""

import itertools
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from megatron_pp.model.decoder import Decoder
from megatron_pp.model.modules.layers import Linear


class DeferredWeightGradients:
    """Gives trained linears fresh gradient hooks before each forward of their block. They must have a `main_grad`."""

    def __init__(self, stages: Iterable[Decoder]) -> None:
        self._linears: dict[nn.Module, list[Linear]] = {}
        for stage in stages:
            blocks: list[nn.Module] = list(stage.layers.values())
            if stage.has_head:
                blocks.append(stage.head)
            for block in blocks:
                linears = (
                    module for module in block.modules() if isinstance(module, Linear) and module.defers_weight_gradient
                )
                self._linears[block] = [linear for linear in linears if linear.weight.requires_grad]
                if self._linears[block]:
                    block.register_forward_pre_hook(lambda block, args: self.attach(block, args[0]))

    def attach(self, block: nn.Module, x: Tensor) -> None:
        """Gives gradient hooks to the linears of a block, or to the head, that is about to run on `x`."""
        if torch.is_grad_enabled() and (linears := self._linears[block]):
            weights = [linear.weight for linear in linears]
            gradient_hooks = _GradientHooks.apply(linears, x.shape[:-1], isinstance(block, Linear), *weights)
            for index, linear in enumerate(linears):
                linear.gradient_hooks = gradient_hooks[2 * index], gradient_hooks[2 * index + 1]

    def remove_gradient_hooks(self) -> None:
        """Removes all gradient hooks, at the end of a pass.

        It cannot be sooner, since activation checkpointing must find them too, or its recomputation would take another
        path.
        """
        for linear in itertools.chain.from_iterable(self._linears.values()):
            linear.gradient_hooks = None


class _GradientHooks(torch.autograd.Function):
    """Makes the gradient hooks of one block.

    It runs outside the compiled graph, and its backward follows the block's.
    """

    @staticmethod
    def forward(
        ctx: Any, linears: list[Linear], tokens: torch.Size, is_head: bool, *weights: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.linears = linears
        ctx.batch = tokens[0]
        ctx.is_head = is_head
        return tuple(
            linear.weight.new_empty_strided(shape, (0, 0))
            for linear in linears
            for shape in zip(linear.hook_rows(tokens.numel()), _hook_widths(linear), strict=True)
        )

    @staticmethod
    def backward(ctx: Any, *operands: Tensor) -> tuple[None, ...]:
        # The last linear goes first: it needs no all-gather, and the buckets fill in this order.
        for linear, x, grad in reversed(list(zip(ctx.linears, operands[::2], operands[1::2], strict=True))):
            linear.queue_weight_gradient(grad, x, ctx.batch)
            # A rank whose micro-batch is only padding has no job for the head, and all ranks' backlogs must be alike.
            if ctx.is_head:
                linear.main_grad.queue.clear_backlog()
        return (None,) * (3 + len(ctx.linears))


def _hook_widths(linear: Linear) -> tuple[int, int]:
    """Returns the widths of a linear's input and of its output gradient."""
    outputs, inputs = linear.weight.shape
    return inputs, outputs + linear.spare_rows
