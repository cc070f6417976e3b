"""A dropless mixture-of-experts (MoE) layer, which runs in three steps.

1. `route` chooses each token's experts, and computes the router's losses.
2. `run_experts` runs the routed and the shared experts. Under expert parallelism it dispatches the tokens to their
   experts' ranks and combines the results, with an all-to-all each way.
3. `merge` adds up the outputs.

The first and last steps have fixed shapes, so they are compiled with the rest of the block. Only the middle step sees
how many rows each expert or rank got.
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
from megatron_pp.model.modules.auxiliary_loss import with_auxiliary_loss
from megatron_pp.model.modules.described import EVERY_FEATURE, CostSetting, DescribedModule, ModuleCost
from megatron_pp.model.modules.layers import Linear
from megatron_pp.model.modules.mlp import SwiGLU
from megatron_pp.model.modules.pack import Pack
from megatron_pp.model.moe.experts import Experts
from megatron_pp.model.moe.router import Router

_PEAK_LOAD = 1.3
"""The busiest rank's rows over the mean, assumed for the layer that is running. Over many layers the loads even out."""


class Routed(NamedTuple):
    """The result of routing, which `run_experts` takes."""

    x: Tensor
    """The layer's input, of [batch, seq, hidden]."""
    experts: Tensor
    """Each token's chosen experts, of [tokens, top_k]. The gates have the same shape."""
    gates: Tensor
    seeds: Tensor | None
    """Each token's seed for the dropout of the experts' adapters."""
    routes: Routes
    """The routes of the tokens to their experts or, under expert parallelism, to their experts' ranks."""
    losses: tuple[Tensor, Tensor] | None
    """In training, the router's auxiliary loss, and the statistics to add to the layer's `tally`."""


class TokenDispatcher(Protocol):
    """Under expert parallelism, dispatches tokens to their experts' ranks and combines the results."""

    def routes(self, experts: Tensor) -> Routes: ...

    def start(self, routed: Routed) -> Callable[[Experts], Tensor]:
        """Starts the dispatch. Returns a function that finishes it, runs the experts, and combines their results."""


def choice_seeds(seeds: Tensor | None, experts: Tensor) -> Tensor | None:
    """Returns a seed for each choice of an expert, of [tokens, top_k], from one seed for each token."""
    return None if seeds is None else mix(seeds[:, None], experts)


