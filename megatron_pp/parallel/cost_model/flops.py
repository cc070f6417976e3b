"""Counts the FLOPs of a step, for model FLOPs utilization (MFU), the planner and the benchmarks.

It counts the matmuls that the mathematics needs. Recomputation, padding and masked attention scores are left out. So
are the head for tokens without a target, and the backward of the layers below the lowest trained weight.
"""

import math

from megatron_pp.config.model import MegatronPPModelConfig
from megatron_pp.kernels.attention.packed_attention import attended_pairs
from megatron_pp.model.decoder import TIED_WEIGHT, VALUE_WEIGHT
from megatron_pp.model.modules.described import CostSetting
from megatron_pp.outline import Outline, layer_of


class FlopCount:
    """The FLOPs of a model's forward and backward.

    Each matmul of the forward has two more in the backward, or one if its weight is frozen.
    """

    def __init__(self, cfg: MegatronPPModelConfig, seq_len: int = 1024, outline: Outline | None = None) -> None:
        """Counts per token. `seq_len` matters only to modules whose cost is found by tracing."""
        outline = outline or Outline(cfg)
        costs = outline.per_layer(CostSetting.of(cfg, seq_len), lambda cost: cost)
        layers = list(zip(costs, outline.has_backward, strict=True))
        head = _head_weight(cfg)
        forward = round(sum(layer.multiplications for layer in costs))
        backward = round(sum(layer.multiplications for layer, has_backward in layers if has_backward))
        adapters, unfrozen = (0, forward) if cfg.lora is None else _adapters_and_unfrozen(outline)
        self._window = cfg.sliding_window
        self._uses_of_the_head = 1 + len(cfg.mtp_layers)
        self._of_a_token = 2 * (forward + backward + unfrozen + 3 * adapters)
        head_matmuls = 3 if head in outline.trained else 2
        self._of_a_head_row = 2 * head_matmuls * math.prod(outline.shapes[head])
        scores = [(layer.score_multiplications * (3 if has_backward else 1), layer) for layer, has_backward in layers]
        self._of_a_sliding_pair = 2 * round(sum(count for count, layer in scores if layer.window))
        self._of_a_full_pair = 2 * round(sum(count for count, layer in scores if not layer.window))

    def of(self, tokens: int, pairs: int, pairs_without_window: int, head_rows: int | None = None) -> int:
        """Returns the FLOPs of a batch.

        `pairs` counts each query with each key that it attends to inside the sliding window, and `pairs_without_window`
        does so without a window. `head_rows` counts the tokens that need logits, once for each use of the head. By
        default all of them do.
        """
        head_rows = tokens * self._uses_of_the_head if head_rows is None else head_rows
        attention = pairs * self._of_a_sliding_pair + pairs_without_window * self._of_a_full_pair
        return tokens * self._of_a_token + head_rows * self._of_a_head_row + attention

    def per_token(self, seq_len: int) -> float:
        """Returns the FLOPs per token where each sequence is one document."""
        return self.of(seq_len, attended_pairs(seq_len, self._window), attended_pairs(seq_len, None)) / seq_len


def _head_weight(cfg: MegatronPPModelConfig) -> str:
    if cfg.value_head:
        return VALUE_WEIGHT
    return TIED_WEIGHT if cfg.tie_embeddings else "head.weight"


def _adapters_and_unfrozen(outline: Outline) -> tuple[int, int]:
    """Counts the layers' trained weights that a token is multiplied with under LoRA: the adapters', and the base's."""
    moe = outline.cfg.moe
    adapters = unfrozen = 0
    for name in outline.trained:
        shape = outline.shapes[name]
        if len(shape) < 2 or layer_of(name) is None:
            continue
        declaration = outline.declarations[name]
        matrices = moe.top_k if moe and declaration.role == "expert_matrix" else 1
        active = math.prod(shape[-2:]) * matrices
        if declaration.is_adapter:
            adapters += active
        else:
            unfrozen += active
    return adapters, unfrozen
