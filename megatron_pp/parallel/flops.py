"""The one count of a step's arithmetic, behind `mfu`, the planner and the benchmarks.

It is of the matrix products that the mathematics needs. Recomputation, padding and masked scores are left out.
"""

import math

from megatron_pp.config.model import MegatronPPModelConfig
from megatron_pp.kernels.attention import attended_pairs
from megatron_pp.model.costs import CostSetting
from megatron_pp.model.decoder import TIED_WEIGHT
from megatron_pp.outline import Outline


class FlopCount:
    """Forward and backward. A product has two more behind it in the backward, or one if its weight is frozen."""

    def __init__(self, cfg: MegatronPPModelConfig, seq_len: int = 1024) -> None:
        """`seq_len` matters only to modules whose cost is traced."""
        outline = Outline(cfg)
        layers = outline.per_layer(CostSetting.of(cfg, seq_len), lambda cost: cost)
        outputs = 1 if cfg.value_head else cfg.sizes.vocab * (1 + len(cfg.mtp_layers))
        weights = round(sum(layer.multiplications for layer in layers)) + outputs * cfg.hidden_size
        frozen, trained = (0, weights) if cfg.lora is None else _frozen_and_trained(outline, weights)
        self._window = cfg.sliding_window
        self._of_a_token = 2 * (2 * frozen + 3 * trained)
        self._of_a_sliding_pair, self._of_a_full_pair = (
            2 * 3 * round(sum(layer.score_multiplications for layer in layers if bool(layer.window) == slides))
            for slides in (True, False)
        )

    def of(self, tokens: int, pairs: int, pairs_without_window: int) -> int:
        """The pairs are of a query and a key that it sees."""
        return tokens * self._of_a_token + pairs * self._of_a_sliding_pair + pairs_without_window * self._of_a_full_pair

    def per_token(self, seq_len: int) -> float:
        """Where each sequence is one document."""
        return self.of(seq_len, attended_pairs(seq_len, self._window), attended_pairs(seq_len, None)) / seq_len


def _frozen_and_trained(outline: Outline, base: int) -> tuple[int, int]:
    """Of the weights that a token is multiplied with, under LoRA."""
    cfg, adapters, unfrozen = outline.cfg, 0, 0
    for name in outline.trained:
        shape, declaration = outline.shapes[name], outline.declarations[name]
        is_multiplied = len(shape) > 1 and (name != TIED_WEIGHT or cfg.tie_embeddings)
        copies = cfg.moe.top_k if cfg.moe and declaration.role == "expert_matrix" else 1
        active = is_multiplied * math.prod(shape[-2:]) * copies
        adapters, unfrozen = (adapters + active, unfrozen) if declaration.is_adapter else (adapters, unfrozen + active)
    return base - unfrozen, adapters + unfrozen
