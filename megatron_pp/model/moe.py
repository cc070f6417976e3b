"""A dropless mixture of experts, in three steps: route, run the experts, merge.

Routing and merging have fixed shapes. Only the middle step sees how many rows each expert or rank got.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from megatron_pp.config.moe import MoEConfig
from megatron_pp.kernels.dropout import mix, token_seeds
from megatron_pp.kernels.router import router_logits
from megatron_pp.kernels.routes import Routes
from megatron_pp.model.costs import CostSetting, ModuleCost
from megatron_pp.model.described import EVERY_FEATURE, DescribedModule
from megatron_pp.model.experts import Experts
from megatron_pp.model.mlp import SwiGLU
from megatron_pp.model.pack import Pack
from megatron_pp.model.recompute import recomputed


class SequenceSum(nn.Module):
    """Turns a sum over this rank's tokens into one over whole sequences. On one device they are the same."""

    def forward(self, partial: Tensor) -> Tensor:
        return partial


class Router(DescribedModule):
    """Scores are fp32: in bf16, close scores tie."""

    def __init__(self, hidden: int, cfg: MoEConfig) -> None:
        super().__init__()
        self.cfg = cfg
        self.weight = nn.Parameter(torch.empty(cfg.num_experts, hidden))
        self.declare("weight", role="router", start="normal")
        self.over_sequence = SequenceSum()
        self.selection_bias = nn.Buffer(torch.zeros(cfg.num_experts, dtype=torch.float32))

    def forward(self, x: Tensor, is_real: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Gates and experts, [batch, seq, top_k]; each expert's real tokens; and the two losses."""
        cfg = self.cfg
        logits = router_logits(x, self.weight)  # [batch, seq, experts]
        scores = logits.softmax(-1) if cfg.score_function == "softmax" else logits.sigmoid()
        experts = (scores.detach() + self.selection_bias).topk(cfg.top_k, dim=-1).indices
        gates = scores.gather(-1, experts)
        if cfg.normalize_top_k:
            gates = gates / (gates.sum(-1, keepdim=True) + 1e-20)

        chosen = torch.zeros_like(scores).scatter(-1, experts, 1.0)
        real = is_real[..., None]
        load = (chosen * real).sum(1)  # [batch, experts]
        share = self.over_sequence(load)
        share = share * cfg.num_experts / share.sum(1, keepdim=True).clamp(min=1)
        chances = scores if cfg.score_function == "softmax" else scores / (scores.sum(-1, keepdim=True) + 1e-20)
        # Both are sums over tokens, and the share is each sequence's own, so no split of the batch changes them.
        balance_loss = (share * (chances * real).sum(1)).sum()
        z_loss = (logits.logsumexp(-1).square() * is_real).sum()
        return gates, experts, load.sum(0), torch.stack([balance_loss, z_loss])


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

    def __init__(self, hidden: int, cfg: MoEConfig, recomputes: bool = False) -> None:
        super().__init__()
        assert cfg.ffn_hidden_size is not None
        self.cfg, self.recomputes = cfg, recomputes
        self.router = Router(hidden, cfg)
        self.experts = Experts(cfg.num_experts, hidden, cfg.ffn_hidden_size, recomputes)
        shared_width = cfg.num_shared_experts * cfg.ffn_hidden_size
        shared_name = "moe.ffn_hidden_size times num_shared_experts"
        self.shared = SwiGLU(hidden, shared_width, shared_name) if shared_width else None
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
        gates, experts, load, both = self.router(x, pack.is_real)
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
            y = _AddToLoss.apply(y, *routed.losses, self)
        return [y.view(routed.x.shape), *unrouted]

    def _run_unrouted(self, x: Tensor, pack: Pack) -> Tensor:
        """The shared experts, and a bypass around the whole block."""
        shared, shared_pack, terms = self.shared, pack.for_part(2), []
        if shared is not None:
            terms.append(recomputed(self.recomputes, lambda x: shared(x, shared_pack), x))
        if self.bypass is not None:
            terms.append(self.bypass(x, pack.seeds(3)))
        return sum(terms[1:], terms[0])

    def merge(self, terms: list[Tensor]) -> Tensor:
        return sum(terms[1:], terms[0])

    def cost(self, setting: CostSetting) -> ModuleCost:
        cfg, hidden, ffn = self.cfg, self.experts.down.out_features, self.experts.down.in_features
        product, shared = setting.product_bytes, cfg.num_shared_experts * ffn
        rows, routed = cfg.top_k * hidden, cfg.top_k * ffn
        # A token goes once to each rank that has any of its experts, which are taken to be drawn evenly.
        elsewhere = math.comb(cfg.num_experts - cfg.num_experts // setting.ep, cfg.top_k)
        copies = hidden * setting.ep * (1 - elsewhere / math.comb(cfg.num_experts, cfg.top_k))
        active = hidden * (3 * (shared + routed) + cfg.num_experts)
        insides = 2 * shared * setting.element_bytes + (2 + setting.is_trained) * routed * product
        of_the_router = 4 * (hidden + 2 * cfg.num_experts)  # its input and scores in fp32; a GPU keeps less
        # A weight gradient that is not added in place, or a weight that a CPU without bf16 widens.
        needs_scratch = setting.is_trained or product > setting.element_bytes
        return ModuleCost(
            multiplications=active,
            kept_bytes=insides + setting.is_trained * copies * product + of_the_router,
            moves=active / hidden + rows,  # the activation, and summing each token's rows
            selective_multiplications=2 / 3 * active,
            selective_bytes=insides,
            selective_gathered=hidden * bool(shared),
            deferred_bytes=(2 * copies + 3 * routed) * product,
            routed_bytes=rows * product,
            scratch_bytes=cfg.num_experts // setting.ep * 2 * ffn * hidden * product * needs_scratch,
            expert_traffic=2 * copies,
            expert_weights=hidden * (3 * (shared + cfg.num_experts * ffn) + cfg.num_experts),
        )


class _AddToLoss(torch.autograd.Function):
    """Backpropagates `loss` along with `y`, so that a stage's own losses need not travel to the last one.

    The statistics are counted in the backward, which runs once however often the forward is recomputed.
    """

    @staticmethod
    def forward(ctx: Any, y: Tensor, loss: Tensor, tally: Tensor, moe: MoE) -> Tensor:
        ctx.moe, ctx.tally = moe, tally
        return y.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None, None]:
        ctx.moe.tally = ctx.tally if ctx.moe.tally is None else ctx.moe.tally + ctx.tally
        return grad, grad.new_ones((), dtype=torch.float32), None, None
