"""The top-k router of an MoE layer, with its load-balancing loss and its z-loss."""

import torch
from torch import Tensor, nn

from megatron_pp.config.moe import MoEConfig
from megatron_pp.kernels.moe.router import router_logits
from megatron_pp.model.modules.described import DescribedModule


class SequenceSum(nn.Module):
    """Turns a sum over this rank's tokens into one over whole sequences. On one device they are the same."""

    def forward(self, partial: Tensor) -> Tensor:
        return partial


class Router(DescribedModule):
    """Chooses each token's experts and their gates. Its scores are in fp32, since close scores would tie in bf16."""

    def __init__(self, hidden: int, cfg: MoEConfig, bias: bool) -> None:
        super().__init__()
        self.cfg = cfg
        self.weight = nn.Parameter(torch.empty(cfg.num_experts, hidden))
        self.declare("weight", role="router", start="normal")
        self.bias = nn.Parameter(torch.empty(cfg.num_experts)) if bias else None
        if bias:
            self.declare("bias", start=0.0)
        self.lora: nn.Module | None = None
        self.over_sequence = SequenceSum()
        self.selection_bias = nn.Buffer(torch.zeros(cfg.num_experts, dtype=torch.float32))
        """The bias of auxiliary-loss-free balancing. It affects which experts are chosen, and not their gates."""

    def forward(self, x: Tensor, is_real: Tensor, seeds: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Returns the gates, the chosen experts, each expert's count of real tokens, and the two losses.

        The gates and the experts are [batch, seq, top_k]. The losses are the load-balancing loss and the z-loss.
        """
        cfg = self.cfg
        logits = router_logits(x, self.weight)  # [batch, seq, experts]
        if self.bias is not None:
            logits = logits + self.bias
        if self.lora is not None:
            logits = self.lora(x, logits, seeds)
        scores = logits.softmax(-1) if cfg.score_function == "softmax" else logits.sigmoid()
        experts = self._choose(scores.detach() + self.selection_bias)
        gates = scores.gather(-1, experts)
        if cfg.normalize_top_k:
            gates = gates / (gates.sum(-1, keepdim=True) + 1e-20)
        if cfg.routing_scale != 1:
            gates = gates * cfg.routing_scale

        chosen = torch.zeros_like(scores).scatter(-1, experts, 1.0)
        real = is_real[..., None]
        load = (chosen * real).sum(1)  # [batch, experts]
        share = self.over_sequence(load)
        share = share * cfg.num_experts / share.sum(1, keepdim=True).clamp(min=1)
        probs = scores if cfg.score_function == "softmax" else scores / (scores.sum(-1, keepdim=True) + 1e-20)
        # Both are sums over tokens, and the share is each sequence's own, so no layout changes them.
        balance_loss = (share * (probs * real).sum(1)).sum()
        z_loss = (logits.logsumexp(-1).square() * is_real).sum()
        return gates, experts, load.sum(0), torch.stack([balance_loss, z_loss])

    def _choose(self, scores: Tensor) -> Tensor:
        """Returns each token's `top_k` experts. Group-limited routing takes them from its `top_groups` best groups."""
        cfg = self.cfg
        if cfg.top_groups < cfg.num_groups:
            groups = scores.unflatten(-1, (cfg.num_groups, -1))  # [batch, seq, group, its experts]
            best = _sum_of_two_best(groups).topk(cfg.top_groups, dim=-1).indices
            is_allowed = (best[..., None] == torch.arange(cfg.num_groups, device=best.device)).any(-2)
            scores = groups.where(is_allowed[..., None], -torch.inf).flatten(-2)
        return scores.topk(cfg.top_k, dim=-1).indices


def _sum_of_two_best(scores: Tensor) -> Tensor:
    """Returns the sum of the two highest scores. It takes two maxima, which the compiler fuses, unlike a top-k."""
    best, place = scores.max(-1, keepdim=True)
    is_best = torch.arange(scores.shape[-1], device=scores.device) == place
    return best[..., 0] + scores.masked_fill(is_best, -torch.inf).amax(-1)
