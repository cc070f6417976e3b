"""The tiny models that `check_servers.py` exports."""

from typing import Any

VOCAB = 256
SIZES = (
    *("num_layers=4", "hidden_size=128", "ffn_hidden_size=96", "num_attention_heads=4", "num_query_groups=2"),
    *(f"vocab_size={VOCAB}", "init_std=0.1"),
)
_EXPERTS = "moe={num_experts: 4, ffn_hidden_size: 32}"
_GROUPED = (
    "moe={num_experts: 8, ffn_hidden_size: 32, num_shared_experts: 1, num_dense_layers: 1, num_groups: 4, "
    "top_groups: 2, top_k: 3, routing_scale: 2.5, bias_update_rate: 0.1}"
)
_DELTA = "linear_attention={num_key_heads: 2, num_value_heads: 4, key_head_dim: 16, value_head_dim: 32}"
_LATENT = "latent_attention={query_rank: 48, key_value_rank: 32, rotary_head_dim: 16, value_head_dim: 32}"
_WINDOW = "sliding_window=5"

FAMILIES = {
    "llama": (),
    "mistral": (),
    "mixtral": (_EXPERTS,),
    "qwen2": (),
    "qwen3": (),
    "qwen3_moe": (_EXPERTS,),
    "qwen3_5": (_DELTA,),
    "qwen3_5_moe": (_DELTA, _EXPERTS),
    "qwen3_next": (_DELTA, _EXPERTS),
    "gpt_oss": (_EXPERTS, _WINDOW),
    "deepseek_v3": (_GROUPED, _LATENT, "head_dim=32", "num_query_groups=4"),
    "glm4_moe": (_GROUPED,),
    "gemma3": (_WINDOW, "num_layers=6"),
    "olmo2": (),
    "olmo3": (_WINDOW,),
}
"""What each family needs besides `SIZES`. All other keys keep their defaults."""

_YARN = "kind: yarn, factor: 4, original_length: 64"
_FOR_ALL = {
    "tied": ("tie_embeddings=true",),
    "wide_heads": ("head_dim=64",),
    "norm_eps": ("norm_eps=0.01",),
    "rope_theta": ("rope_theta=300",),
    "linear": ("rope_scaling={kind: linear, factor: 4}",),
    "llama3": ("rope_scaling={kind: llama3, original_length: 64}",),
    "yarn": (f"rope_scaling={{{_YARN}}}",),
    "yarn_betas": (f"rope_scaling={{{_YARN}, beta_fast: 4, beta_slow: 0.5}}",),
    "yarn_untruncated": (f"rope_scaling={{{_YARN}, truncate: false}}",),
    "yarn_attention_factor": (f"rope_scaling={{{_YARN}, attention_factor: 1.5}}",),
    "yarn_mscale": (f"rope_scaling={{{_YARN}, mscale: 2}}",),
    "yarn_mscale_all_dim": (f"rope_scaling={{{_YARN}, mscale_all_dim: 2}}",),
    "yarn_both_mscales": (f"rope_scaling={{{_YARN}, mscale: 0.5, mscale_all_dim: 2}}",),
    "window": (_WINDOW,),
    "window_second": (_WINDOW, "layer_types=[full_attention,sliding_attention]"),
    "window_everywhere": (_WINDOW, "layer_types=[sliding_attention]"),
    "no_window": ("sliding_window=None", "layer_types=[full_attention]"),
    "sliding_rope_theta": ("sliding_rope_theta=50",),
    "attention_scalar": ("attention_scalar=7",),
    "rotary_fraction": ("rotary_fraction=0.75",),
    "qk_norm": ("qk_norm=true",),
    "qkv_bias": ("qkv_bias=true",),
    "mtp": ("mtp.num_layers=1",),
}
_FOR_EXPERTS = {
    "unnormalized": ("moe.normalize_top_k=false",),
    "dense_first": ("moe.num_dense_layers=2",),
    "no_shared": ("moe.num_shared_experts=0",),
    "two_shared": ("moe.num_shared_experts=2",),
    "wide_shared": ("moe.shared_ffn_hidden_size=64",),
    "one_group": ("moe.num_groups=1", "moe.top_groups=1"),
    "top_one": ("moe.top_k=1",),
    "swiglu_limit": ("moe.swiglu_limit=0.8",),
}
_FOR_LINEAR = {
    "every_other_linear": ("layer_types=[linear_attention,full_attention]",),
    "full_first": ("layer_types=[full_attention,linear_attention]",),
    "only_linear": ("layer_types=[linear_attention]",),
    "no_linear": ("linear_attention=None", "layer_types=[full_attention]"),
    "conv_width": ("linear_attention.conv_width=3",),
}
_FOR_LATENT = {
    "no_experts": ("moe=None",),
    "direct_queries": ("latent_attention.query_rank=None",),
    "rotary_halves": ("latent_attention.interleaved_rotary=false",),
}


