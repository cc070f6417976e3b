"""The base class of model families. A family is one Hugging Face architecture, such as Llama or Qwen3.

A family states three things:

- its layers: `block`, `mixer`, `mlp` and the styles;
- how its config.json maps to `model_cfg`: the `config_*` tables, `read_config` and `write_config`;
- the names of its weights: `outer_names`, `layer_names` and the methods that rename tensors.

The defaults are what most Hugging Face decoders share, so a subclass states only what differs. A tensor's stored name
is the one in the safetensors files, and its loaded name the one in a loaded transformers model.
"""

import re
from collections.abc import Mapping
from typing import Any, ClassVar

from torch import nn

from megatron_pp.config.mixers import LayerType
from megatron_pp.config.model import MIXER_KEYS, MegatronPPModelConfig
from megatron_pp.errors import ConfigError
from megatron_pp.families.config_json import ALL_ALIKE, read_layer_types, read_named, refusal, write_named
from megatron_pp.families.rope_json import read_rope, write_rope
from megatron_pp.families.serving_fault import ServingFault
from megatron_pp.model.block import DecoderStyle
from megatron_pp.model.mixers.attention import Attention, AttentionStyle
from megatron_pp.model.mixers.gated_delta_net import GatedDeltaNet
from megatron_pp.model.mixers.latent_attention import LatentAttention
from megatron_pp.model.modules.mlp import SwiGLU
from megatron_pp.model.moe.layer import MoE

BALANCE_FIELDS = ("router_aux_loss_coef", "aux_loss_alpha")
"""The names under which a config.json may state the weight of the balance loss."""
_MLP_PROJECTIONS = {"gate_up": ("gate_proj", "up_proj"), "down": ("down_proj",)}
_IN_MULTIMODAL = re.compile(r"^language_model\.|(?<=^model\.)language_model\.")


def mlp_names(ours: str, theirs: str) -> dict[str, tuple[str, ...]]:
    """Returns the `layer_names` of a gated MLP that we call `ours` and Hugging Face calls `theirs`."""
    return {
        f"{ours}.{linear}": tuple(f"{theirs}.{projection}" for projection in projections)
        for linear, projections in _MLP_PROJECTIONS.items()
    }


def indivisible_heads(cfg: MegatronPPModelConfig) -> str | None:
    """Returns a `mismatch` if the heads do not divide the hidden size, which some classes of transformers refuse."""
    if cfg.hidden_size % cfg.num_attention_heads:
        return f"needs num_attention_heads to divide hidden_size={cfg.hidden_size}"
    return None


