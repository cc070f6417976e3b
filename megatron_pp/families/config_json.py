"""The parts of a Hugging Face config.json that families have in common."""

import json
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from megatron_pp.config.mixers import LayerType, shortest_pattern
from megatron_pp.config.schema.keys import Count, Natural, convert, one_of
from megatron_pp.errors import ConfigError

ALL_ALIKE = "use a model whose layers all attend alike"


def refusal(name: str, value: Any, fix: str) -> ConfigError:
    """Returns the error for a field of config.json whose value is not supported."""
    return ConfigError(f"{name}={json.dumps(value)[:120]} is not supported", advice=fix)


def require_limits(config: Mapping[str, Any], limits: Mapping[str, tuple[Any, ...]]) -> None:
    """Raises ConfigError if a field that is not null has a value outside those that `limits` allows."""
    for name, allowed in limits.items():
        if config.get(name) is not None and config[name] not in allowed:
            raise refusal(name, config[name], f"use a model with {json.dumps(allowed[0]) if allowed else 'none'}")


def without(fields: Mapping[str, Any], *names: str) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if name not in names}


def read_named(config: Mapping[str, Any], names: Mapping[str, str]) -> dict[str, Any]:
    """Returns our keys with their values in a config.json. `names` maps each key to the field that holds it."""
    return {ours: config[theirs] for ours, theirs in names.items()}


def write_named(section: object, names: Mapping[str, str]) -> dict[str, Any]:
    """Returns the fields of a config.json with their values in one of our configs. `names` is as in `read_named`."""
    return {theirs: getattr(section, ours) for ours, theirs in names.items()}


def read_layer_types(config: Mapping[str, Any], pattern: Sequence[LayerType], known: Collection[str]) -> list[Any]:
    """Returns the shortest pattern that repeats to the file's `layer_types`, or to `pattern` if it has none."""
    layers = convert(config["num_hidden_layers"], Count, "num_hidden_layers")
    types = config.get("layer_types") or [pattern[layer % len(pattern)] for layer in range(layers)]
    is_known = isinstance(types, list) and all(str(each) in known for each in types)
    if not is_known or (len(types) != layers and len(set(types)) > 1):
        raise refusal("layer_types", types, f"give each of the {layers} layers {one_of(known)}")
    return shortest_pattern(types)


def ending_in_full(kind: LayerType, period: int) -> list[LayerType]:
    """Returns the usual pattern of `period` layers: all of one kind, except the last, which has full attention."""
    return [*[kind] * (period - 1), "full_attention"]


def read_dense_layers(config: Mapping[str, Any]) -> int:
    """Returns the number of dense layers of an MoE model. They must be its first layers."""
    dense = convert(config.get("mlp_only_layers") or [], list[Natural], "mlp_only_layers")
    if sorted(dense) != list(range(len(dense))):
        raise refusal("mlp_only_layers", dense, "use a model whose dense layers are its first")
    return len(dense)
