"""Finds the family of a model config, or of a Hugging Face config.json."""

import json
from collections.abc import Mapping
from typing import Any

from megatron_pp.config.model import LAYER_PLUG_INS, PRETRAINED_KEY, MegatronPPModelConfig
from megatron_pp.config.schema.keys import checked, one_of
from megatron_pp.config.schema.origins import fill, is_set, origin_of, time_of
from megatron_pp.config.schema.user_code import explaining_user_errors
from megatron_pp.errors import ConfigError
from megatron_pp.families import gemma3, gpt_oss, olmo, qwen3_next  # noqa: F401  (a family registers itself)
from megatron_pp.families.config_json import refusal, require_limits
from megatron_pp.families.deepseek_v3 import DeepseekV3
from megatron_pp.families.family import Family
from megatron_pp.families.glm4_moe import Glm4Moe
from megatron_pp.families.llama import Llama
from megatron_pp.families.mistral import Mistral
from megatron_pp.families.mixtral import Mixtral
from megatron_pp.families.quantization import block_size_of
from megatron_pp.families.qwen2 import Qwen2
from megatron_pp.families.qwen3 import Qwen3
from megatron_pp.families.qwen3_moe import Qwen3Moe
from megatron_pp.storage.hub import find_file, read_json

_FLAT = {family.name: family for family in (Llama, Mistral, Qwen2, Qwen3, Glm4Moe, Qwen3Moe, Mixtral, DeepseekV3)}
"""The families that need no `model_cfg.family`, as the other (flat) keys describe them, in order of preference."""

_LOAD_IT = "or load the file that defines it, with --plugins FILE or an import"


def _known() -> dict[str, type[Family]]:
    """Returns every family by `model_type`: that of its text model, and that of any multimodal model around it."""
    multimodal = {name: each for each in Family.registered.values() if (name := vars(each).get("multimodal_type"))}
    return _FLAT | multimodal | Family.registered


def family_named(name: str) -> Family:
    if name not in (known := _known()):
        raise ConfigError(f"model_cfg.family={name} is not known", advice=f"use {one_of(known)}, {_LOAD_IT}")
    return known[name]()


def family_of(cfg: MegatronPPModelConfig, preferred: str | None = None) -> Family:
    """Returns the family that `cfg` names, or else `preferred` or the first among those that its other keys fit."""
    if cfg.family is not None:
        return family_named(cfg.family)
    fitting = {name: family for name, kind in _FLAT.items() if (family := kind()).mismatch(cfg) is None}
    preferred = DeepseekV3.name if cfg.latent_attention else preferred  # no other family has latent attention
    return fitting.get(str(preferred)) or next(iter(fitting.values()))


def with_family_defaults(cfg: MegatronPPModelConfig, family: Family) -> MegatronPPModelConfig:
    """Returns the config of a model from scratch, with the family's values in the keys that were left unset.

    Keys that were set stay, so that an error can name one that contradicts the family.
    """
    family_set_at = time_of(cfg, "family")
    cfg = checked(type(cfg), cfg, "model_cfg")

    def fill_unset(section: Any, settings: Mapping[str, Any]) -> None:
        for name, value in settings.items():
            is_default = getattr(section, name) == getattr(type(section), name)
            # A recipe that spells out a default may still be given another family.
            set_at = time_of(cfg, "moe" if section is cfg.moe else name)
            is_older = origin_of(section, name) == "user" and set_at < family_set_at
            if is_default and (getattr(section, name) is None or not is_set(section, name) or is_older):
                fill(section, "default", **{name: value})

    fill_unset(cfg, {"layer_types": family.layer_pattern, **family.settings})
    if cfg.moe:
        fill_unset(cfg.moe, family.expert_settings)
    for key, value in family.defaults(cfg).items():
        section = cfg.moe if key.startswith("moe.") else cfg
        if section is None:
            continue
        current = getattr(section, leaf := key.removeprefix("moe."))
        if current is None or (not current and origin_of(section, leaf) == "default"):
            fill(section, "default", **{leaf: value})
    return cfg