def variants_of(family: str) -> dict[str, tuple[str, ...]]:
    """Returns changes of one setting each. The check passes over those that the family's files cannot hold."""
    own = set(FAMILIES[family])
    return (
        _FOR_ALL
        | (_FOR_EXPERTS if own & {_EXPERTS, _GROUPED} else {})
        | (_FOR_LINEAR if _DELTA in own else {})
        | (_FOR_LATENT if _LATENT in own else {})
    )


_TEXT = {
    "num_hidden_layers": 4,
    "hidden_size": 128,
    "intermediate_size": 96,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "vocab_size": VOCAB,
    "max_position_embeddings": 256,
    "initializer_range": 0.1,
    "pad_token_id": None,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_QWEN_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
_SHARED = _QWEN_EXPERTS | {"shared_expert_intermediate_size": 32}
_HYBRID = _TEXT | {
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 32,
    "full_attention_interval": 4,
    "layer_types": ["linear_attention"] * 3 + ["full_attention"],
}
_MROPE = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25}
_QWEN3_5 = _HYBRID | {"rope_parameters": _MROPE | {"mrope_section": [2, 1, 1], "mrope_interleaved": True}}
_QWEN_VISION = {
    "deepstack_visual_indexes": [],
    "depth": 1,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_heads": 2,
    "out_hidden_size": 128,
}
_SIGMOID = _TEXT | {
    "n_routed_experts": 8,
    "n_group": 4,
    "topk_group": 2,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 32,
    "first_k_dense_replace": 1,
    "num_nextn_predict_layers": 0,
}
_DEEPSEEK = _SIGMOID | {
    "num_key_value_heads": 4,
    "head_dim": 16,
    "q_lora_rank": 48,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 16,
    "v_head_dim": 32,
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
    "moe_layer_freq": 1,
}
_LOCAL = _TEXT | {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"] * 2}
_SIGLIP = {"num_hidden_layers": 1, "hidden_size": 64, "intermediate_size": 64, "num_attention_heads": 2}

_STRETCHED = {
    "rope_type": "yarn",
    "factor": 4.0,
    "original_max_position_embeddings": 64,
    "beta_fast": 32,
    "beta_slow": 1,
}

BASES: dict[str, dict[str, Any]] = {
    "llama": _TEXT,
    "mistral": _TEXT | {"sliding_window": None},
    "mixtral": _TEXT | {"num_local_experts": 4},
    "qwen2": _TEXT,
    "qwen3": _TEXT,
    "qwen3_moe": _TEXT | _QWEN_EXPERTS | {"norm_topk_prob": True},
    "qwen3_5": {"text_config": _QWEN3_5, "vision_config": _QWEN_VISION},
    "qwen3_5_moe": {"text_config": _QWEN3_5 | _SHARED, "vision_config": _QWEN_VISION},
    "qwen3_next": _HYBRID | _SHARED,
    "gpt_oss": _LOCAL
    | {
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "swiglu_limit": 7.0,
        "rope_scaling": _STRETCHED | {"truncate": False},
    },
    "deepseek_v3": _DEEPSEEK | {"rope_scaling": _STRETCHED | {"mscale": 1.0, "mscale_all_dim": 1.0}},
    "glm4_moe": _SIGMOID | {"partial_rotary_factor": 0.5},
    "gemma3_text": _LOCAL,
    "gemma3": {
        "text_config": _LOCAL | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}},
        "vision_config": _SIGLIP | {"image_size": 28, "patch_size": 14, "vision_use_head": False},
        "mm_tokens_per_image": 4,
    },
    "olmo2": _TEXT,
    "olmo3": _LOCAL | {"rope_theta": 500000.0, "rope_scaling": _STRETCHED},
}
"""The config.json of a pretrained folder of each `model_type`, in the spelling that its publisher uses."""


def adapter_targets(base: str) -> dict[str, str]:
    """Returns values of `lora.target_modules`: every projection, and a few that a server fuses with others."""
    attention = "q_a_proj" if base == "deepseek_v3" else "q_proj, v_proj"
    mlp = "gate_up_proj" if base == "gpt_oss" else "up_proj"
    targets = {"all": "None", "attention": f"[{attention}]", "up": f"[{mlp}]", "outputs": "[o_proj, down_proj]"}
    return targets | ({"delta_rule": "[in_proj_qkv, out_proj]"} if base.startswith("qwen3_5") else {})
