"""Implements the routed experts' MLP as one operation, with the permutation and SwiGLU fused into its grouped GEMMs.

Forward: the first matmul gathers each expert's tokens as it loads them, and applies SwiGLU in its epilogue. The second
gives a row for each token and chosen expert. Each token's rows are then summed, weighted by the router's gates.

Backward: the second matmul's input gradient gathers the tokens' gradients, and has SwiGLU's derivative in its
epilogue. That also gives the gates' gradients, and recomputes the gated activations for the weight gradient. So only
the tokens and the pre-activations are saved.

In the pre-activations and their gradient, each gate feature lies beside its up feature; see `Groups.interleaves`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from megatron_pp.kernels.moe.activation import gated_clamped_swiglu, gated_swiglu
from megatron_pp.kernels.moe.grouped_gemm import GROUPED_MM, SecondMatmul
from megatron_pp.kernels.moe.grouped_linear import ExpertLinear
from megatron_pp.kernels.moe.routes import Groups, Routes, sum_rows


class FusedKernel(NamedTuple):
    """The two matmuls that have an epilogue. `limit` is that of the clamped SwiGLU, or None for the usual one."""

    activate: Callable[..., tuple[Tensor, Tensor]]
    """Maps (x, gate_up weight, groups, second, bias, limit) to the pre-activations and the ungated activations."""
    differentiate: Callable[..., tuple[Tensor, Tensor, Tensor]]
    """Maps (grad, down weight, backward groups, second, pre-activations, gates, limit) to three tensors.

    They are the pre-activations' gradient, the gated activations, and the gates' gradient in fp32.
    """


def _activation(pre: Tensor, gates: Tensor, limit: float | None) -> Tensor:
    if limit:
        return gated_clamped_swiglu(pre, gates, limit)
    return gated_swiglu(torch.cat([pre[:, 0::2], pre[:, 1::2]], dim=1), gates)


def _plain_activate(
    x: Tensor, weight: Tensor, groups: Groups, second: SecondMatmul | None, bias: Tensor | None, limit: float | None
) -> tuple[Tensor, Tensor]:
    pre = GROUPED_MM.project(x, weight, groups, second=second)
    if bias is not None:
        numbers = torch.arange(len(pre), dtype=groups.ends.dtype, device=pre.device)
        pre += groups.in_result_order(bias)[torch.searchsorted(groups.ends, numbers, right=True)]
    return pre, _activation(pre.float(), pre.new_ones(len(pre)), limit).to(pre.dtype)


def _plain_differentiate(
    grad: Tensor,
    weight: Tensor,
    groups: Groups,
    second: SecondMatmul | None,
    pre: Tensor,
    gates: Tensor,
    limit: float | None,
) -> tuple[Tensor, Tensor, Tensor]:
    grad_gated = GROUPED_MM.input_gradient(grad, weight, groups, second=second)
    leaves = [tensor.detach().float().requires_grad_() for tensor in (pre, gates)]
    with torch.enable_grad():
        gated = _activation(leaves[0], leaves[1], limit)
        grad_pre, grad_gates = torch.autograd.grad(gated, leaves, grad_gated.float())
    return grad_pre.to(pre.dtype), gated.detach().to(pre.dtype), grad_gates


PLAIN = FusedKernel(_plain_activate, _plain_differentiate)
"""The fallback kernel in PyTorch, in which each epilogue is a separate pass."""


class FusedMLP(NamedTuple):
    """The kernel, weights and settings of one layer's fused experts."""

    kernel: FusedKernel
    gate_up: ExpertLinear
    down: ExpertLinear
    limit: float | None
    recomputes: bool
    """Whether the backward runs the first matmul again, so that the pre-activations need not be kept."""

    def first_groups(self, routes: Routes) -> Groups:
        """Returns the groups of the first matmul, which gathers tokens and interleaves its result."""
        return routes.from_tokens._replace(interleaves=not self.limit)  # gpt-oss's weights are interleaved already

    def activate(self, x: Tensor, routes: Routes, inner: Tensor | None, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        weight = self.gate_up.base.weight
        second = self.gate_up.forward_term(inner)
        return self.kernel.activate(x, weight, self.first_groups(routes), second, bias, self.limit)


class _FusedExperts(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        row_gates: Tensor,
        bias: Tensor | None,
        token_gates: Tensor,
        routes: Routes,
        mlp: FusedMLP,
        *_: Tensor,
    ) -> Tensor:
        first_inner = mlp.gate_up.inner(x, mlp.first_groups(routes))
        by_row = Groups(routes.ends)
        pre, activated = mlp.activate(x, routes, first_inner, bias)
        second_inner = mlp.down.inner(activated, by_row)
        rows = mlp.down.output(activated, by_row, second_inner)
        ctx.save_for_backward(x, row_gates, bias, first_inner, second_inner, None if mlp.recomputes else pre)
        ctx.routes, ctx.mlp = routes, mlp
        return sum_rows(rows, routes.places, token_gates)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, gates, bias, first_inner, second_inner, pre = ctx.saved_tensors
        routes: Routes = ctx.routes
        mlp: FusedMLP = ctx.mlp
        first, second = mlp.first_groups(routes), routes.to_tokens
        if pre is None:
            pre, _ = mlp.activate(x, routes, first_inner, bias)

        # The second matmul's rows were computed without their gates, so the gates go into its gradients' operands.
        grad_inner = mlp.down.grad_inner(grad, second)
        grad_pre, gated, grad_gates = mlp.kernel.differentiate(
            grad, mlp.down.base.weight, second.backwards(), mlp.down.backward_term(grad_inner), pre, gates, mlp.limit
        )
        gated_inner = None if second_inner is None else (second_inner * gates[:, None]).to(second_inner.dtype)
        down_grads = mlp.down.gradients(grad, gated, second, gated_inner, grad_inner)
        del pre, gated

        grad_inner = mlp.gate_up.grad_inner(grad_pre, first)
        grad_x = mlp.gate_up.input_gradient(grad_pre, first, grad_inner) if ctx.needs_input_grad[0] else None
        gate_up_grads = mlp.gate_up.gradients(grad_pre, x, first, first_inner, grad_inner)
        grad_bias = None
        if ctx.needs_input_grad[2]:  # a matmul has a fixed order of sums, unlike a scatter
            grad_bias = first.in_weight_order(routes.memberships().to(grad_pre.dtype).T @ grad_pre)
        return grad_x, grad_gates, grad_bias, None, None, None, *down_grads, *gate_up_grads


def fused_experts(x: Tensor, routes: Routes, gates: Tensor, bias: Tensor | None, mlp: FusedMLP) -> Tensor:
    """Returns the sum of each token's expert outputs, weighted by its gates.

    x is [tokens, hidden], `gates` is [tokens, top_k], and `bias` is that of `gate_up`. `routes` must not be empty.
    """
    weights = *mlp.down.weights, *mlp.gate_up.weights
    return _FusedExperts.apply(x, routes.per_row(gates), bias, gates.detach(), routes, mlp, *weights)
