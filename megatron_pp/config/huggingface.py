"""Translates between a Hugging Face config.json and the architecture keys of `MegatronPPModelConfig`."""

import json
from collections.abc import Mapping
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from megatron_pp.config.schema import Natural, convert, one_of
from megatron_pp.errors import ConfigError
from megatron_pp.hub import find_file, read_json

if TYPE_CHECKING:
    from megatron_pp.config.model import MegatronPPModelConfig
    from megatron_pp.config.moe import MoEConfig

KEY = "model_cfg.pretrained"

CLASS_NAMES = {
    "llama": "LlamaForCausalLM",
    "mistral": "MistralForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "qwen3_moe": "Qwen3MoeForCausalLM",
    "mixtral": "MixtralForCausalLM",
}
FIELD_NAMES = {
    "num_layers": "num_hidden_layers",
    "hidden_size": "hidden_size",
    "ffn_hidden_size": "intermediate_size",
    "num_attention_heads": "num_attention_heads",
    "num_query_groups": "num_key_value_heads",
    "head_dim": "head_dim",
    "vocab_size": "vocab_size",
    "tie_embeddings": "tie_word_embeddings",
    "norm_eps": "rms_norm_eps",
}
_LLAMA3_ROPE_NAMES = {
    "factor": "factor",
    "low_freq_factor": "low_freq_factor",
    "high_freq_factor": "high_freq_factor",
    "original_length": "original_max_position_embeddings",
}

_LAYER_TYPES = ("full_attention", "sliding_attention")

# What transformers assumes of a field that the file leaves out.
_DEFAULTS = {"num_key_value_heads": None, "head_dim": None, "tie_word_embeddings": False, "rms_norm_eps": 1e-6}
_QWEN_DEFAULTS = {"num_key_value_heads": 32, "sliding_window": 4096, "max_window_layers": 28}
_FAMILY_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {},
    "mistral": {"num_key_value_heads": 8, "sliding_window": 4096},
    "qwen2": _QWEN_DEFAULTS,
    "qwen3": _QWEN_DEFAULTS | {"head_dim": 128},
    "qwen3_moe": {
        "num_key_value_heads": 4,
        "sliding_window": 4096,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 768,
        "norm_topk_prob": False,
    },
    "mixtral": {
        "num_key_value_heads": 8,
        "sliding_window": None,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "num_experts": 8,
        "num_experts_per_tok": 2,
    },
}

# Fields that change the computation, with the only values that this decoder computes. Null is always fine.
_ONLY: dict[str, tuple[Any, ...]] = {
    "hidden_act": ("silu", "swish"),
    "attention_bias": (False,),
    "mlp_bias": (False,),
    "attention_dropout": (0,),
    "partial_rotary_factor": (1,),
    "rope_interleaved": (False,),
    "is_causal": (True,),
    "router_jitter_noise": (0,),
    "decoder_sparse_step": (1,),
    "attention_chunk_size": (),
    "quantization_config": (),
    "auto_map": (),
}


def read_config(source: str) -> dict[str, Any]:
    path = find_file(source, "config.json", KEY)
    if path is None:
        raise ConfigError(
            f"{KEY}={source} has no config.json; name a folder written by save_pretrained, "
            "or use checkpoint_cfg.init_from for a run of megatron_pp"
        )
    return read_json(path)


def architecture_of(config: Mapping[str, Any]) -> dict[str, Any]:
    """Every field that changes the computation is honoured, or refused by name."""
    family = config.get("model_type")
    if not isinstance(family, str) or family not in CLASS_NAMES:
        raise _refusal("model_type", family, f"use a {one_of(CLASS_NAMES)} model")
    config = _DEFAULTS | _FAMILY_DEFAULTS[family] | dict(config)
    # transformers goes by model_type, and early uploads spell their class as LLaMAForCausalLM.
    classes = config.get("architectures")
    if classes and str(classes).lower() not in [str([name]).lower() for name in CLASS_NAMES.values()]:
        raise _refusal("architectures", classes, f"use a model with {json.dumps([CLASS_NAMES[family]])}")
    for name, allowed in _ONLY.items():
        always_biased = name == "attention_bias" and family == "qwen2"
        if config.get(name) is not None and config[name] not in allowed and not always_biased:
            raise _refusal(name, config[name], f"use a model with {json.dumps(allowed[0]) if allowed else 'none'}")
    for name in FIELD_NAMES.values():
        if config.get(name) is None and name not in _DEFAULTS:
            raise ConfigError(f"{name} is missing; add it")
    return {
        **{ours: config[theirs] for ours, theirs in FIELD_NAMES.items()},
        "qk_norm": family.startswith("qwen3"),
        "moe": _moe(family, config),
        "qkv_bias": family == "qwen2",
        "sliding_window": _sliding_window(family, config),
        **_rope(config),
    }


def _refusal(name: str, value: Any, fix: str) -> ConfigError:
    return ConfigError(f"{name}={json.dumps(value)[:120]} is not supported; {fix}")


def _moe(family: str, config: Mapping[str, Any]) -> dict[str, Any] | None:
    if family not in ("qwen3_moe", "mixtral"):
        return None
    moe = {
        "num_experts": config.get("num_local_experts", config["num_experts"]),
        "top_k": config["num_experts_per_tok"],
    }
    if family == "mixtral":
        return moe | {"ffn_hidden_size": config["intermediate_size"]}
    dense = convert(config.get("mlp_only_layers") or [], list[Natural], "mlp_only_layers")
    if sorted(dense) != list(range(len(dense))):
        raise _refusal("mlp_only_layers", dense, "use a model whose dense layers are its first")
    return moe | {
        "ffn_hidden_size": config["moe_intermediate_size"],
        "normalize_top_k": config["norm_topk_prob"],
        "num_dense_layers": len(dense),
    }


