"""The routed experts that one rank holds."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from megatron_pp.config.moe import MoEConfig
from megatron_pp.kernels.dropout import salted
from megatron_pp.kernels.linear.matmul import compute_dtype
from megatron_pp.kernels.moe.activation import gated_clamped_swiglu, gated_swiglu
from megatron_pp.kernels.moe.fused_experts import FusedKernel, FusedMLP, fused_experts
from megatron_pp.kernels.moe.routes import Routes
from megatron_pp.model.modules.activation_checkpointing import recomputed
from megatron_pp.model.modules.layers import GroupedLinear
from megatron_pp.utils import torch_internals


class Experts(nn.Module):
    """Runs each token through its chosen experts, and returns the sum of their outputs, weighted by the gates.

    A row is one token at one of its experts, so a token has `top_k` rows.
    """

    def __init__(self, hidden: int, cfg: MoEConfig, recomputes: bool, bias: bool) -> None:
        super().__init__()
        count, ffn = cfg.num_experts, cfg.ffn_hidden_size
        assert ffn is not None
        self.recomputes = recomputes
        self.limit = cfg.swiglu_limit
        self.gate_up = GroupedLinear(count, hidden, 2 * ffn if self.limit else (ffn, ffn), bias)
        if self.limit:
            self.gate_up.interleave(1, 1)
        self.down = GroupedLinear(count, ffn, hidden, bias, start="residual")
        self.bypass: nn.Module | None = None
        """An adapter around each whole expert, under `moe_lora_mode=perft_e`."""
        self.fused_kernel: FusedKernel | None = None
        """The kernel that runs the experts as one operation. Without it, the activation is a separate pass."""
        self._plain_activation: Callable[..., Tensor] = gated_clamped_swiglu if self.limit else gated_swiglu
        self.activation: Callable[..., Tensor] = self._plain_activation

    def forward(self, x: Tensor, routes: Routes, gates: Tensor, seeds: Tensor | None) -> Tensor:
        """Takes `x` of [tokens, hidden]. The gates, and the seeds of the adapters' dropout, are [tokens, top_k]."""
        x = x.to(compute_dtype(x))
        routes = self.down.matmuls.fitted(routes, x)
        seeds = None if seeds is None else routes.per_row(seeds)
        if self.fused_kernel and len(routes.tokens):
            linears = self.gate_up.with_adapters(), self.down.with_adapters()
            mlp = FusedMLP(self.fused_kernel, *linears, self.limit, self.recomputes)
            y = fused_experts(x, routes, gates, self.gate_up.bias, mlp)
        else:
            y = self._in_separate_passes(x, routes, routes.per_row(gates), seeds)
        if self.down.bias is not None:
            y = _add_biases(y, routes.by_group(gates), self.down.bias)
        if self.bypass is None:
            return y
        by_token = routes.from_tokens._replace(gives_tokens=True)
        return y + self.bypass(x, salted(seeds, 3), by_token, routes.per_row(gates))

    def _in_separate_passes(self, x: Tensor, routes: Routes, gates: Tensor, seeds: Tensor | None) -> Tensor:
        """Runs the two grouped GEMMs and the activation one by one. Here each row has one gate and one seed."""

        def mlp(x: Tensor) -> Tensor:
            gate_up = self.gate_up(x, routes.from_tokens, salted(seeds, 1))
            if self.gate_up.bias is not None:
                gate_up = _add_biases(gate_up, routes.memberships(), self.gate_up.bias)
            inner = self.activation(gate_up, gates, self.limit) if self.limit else self.activation(gate_up, gates)
            return self.down(inner, routes.to_tokens, salted(seeds, 2))

        return recomputed(self.recomputes, mlp, x)

    def compile_with(self, compile: Callable[[Any], Callable[..., Any]]) -> None:
        self.activation = functools.partial(_for_any_row_count, compile(self._plain_activation))


def _add_biases(y: Tensor, shares: Tensor, biases: Tensor) -> Tensor:
    """Adds the experts' biases to `y` in place, weighted by `shares`, which is [rows of y, experts].

    It uses a matmul, whose gradient is summed in a fixed order. That of an indexed lookup is not.
    """
    return y.addmm_(shares.to(y.dtype), biases.to(y.dtype))


def _for_any_row_count(compiled: Callable[..., Tensor], rows: Tensor, gates: Tensor, *settings: float) -> Tensor:
    """Calls a compiled activation so that one graph serves every number of rows."""
    if len(rows) < 2:  # Dynamo would compile again for 0 and for 1
        padded_rows = nn.functional.pad(rows, (0, 0, 0, 2))
        padded_gates = nn.functional.pad(gates, (0, 2))
        return _for_any_row_count(compiled, padded_rows, padded_gates, *settings)[: len(rows)]
    torch_internals.mark_dynamic(rows, 0)
    torch_internals.mark_dynamic(gates, 0)
    return compiled(rows, gates, *settings)
