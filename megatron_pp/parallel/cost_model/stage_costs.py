"""Estimates the time that each part of a model takes per token. The unit is one multiplication in a matmul."""

from collections.abc import Iterable

from megatron_pp.config.model import MegatronPPModelConfig
from megatron_pp.kernels.attention.packed_attention import attended_pairs
from megatron_pp.model.modules.described import CostSetting, ModuleCost
from megatron_pp.outline import Outline
from megatron_pp.parallel.schedule.pipeline_schedules import Cost

# These are round figures, the same on every device so that all ranks and the planner agree. Without them a head, which
# is nearly all matmul, would seem costlier beside a layer than it is.
_IN_ATTENTION = 2  # a multiplication in the attention kernel
_MEMORY_ACCESS = 100  # reading or writing one activation outside a matmul


def attention_cost(layer: ModuleCost, cfg: MegatronPPModelConfig, seq_len: int) -> Cost:
    """Returns the cost of one layer's attention scores, without its projections."""
    scores = _IN_ATTENTION * layer.score_multiplications * attended_pairs(seq_len, layer.window) / seq_len
    # The backward of flash attention has five matmuls for the forward's two.
    forwards_in_backward = 3.5 if cfg.recompute == "full" else 2.5
    return Cost(scores, forwards_in_backward * scores, 0)


def layer_costs(outline: Outline, cfg: MegatronPPModelConfig, seq_len: int) -> list[Cost]:
    """Returns the cost of each layer. `cfg` may differ from the outline's in its layout and in `recompute`."""

    def of_layer(layer: ModuleCost) -> Cost:
        matmul = layer.multiplications
        memory_bound = _MEMORY_ACCESS * layer.moves
        full_recompute = matmul + memory_bound - layer.closing_multiplications
        recomputed = {"none": 0, "selective": layer.selective_multiplications, "full": full_recompute}[cfg.recompute]
        own = Cost(matmul + memory_bound, matmul + 1.5 * memory_bound + recomputed, 0 if cfg.lora else matmul)
        return total_cost([own, attention_cost(layer, cfg, seq_len)])

    return without_skipped_backwards(outline.per_layer(CostSetting.of(cfg, seq_len), of_layer), outline)


def without_skipped_backwards(costs: list[Cost], outline: Outline) -> list[Cost]:
    """Returns the costs with only a forward for the layers below the lowest trained weight."""
    layers = zip(costs, outline.has_backward, strict=True)
    return [cost if has_backward else Cost(cost.forward, 0, 0) for cost, has_backward in layers]


def embedding_cost(cfg: MegatronPPModelConfig) -> Cost:
    return Cost(_MEMORY_ACCESS * cfg.hidden_size, _MEMORY_ACCESS * cfg.hidden_size, 0)


def head_cost(outline: Outline) -> Cost:
    """Returns the cost of the head and the loss, with their further uses by any MTP layers."""
    cfg = outline.cfg
    if cfg.value_head:
        return embedding_cost(cfg)  # it too only reads and writes the hidden states
    weights = cfg.sizes.vocab * cfg.hidden_size
    softmax = 3 * _MEMORY_ACCESS * cfg.sizes.vocab  # logits are read twice, and overwritten with their gradient
    cost = Cost(weights + softmax, weights, weights if outline.decoder.head.weight.requires_grad else 0)
    fused = Cost(sum(cost), 0, 0)  # the fused loss makes its gradients in the forward
    return total_cost([fused if cfg.fused_loss else cost, *[fused] * len(cfg.mtp_layers)])


def total_cost(costs: Iterable[Cost]) -> Cost:
    """Returns the sum of these costs, field by field."""
    return Cost(*map(sum, zip(*costs, strict=True)))
