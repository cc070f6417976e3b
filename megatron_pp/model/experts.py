"""The routed experts of one rank: tokens in, and for each the sum of its experts' gated outputs out."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from megatron_pp import torch_internals
from megatron_pp.kernels.dropout import salted
from megatron_pp.kernels.grouped import GroupedProducts
from megatron_pp.kernels.matmul import compute_dtype
from megatron_pp.kernels.routes import Routes
from megatron_pp.model.layers import GroupedLinear
from megatron_pp.model.mlp import swiglu
from megatron_pp.model.recompute import recomputed


def gated_swiglu(gate_up: Tensor, gates: Tensor) -> Tensor:
    """Gating before the last product rather than after it is the same, and its output then need not be kept."""
    return (swiglu(gate_up) * gates[:, None]).to(gate_up.dtype)


class Experts(nn.Module):
    def __init__(self, count: int, hidden: int, ffn: int, recomputes: bool) -> None:
        super().__init__()
        self.recomputes = recomputes
        self.gate_up = GroupedLinear(count, hidden, (ffn, ffn))
        self.down = GroupedLinear(count, ffn, hidden, start="residual")
        self.bypass: nn.Module | None = None
        self.activation: Callable[[Tensor, Tensor], Tensor] = gated_swiglu

    def forward(self, x: Tensor, routes: Routes, gates: Tensor, seeds: Tensor | None) -> Tensor:
        """x is [tokens, hidden]. The gates, and the seeds of the adapters' dropout, are [tokens, top_k]."""
        assert isinstance(self.gate_up.products, GroupedProducts)
        x = x.to(compute_dtype(x))
        routes = self.gate_up.products.fitted(routes, x)
        gates, seeds = routes.per_row(gates), None if seeds is None else routes.per_row(seeds)

        def mlp(x: Tensor) -> Tensor:
            inner = self.activation(self.gate_up(x, routes.from_tokens, salted(seeds, 1)), gates)
            return self.down(inner, routes.to_tokens, salted(seeds, 2))

        y = recomputed(self.recomputes, mlp, x)
        if self.bypass is None:
            return y
        return y + self.bypass(x, salted(seeds, 3), routes.from_tokens._replace(gives_tokens=True), gates)

    def compile_with(self, compile: Callable[[Any], Callable[..., Any]]) -> None:
        self.activation = functools.partial(_for_any_row_count, compile(gated_swiglu))


def _for_any_row_count(compiled: Callable[[Tensor, Tensor], Tensor], rows: Tensor, gates: Tensor) -> Tensor:
    if len(rows) < 2:  # Dynamo would compile again for 0 and for 1
        more = nn.functional.pad(rows, (0, 0, 0, 2)), nn.functional.pad(gates, (0, 2))
        return _for_any_row_count(compiled, *more)[: len(rows)]
    torch_internals.mark_dynamic(rows, 0)
    torch_internals.mark_dynamic(gates, 0)
    return compiled(rows, gates)
