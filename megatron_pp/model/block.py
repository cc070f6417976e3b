"""Transformer blocks. They hold no layer number, so that all of one kind share their compiled graphs."""

import torch
from torch import Tensor, nn

from megatron_pp.config.model import MegatronPPModelConfig
from megatron_pp.kernels.attention import Documents, default_attention
from megatron_pp.kernels.dropout import salted
from megatron_pp.model.layers import Dropout, Linear, RMSNorm
from megatron_pp.model.mlp import SwiGLU
from megatron_pp.model.moe import MoE, Routed
from megatron_pp.model.pack import Pack
from megatron_pp.model.recompute import recomputed
from megatron_pp.model.rotary import Rotation, rotate


class Attention(nn.Module):
    def __init__(self, cfg: MegatronPPModelConfig) -> None:
        super().__init__()
        sizes = cfg.sizes
        self.head_dim, self.window = sizes.head_dim, cfg.sliding_window
        self.kernel = default_attention
        self.qkv_sizes: tuple[int, ...] = sizes.qkv
        self.qkv = Linear(sizes.hidden, sum(sizes.qkv), bias=cfg.qkv_bias)
        self.q_norm = RMSNorm(sizes.head_dim, cfg.norm_eps) if cfg.qk_norm else nn.Identity()
        self.k_norm = RMSNorm(sizes.head_dim, cfg.norm_eps) if cfg.qk_norm else nn.Identity()
        self.out = Linear(sizes.qkv[0], sizes.hidden)

    def project(self, x: Tensor, rotation: Rotation, seeds: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
        parts = self.qkv(x, seeds).split(self.qkv_sizes, dim=-1)
        q, k, v = (part.unflatten(-1, (-1, self.head_dim)) for part in parts)  # [batch, seq, heads, head_dim]
        # As a view, v would keep the queries and keys from before their rotation alive until the backward.
        return rotate(self.q_norm(q), rotation), rotate(self.k_norm(k), rotation), v.contiguous()

    def attend(self, q: Tensor, k: Tensor, v: Tensor, documents: Documents) -> Tensor:
        return self.kernel(q, k, v, documents, self.window)

    def forward(self, x: Tensor, rotation: Rotation, documents: Documents, seeds: Tensor | None) -> Tensor:
        q, k, v = self.project(x, rotation, salted(seeds, 1))
        return self.out(self.attend(q, k, v, documents).flatten(-2), salted(seeds, 2))


class Block(nn.Module):
    COMPILED_METHODS: tuple[str, ...] = ("attend_and_feed",)

    def __init__(self, cfg: MegatronPPModelConfig, mlp: nn.Module | None = None) -> None:
        super().__init__()
        self.recomputes = cfg.recompute == "full"
        self.dropout = Dropout(cfg.hidden_dropout)
        self.attention_norm = RMSNorm(cfg.hidden_size, cfg.norm_eps)
        self.attention = Attention(cfg)
        self.mlp_norm = RMSNorm(cfg.hidden_size, cfg.norm_eps)
        self.mlp = mlp or SwiGLU(cfg.sizes.hidden, cfg.sizes.ffn, cfg.recompute == "selective")

    def forward(self, hidden: Tensor, rotation: Rotation, pack: Pack) -> Tensor:
        return self.attend_and_feed(hidden, rotation, pack)[0]

    def attend_and_feed(self, hidden: Tensor, rotation: Rotation, pack: Pack) -> tuple[Tensor, Tensor]:
        """Also returns the stream between attention and the MLP, so that the compiler keeps that for the backward.

        It would otherwise keep the two terms of that sum, and read both twice.
        """

        def layer(hidden: Tensor) -> tuple[Tensor, Tensor]:
            hidden, seeds = self._attend(hidden, rotation, pack), pack.dropout_seeds
            fed = self.mlp(self.mlp_norm(hidden), salted(seeds, 4))
            return hidden + self.dropout(fed, salted(seeds, 2)), hidden.detach()

        return recomputed(self.recomputes, layer, hidden)

    def warm_up(self, hidden: Tensor, rotation: Rotation, pack: Pack) -> None:
        """Runs what compiles, with no hook and no effect on a parameter's gradient."""
        output = self.forward(hidden, rotation, pack)
        if output.requires_grad:
            torch.autograd.grad(output, hidden, torch.zeros_like(output))

    def _attend(self, hidden: Tensor, rotation: Rotation, pack: Pack) -> Tensor:
        seeds = pack.dropout_seeds
        attended = self.attention(self.attention_norm(hidden), rotation, pack.documents, salted(seeds, 3))
        return hidden + self.dropout(attended, salted(seeds, 1))


class MoEBlock(Block):
    """Compiled on both sides of its experts, whose row count changes and may cross ranks."""

    COMPILED_METHODS = ("before_experts", "after_experts")
    mlp: MoE

    def __init__(self, cfg: MegatronPPModelConfig) -> None:
        assert cfg.moe is not None
        super().__init__(cfg, MoE(cfg.hidden_size, cfg.moe, cfg.recompute == "selective"))

    def forward(self, hidden: Tensor, rotation: Rotation, pack: Pack) -> Tensor:
        def layer(hidden: Tensor) -> Tensor:
            hidden, routed = self.before_experts(hidden, rotation, pack)
            return self.after_experts(hidden, self.mlp.run_experts(routed, pack.router_loss_scale), routed, pack)

        return recomputed(self.recomputes, layer, hidden)

    def warm_up(self, hidden: Tensor, rotation: Rotation, pack: Pack) -> None:
        tally = self.mlp.tally
        super().warm_up(hidden, rotation, pack)
        self.mlp.tally = tally

    def before_experts(self, hidden: Tensor, rotation: Rotation, pack: Pack) -> tuple[Tensor, Routed]:
        hidden = self._attend(hidden, rotation, pack)
        return hidden, self.mlp.route(self.mlp_norm(hidden), pack.is_real, salted(pack.dropout_seeds, 4))

    def after_experts(self, hidden: Tensor, y: Tensor, routed: Routed, pack: Pack) -> Tensor:
        return hidden + self.dropout(self.mlp.merge(y, routed).to(hidden.dtype), salted(pack.dropout_seeds, 2))
