"""Reads and writes the RoPE settings of a config.json, in the spellings of transformers 4 and 5."""

from collections.abc import Mapping
from typing import Any

from megatron_pp.config.model import MegatronPPModelConfig
from megatron_pp.config.rope import KEYS_OF_KINDS
from megatron_pp.config.schema.keys import Count, convert, one_of
from megatron_pp.errors import ConfigError
from megatron_pp.families.config_json import refusal

_ORIGINAL_LENGTH = "original_max_position_embeddings"
_OPTIONAL = ("beta_fast", "beta_slow", "truncate", "attention_factor", "mscale", "mscale_all_dim")
# The first two are multimodal RoPE's, which does not affect text: a text token has one position on all of its axes.
_WITHOUT_EFFECT = ("mrope_section", "mrope_interleaved", "finetuned", _ORIGINAL_LENGTH)
_NEUTRAL = (("partial_rotary_factor", 1), ("extrapolation_factor", 1), ("attn_factor", 1))
_BOTH_TYPES = {"full_attention", "sliding_attention"}


def read_rope(config: Mapping[str, Any], may_be_partial: bool) -> dict[str, Any]:
    """Returns the RoPE keys of `model_cfg`, for a family whose layers all have the same frequencies.

    transformers 5 writes `rope_parameters`, where 4 wrote `rope_theta` and `rope_scaling`.
    """
    field = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    rope = _as_object(config.get(field), field)
    fraction = None
    if may_be_partial:
        fraction = rope.pop("partial_rotary_factor", config.get("partial_rotary_factor")) or 1.0
    if config.get(_ORIGINAL_LENGTH):
        rope[_ORIGINAL_LENGTH] = config[_ORIGINAL_LENGTH]
    theta, scaling = _read(rope, field, config, config.get("rope_theta", 10000.0))
    return {"rope_theta": theta, "rope_scaling": scaling, "rotary_fraction": fraction}


def read_two_ropes(config: Mapping[str, Any], sliding_theta: Any) -> dict[str, Any]:
    """Returns the RoPE keys of `model_cfg`, for a family whose sliding layers have frequencies of their own.

    `sliding_theta` is the base of those layers if the file gives none.
    """
    nested = _as_object(config.get("rope_parameters"), "rope_parameters")
    if nested.keys() - _BOTH_TYPES - {"rope_type", "rope_theta"} or nested.get("rope_type", "default") != "default":
        raise refusal("rope_parameters", nested, f"put its fields under {one_of(sorted(_BOTH_TYPES), 'and')}")
    field = "rope_scaling" if config.get("rope_scaling") else "rope_parameters.full_attention"
    full = _as_object(nested.get("full_attention"), field) | _as_object(config.get("rope_scaling"), field)
    if full.get("truncate") is False:  # transformers would ignore it in this family
        raise refusal(f"{field}.truncate", False, "use a model without it")
    theta, scaling = _read(full, field, config, config["rope_theta"])
    field = "rope_parameters.sliding_attention"
    sliding = _as_object(nested.get("sliding_attention"), field)
    sliding_theta, sliding_scaling = _read(dict(sliding), field, config, sliding_theta)
    if sliding_scaling:
        raise refusal(field, sliding, "use a model whose sliding layers are not scaled")
    if nested.get("rope_theta", theta) != theta:
        raise refusal("rope_parameters.rope_theta", nested["rope_theta"], "put it under full_attention")
    return {"rope_theta": theta, "rope_scaling": scaling, "rotary_fraction": None, "sliding_rope_theta": sliding_theta}


def _as_object(value: Any, field: str) -> dict[str, Any]:
    if not isinstance(value or {}, dict):
        raise refusal(field, value, "make it an object")
    return dict(value or {})


def _read(rope: dict[str, Any], field: str, config: Mapping[str, Any], theta: Any) -> tuple[Any, dict[str, Any] | None]:
    """Returns the RoPE base and `rope_scaling`. It pops the fields that it honours from `rope`, and refuses others."""
    theta = rope.pop("rope_theta", theta)
    kind = rope.pop("rope_type", rope.pop("type", "default"))
    kinds = {"default": (), **KEYS_OF_KINDS}
    if not isinstance(kind, str) or kind not in kinds:
        raise refusal(f"{field}.rope_type", kind, f"use a model with {one_of(kinds)}")
    longest = config.get("max_position_embeddings")
    if kind == "yarn" and longest:
        original = convert(rope.setdefault(_ORIGINAL_LENGTH, longest), Count, f"{field}.{_ORIGINAL_LENGTH}")
        if rope.get("factor", 1) is None:
            rope["factor"] = convert(longest, Count, "max_position_embeddings") / original
    scaling = {}
    for key in kinds[kind]:
        value = rope.pop(_field_of(key), None)
        if value is None and key not in _OPTIONAL:
            raise ConfigError(f"{field}.{_field_of(key)} is missing", advice="add it")
        # For these keys, 0 means unset.
        if value is not None and (value != 0 or not key.startswith(("beta", "mscale"))):
            scaling[key] = value
    for name, value in rope.items():
        if name not in _WITHOUT_EFFECT and (name, value) not in _NEUTRAL:
            raise refusal(f"{field}.{name}", value, "use a model without it")
    return theta, {"kind": kind, **scaling} if scaling else None


def _field_of(key: str) -> str:
    return _ORIGINAL_LENGTH if key == "original_length" else key


def write_rope(cfg: MegatronPPModelConfig) -> dict[str, Any]:
    """Returns the RoPE fields of a config.json, in the spelling that transformers 4 and 5 both read."""
    scaling = None
    if cfg.rope_scaling:
        values = {_field_of(key): getattr(cfg.rope_scaling, key) for key in KEYS_OF_KINDS[cfg.rope_scaling.kind]}
        scaling = {"rope_type": cfg.rope_scaling.kind} | {name: v for name, v in values.items() if v is not None}
    return {"rope_theta": cfg.rope_theta, "rope_scaling": scaling}


def rope_parameters(cfg: MegatronPPModelConfig) -> dict[str, Any]:
    """Returns the base and the scaling as one object, which is how transformers 5 spells them."""
    return {"rope_type": "default", "rope_theta": cfg.rope_theta} | (write_rope(cfg)["rope_scaling"] or {})


def write_two_ropes(cfg: MegatronPPModelConfig) -> dict[str, Any]:
    """Returns the RoPE fields of full and sliding layers for transformers 5. Earlier releases read `write_rope`'s."""
    sliding = {"rope_type": "default", "rope_theta": cfg.sliding_rope_theta or cfg.rope_theta}
    return {"rope_parameters": {"full_attention": rope_parameters(cfg), "sliding_attention": sliding}}