class MoE(DescribedModule):
    """An MoE layer. It has no `forward`: its block calls the three steps, and compiles around the middle one."""

    SUPPORTS = EVERY_FEATURE

    def __init__(
        self, hidden: int, cfg: MoEConfig, recomputes: bool = False, *, bias: bool = False, gates_shared: bool = False
    ) -> None:
        """Builds it. `bias` is for the router and the routed experts. `gates_shared` gates the shared experts."""
        super().__init__()
        self.cfg = cfg
        self.recomputes = recomputes
        self.router = Router(hidden, cfg, bias)
        self.experts = Experts(hidden, cfg, recomputes, bias)
        width_key = "shared_ffn_hidden_size" if cfg.shared_ffn_hidden_size else "ffn_hidden_size"
        shared_name = f"moe.{width_key} times num_shared_experts"
        self.shared = SwiGLU(hidden, cfg.shared_width, shared_name) if cfg.shared_width else None
        # The router's role keeps this gate from Muon, which has nothing to orthogonalise in a single row.
        self.shared_gate = Linear(hidden, 1, role="router", takes_fp8=False) if self.shared and gates_shared else None
        self.seq_part = 0  # which shard of the sequence this rank has
        self.bypass: nn.Module | None = None
        self.exchange: TokenDispatcher | None = None
        self._unrouted: Callable[..., Tensor] = MoE._run_unrouted
        self.tally: Tensor | None = None
        """The load-balancing loss, the z-loss and each expert's token count, summed since they were last taken."""

    def compile_with(self, compile: Callable[[Any], Callable[..., Any]]) -> None:
        """Compiles the parts inside the middle step: the routed experts' activation, and the shared experts."""
        self.experts.compile_with(compile)
        self._unrouted = compile(MoE._run_unrouted)

    def route(self, x: Tensor, pack: Pack) -> Routed:
        cfg = self.cfg
        seeds = pack.dropout_seeds
        gates, experts, load, router_losses = self.router(x, pack.is_real, pack.seeds(5))
        gates, experts = gates.flatten(0, 1), experts.flatten(0, 1)
        routes = Routes.of(experts, cfg.num_experts) if self.exchange is None else self.exchange.routes(experts)
        if seeds is not None:
            seeds = token_seeds(mix(seeds, 1), x.shape[1], self.seq_part).flatten()
        losses = None
        if pack.router_loss_scale is not None:
            router_losses = router_losses * pack.router_loss_scale
            tally = torch.cat([router_losses.detach().double(), load.double()])
            loss = cfg.aux_loss_coeff * router_losses[0] + cfg.z_loss_coeff * router_losses[1]
            losses = loss, tally
        return Routed(x, experts, gates, seeds, routes, losses)

    def run_experts(self, routed: Routed, pack: Pack) -> list[Tensor]:
        """Returns the terms of the layer's output. The shared experts overlap the dispatch of the tokens."""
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
            y = with_auxiliary_loss(y, loss, functools.partial(self._add_to_tally, tally))
        return [y.view(routed.x.shape), *unrouted]

    def _add_to_tally(self, tally: Tensor) -> None:
        """Adds one micro-batch's statistics. The backward calls it, so a recomputed forward does not count twice."""
        self.tally = tally if self.tally is None else self.tally + tally

    def _run_unrouted(self, x: Tensor, pack: Pack) -> Tensor:
        """Returns the sum of what every token goes through: the shared experts, and any adapter around the layer."""
        shared = self.shared
        shared_pack = pack.for_part(2)
        terms = []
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
        cfg = self.cfg
        hidden, ffn = self.experts.down.out_features, self.experts.down.in_features
        operand_bytes = setting.matmul_operand_bytes
        is_expert_parallel = setting.ep > 1
        has_adapters = any(linear.lora is not None for linear in (self.experts.gate_up, self.experts.down))
        keeps_inputs = setting.is_trained or has_adapters
        shared_width = cfg.shared_width
        routed_width = cfg.top_k * ffn
        shared_gates = 0 if self.shared_gate is None else 1
        multiplications = hidden * (3 * (shared_width + routed_width) + cfg.num_experts + shared_gates)

        # A token is sent once to each rank that has any of its experts, which are assumed to be drawn uniformly.
        choices_elsewhere = math.comb(cfg.num_experts - cfg.num_experts // setting.ep, cfg.top_k)
        dispatched_features = hidden * setting.ep * (1 - choices_elsewhere / math.comb(cfg.num_experts, cfg.top_k))
        all_to_all_bytes = 2 * dispatched_features * setting.element_bytes if is_expert_parallel else 0

        # These sizes, in bytes, are saved for the backward.
        inputs = dispatched_features * operand_bytes
        kept_inputs = inputs if keeps_inputs else 0
        inner = routed_width * operand_bytes  # one of the gate, the up projection and their activation
        lora_ranks = sum(p.shape[-1] for name, p in self.experts.named_parameters() if name.endswith("lora_B.weight"))
        intermediates = (
            2 * shared_width * setting.element_bytes
            + (3 if keeps_inputs else 2) * inner
            + 2 * lora_ranks * cfg.top_k * operand_bytes
        )
        scores_and_routes = 4 * 2 * cfg.num_experts + 24 * cfg.top_k * (3 if is_expert_parallel else 1)
        shared_output = shared_gates * hidden * setting.element_bytes  # their gate's backward needs it

        # These are temporary.
        if has_adapters:  # an adapter's term and the sum are each as large as the matmul's output
            in_forward = max(3 * inner, 3 * inputs)
            in_backward = 2 * inner + 2 * inputs
        else:
            in_forward = inputs if keeps_inputs else inputs + inner
            in_backward = 2 * inner + inputs
        load = _PEAK_LOAD if is_expert_parallel else 1
        above_the_mean = (load - 1) * (intermediates + inputs)
        weight_gradient = cfg.num_experts // setting.ep * 2 * ffn * hidden * operand_bytes

        return ModuleCost(
            multiplications=multiplications,
            kept_bytes=intermediates + kept_inputs + scores_and_routes + shared_output,
            moves=multiplications / hidden + cfg.top_k * hidden,  # the activation, and summing each token's rows
            selective_multiplications=2 / 3 * multiplications,
            selective_bytes=intermediates,
            selective_gathered=hidden if shared_width else 0,
            deferred_bytes=2 * inputs + 3 * inner if keeps_inputs else 0,
            routing_forward_bytes=load * (in_forward + all_to_all_bytes) + above_the_mean,
            routing_backward_bytes=load * (in_backward + all_to_all_bytes / 2) + above_the_mean,
            scratch_bytes=weight_gradient if setting.is_trained else 0,
            expert_communication=2 * dispatched_features,
            expert_weights=hidden * (3 * (shared_width + cfg.num_experts * ffn) + cfg.num_experts),
        )
