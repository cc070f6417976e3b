"""The parts of a Hugging Face config.json that families have in common."""

import json
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from megatron_pp.config.mixers import LayerType, shortest_pattern
from megatron_pp.config.schema.keys import Count, Natural, convert, one_of
from megatron_pp.errors import ConfigError

ALL_ALIKE = "use a model whose layers all attend alike"


def refusal(name: str, value: Any, fix: str) -> ConfigError:
    return ConfigError(f"{name}={json.dumps(value)[:120]} is not supported", advice=f"{fix}")


def require_limits(config: Mapping[str, Any], limits: Mapping[str, tuple[Any, ...]]) -> None:
    for name, allowed in limits.items():
        if config.get(name) is not None and config[name] not in allowed:
            raise refusal(name, config[name], f"use a model with {json.dumps(allowed[0]) if allowed else 'none'}")


def without(fields: Mapping[str, Any], *names: str) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if name not in names}


def read_named(config: Mapping[str, Any], names: Mapping[str, str]) -> dict[str, Any]:
    """`names` has our keys, and the fields that hold the same values."""
    return {ours: config[theirs] for ours, theirs in names.items()}


def write_named(section: object, names: Mapping[str, str]) -> dict[str, Any]:
    return {theirs: getattr(section, ours) for ours, theirs in names.items()}


def read_layer_types(config: Mapping[str, Any], pattern: Sequence[LayerType], known: Collection[str]) -> list[Any]:
    """The shortest pattern of `layer_types`. `pattern` stands in if the file has none."""
    layers = convert(config["num_hidden_layers"], Count, "num_hidden_layers")
    types = config.get("layer_types") or [pattern[layer % len(pattern)] for layer in range(layers)]
    is_known = isinstance(types, list) and all(str(each) in known for each in types)
    if not is_known or (len(types) != layers and len(set(types)) > 1):
        raise refusal("layer_types", types, f"give each of the {layers} layers {one_of(known)}")
    return shortest_pattern(types)


def ending_in_full(kind: LayerType, period: int) -> list[LayerType]:
    """The usual pattern: layers of one kind, and then one of full attention."""
    return [*[kind] * (period - 1), "full_attention"]


def read_dense_layers(config: Mapping[str, Any]) -> int:
    dense = convert(config.get("mlp_only_layers") or [], list[Natural], "mlp_only_layers")
    if sorted(dense) != list(range(len(dense))):
        raise refusal("mlp_only_layers", dense, "use a model whose dense layers are its first")
    return len(dense)
