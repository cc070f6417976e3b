"""A dropless mixture of experts, in three steps: route, run the experts, merge.

Routing and merging have fixed shapes. Only the middle step sees how many rows each expert or rank got.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from megatron_pp.config.moe import MoEConfig
from megatron_pp.kernels.dropout import mix, token_seeds
from megatron_pp.kernels.moe.routes import Routes
from megatron_pp.model.modules.activation_checkpointing import recomputed
from megatron_pp.model.modules.auxiliary_loss import with_side_loss
from megatron_pp.model.modules.described import EVERY_FEATURE, CostSetting, DescribedModule, ModuleCost
from megatron_pp.model.modules.layers import Linear
from megatron_pp.model.modules.mlp import SwiGLU
from megatron_pp.model.modules.pack import Pack
from megatron_pp.model.moe.experts import Experts
from megatron_pp.model.moe.router import Router

_FULLEST_RANK = 1.3  # its rows over the mean, in the layer that is running; over many layers they even out


class Routed(NamedTuple):
    x: Tensor
    """[batch, seq, hidden]"""
    experts: Tensor
    """[tokens, top_k], like the gates."""
    gates: Tensor
    seeds: Tensor | None
    """Of each token, for the dropout of the experts' adapters."""
    routes: Routes
    """To the experts; under expert parallelism, to their ranks."""
    losses: tuple[Tensor, Tensor] | None
    """In training: what the router adds to the loss, and to the layer's `tally`."""


class Exchange(Protocol):
    """Takes tokens to their experts' ranks, and brings the results back."""

    def routes(self, experts: Tensor) -> Routes: ...

    def start(self, routed: Routed) -> Callable[[Experts], Tensor]:
        """Sends the tokens off. The function that it returns does the rest."""


def choice_seeds(seeds: Tensor | None, experts: Tensor) -> Tensor | None:
    """[tokens] -> [tokens, top_k]"""
    return None if seeds is None else mix(seeds[:, None], experts)


