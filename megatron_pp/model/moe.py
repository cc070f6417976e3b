"""A dropless mixture of experts, in three steps: route, run the experts, merge.

Routing and merging have fixed shapes. Only the middle step sees how many rows each expert got.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from megatron_pp.config.moe import MoEConfig
from megatron_pp.kernels.dropout import mix, salted, token_seeds
from megatron_pp.kernels.grouped import Padding, permute, sort_by
from megatron_pp.kernels.matmul import compute_dtype
from megatron_pp.model.costs import CostSetting, ModuleCost
from megatron_pp.model.described import EVERY_FEATURE, DescribedModule
from megatron_pp.model.layers import GroupedLinear
from megatron_pp.model.mlp import SwiGLU, swiglu
from megatron_pp.model.pack import Pack
from megatron_pp.model.recompute import recomputed


class SequenceSum(nn.Module):
    """Turns a sum over this rank's tokens into one over whole sequences. On one device they are the same."""

    def forward(self, partial: Tensor) -> Tensor:
        return partial


class Router(DescribedModule):
    """Everything here is fp32: in bf16, close scores tie."""

    def __init__(self, hidden: int, cfg: MoEConfig) -> None:
        super().__init__()
        self.cfg = cfg
        self.weight = nn.Parameter(torch.empty(cfg.num_experts, hidden))
        self.declare("weight", role="router", start="normal")
        self.over_sequence = SequenceSum()
        self.selection_bias = nn.Buffer(torch.zeros(cfg.num_experts, dtype=torch.float32))

    def forward(self, x: Tensor, is_real: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
        """Gates and experts, [batch, seq, top_k]; each expert's rows, and its real tokens; and the two losses."""
        cfg = self.cfg
        logits = x.float() @ self.weight.float().T  # [batch, seq, experts]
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
        return gates, experts, chosen.sum((0, 1)).long(), load.sum(0).long(), torch.stack([balance_loss, z_loss])


class Experts(nn.Module):
    def __init__(self, count: int, hidden: int, ffn: int, recomputes: bool) -> None:
        super().__init__()
        self.recomputes = recomputes
        self.gate_up = GroupedLinear(count, hidden, (ffn, ffn))
        self.down = GroupedLinear(count, ffn, hidden, start="residual")
        self.bypass: nn.Module | None = None
        self.activation: Callable[[Tensor], Tensor] = swiglu

    def forward(self, rows: Tensor, counts: Tensor, seeds: Tensor | None) -> Tensor:
        """`rows` is [rows, hidden], sorted by expert, with `counts` of them for each and a seed for each row."""
        if padding := Padding.wanted_for(rows, counts):
            seeds = None if seeds is None else padding.add(seeds)
            return padding.remove(self._run(padding.add(rows), padding.counts, seeds))
        return self._run(rows, counts, seeds)

    def _run(self, rows: Tensor, counts: Tensor, seeds: Tensor | None) -> Tensor:
        ends = counts.cumsum(0, dtype=torch.int32)

        def mlp(rows: Tensor) -> Tensor:
            return self.down(self.activation(self.gate_up(rows, ends, salted(seeds, 1))), ends, salted(seeds, 2))

        y = recomputed(self.recomputes, mlp, rows)
        return y if self.bypass is None else y + self.bypass(rows, salted(seeds, 3), ends)


class Routed(NamedTuple):
    rows: Tensor
    """[tokens * top_k, hidden], sorted by expert."""
    counts: Tensor
    row_seeds: Tensor | None
    order: Tensor
    inverse: Tensor
    gates: Tensor
    unrouted: Tensor | None
    """The output of shared experts and of a bypass around the whole block."""
    load: Tensor
    losses: Tensor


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
        self.exchange: Callable[..., Tensor] | None = None
        """Under expert parallelism: takes rows to their experts' ranks, runs them, and brings them back."""
        self.tally: Tensor | None = None
        """Balance loss, z-loss and each expert's tokens, summed since someone last took them."""

    def route(self, x: Tensor, pack: Pack) -> Routed:
        top_k, seeds = self.cfg.top_k, pack.dropout_seeds
        gates, experts, counts, load, losses = self.router(x, pack.is_real)
        order, inverse = sort_by(experts.flatten())
        rows = permute(x.flatten(0, 1).to(compute_dtype(x)).repeat_interleave(top_k, dim=0), order, inverse)
        row_seeds = None
        if seeds is not None:
            row_seeds = mix(token_seeds(mix(seeds, 1), x.shape[1], self.seq_part)[..., None], experts).flatten()[order]
        shared, shared_pack = self.shared, pack.for_part(2)
        unrouted = None if shared is None else recomputed(self.recomputes, lambda x: shared(x, shared_pack), x)
        if self.bypass is not None:
            bypassed = self.bypass(x, pack.seeds(3))
            unrouted = bypassed if unrouted is None else unrouted + bypassed
        return Routed(rows, counts, row_seeds, order, inverse, gates, unrouted, load, losses)

    def run_experts(self, routed: Routed, router_loss_scale: Tensor | None) -> Tensor:
        if self.exchange is None:
            y = self.experts(routed.rows, routed.counts, routed.row_seeds)
        else:
            y = self.exchange(self.experts, routed.rows, routed.counts, routed.row_seeds)
        if router_loss_scale is None:
            return y
        losses = routed.losses * router_loss_scale
        tally = torch.cat([losses.detach().double(), routed.load.double()])
        loss = self.cfg.aux_loss_coeff * losses[0] + self.cfg.z_loss_coeff * losses[1]
        return _AddToLoss.apply(y, loss, self, tally)

    def merge(self, y: Tensor, routed: Routed) -> Tensor:
        """In fp32."""
        per_token = permute(y, routed.inverse, routed.order).unflatten(0, routed.gates.shape)
        merged = (per_token * routed.gates[..., None]).sum(2)  # over top_k
        return merged if routed.unrouted is None else merged + routed.unrouted

    def cost(self, setting: CostSetting) -> ModuleCost:
        cfg, hidden, ffn = self.cfg, self.experts.down.out_features, self.experts.down.in_features
        product, shared = setting.product_bytes, cfg.num_shared_experts * ffn
        rows, routed = cfg.top_k * hidden, cfg.top_k * ffn
        active = hidden * (3 * (shared + routed) + cfg.num_experts)
        insides = 2 * shared * setting.element_bytes + (2 + setting.is_trained) * routed * product
        of_the_router = 4 * (hidden + 2 * cfg.num_experts)  # its input and scores, in fp32
        # A weight gradient that is not added in place, or a weight that a CPU without bf16 widens.
        needs_scratch = setting.is_trained or product > setting.element_bytes
        return ModuleCost(
            multiplications=active,
            kept_bytes=insides + (1 + setting.is_trained) * rows * product + of_the_router,
            moves=active / hidden + 2 * rows,  # the activation, and sorting rows to their experts and back
            selective_multiplications=2 / 3 * active,
            selective_bytes=insides,
            selective_gathered=hidden * bool(shared),
            deferred_bytes=(2 * rows + 3 * routed) * product,
            routed_bytes=rows * product,
            scratch_bytes=cfg.num_experts // setting.ep * 2 * ffn * hidden * product * needs_scratch,
            expert_traffic=2 * rows,
            expert_weights=hidden * (3 * (shared + cfg.num_experts * ffn) + cfg.num_experts),
        )


class _AddToLoss(torch.autograd.Function):
    """Backpropagates `loss` along with `y`, so that a stage's own losses need not travel to the last one.

    The statistics are counted in the backward, which runs once however often the forward is recomputed.
    """

    @staticmethod
    def forward(ctx: Any, y: Tensor, loss: Tensor, moe: MoE, tally: Tensor) -> Tensor:
        ctx.moe, ctx.tally = moe, tally
        return y.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None, None]:
        ctx.moe.tally = ctx.tally if ctx.moe.tally is None else ctx.moe.tally + ctx.tally
        return grad, grad.new_ones((), dtype=torch.float32), None, None