def architecture_of(cfg: MegatronPPModelConfig) -> dict[str, Any]:
    """Returns `cfg.architecture()`, with the family if that adds anything to the other keys."""
    family = _known().get(str(cfg.family))
    name = family.name if family else cfg.family
    return cfg.architecture() | {"model_cfg.family": None if name in _FLAT else name}


def read_config(source: str) -> dict[str, Any]:
    """Returns the config.json of a Hugging Face model, given as a folder or a name on the hub."""
    path = find_file(source, "config.json", PRETRAINED_KEY)
    if path is None:
        raise ConfigError(
            f"{PRETRAINED_KEY}={source} has no config.json",
            advice="name a folder written by save_pretrained, or use checkpoint_cfg.init_from for a run of megatron_pp",
        )
    return read_json(path)


def text_config(config: Mapping[str, Any]) -> tuple[Family, dict[str, Any]]:
    """Returns a config.json's family, and the fields of its text model with that family's defaults filled in."""
    name = config.get("model_type")
    known = _known()
    if not isinstance(name, str) or name not in known:
        raise refusal("model_type", name, f"use a {one_of(known)} model, {_LOAD_IT}")
    family = known[name]()
    if name != family.name:
        if not isinstance(text := config.get("text_config") or {}, dict):
            raise refusal("text_config", text, "make it an object")
        top_level = ("architectures", "tie_word_embeddings", "quantization_config", "auto_map", "id2label")
        config = text | {field: config[field] for field in top_level if config.get(field) is not None}
    return family, {**family.config_defaults, **config}


def settings_of(config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the values of `model_cfg` that a config.json sets. Raises ConfigError for what is not supported."""
    name = config.get("model_type")
    family, config = text_config(config)
    # Case is ignored, since transformers goes by model_type, and early uploads spell their class LLaMAForCausalLM.
    classes = config.get("architectures")
    has_value_head = {
        str([kind]).lower(): "Classification" in kind
        for each in Family.registered.values()
        for task in ("CausalLM", "ConditionalGeneration", "SequenceClassification")
        for kind in (f"{each.class_prefix}For{task}", each.classifier or "")
    }
    if classes and str(classes).lower() not in has_value_head:
        raise refusal("architectures", classes, f"use a model with {json.dumps([family.class_prefix + 'ForCausalLM'])}")
    require_limits(config, family.config_limits)
    block_size_of(config, family)
    settings = family.read_config(config)
    if has_value_head.get(str(classes).lower()):
        if (labels := len(config.get("id2label") or ()) or config.get("num_labels", 2)) != 1:
            raise refusal(f"architectures={json.dumps(classes)} with num_labels", labels, "use a model with 1")
        settings["value_head"] = True
    return settings if name in _FLAT else settings | {"family": name}


def config_for(cfg: MegatronPPModelConfig, imported_family: str | None = None) -> dict[str, Any]:
    """Returns the config.json of a resolved model. Raises ConfigError unless reading it gives the same model."""
    family = family_of(cfg, imported_family)

    def refused(what: str, fix: str = "") -> ConfigError:
        return ConfigError(f"the family {family.name} cannot hold {what}, so this model cannot be exported{fix}")

    if cfg.value_head and family.classifier is None:
        raise refused("model_cfg.value_head=true")
    with explaining_user_errors(f"the config.json of the family {family.name}"):
        config = family.write_config(cfg)
        try:
            settings = family.read_config({**family.config_defaults, **config})
        except ConfigError as error:
            raise refused(f"all of this model's settings ({error})") from None
    for key in LAYER_PLUG_INS:
        if (plug_in := getattr(cfg, key)) and plug_in != settings.get(key):
            raise refused(f"model_cfg.{key}={plug_in.tag}", "; define a Family for it")
    read_back = checked(MegatronPPModelConfig, vars(cfg) | settings, "model_cfg")
    if cfg.moe and not cfg.moe.num_dense_layers:
        read_back.ffn_hidden_size = cfg.ffn_hidden_size  # no layer has that width
    read_back.resolve_heads()
    ours, theirs = cfg.architecture(), read_back.architecture()
    if differing := [key for key in ours if ours[key] != theirs.get(key)]:
        key = min(differing, key=lambda key: key.endswith("ffn_hidden_size"))  # a width often follows from another key
        raise refused(f"{key}={ours[key]}")
    return config
