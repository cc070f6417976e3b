"""What a family of models is. The defaults are what most Hugging Face decoders share, so a family states the rest."""

import json
import re
from collections.abc import Mapping
from typing import Any, ClassVar

from torch import nn

from megatron_pp.config.model import MegatronPPModelConfig
from megatron_pp.errors import ConfigError
from megatron_pp.families.config_json import has_sliding_layers, read_rope, refusal, write_rope
from megatron_pp.model.attention import Attention
from megatron_pp.model.mlp import SwiGLU
from megatron_pp.model.moe import MoE

_MLP_PROJECTIONS = {"gate_up": ("gate_proj", "up_proj"), "down": ("down_proj",)}
_MLPS = {"mlp": "mlp", "mlp.experts": "mlp.experts", "mlp.shared": "mlp.shared_experts"}


class Family:
    """A subclass registers itself under its `name`, which is `model_cfg.family` and config.json's `model_type`."""

    registered: ClassVar[dict[str, type["Family"]]] = {}
    name: ClassVar[str]
    class_prefix: ClassVar[str]
    """Its transformers classes are this and `ForCausalLM`, or `ForSequenceClassification` with a value head."""

    settings: ClassVar[Mapping[str, Any]] = {}
    """The values of `model_cfg` that all of its models have."""
    has_experts: ClassVar[bool] = False

    config_names: ClassVar[Mapping[str, str]] = {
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
    """Keys of `model_cfg`, and the fields of config.json that hold the same values."""
    config_defaults: ClassVar[Mapping[str, Any]] = {
        "num_key_value_heads": None,
        "head_dim": None,
        "tie_word_embeddings": False,
        "rms_norm_eps": 1e-6,
    }
    """What transformers assumes of a field that the file leaves out."""
    config_limits: ClassVar[Mapping[str, tuple[Any, ...]]] = {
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
    """Fields that change the computation, with the only values that its layers compute. Null is always fine."""

    outer_names: ClassVar[Mapping[str, str]] = {
        "embedding": "model.embed_tokens",
        "final_norm": "model.norm",
        "head": "lm_head",
        "value_head": "score",
    }
    """Our modules outside the layers, and their names in its files."""
    layer_prefix: ClassVar[str] = "model.layers.{}."
    layer_names: ClassVar[Mapping[str, tuple[str, ...]]] = {
        "attention_norm": ("input_layernorm",),
        "attention.qkv": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
        "attention.q_norm": ("self_attn.q_norm",),
        "attention.k_norm": ("self_attn.k_norm",),
        "attention.out": ("self_attn.o_proj",),
        "mlp_norm": ("post_attention_layernorm",),
        "mlp.router": ("mlp.gate",),
        **{
            f"{ours}.{linear}": tuple(f"{theirs}.{projection}" for projection in projections)
            for ours, theirs in _MLPS.items()
            for linear, projections in _MLP_PROJECTIONS.items()
        },
    }
    """Our modules in a layer, and their names after `layer_prefix`: one for each fused projection, or one for all."""
    stacked_experts: ClassVar[Mapping[str, tuple[str, ...]]] = {
        "gate_up_proj": _MLP_PROJECTIONS["gate_up"],
        "down_proj": _MLP_PROJECTIONS["down"],
    }
    """The tensors in which transformers 5 and peft hold all of a layer's experts, and the projections in each."""
    expert_aliases: ClassVar[Mapping[str, str]] = {}
    """Other words for the experts' projections, which `lora.target_modules` takes too."""
    ignored_tensors: ClassVar[tuple[str, ...]] = ("rotary_emb.inv_freq",)
    """Endings of stored tensors that are computed again, not loaded."""

    def __init_subclass__(cls, name: str | None = None) -> None:
        if name is None:
            return
        earlier = cls.registered.get(name, cls)
        if earlier.__name__ != cls.__name__:  # the same class name is a file that was loaded twice
            raise ConfigError(f"{cls.__name__} and {earlier.__name__} both have the name {name!r}; change one")
        cls.name, cls.registered[name] = name, cls
        cls.class_prefix = vars(cls).get("class_prefix", cls.__name__)

    def block(self, cfg: MegatronPPModelConfig, layer: int) -> nn.Module | None:
        """A whole block for this layer, or None for the usual one around `mixer` and `mlp`."""
        return None

    def mixer(self, cfg: MegatronPPModelConfig, layer: int) -> nn.Module:
        return Attention(cfg)

    def mlp(self, cfg: MegatronPPModelConfig, layer: int) -> nn.Module:
        if cfg.moe and cfg.has_experts(layer):
            return MoE(cfg.hidden_size, cfg.moe, cfg.recompute == "selective")
        return SwiGLU(cfg.hidden_size, cfg.sizes.ffn, "ffn_hidden_size")

    def mismatch(self, cfg: MegatronPPModelConfig) -> str | None:
        """What keeps a model out of this family, as words that follow the family's name."""
        if self.has_experts != (cfg.moe is not None):
            return "needs experts (model_cfg.moe)" if self.has_experts else "has no experts (model_cfg.moe)"
        wrong = [key for key, value in self.settings.items() if getattr(cfg, key) != value]
        return f"has {wrong[0]}={self.settings[wrong[0]]}, not {getattr(cfg, wrong[0])}" if wrong else None

    def read_config(self, config: Mapping[str, Any]) -> dict[str, Any]:
        """Values for `model_cfg` from a config.json, whose defaults are filled in. It honours a field or refuses it."""
        for name, allowed in self.config_limits.items():
            if config.get(name) is not None and config[name] not in allowed:
                raise refusal(name, config[name], f"use a model with {json.dumps(allowed[0]) if allowed else 'none'}")
        for name in self.config_names.values():
            if config.get(name) is None and name not in self.config_defaults:
                raise ConfigError(f"{name} is missing; add it")
        return {
            **{ours: config[theirs] for ours, theirs in self.config_names.items()},
            "qk_norm": False,
            "qkv_bias": False,
            "moe": None,
            "sliding_window": None if has_sliding_layers(config) is False else self.read_window(config),
            **read_rope(config),
            **self.settings,
        }

    def read_window(self, config: Mapping[str, Any]) -> int | None:
        return config.get("sliding_window")

    def write_config(self, cfg: MegatronPPModelConfig) -> dict[str, Any]:
        """The config.json of a resolved model. Raises ConfigError if the family's files cannot hold it."""
        task = "SequenceClassification" if cfg.value_head else "CausalLM"
        return {
            "architectures": [f"{self.class_prefix}For{task}"],
            "model_type": self.name,
            "hidden_act": "silu",
            **{theirs: getattr(cfg, ours) for ours, theirs in self.config_names.items()},
            **({} if "sliding_window" in self.settings else {"sliding_window": cfg.sliding_window}),
            **write_rope(cfg),
            **({"id2label": {"0": "LABEL_0"}, "label2id": {"LABEL_0": 0}} if cfg.value_head else {}),
        }

    def zero_tensors(self, cfg: MegatronPPModelConfig) -> dict[str, tuple[int, ...]]:
        """The shapes of tensors that its files must have and that our model lacks. They are exported as zeros."""
        return {}

    def stored_name(self, name: str) -> str:
        """How its files spell a tensor or module, where that differs from its name in a loaded model."""
        return name

    def loaded_name(self, name: str) -> str:
        """The inverse of `stored_name`."""
        return name

    def of_expert(self, name: str, expert: int) -> str:
        """The name of one expert's module, from the name that stands for it in all of a layer's experts."""
        return name.replace(".experts.", f".experts.{expert}.")

    def for_all_experts(self, name: str) -> str:
        """The inverse of `of_expert`."""
        return re.sub(r"\.experts\.\d+\.", ".experts.", name)