class Family:
    """A model architecture. A subclass registers itself under its `name`.

    That name is the value of `model_cfg.family`, and of `model_type` in config.json.
    """

    registered: ClassVar[dict[str, type["Family"]]] = {}
    name: ClassVar[str]
    class_prefix: ClassVar[str]
    """The start of its transformers class names, before `ForCausalLM` or `ForSequenceClassification`."""
    classifier: ClassVar[str | None]
    """The name of its transformers class with a value head, where that is irregular. It is None if there is none."""
    multimodal_type: ClassVar[str | None] = None
    """The `model_type` of folders whose `text_config` is of this family. `model_cfg.family` takes it too."""

    settings: ClassVar[Mapping[str, Any]] = {}
    """The values of `model_cfg` that all of its models have."""
    expert_settings: ClassVar[Mapping[str, Any]] = {}
    """The values of `model_cfg.moe` that all of its models have."""
    has_experts: ClassVar[bool] = False
    style: ClassVar[DecoderStyle] = DecoderStyle()
    attention_style: ClassVar[AttentionStyle] = AttentionStyle()
    layer_pattern: ClassVar[list[LayerType] | None] = None
    """Its usual `layer_types`, if its layers can differ."""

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
    """The keys of `model_cfg`, and the fields of config.json that hold the same values."""
    config_defaults: ClassVar[Mapping[str, Any]] = {
        "num_key_value_heads": None,
        "head_dim": None,
        "tie_word_embeddings": False,
        "rms_norm_eps": 1e-6,
    }
    """The values that transformers assumes for the fields that a config.json leaves out."""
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
        "auto_map": (),
    }
    """The fields that change the computation, with the only values that its layers support. Null is always accepted.

    A family that leaves `partial_rotary_factor` out of them reads it as `rotary_fraction`.
    """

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
        **mlp_names("mlp", "mlp"),
        **mlp_names("mlp.experts", "mlp.experts"),
        **mlp_names("mlp.shared", "mlp.shared_experts"),
    }
    """Our modules in a layer, and their names after `layer_prefix`: one for each fused projection, or one for all.

    A name that is repeated takes several projections. `MODULE:PARAMETER` names a module by a parameter of its own,
    where modules of several kinds can be in its place.
    """
    selection_bias_name: ClassVar[str | None] = None
    """The name of its routers' selection bias, if they have one."""
    stacked_experts: ClassVar[Mapping[str, tuple[str, ...]]] = {
        "gate_up_proj": _MLP_PROJECTIONS["gate_up"],
        "down_proj": _MLP_PROJECTIONS["down"],
    }
    """The tensors in which transformers 5 and peft hold all of a layer's experts, and the projections in each."""
    stores_experts_stacked: ClassVar[bool] = False
    """Whether its files hold those stacks too, as [experts, in, out]. If not, each expert has tensors of its own."""
    peft_stacks_adapters: ClassVar[bool] = True
    """Whether peft itself stacks the adapters of single experts as it reads them. If not, we save them stacked."""
    expert_aliases: ClassVar[Mapping[str, str]] = {}
    """Other words for the experts' projections, which `lora.target_modules` takes too."""
    ignored_tensors: ClassVar[tuple[str, ...]] = ("rotary_emb.inv_freq",)
    """The name endings of the stored tensors that are recomputed instead of loaded."""
    other_modalities: ClassVar[tuple[str, ...]] = ()
    """The name prefixes of the tensors in a multimodal folder that are not its text model's."""
    mtp_field: ClassVar[str | None] = None
    """The field of config.json that counts its layers of multi-token prediction, if its files can hold any."""
    serving_faults: ClassVar[tuple[ServingFault, ...]] = ()
    """The settings that a server gets wrong in its models, and that no field of config.json can put right."""

    def __init_subclass__(cls, name: str | None = None) -> None:
        if name is None:
            return
        earlier = cls.registered.get(name, cls)
        _require_no_builtin_name(cls, name)
        if earlier.__name__ != cls.__name__:  # the same class name is a file that was loaded twice
            raise ConfigError(f"{cls.__name__} and {earlier.__name__} both have the name {name!r}", advice="change one")
        cls.name = name
        cls.registered[name] = cls
        cls.class_prefix = vars(cls).get("class_prefix", cls.__name__)
        cls.classifier = vars(cls).get("classifier", f"{cls.class_prefix}ForSequenceClassification")

    def defaults(self, cfg: MegatronPPModelConfig) -> dict[str, Any]:
        """Returns values for the keys that a model from scratch leaves unset. `cfg.layer_types` is already set."""
        slides = "sliding_attention" in cfg.all_layer_types
        return {
            "sliding_window": self.config_defaults.get("sliding_window") if slides and self.layer_pattern else None,
            "rotary_fraction": self.config_defaults.get("partial_rotary_factor"),
        }

    def block(self, cfg: MegatronPPModelConfig, layer: int) -> nn.Module | None:
        """Returns a custom block for this layer, or None for the usual one around `mixer` and `mlp`."""
        return None

    def mixer(self, cfg: MegatronPPModelConfig, layer: int) -> nn.Module:
        """Returns the layer's token mixer: attention, latent attention or a gated delta net."""
        if cfg.linear_attention and cfg.layer_type(layer) == "linear_attention":
            return GatedDeltaNet(cfg.hidden_size, cfg.linear_attention, cfg.norm_eps)
        return LatentAttention(cfg, layer) if cfg.latent_attention else Attention(cfg, layer, self.attention_style)

    def mlp(self, cfg: MegatronPPModelConfig, layer: int) -> nn.Module:
        """Returns the layer's dense MLP or its mixture of experts."""
        if cfg.moe and cfg.has_experts(layer):
            return MoE(cfg.hidden_size, cfg.moe, cfg.recompute == "selective")
        return SwiGLU(cfg.hidden_size, cfg.sizes.ffn, "ffn_hidden_size")

    def mismatch(self, cfg: MegatronPPModelConfig) -> str | None:
        """Returns why a model is not of this family, as words that follow the family's name, or None if it is."""
        if self.has_experts != (cfg.moe is not None):
            return "needs experts (model_cfg.moe)" if self.has_experts else "has no experts (model_cfg.moe)"
        fixed = [(key, value, getattr(cfg, key)) for key, value in self.settings.items()]
        fixed += [(f"moe.{key}", value, getattr(cfg.moe, key, value)) for key, value in self.expert_settings.items()]
        return next((f"has {key}={value}, not {found}" for key, value, found in fixed if found != value), None)

    def read_config(self, config: Mapping[str, Any]) -> dict[str, Any]:
        """Returns values for `model_cfg` from a config.json whose defaults are filled in.

        It must honour each field, or refuse it with a ConfigError.
        """
        for name in self.config_names.values():
            if config.get(name) is None and name not in self.config_defaults:
                raise ConfigError(f"{name} is missing", advice="add it")
        settings = {
            **dict.fromkeys(MIXER_KEYS),
            **read_named(config, self.config_names),
            "qk_norm": False,
            "qkv_bias": False,
            "moe": None,
            **self.read_layers(config),
            **self.read_rotary(config),
            **self.settings,
        }
        if "sliding_attention" not in (settings["layer_types"] or ()):
            settings["sliding_rope_theta"] = None
        return settings

    def read_balance_coeff(self, config: Mapping[str, Any]) -> Any:
        """Returns the weight of the balance loss. A family that balances by a selection bias has none by default."""
        stated = (config.get(field) for field in BALANCE_FIELDS)
        return next((value for value in stated if value is not None), 0.0 if self.selection_bias_name else 0.001)

    def read_layers(self, config: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the `layer_types` and `sliding_window` of a config.json."""
        window = self.read_window(config)
        usual = self.read_pattern(config) or ["sliding_attention" if window else "full_attention"]
        known = dict.fromkeys(["full_attention", *(self.layer_pattern or ["sliding_attention"])])
        pattern = read_layer_types(config, usual, known)
        if len(pattern) > 1 and not self.layer_pattern and not self.read_pattern(config):
            raise refusal("layer_types", config["layer_types"], ALL_ALIKE)
        is_kept = self.layer_pattern or len(pattern) > 1
        if is_kept and "sliding_attention" in pattern and not window:
            raise refusal("layer_types", pattern, "its sliding layers need a sliding_window that is in use")
        return {
            "layer_types": pattern if is_kept else None,
            "sliding_window": window if "sliding_attention" in pattern else None,
        }

    def read_pattern(self, config: Mapping[str, Any]) -> list[LayerType] | None:
        """Returns the layer pattern of a config.json without `layer_types`, or None if the layers cannot differ."""
        return self.layer_pattern

    def read_window(self, config: Mapping[str, Any]) -> int | None:
        """Returns the size of the sliding window, if one is in use."""
        return config.get("sliding_window")

    def read_rotary(self, config: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the RoPE keys of `model_cfg`."""
        return read_rope(config, may_be_partial="partial_rotary_factor" not in self.config_limits)

    def write_config(self, cfg: MegatronPPModelConfig) -> dict[str, Any]:
        """Returns the config.json of a resolved model. An export is refused unless reading it gives the same model."""
        has_window = "sliding_window" not in self.settings and (cfg.sliding_window or not self.layer_pattern)
        may_be_partial = "partial_rotary_factor" not in self.config_limits
        return {
            "architectures": [self.classifier if cfg.value_head else f"{self.class_prefix}ForCausalLM"],
            "model_type": self.name,
            "hidden_act": "silu",
            **write_named(cfg, self.config_names),
            **({"sliding_window": cfg.sliding_window} if has_window else {}),
            **({"layer_types": cfg.all_layer_types} if self.layer_pattern else {}),
            **write_rope(cfg),
            **({"partial_rotary_factor": cfg.rotary_fraction or 1.0} if may_be_partial else {}),
            **({self.mtp_field: len(self.stored_mtp_layers(cfg))} if self.mtp_field else {}),
            **({"id2label": {"0": "LABEL_0"}, "label2id": {"LABEL_0": 0}} if cfg.value_head else {}),
        }

    def stored_mtp_layers(self, cfg: MegatronPPModelConfig) -> range:
        """Returns those of `cfg.mtp_layers` that the family's files can hold."""
        return cfg.mtp_layers if self.mtp_field else range(0)

    def mtp_prefixes(self, num_layers: int, depth: int) -> dict[str, str]:
        """Returns the Hugging Face names of the modules of multi-token prediction layer `depth`, counted from 0.

        The key `layer` has the prefix of its transformer block.
        """
        prefix = self.layer_prefix.format(num_layers + depth)
        own = {"embedding_norm": "enorm", "hidden_norm": "hnorm", "projection": "eh_proj"}
        return {ours: prefix + name for ours, name in (own | {"final_norm": "shared_head.norm", "layer": ""}).items()}

    def copied_tensors(self, cfg: MegatronPPModelConfig) -> dict[str, str]:
        """Returns the tensors that its files repeat, with the parameter that each copies. They are never loaded."""
        return {}

    def zero_tensors(self, cfg: MegatronPPModelConfig) -> dict[str, tuple[int, ...]]:
        """Returns the shapes of the tensors that its files need and our model lacks. They are exported as zeros."""
        return {}

    def stored_name(self, name: str) -> str:
        """Returns the name that a tensor or module of a loaded model has in the files."""
        return name

    def loaded_name(self, name: str) -> str:
        """Reverses `stored_name`. It also removes the prefix that a multimodal model gives to its text model."""
        return _IN_MULTIMODAL.sub("", name) if self.multimodal_type else name

    def of_expert(self, name: str, expert: int) -> str:
        """Returns the name of one expert's module, from the name that stands for that module in all experts."""
        return name.replace(".experts.", f".experts.{expert}.")

    def for_all_experts(self, name: str) -> str:
        """Reverses `of_expert`."""
        return re.sub(r"\.experts\.\d+\.", ".experts.", name)


def _require_no_builtin_name(family: type[Family], name: str) -> None:
    """Refuses a user's family that has a name of a built-in one, whichever of the two is defined first."""
    names = {name, vars(family).get("multimodal_type")} - {None}
    for other in Family.registered.values():
        shared = names & {other.name, vars(other).get("multimodal_type")}
        if shared and _is_builtin(other) != _is_builtin(family):
            users = other if _is_builtin(family) else family
            raise ConfigError(
                f"the family {users.__name__} has the name {shared.pop()!r}, which a built-in family has",
                advice="give yours another name, or delete it to use the built-in one",
            )


def _is_builtin(family: type[Family]) -> bool:
    return family.__module__.startswith("megatron_pp.")
