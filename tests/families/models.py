"""Tiny models of the newer families, from scratch, as overrides of `tiny_experiment`."""

from megatron_pp.experiment.model import resolve_model
from tests.helpers import tiny_experiment

_DELTA = "linear_attention={num_key_heads: 2, num_value_heads: 4, key_head_dim: 6, value_head_dim: 10}"
_HYBRID = [_DELTA, "layer_types=[linear_attention,full_attention]", "head_dim=16", "num_query_groups=1"]
_EXPERTS = "moe={num_experts: 4, ffn_hidden_size: 20}"
_GROUPED = (
    "moe={num_experts: 8, ffn_hidden_size: 12, num_shared_experts: 1, num_dense_layers: 1, num_groups: 4, "
    "top_groups: 2, top_k: 3, routing_scale: 2.5, bias_update_rate: 0.01}"
)
_LATENT = "latent_attention={query_rank: 14, key_value_rank: 11, rotary_head_dim: 4, value_head_dim: 6}"
_LOCAL = ["layer_types=[sliding_attention,full_attention]", "sliding_window=5"]

MODELS = {
    name: [f"model_cfg.{setting}" for setting in (f"family={name}", *settings)]
    for name, settings in {
        "qwen3_5": _HYBRID,
        "qwen3_5_moe": [*_HYBRID, _EXPERTS],
        "qwen3_next": [*_HYBRID, _EXPERTS],
        "gpt_oss": [_EXPERTS, "sliding_window=5", "moe.swiglu_limit=0.8"],
        "deepseek_v3": [_GROUPED, _LATENT, "head_dim=10", "num_query_groups=4"],
        "glm4_moe": [_GROUPED, "qk_norm=true", "qkv_bias=true"],
        "gemma3": [*_LOCAL, "tie_embeddings=true", "num_query_groups=1"],
        "olmo2": ["num_query_groups=1"],
        "olmo3": [*_LOCAL, "rope_scaling={kind: yarn, original_length: 8}"],
    }.items()
}


def model_of(name, *overrides):
    return resolve_model(tiny_experiment("unread", "unwritten", *MODELS[name], *overrides).model_cfg)
