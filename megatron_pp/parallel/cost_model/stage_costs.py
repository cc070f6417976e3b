"""What each part of the model costs a step, for one token. The unit is the time of a multiplication in a matmul."""

from collections.abc import Iterable

from megatron_pp.config.model import MegatronPPModelConfig
from megatron_pp.kernels.attention.packed_attention import attended_pairs
from megatron_pp.model.modules.described import CostSetting, ModuleCost
from megatron_pp.outline import Outline
from megatron_pp.parallel.schedule.pipeline_schedules import Cost

# Round figures, the same on every device so that ranks and the planner agree. Without them a head, which is nearly
# all matmul, seems dearer beside a layer than it is.
_IN_ATTENTION = 2  # a multiplication in the attention kernel
_MOVE = 100  # reading or writing one activation outside a matmul


def attention_cost(layer: ModuleCost, cfg: MegatronPPModelConfig, seq_len: int) -> Cost:
    """Of one layer's scores, without its projections."""
    scores = _IN_ATTENTION * layer.score_multiplications * attended_pairs(seq_len, layer.window) / seq_len
    # The backward of flash attention has five products for the forward's two.
    return Cost(scores, (2.5 + (cfg.recompute == "full")) * scores, 0)


def layer_costs(outline: Outline, cfg: MegatronPPModelConfig, seq_len: int) -> list[Cost]:
    """`cfg` may differ from the outline's in its layout and in what it recomputes."""

    def of_layer(layer: ModuleCost) -> Cost:
        weights, moves = layer.multiplications, _MOVE * layer.moves
        whole_again = weights + moves - layer.closing_multiplications
        again = {"none": 0, "selective": layer.selective_multiplications, "full": whole_again}[cfg.recompute]
        own = Cost(weights + moves, weights + 1.5 * moves + again, 0 if cfg.lora else weights)
        return total_cost([own, attention_cost(layer, cfg, seq_len)])

    return without_skipped_backwards(outline.per_layer(CostSetting.of(cfg, seq_len), of_layer), outline)


def without_skipped_backwards(costs: list[Cost], outline: Outline) -> list[Cost]:
    """Leaves the layers below the lowest trained weight only their forward."""
    layers = zip(costs, outline.has_backward, strict=True)
    return [cost if has_backward else Cost(cost.forward, 0, 0) for cost, has_backward in layers]


def embedding_cost(cfg: MegatronPPModelConfig) -> Cost:
    return Cost(_MOVE * cfg.hidden_size, _MOVE * cfg.hidden_size, 0)


def head_cost(outline: Outline) -> Cost:
    cfg = outline.cfg
    if cfg.value_head:
        return embedding_cost(cfg)  # it too only reads and writes the stream
    weights = cfg.sizes.vocab * cfg.hidden_size
    softmax = 3 * _MOVE * cfg.sizes.vocab  # logits are read twice, and overwritten with their gradient
    cost = Cost(weights + softmax, weights, weights if outline.decoder.head.weight.requires_grad else 0)
    fused = Cost(sum(cost), 0, 0)  # the fused loss makes its gradients in the forward
    return total_cost([fused if cfg.fused_loss else cost, *[fused] * len(cfg.mtp_layers)])


def total_cost(costs: Iterable[Cost]) -> Cost:
    return Cost(*map(sum, zip(*costs, strict=True)))
