"""What each part of the model costs a step, for one token. The unit is the time of a multiplication in a matmul."""

from collections.abc import Iterable

from megatron_pp.config.lora import saved_modules
from megatron_pp.config.model import MegatronPPModelConfig
from megatron_pp.kernels.attention import attended_pairs
from megatron_pp.parallel.flops import score_multiplications
from megatron_pp.parallel.schedules import Cost

# Round figures, the same on every device so that ranks and the planner agree. Without them a head, which is nearly
# all matmul, seems dearer beside a layer than it is.
_IN_ATTENTION = 2  # a multiplication in the attention kernel
_MOVE = 100  # reading or writing one activation outside a matmul


def attention_cost(cfg: MegatronPPModelConfig, seq_len: int) -> Cost:
    """Of one layer's scores, without its projections."""
    scores = _IN_ATTENTION * score_multiplications(cfg) * attended_pairs(seq_len, cfg.sliding_window) / seq_len
    # The backward of flash attention has five products for the forward's two.
    return Cost(scores, (2.5 + (cfg.recompute == "full")) * scores, 0)


def layer_cost(cfg: MegatronPPModelConfig, layer: int, seq_len: int) -> Cost:
    hidden, mlp = cfg.hidden_size, cfg.mlp_weights(layer, only_active=True)
    weights = cfg.sizes.attention_weights + mlp
    # Norms and residuals; rotation and attention; the activation; and sorting rows to their experts and back.
    routed = cfg.moe.top_k * hidden if cfg.moe and cfg.has_experts(layer) else 0
    moves = _MOVE * (10 * hidden + 3 * sum(cfg.sizes.qkv) + mlp / hidden + 2 * routed)
    # Recompute stops short of the last projection, whose output the backward does not need, except under gates.
    last = 0 if cfg.has_experts(layer) else mlp / 3
    again = {"none": 0, "selective": 2 / 3 * mlp, "full": weights + moves - last}[cfg.recompute]
    own = Cost(weights + moves, weights + 1.5 * moves + again, 0 if cfg.lora else weights)
    return total_cost([own, attention_cost(cfg, seq_len)])


def embedding_cost(cfg: MegatronPPModelConfig) -> Cost:
    return Cost(_MOVE * cfg.hidden_size, _MOVE * cfg.hidden_size, 0)


def head_cost(cfg: MegatronPPModelConfig) -> Cost:
    weights = cfg.sizes.vocab * cfg.hidden_size
    softmax = 3 * _MOVE * cfg.sizes.vocab  # logits are read twice, and overwritten with their gradient
    cost = Cost(weights + softmax, weights, weights if cfg.lora is None or "lm_head" in saved_modules(cfg) else 0)
    return Cost(sum(cost), 0, 0) if cfg.fused_loss else cost  # the fused loss makes its gradients in the forward


def total_cost(costs: Iterable[Cost]) -> Cost:
    return Cost(*map(sum, zip(*costs, strict=True)))
