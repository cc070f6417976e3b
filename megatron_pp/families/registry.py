"""Finds the family of a model config, or of a Hugging Face config.json."""

import json
from collections.abc import Mapping
from typing import Any

from megatron_pp.config.model import LAYER_PLUG_INS, PRETRAINED_KEY, MegatronPPModelConfig
from megatron_pp.config.schema import one_of
from megatron_pp.errors import ConfigError
from megatron_pp.families.config_json import refusal
from megatron_pp.families.family import Family
from megatron_pp.families.llama import Llama
from megatron_pp.families.mistral import Mistral
from megatron_pp.families.mixtral import Mixtral
from megatron_pp.families.qwen2 import Qwen2
from megatron_pp.families.qwen3 import Qwen3
from megatron_pp.families.qwen3_moe import Qwen3Moe
from megatron_pp.hub import find_file, read_json

_FLAT = {family.name: family for family in (Llama, Mistral, Qwen2, Qwen3, Qwen3Moe, Mixtral)}
"""The families that the flat keys describe in full, the plainest first. Their models need no `model_cfg.family`."""

_LOAD_IT = "or load the file that defines it, with --plugins FILE or an import"


def family_named(name: str) -> Family:
    if name not in Family.registered:
        raise ConfigError(f"model_cfg.family={name} is not known; use {one_of(Family.registered)}, {_LOAD_IT}")
    return Family.registered[name]()


def family_of(cfg: MegatronPPModelConfig, preferred: str | None = None) -> Family:
    """The one that `cfg` names. Else, of those that its flat keys fit, `preferred` or the plainest."""
    if cfg.family is not None:
        return family_named(cfg.family)
    fitting = {name: family for name, kind in _FLAT.items() if (family := kind()).mismatch(cfg) is None}
    return fitting.get(str(preferred)) or next(iter(fitting.values()))


def architecture_of(cfg: MegatronPPModelConfig) -> dict[str, Any]:
    """`cfg.architecture()`, and the family if it adds anything to the flat keys."""
    return cfg.architecture() | {"model_cfg.family": None if cfg.family in _FLAT else cfg.family}


def read_config(source: str) -> dict[str, Any]:
    path = find_file(source, "config.json", PRETRAINED_KEY)
    if path is None:
        raise ConfigError(
            f"{PRETRAINED_KEY}={source} has no config.json; name a folder written by save_pretrained, "
            "or use checkpoint_cfg.init_from for a run of megatron_pp"
        )
    return read_json(path)


def settings_of(config: Mapping[str, Any]) -> dict[str, Any]:
    """The values of `model_cfg` that a config.json sets."""
    name = config.get("model_type")
    if not isinstance(name, str) or name not in Family.registered:
        raise refusal("model_type", name, f"use a {one_of(Family.registered)} model, {_LOAD_IT}")
    family = family_named(name)
    # transformers goes by model_type, and early uploads spell their class as LLaMAForCausalLM.
    classes = config.get("architectures")
    has_value_head = {
        str([f"{each.class_prefix}For{task}"]).lower(): task != "CausalLM"
        for each in Family.registered.values()
        for task in ("CausalLM", "SequenceClassification")
    }
    if classes and str(classes).lower() not in has_value_head:
        raise refusal("architectures", classes, f"use a model with {json.dumps([family.class_prefix + 'ForCausalLM'])}")
    settings = family.read_config({**family.config_defaults, **config})
    if has_value_head.get(str(classes).lower()):
        if (labels := len(config.get("id2label") or ()) or config.get("num_labels", 2)) != 1:
            raise refusal(f"architectures={json.dumps(classes)} with num_labels", labels, "use a model with 1")
        settings["value_head"] = True
    return settings if name in _FLAT else settings | {"family": name}


def config_for(cfg: MegatronPPModelConfig, imported_family: str | None = None) -> dict[str, Any]:
    """The config.json of a resolved model. Raises ConfigError if its family's files cannot hold it."""
    family = family_of(cfg, imported_family)
    config = family.write_config(cfg)
    for key in LAYER_PLUG_INS:
        if (plug_in := getattr(cfg, key)) and plug_in != family.read_config({**family.config_defaults, **config}).get(
            key
        ):
            raise ConfigError(
                f"the family {family.name} cannot hold model_cfg.{key}={plug_in.tag}, so this model cannot be "
                "exported; define a Family for it"
            )
    return config
