"""The parts of a Hugging Face config.json that families have in common."""

import json
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from megatron_pp.config.model import MegatronPPModelConfig
from megatron_pp.config.schema import one_of
from megatron_pp.errors import ConfigError

_LLAMA3_ROPE_NAMES = {
    "factor": "factor",
    "low_freq_factor": "low_freq_factor",
    "high_freq_factor": "high_freq_factor",
    "original_length": "original_max_position_embeddings",
}
_LAYER_TYPES = ("full_attention", "sliding_attention")
ALL_ALIKE = "use a model whose layers all attend alike"


def refusal(name: str, value: Any, fix: str) -> ConfigError:
    return ConfigError(f"{name}={json.dumps(value)[:120]} is not supported; {fix}")


def has_sliding_layers(config: Mapping[str, Any]) -> bool | None:
    """What `layer_types` says, or None if the file has none."""
    if not (kinds := config.get("layer_types")):
        return None
    if not isinstance(kinds, list) or kinds != kinds[:1] * len(kinds) or kinds[0] not in _LAYER_TYPES:
        raise refusal("layer_types", kinds, ALL_ALIKE)
    return kinds[0] == "sliding_attention"


def read_rope(config: Mapping[str, Any]) -> dict[str, Any]:
    # transformers 5 writes rope_parameters; earlier releases wrote rope_theta and rope_scaling.
    field = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    if not isinstance(config.get(field) or {}, dict):
        raise refusal(field, config[field], "make it an object")
    rope = dict(config.get(field) or {})
    theta = rope.pop("rope_theta", config.get("rope_theta", 10000.0))
    kind = rope.pop("rope_type", rope.pop("type", "default"))
    kinds = {"default": {}, "linear": {"factor": "factor"}, "llama3": _LLAMA3_ROPE_NAMES}
    if not isinstance(kind, str) or kind not in kinds:
        raise refusal(f"{field}.rope_type", kind, f"use a model with {one_of(kinds)}")
    if missing := [name for name in kinds[kind].values() if name not in rope]:
        raise ConfigError(f"{field}.{missing[0]} is missing; add it")
    scaling = {ours: rope.pop(theirs) for ours, theirs in kinds[kind].items()}
    for name, value in rope.items():
        if name != "original_max_position_embeddings" and (name, value) != ("partial_rotary_factor", 1):
            raise refusal(f"{field}.{name}", value, "use a model without it")
    return {"rope_theta": theta, "rope_scaling": {"kind": kind, **scaling} if scaling else None}


def write_rope(cfg: MegatronPPModelConfig) -> dict[str, Any]:
    """In the spelling that transformers 4 and 5 both read."""
    scaling = None
    if cfg.rope_scaling:
        names = _LLAMA3_ROPE_NAMES if cfg.rope_scaling.kind == "llama3" else {"factor": "factor"}
        values = asdict(cfg.rope_scaling)
        scaling = {"rope_type": values["kind"], **{theirs: values[ours] for ours, theirs in names.items()}}
    return {"rope_theta": cfg.rope_theta, "rope_scaling": scaling}
