"""The routed experts as one operation, in which no pass over memory lies between the matmuls.

Forward: the first matmul gathers each expert's tokens as it loads them, and applies SwiGLU in its epilogue. The second
gives a row for each choice, and the sum of each token's rows applies the gates.

Backward: the second matmul's input gradient gathers the tokens' gradients, and has SwiGLU's derivative in its
epilogue. That also gives the gates' gradients, and makes the gated activations again for the weight gradient. So only
the tokens and the pre-activations are kept.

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
    """(x, gate_up weight, groups, second, bias, limit) -> the pre-activations, and the activations without gates."""
    differentiate: Callable[..., tuple[Tensor, Tensor, Tensor]]
    """(grad, down weight, groups that run backwards, second, pre-activations, gates, limit) -> the pre-activations'
    gradient, the gated activations, and the gates' gradient in fp32."""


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
    of_gated = GROUPED_MM.input_gradient(grad, weight, groups, second=second)
    leaves = [tensor.detach().float().requires_grad_() for tensor in (pre, gates)]
    with torch.enable_grad():
        gated = _activation(leaves[0], leaves[1], limit)
        of_pre, of_gates = torch.autograd.grad(gated, leaves, of_gated.float())
    return of_pre.to(pre.dtype), gated.detach().to(pre.dtype), of_gates


PLAIN = FusedKernel(_plain_activate, _plain_differentiate)
"""The same steps in PyTorch, with a pass for each epilogue."""


class FusedMLP(NamedTuple):
    kernel: FusedKernel
    gate_up: ExpertLinear
    down: ExpertLinear
    limit: float | None
    recomputes: bool
    """Whether the backward runs the first matmul again, so that the pre-activations need not be kept."""

    def first_groups(self, routes: Routes) -> Groups:
        return routes.from_tokens._replace(interleaves=not self.limit)  # gpt-oss's weights are interleaved already

    def activate(self, x: Tensor, routes: Routes, inner: Tensor | None, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        weight, second = self.gate_up.base.weight, self.gate_up.forward_term(inner)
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
        first_inner, by_row = mlp.gate_up.inner(x, mlp.first_groups(routes)), Groups(routes.ends)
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

        # The second matmul's rows were made without their gates, which therefore go into the factors of its gradients.
        of_inner = mlp.down.of_inner(grad, second)
        of_pre, gated, of_gates = mlp.kernel.differentiate(
            grad, mlp.down.base.weight, second.backwards(), mlp.down.backward_term(of_inner), pre, gates, mlp.limit
        )
        gated_inner = None if second_inner is None else (second_inner * gates[:, None]).to(second_inner.dtype)
        of_down = mlp.down.gradients(grad, gated, second, gated_inner, of_inner)
        del pre, gated

        of_inner = mlp.gate_up.of_inner(of_pre, first)
        of_x = mlp.gate_up.input_gradient(of_pre, first, of_inner) if ctx.needs_input_grad[0] else None
        of_gate_up = mlp.gate_up.gradients(of_pre, x, first, first_inner, of_inner)
        of_bias = None
        if ctx.needs_input_grad[2]:  # a matmul has a fixed order of sums, unlike a scatter
            of_bias = first.in_weight_order(routes.memberships().to(of_pre.dtype).T @ of_pre)
        return of_x, of_gates, of_bias, None, None, None, *of_down, *of_gate_up


def fused_experts(x: Tensor, routes: Routes, gates: Tensor, bias: Tensor | None, mlp: FusedMLP) -> Tensor:
    """Returns the sum of each token's experts' outputs, each times its gate. `routes` must have a row.

    x is [tokens, hidden], `gates` is [tokens, top_k], and `bias` is that of `gate_up`.
    """
    weights = *mlp.down.weights, *mlp.gate_up.weights
    return _FusedExperts.apply(x, routes.per_row(gates), bias, gates.detach(), routes, mlp, *weights)