def _sliding_window(family: str, config: Mapping[str, Any]) -> int | None:
    slides = config.get("use_sliding_window") if family.startswith("qwen") else family != "llama"
    window = config["sliding_window"] if slides else None
    same = "use a model whose layers all attend alike"
    if kinds := config.get("layer_types"):
        if not isinstance(kinds, list) or kinds != kinds[:1] * len(kinds) or kinds[0] not in _LAYER_TYPES:
            raise _refusal("layer_types", kinds, same)
        return window if kinds[0] == "sliding_attention" else None
    if window is None or family not in ("qwen2", "qwen3"):
        return window
    full_layers, layers = (convert(config[name], Natural, name) for name in ("max_window_layers", "num_hidden_layers"))
    if 0 < full_layers < layers:
        raise _refusal("use_sliding_window=true with max_window_layers", full_layers, same)
    return None if full_layers else window


def _rope(config: Mapping[str, Any]) -> dict[str, Any]:
    # transformers 5 writes rope_parameters; earlier releases wrote rope_theta and rope_scaling.
    field = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    if not isinstance(config.get(field) or {}, dict):
        raise _refusal(field, config[field], "make it an object")
    rope = dict(config.get(field) or {})
    theta = rope.pop("rope_theta", config.get("rope_theta", 10000.0))
    kind = rope.pop("rope_type", rope.pop("type", "default"))
    kinds = {"default": {}, "linear": {"factor": "factor"}, "llama3": _LLAMA3_ROPE_NAMES}
    if not isinstance(kind, str) or kind not in kinds:
        raise _refusal(f"{field}.rope_type", kind, f"use a model with {one_of(kinds)}")
    if missing := [name for name in kinds[kind].values() if name not in rope]:
        raise ConfigError(f"{field}.{missing[0]} is missing; add it")
    scaling = {ours: rope.pop(theirs) for ours, theirs in kinds[kind].items()}
    for name, value in rope.items():
        if name != "original_max_position_embeddings" and (name, value) != ("partial_rotary_factor", 1):
            raise _refusal(f"{field}.{name}", value, "use a model without it")
    return {"rope_theta": theta, "rope_scaling": {"kind": kind, **scaling} if scaling else None}


def config_for(cfg: "MegatronPPModelConfig", imported_family: str | None = None) -> dict[str, Any]:
    """The config.json of a resolved model, in the spelling that transformers 4 and 5 both read."""
    config: dict[str, Any] = {theirs: getattr(cfg, ours) for ours, theirs in FIELD_NAMES.items()}
    if cfg.moe:
        family, moe_config = _moe_config_for(cfg, cfg.moe)
        config |= moe_config
    elif cfg.qk_norm or cfg.qkv_bias:
        family = "qwen3" if cfg.qk_norm else "qwen2"
        config |= {"use_sliding_window": bool(cfg.sliding_window), "sliding_window": cfg.sliding_window}
        config |= {"max_window_layers": 0 if cfg.sliding_window else cfg.num_layers}
        config |= {"attention_bias": cfg.qkv_bias} if cfg.qk_norm else {}
    elif cfg.sliding_window or imported_family == "mistral" or cfg.hidden_size % cfg.num_attention_heads:
        family = "mistral"
        config["sliding_window"] = cfg.sliding_window
    else:
        family = "llama"
    scaling = None
    if cfg.rope_scaling:
        names = _LLAMA3_ROPE_NAMES if cfg.rope_scaling.kind == "llama3" else {"factor": "factor"}
        values = asdict(cfg.rope_scaling)
        scaling = {"rope_type": values["kind"], **{theirs: values[ours] for ours, theirs in names.items()}}
    return {
        "architectures": [CLASS_NAMES[family]],
        "model_type": family,
        "hidden_act": "silu",
        **config,
        "rope_theta": cfg.rope_theta,
        "rope_scaling": scaling,
    }


def _moe_config_for(cfg: "MegatronPPModelConfig", moe: "MoEConfig") -> tuple[str, dict[str, Any]]:
    unsupported = {
        "moe.num_shared_experts": moe.num_shared_experts,
        "moe.score_function=sigmoid": moe.score_function == "sigmoid",
        "qkv_bias without qk_norm": cfg.is_mixtral and cfg.qkv_bias,
        "moe.num_dense_layers without qk_norm": cfg.is_mixtral and moe.num_dense_layers,
        "moe.normalize_top_k=false without qk_norm": cfg.is_mixtral and not moe.normalize_top_k,
    }
    if settings := [setting for setting, is_used in unsupported.items() if is_used]:
        raise ConfigError(
            f"neither Qwen3-MoE nor Mixtral can hold a model with {settings[0]}, so it cannot be exported"
        )
    config: dict[str, Any] = {"num_experts_per_tok": moe.top_k, "sliding_window": cfg.sliding_window}
    if cfg.is_mixtral:
        return "mixtral", config | {"num_local_experts": moe.num_experts, "intermediate_size": moe.ffn_hidden_size}
    return "qwen3_moe", config | {
        "num_experts": moe.num_experts,
        "moe_intermediate_size": moe.ffn_hidden_size,
        "norm_topk_prob": moe.normalize_top_k,
        "mlp_only_layers": list(range(moe.num_dense_layers)),
        "use_sliding_window": bool(cfg.sliding_window),
        "attention_bias": cfg.qkv_bias,
    }
