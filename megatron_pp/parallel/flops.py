"""The one count of a step's arithmetic, behind `mfu`, the planner and the benchmarks.

It is of the matrix products that the mathematics needs. Recomputation, padding and masked scores are left out.
"""

import math

from megatron_pp.config.model import MegatronPPModelConfig
from megatron_pp.kernels.attention import attended_pairs
from megatron_pp.lora.inject import adapter_shapes, is_adapter


def score_multiplications(cfg: MegatronPPModelConfig) -> int:
    """In one layer's forward, for one pair: the score, and its share of the output."""
    return 2 * cfg.sizes.heads * cfg.sizes.head_dim


class FlopCount:
    """Forward and backward. A product has two more behind it in the backward, or one if its weight is frozen."""

    def __init__(self, cfg: MegatronPPModelConfig) -> None:
        weights = cfg.block_weights(only_active=True) + cfg.sizes.vocab * cfg.hidden_size
        frozen, trained = (0, weights) if cfg.lora is None else _frozen_and_trained(cfg, weights)
        self._window = cfg.sliding_window
        self._of_a_token = 2 * (2 * frozen + 3 * trained)
        self._of_a_pair = 2 * 3 * cfg.num_layers * score_multiplications(cfg)

    def of(self, tokens: int, pairs: int) -> int:
        return tokens * self._of_a_token + pairs * self._of_a_pair

    def per_token(self, seq_len: int) -> float:
        """Where each sequence is one document."""
        return self.of(seq_len, attended_pairs(seq_len, self._window)) / seq_len


def _frozen_and_trained(cfg: MegatronPPModelConfig, base: int) -> tuple[int, int]:
    """Of the weights that a token is multiplied with, under LoRA."""
    adapters = unfrozen = 0
    for name, shape in adapter_shapes(cfg, only_trained=True):
        is_multiplied = len(shape) > 1 and (name != "embedding.weight" or cfg.tie_embeddings)
        active = is_multiplied * math.prod(shape[-2:]) * (cfg.moe.top_k if cfg.moe and len(shape) == 3 else 1)
        adapters, unfrozen = (adapters + active, unfrozen) if is_adapter(name) else (adapters, unfrozen + active)
    return base - unfrozen, adapters + unfrozen
