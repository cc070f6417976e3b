"""Collects the (input, output gradient) pairs of tapped linears, and adds their products to fp32."""

import itertools
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from megatron_pp.model.decoder import Decoder
from megatron_pp.model.modules.layers import Linear


class DeferredWeightGradients:
    """Gives trained linears fresh taps before each forward of their block. They need main gradients."""

    def __init__(self, stages: Iterable[Decoder]) -> None:
        self._linears: dict[nn.Module, list[Linear]] = {}
        for stage in stages:
            for unit in [*stage.layers.values(), *([stage.head] if stage.has_head else [])]:
                linears = (
                    module for module in unit.modules() if isinstance(module, Linear) and module.defers_weight_gradient
                )
                self._linears[unit] = [linear for linear in linears if linear.weight.requires_grad]
                if self._linears[unit]:
                    unit.register_forward_pre_hook(lambda unit, args: self.attach(unit, args[0]))

    def attach(self, unit: nn.Module, x: Tensor) -> None:
        """For a block or head that is about to be given `x`."""
        if torch.is_grad_enabled() and (linears := self._linears[unit]):
            weights = [linear.weight for linear in linears]
            gradient_hooks = _Taps.apply(linears, x.shape[:-1], isinstance(unit, Linear), *weights)
            for index, linear in enumerate(linears):
                linear.gradient_hooks = gradient_hooks[2 * index], gradient_hooks[2 * index + 1]

    def remove_gradient_hooks(self) -> None:
        """After a whole pass, not each forward: a recompute must find taps too, to take the same path."""
        for linear in itertools.chain.from_iterable(self._linears.values()):
            linear.gradient_hooks = None


class _Taps(torch.autograd.Function):
    """Runs outside the compiled graph. Its backward follows the block's."""

    @staticmethod
    def forward(
        ctx: Any, linears: list[Linear], tokens: torch.Size, is_head: bool, *weights: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.linears, ctx.batch, ctx.is_head = linears, tokens[0], is_head
        return tuple(
            linear.weight.new_empty_strided(shape, (0, 0))
            for linear in linears
            for shape in zip(linear.hook_rows(tokens.numel()), _tap_widths(linear), strict=True)
        )

    @staticmethod
    def backward(ctx: Any, *pairs: Tensor) -> tuple[None, ...]:
        # Last first: that one needs no gather, and the buckets fill in this order.
        for linear, x, grad in reversed(list(zip(ctx.linears, pairs[::2], pairs[1::2], strict=True))):
            linear.queue_weight_gradient(grad, x, ctx.batch)
            # A rank whose micro-batch only fills the list up has no such job, and backlogs must be alike on all.
            if ctx.is_head:
                linear.main_grad.queue.clear_backlog()
        return (None,) * (3 + len(ctx.linears))


def _tap_widths(linear: Linear) -> tuple[int, int]:
    outputs, inputs = linear.weight.shape
    return inputs, outputs + linear.spare_rows
