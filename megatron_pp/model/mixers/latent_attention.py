"""Multi-head latent attention (MLA; DeepSeek-V2, arXiv 2405.04434): heads are projected from narrow latents."""

import torch
from torch import Tensor

from megatron_pp.config.model import MegatronPPModelConfig
from megatron_pp.model.mixers.attention import query_scale, window_of
from megatron_pp.model.mixers.attention_core import AttentionCore, Heads
from megatron_pp.model.modules.described import EVERY_FEATURE, CostSetting, DescribedModule, ModuleCost
from megatron_pp.model.modules.layers import Linear, RMSNorm, WholeSequence
from megatron_pp.model.modules.pack import Pack
from megatron_pp.model.modules.rope import Rotation, rotate, yarn_sharpening

_LATENT_NORM_EPS = 1e-6  # transformers does not give these norms `rms_norm_eps`


class LatentAttention(DescribedModule):
    """Attention whose keys and values, and optionally queries, are projected down, normalised, and projected up.

    Each tensor-parallel rank computes the latents of its own tokens, so only the narrow latents are all-gathered.
    """

    SUPPORTS = EVERY_FEATURE

    def __init__(self, cfg: MegatronPPModelConfig, layer: int) -> None:
        super().__init__()
        sizes, latent, scaling = cfg.sizes, cfg.latent_attention, cfg.rope_scaling
        assert latent is not None
        self.rank = latent.key_value_rank
        self.rotary_dim = latent.rotary_head_dim
        self.value_dim = latent.value_head_dim
        self.plain_dim = sizes.head_dim - latent.rotary_head_dim
        self.has_query_latent = latent.query_rank is not None
        self.is_interleaved = latent.interleaved_rotary
        sharpening = yarn_sharpening(scaling, scaling.mscale_all_dim or 0) if scaling else 1
        self.query_scale = query_scale(cfg) * sharpening**2
        if latent.query_rank is None:
            self.query = Linear(sizes.hidden, sizes.heads * sizes.head_dim, split="columns")
            self.key_value_down = Linear(sizes.hidden, self.rank + self.rotary_dim)
            self.key_value_down.interleave(self.rank, self.rotary_dim)
        else:
            self.down = Linear(sizes.hidden, (latent.query_rank, self.rank + self.rotary_dim))
            self.down.interleave(self.rank, self.rotary_dim, part=1)
            self.query_norm = RMSNorm(latent.query_rank, _LATENT_NORM_EPS)
            self.query_up = Linear(latent.query_rank, sizes.heads * sizes.head_dim, split="columns")
        self.key_value_norm = RMSNorm(self.rank, _LATENT_NORM_EPS)
        self.key_value_up = Linear(self.rank, sizes.heads * (self.plain_dim + self.value_dim), split="columns")
        self.key_value_up.interleave(self.plain_dim, self.value_dim)
        self.whole_sequence = WholeSequence()
        self.core = AttentionCore(
            Heads(sizes.heads, sizes.heads, sizes.head_dim, self.value_dim), window_of(cfg, layer)
        )
        self.out = Linear(sizes.heads * self.value_dim, sizes.hidden, split="rows", start="residual")
        self.split_widths = {"num_attention_heads": sizes.heads}

    def forward(self, x: Tensor, pack: Pack) -> Tensor:
        assert pack.rotation is not None
        if self.has_query_latent:
            compressed_q, compressed_kv = self.down.parts(self.down(x, pack.seeds(1)))
            q = self.query_up(self.query_norm(compressed_q), pack.seeds(2))
        else:
            q = self.query(x, pack.seeds(1))
            compressed_kv = self.key_value_down(x, pack.seeds(2))
        if self.query_scale != 1:
            q = q * self.query_scale
        q_plain, q_rotary = _by_head(q, self.plain_dim, self.rotary_dim)
        latent, k_rotary = compressed_kv.split([self.rank, self.rotary_dim], dim=-1)
        keys_and_values = self.key_value_up(self.key_value_norm(latent), pack.seeds(3))
        k_plain, v = _by_head(keys_and_values, self.plain_dim, self.value_dim)
        k_rotary = self._rotate(self.whole_sequence(k_rotary)[:, :, None], pack.rotation)  # one for all heads
        q = torch.cat([q_plain, self._rotate(q_rotary, pack.rotation)], dim=-1)
        k = torch.cat([k_plain, k_rotary.expand(*k_plain.shape[:-1], -1)], dim=-1)
        return self.out(self.core(q, k, v.contiguous(), pack).flatten(-2), pack.seeds(4))

    def _rotate(self, x: Tensor, rotation: Rotation) -> Tensor:
        """Applies RoPE. Interleaved features come out reordered, which changes no score, as queries and keys agree."""
        return rotate(x.unflatten(-1, (-1, 2)).mT.flatten(-2) if self.is_interleaved else x, rotation)

    def cost(self, setting: CostSetting) -> ModuleCost:
        linears = [module for module in self.children() if isinstance(module, Linear)]
        latents = sum(linear.out_features for linear in linears if linear.split is None)
        return self.core.cost(setting) + ModuleCost(
            multiplications=sum(linear.in_features * linear.out_features for linear in linears),
            kept_bytes=latents * setting.element_bytes,
            moves=3 * sum(linear.out_features for linear in linears if linear is not self.out),
        )


def _by_head(y: Tensor, *widths: int) -> tuple[Tensor, ...]:
    """Divides `y`, of [batch, seq, heads * sum(widths)], into one [batch, seq, heads, width] for each width."""
    return y.unflatten(-1, (-1, sum(widths))).split(list(widths), dim=-1)