class MoE(DescribedModule):
    """It has no `forward`: its block calls the three steps, and compiles around the middle one."""

    SUPPORTS = EVERY_FEATURE

    def __init__(
        self, hidden: int, cfg: MoEConfig, recomputes: bool = False, *, bias: bool = False, gates_shared: bool = False
    ) -> None:
        """`bias` is for the router and the routed experts. `gates_shared` gives each token a gate on the others."""
        super().__init__()
        self.cfg, self.recomputes = cfg, recomputes
        self.router = Router(hidden, cfg, bias)
        self.experts = Experts(hidden, cfg, recomputes, bias)
        shared_name = f"moe.{'shared_' * bool(cfg.shared_ffn_hidden_size)}ffn_hidden_size times num_shared_experts"
        self.shared = SwiGLU(hidden, cfg.shared_width, shared_name) if cfg.shared_width else None
        # A single row has nothing for Muon to orthogonalise.
        self.shared_gate = Linear(hidden, 1, role="router", takes_fp8=False) if self.shared and gates_shared else None
        self.seq_part = 0  # which run of the sequence this rank has
        self.bypass: nn.Module | None = None
        self.exchange: Exchange | None = None
        self._unrouted: Callable[..., Tensor] = MoE._run_unrouted
        self.tally: Tensor | None = None
        """Balance loss, z-loss and each expert's tokens, summed since someone last took them."""

    def compile_with(self, compile: Callable[[Any], Callable[..., Any]]) -> None:
        """What lies inside the middle step."""
        self.experts.compile_with(compile)
        self._unrouted = compile(MoE._run_unrouted)

    def route(self, x: Tensor, pack: Pack) -> Routed:
        cfg, seeds = self.cfg, pack.dropout_seeds
        gates, experts, load, both = self.router(x, pack.is_real, pack.seeds(5))
        gates, experts = gates.flatten(0, 1), experts.flatten(0, 1)
        routes = Routes.of(experts, cfg.num_experts) if self.exchange is None else self.exchange.routes(experts)
        if seeds is not None:
            seeds = token_seeds(mix(seeds, 1), x.shape[1], self.seq_part).flatten()
        losses = None
        if pack.router_loss_scale is not None:
            both = both * pack.router_loss_scale
            tally = torch.cat([both.detach().double(), load.double()])
            losses = cfg.aux_loss_coeff * both[0] + cfg.z_loss_coeff * both[1], tally
        return Routed(x, experts, gates, seeds, routes, losses)

    def run_experts(self, routed: Routed, pack: Pack) -> list[Tensor]:
        """Returns the terms of the layer's output. Shared experts work while the tokens travel."""
        finish = self.exchange.start(routed) if self.exchange else None
        has_unrouted = self.shared is not None or self.bypass is not None
        unrouted = [self._unrouted(self, routed.x, pack)] if has_unrouted else []
        if finish:
            y = finish(self.experts)
        else:
            seeds = choice_seeds(routed.seeds, routed.experts)
            y = self.experts(routed.x.flatten(0, 1), routed.routes, routed.gates, seeds)
        if routed.losses is not None:
            loss, tally = routed.losses
            y = with_side_loss(y, loss, functools.partial(self._count, tally))
        return [y.view(routed.x.shape), *unrouted]

    def _count(self, tally: Tensor) -> None:
        """Called in the backward, which runs once however often the forward is recomputed."""
        self.tally = tally if self.tally is None else self.tally + tally

    def _run_unrouted(self, x: Tensor, pack: Pack) -> Tensor:
        """The shared experts, and a bypass around the whole block."""
        shared, shared_pack, terms = self.shared, pack.for_part(2), []
        if shared is not None:
            terms.append(recomputed(self.recomputes, lambda x: shared(x, shared_pack), x))
        if self.shared_gate is not None:
            terms[0] = terms[0] * self.shared_gate(x, pack.seeds(4)).sigmoid()
        if self.bypass is not None:
            terms.append(self.bypass(x, pack.seeds(3)))
        return sum(terms[1:], terms[0])

    def merge(self, terms: list[Tensor]) -> Tensor:
        return sum(terms[1:], terms[0])

    def cost(self, setting: CostSetting) -> ModuleCost:
        cfg, hidden, ffn = self.cfg, self.experts.down.out_features, self.experts.down.in_features
        product, shared = setting.matmul_operand_bytes, cfg.shared_width
        rows, routed = cfg.top_k * hidden, cfg.top_k * ffn
        # A token goes once to each rank that has any of its experts, which are taken to be drawn evenly.
        elsewhere = math.comb(cfg.num_experts - cfg.num_experts // setting.ep, cfg.top_k)
        copies = hidden * setting.ep * (1 - elsewhere / math.comb(cfg.num_experts, cfg.top_k))
        is_gated = self.shared_gate is not None
        active = hidden * (3 * (shared + routed) + cfg.num_experts + is_gated)
        has_adapters = any(linear.lora is not None for linear in (self.experts.gate_up, self.experts.down))
        keeps_inputs = setting.is_trained or has_adapters
        inner, arrived = routed * product, copies * product  # bytes of each, on the experts' rank
        travelling = 2 * copies * setting.element_bytes * (setting.ep > 1)
        ranks = sum(each.shape[-1] for name, each in self.experts.named_parameters() if name.endswith("lora_B.weight"))
        insides = 2 * shared * setting.element_bytes + (2 + keeps_inputs) * inner + 2 * ranks * cfg.top_k * product
        of_the_router = 4 * 2 * cfg.num_experts + 24 * cfg.top_k * (1 + 2 * (setting.ep > 1))  # scores, and routes
        of_the_gate = is_gated * hidden * setting.element_bytes  # the shared experts' output
        # An adapter's term and the sum are each as large as the product that they join.
        passing = max(3 * inner, 3 * arrived) if has_adapters else arrived + inner * (not keeps_inputs)
        load = _FULLEST_RANK if setting.ep > 1 else 1
        above_the_mean = (load - 1) * (insides + arrived)
        return ModuleCost(
            multiplications=active,
            kept_bytes=insides + keeps_inputs * arrived + of_the_router + of_the_gate,
            moves=active / hidden + rows,  # the activation, and summing each token's rows
            selective_multiplications=2 / 3 * active,
            selective_bytes=insides,
            selective_gathered=hidden * bool(shared),
            deferred_bytes=keeps_inputs * (2 * arrived + 3 * inner),
            routing_forward_bytes=load * (passing + travelling) + above_the_mean,
            routing_backward_bytes=load * (2 * inner + arrived * (1 + has_adapters) + travelling / 2) + above_the_mean,
            scratch_bytes=cfg.num_experts // setting.ep * 2 * ffn * hidden * product * setting.is_trained,
            expert_communication=2 * copies,
            expert_weights=hidden * (3 * (shared + cfg.num_experts * ffn) + cfg.num_experts),
        )
