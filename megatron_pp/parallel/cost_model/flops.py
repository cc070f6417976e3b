"""The one count of a step's arithmetic, behind `mfu`, the planner and the benchmarks.

It is of the matrix products that the mathematics needs. Recomputation, padding and masked scores are left out.
So are the head for tokens without a target, and the backward of the layers below the lowest trained weight.
"""

import math

from megatron_pp.config.model import MegatronPPModelConfig
from megatron_pp.kernels.attention.packed_attention import attended_pairs
from megatron_pp.model.decoder import TIED_WEIGHT, VALUE_WEIGHT
from megatron_pp.model.modules.described import CostSetting
from megatron_pp.outline import Outline, layer_of


class FlopCount:
    """Forward and backward. A product has two more behind it in the backward, or one if its weight is frozen."""

    def __init__(self, cfg: MegatronPPModelConfig, seq_len: int = 1024) -> None:
        """`seq_len` matters only to modules whose cost is traced."""
        outline = Outline(cfg)
        costs = outline.per_layer(CostSetting.of(cfg, seq_len), lambda cost: cost)
        layers = list(zip(costs, outline.has_backward, strict=True))
        head = VALUE_WEIGHT if cfg.value_head else TIED_WEIGHT if cfg.tie_embeddings else "head.weight"
        forward = round(sum(layer.multiplications for layer in costs))
        backward = round(sum(layer.multiplications for layer, has_backward in layers if has_backward))
        adapters, unfrozen = (0, forward) if cfg.lora is None else _adapters_and_unfrozen(outline)
        self._window, self._uses_of_the_head = cfg.sliding_window, 1 + len(cfg.mtp_layers)
        self._of_a_token = 2 * (forward + backward + unfrozen + 3 * adapters)
        self._of_a_head_row = 2 * (2 + (head in outline.trained)) * math.prod(outline.shapes[head])
        scores = [(layer.score_multiplications * (3 if has_backward else 1), layer) for layer, has_backward in layers]
        self._of_a_sliding_pair, self._of_a_full_pair = (
            2 * round(sum(count for count, layer in scores if bool(layer.window) == slides)) for slides in (True, False)
        )

    def of(self, tokens: int, pairs: int, pairs_without_window: int, head_rows: int | None = None) -> int:
        """The pairs are of a query and a key that it sees.

        `head_rows` counts the tokens that need logits, once for each use of the head. By default all of them do.
        """
        head_rows = tokens * self._uses_of_the_head if head_rows is None else head_rows
        attention = pairs * self._of_a_sliding_pair + pairs_without_window * self._of_a_full_pair
        return tokens * self._of_a_token + head_rows * self._of_a_head_row + attention

    def per_token(self, seq_len: int) -> float:
        """Where each sequence is one document."""
        return self.of(seq_len, attended_pairs(seq_len, self._window), attended_pairs(seq_len, None)) / seq_len


def _adapters_and_unfrozen(outline: Outline) -> tuple[int, int]:
    """Counts the layers' trained weights that a token is multiplied with under LoRA: the adapters', and the base's."""
    cfg, adapters, unfrozen = outline.cfg, 0, 0
    for name in outline.trained:
        shape, declaration = outline.shapes[name], outline.declarations[name]
        is_multiplied = len(shape) > 1 and layer_of(name) is not None
        copies = cfg.moe.top_k if cfg.moe and declaration.role == "expert_matrix" else 1
        active = is_multiplied * math.prod(shape[-2:]) * copies
        adapters, unfrozen = (adapters + active, unfrozen) if declaration.is_adapter else (adapters, unfrozen + active)
    return adapters, unfrozen
