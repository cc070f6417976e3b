"""Builds the config.json of a model that descends from a pretrained base: the base's own, with the run's changes."""

import contextlib
import copy
import itertools
from collections.abc import Collection, Mapping
from typing import Any

from megatron_pp.config.model import MegatronPPModelConfig
from megatron_pp.config.schema.keys import Natural, checked, convert
from megatron_pp.errors import ConfigError
from megatron_pp.families.config_json import without
from megatron_pp.families.family import Family
from megatron_pp.families.registry import config_for, family_of, settings_of, text_config

_ROPE_FIELDS = ("rope_theta", "rope_scaling", "rope_parameters")
_TOP_LEVEL_FIELDS = ("architectures", "id2label", "label2id", "tie_word_embeddings")
"""The fields that a multimodal model states at the top level, beside its `text_config`."""
_TOKEN_FIELDS = ("bos_token_id", "eos_token_id", "pad_token_id")
_FOR_SERVERS = ("topk_method", "scoring_func", "moe_layer_freq", "full_attention_interval", "mamba_ssm_dtype")
"""Servers need these fields, which a base lacks if transformers itself has written its config.json."""


def is_multimodal(config: Mapping[str, Any]) -> bool:
    return config["model_type"] != text_config(config)[0].name


def text_section(config: dict[str, Any]) -> dict[str, Any]:
    """Returns the part of a config.json that describes its text model, to be changed in place."""
    if is_multimodal(config):
        config["text_config"] = config.get("text_config") or {}
        return config["text_config"]
    return config


def possible_prediction_layers(family: Family, fields: Mapping[str, Any]) -> int:
    """Returns how many multi-token prediction (MTP) layers a model's files may hold.

    An absent field counts as 1, since Qwen3-Next's folders have a layer that their config.json does not declare.
    """
    if family.mtp_field is None:
        return 0
    return convert(fields.get(family.mtp_field, 1) or 0, Natural, family.mtp_field)


def prediction_layers_in(family: Family, fields: Mapping[str, Any], names: Collection[str]) -> list[list[str]]:
    """Returns the tensors among `names` of each multi-token prediction layer. `fields` are the text model's."""

    def of_layer(depth: int) -> list[str]:
        starts = tuple(family.mtp_prefixes(fields["num_hidden_layers"], depth).values())
        return [name for name in names if name.startswith(starts)]

    return list(itertools.takewhile(bool, map(of_layer, range(possible_prediction_layers(family, fields)))))


def model_of(config: Mapping[str, Any], like: MegatronPPModelConfig) -> MegatronPPModelConfig:
    """Returns the model that a config.json describes. What no config.json states is as in `like`."""
    settings = {"value_head": False, **settings_of(config)}
    cfg = checked(MegatronPPModelConfig, vars(like) | settings, "model_cfg")
    if cfg.moe and not cfg.moe.num_dense_layers:
        cfg.ffn_hidden_size = like.ffn_hidden_size  # no layer has that width
    cfg.tie_embeddings &= not cfg.value_head
    cfg.resolve_heads()
    return cfg


def text_model_of(config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the config.json of a multimodal model's text model alone."""
    family, _ = text_config(config)
    shared = {name: config[name] for name in (*_TOP_LEVEL_FIELDS, *_TOKEN_FIELDS) if config.get(name) is not None}
    kind = family.classifier if settings_of(config).get("value_head") else f"{family.class_prefix}ForCausalLM"
    return {**(config.get("text_config") or {}), **shared, "architectures": [kind], "model_type": family.name}


def config_from_base(base: Mapping[str, Any], cfg: MegatronPPModelConfig, length: int) -> dict[str, Any]:
    """Returns `base` without quantization, changed as little as makes it describe `cfg` up to `length` positions.

    Raises ConfigError unless reading the result gives the same model.
    """
    family, fields = text_config(base)
    ours = without(config_for(cfg, family.name), str(family.mtp_field))
    before = family.write_config(model_of(base, cfg))
    changed = {name for name, value in ours.items() if before.get(name) != value}
    # First try changing only the fields that differ, and then all. One change may alter what another field means, as a
    # longer `max_position_embeddings` does to YaRN's defaults.
    for names in (changed, changed | (ours.keys() - {"architectures", "model_type"})):
        config = copy.deepcopy(without(base, "quantization_config"))
        text = text_section(config)
        text.pop("quantization_config", None)
        if length > (fields.get("max_position_embeddings") or 0):
            text["max_position_embeddings"] = length
        _copy_fields(config, ours, names, family_of(cfg, family.name))
        if not names.isdisjoint(_ROPE_FIELDS):
            _copy_rope(text, ours, in_both_spellings=names is not changed)
        if "layer_types" in text and model_of(base, cfg).all_layer_types != cfg.all_layer_types:
            text["layer_types"] = cfg.all_layer_types
        with contextlib.suppress(ConfigError):
            if model_of(config, cfg).architecture() == cfg.architecture():
                return config
    raise ConfigError(
        f"the config.json of the base cannot be made to describe this {family.name} model",
        advice="export it with the rotary settings, window and sizes of its base",
    )


def add_fields_for_servers(config: dict[str, Any], cfg: MegatronPPModelConfig) -> None:
    """Adds the fields that servers need to a config.json that describes `cfg`, where it lacks them."""
    family, _ = text_config(config)
    ours = family.write_config(cfg)
    text = text_section(config)
    text |= {name: ours[name] for name in _FOR_SERVERS if name in ours and name not in text}


def _copy_fields(config: dict[str, Any], ours: Mapping[str, Any], names: set[str], family: Family) -> None:
    """Sets the named fields of `config`, except RoPE's, to those of `ours`, which describes a text model."""
    text = text_section(config)
    for name in sorted(names - set(_ROPE_FIELDS)):
        if name in _TOP_LEVEL_FIELDS or name in config:
            config[name] = ours[name]
        if name not in _TOP_LEVEL_FIELDS or name in text or name == "tie_word_embeddings":
            text[name] = ours[name]
    if "architectures" in names and text is not config:  # the run has added a value head
        config["architectures"] = [f"{family.class_prefix}ForSequenceClassification"]
    if "id2label" in names:
        config.pop("num_labels", None)


def _copy_rope(text: dict[str, Any], ours: Mapping[str, Any], in_both_spellings: bool) -> None:
    """Sets the RoPE fields of `text` to those of `ours`. It keeps the base's spelling, and its multimodal RoPE keys."""
    theirs = text.get("rope_scaling") or text.get("rope_parameters") or {}
    kept = {name: value for name, value in theirs.items() if name.startswith(("mrope_", "partial_rotary"))}
    scaling = kept | (ours.get("rope_scaling") or {})
    if scaling:
        scaling = {"rope_type": "default"} | scaling
    if scaling and "type" in theirs:  # the older name, which a model's own code may read
        scaling["type"] = scaling["rope_type"]
    flat = {"rope_type": "default", "rope_theta": ours["rope_theta"]} | scaling
    older = {"rope_theta": ours["rope_theta"], "rope_scaling": scaling or None}
    if text.get("rope_parameters") and not in_both_spellings:
        older = {name: value for name, value in older.items() if name in text}
    if text.get("rope_parameters") or "rope_parameters" in ours:
        text["rope_parameters"] = kept | ours.get("rope_parameters", flat)
    text |= older
    # Without it, transformers cannot apply RoPE scaling to a Mixtral.
    if text.get("head_dim") is None and "head_dim" in ours:
        text["head_dim"] = ours["head_dim"]
