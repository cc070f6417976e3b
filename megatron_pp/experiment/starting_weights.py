"""Gives a model the settings of the weights that it starts from, wherever the user has set none.

The starting weights are a Hugging Face model (`with_pretrained`), a checkpoint of a parent run (`follow_parent`) or a
LoRA adapter (`follow_adapter`). The user's value comes first, then that of the weights, then the default. A value that
the weights cannot take is refused (`require_honoured`). Weightless keys, which are the RoPE settings, the sliding
window and the norm's epsilon, shape no weight, so the user may change them freely.

There is one exception: to name `pretrained` or `lora.adapter` *after* a recipe has described a model, by an assignment
or an override, is to put another model in that one's place. That is why this module compares the times at which keys
were set, which `config/schema/origins.py` records.

Throughout, `asked` is the config as the user gave it, `theirs` that of the starting weights, and `cfg` the result.
"""

import copy
import logging
from collections.abc import Iterator, Mapping
from dataclasses import asdict, replace
from typing import Any

from megatron_pp.config.lora import LORA_STRUCTURE_KEYS
from megatron_pp.config.model import (
    ARCHITECTURE_KEYS,
    LAYER_PLUG_INS,
    SIZE_KEYS,
    WEIGHTLESS_KEYS,
    MegatronPPModelConfig,
)
from megatron_pp.config.moe import MOE_TRAINING_KEYS
from megatron_pp.config.rope import RopeScalingConfig
from megatron_pp.config.schema.keys import checked, values_of
from megatron_pp.config.schema.origins import (
    Origin,
    Section,
    fill,
    first_time_of,
    is_open,
    is_set,
    note,
    origin_of,
    time_of,
)
from megatron_pp.errors import ConfigError
from megatron_pp.families.registry import (
    architecture_of,
    family_named,
    family_of,
    read_config,
    settings_of,
    text_config,
)

logger = logging.getLogger(__name__)

_ADDED_BY_THE_USER = ("lora", "mtp", "value_head", *LAYER_PLUG_INS)
_NONE_MEANS_OFF = ("rope_scaling", "sliding_window")
"""For every other key, None means unset."""


def _is_chosen(section: Any, name: str, since: int = 0, section_time: int = 0) -> bool:
    """Returns whether the user set a value, and no earlier than the time `since`, unless by an override."""
    has_value = getattr(section, name) is not None or name in _NONE_MEANS_OFF
    is_recent = origin_of(section, name) == "override" or max(time_of(section, name), section_time) >= since
    return is_set(section, name) and has_value and is_recent


def _chosen(cfg: MegatronPPModelConfig, name: str, since: int) -> Iterator[tuple[str | None, Any]]:
    """Yields what the user chose of a key: under None its own value, and under their names those of its section."""
    value = getattr(cfg, name)
    keys = values_of(value) if isinstance(value, Section) else {}
    inner = [key for key in keys if _is_chosen(value, key, since, time_of(cfg, name))]
    if inner or _is_chosen(cfg, name, since):
        yield None, value
    for key in inner:
        yield key, getattr(value, key)


def _follow(cfg: MegatronPPModelConfig, theirs: MegatronPPModelConfig, name: str, origin: Origin, since: int) -> None:
    """Copies one key from the starting weights' config into `cfg`, apart from what the user chose of it."""
    ours = getattr(cfg, name)
    value = getattr(theirs, name)
    chosen = dict(_chosen(cfg, name, since))
    if chosen and name in WEIGHTLESS_KEYS and ours != value:
        logger.info("your model_cfg.%s takes the place of the starting weights'", name)
    if isinstance(ours, Section) and isinstance(value, Section):
        if isinstance(value, RopeScalingConfig) and chosen.get("kind", value.kind) != value.kind:
            return  # the numbers of one kind mean nothing to another
        fill(cfg, origin, **{name: ours})  # the section stays, and only gets its origin
        fill(ours, origin, **{key: found for key, found in values_of(value).items() if key not in chosen})
    elif not chosen:
        fill(cfg, origin, **{name: copy.deepcopy(value)})


def follow_parent(cfg: MegatronPPModelConfig, parent: MegatronPPModelConfig, length: int | None) -> None:
    """Fills in the keys that `cfg` leaves unset from the checkpoint that a new run starts from.

    `length` is the longest sequence that the parent's weights have been trained on, if that is known.
    """
    names = [name for name in (*ARCHITECTURE_KEYS, "family") if name not in _ADDED_BY_THE_USER]
    if cfg.pretrained or any(
        _is_chosen(cfg, name) and getattr(cfg, name) != getattr(parent, name) for name in SIZE_KEYS
    ):
        # The sizes are settled otherwise, and loading the checkpoint names any that it does not have.
        names = list(WEIGHTLESS_KEYS)
        if cfg.moe and parent.moe and not cfg.pretrained:
            names.append("moe")
    for name in names:
        _follow(cfg, parent, name, "checkpoint" if name in WEIGHTLESS_KEYS else "weights", _replaced_at(cfg, name))
    if cfg.lora and parent.lora and not cfg.lora.adapter:
        unset = [name for name in LORA_STRUCTURE_KEYS if not _is_chosen(cfg.lora, name)]
        fill(cfg.lora, "weights", **{name: getattr(parent.lora, name) for name in unset})
    if cfg.value_head and not is_set(cfg, "tie_embeddings"):
        fill(cfg, "weights", tie_embeddings=False)
    _stretch_from_their_length(cfg.rope_scaling, parent, length)


def follow_adapter(cfg: MegatronPPModelConfig, weightless: Mapping[str, Any]) -> None:
    """Fills in unset rotary settings, window and epsilon from those that an adapter was trained with."""
    theirs = checked(MegatronPPModelConfig, weightless, "model_cfg")
    for name in weightless:
        _follow(cfg, theirs, name, "checkpoint", _replaced_at(cfg, name))


def _replaced_at(cfg: MegatronPPModelConfig, name: str) -> int:
    """Returns the time before which a value of this key belongs to a model that `pretrained` has replaced.

    That is when `pretrained` was named. It is 0, so that the value is kept, in two cases. YaRN and linear scaling
    stretch any model. And a weightless key that a recipe set after it had described its model is no part of that model.
    """
    if not cfg.pretrained:
        return 0
    if name == "rope_scaling" and cfg.rope_scaling and cfg.rope_scaling.kind != "llama3":
        # A run's config.yaml states its scaling together with its `pretrained`, so there it is that model's.
        came_with_its_model = time_of(cfg, name) == first_time_of(cfg, "pretrained")
        if not came_with_its_model:
            return 0
    shapes = (key for key in (*ARCHITECTURE_KEYS, "family") if key not in (*WEIGHTLESS_KEYS, *_ADDED_BY_THE_USER))
    described_at = max((time_of(cfg, key) for key in shapes if origin_of(cfg, key) == "user"), default=0)
    if name in WEIGHTLESS_KEYS and time_of(cfg, name) > described_at:
        return 0
    return time_of(cfg, "pretrained")


def with_pretrained(asked: MegatronPPModelConfig, saved: MegatronPPModelConfig | None) -> MegatronPPModelConfig:
    """Returns a copy with the architecture of `pretrained`. It is read from `saved` if that names the same model."""
    is_saved = saved is not None and saved.pretrained == asked.pretrained
    config = {} if is_saved else read_config(str(asked.pretrained))
    try:
        settings = _saved_settings(asked, saved) if saved and is_saved else _file_settings(config)
        theirs = checked(type(asked), vars(asked) | settings, "model_cfg")
        theirs.tie_embeddings &= not theirs.value_head
        theirs.resolve_heads()
    except ConfigError as error:
        raise ConfigError(
            f"config.json of model_cfg.pretrained={asked.pretrained}: {error.problem}", advice=error.advice
        ) from None
    _require_same_family(asked, config.get("model_type", asked.family))
    _require_clear_positions(asked, theirs)
    cfg = checked(type(asked), asked, "model_cfg")
    for name in dict.fromkeys([*settings, "tie_embeddings"]):
        if name == "moe" and cfg.moe and theirs.moe:
            kept = [key for key in MOE_TRAINING_KEYS if not is_open(cfg.moe, key)]
            if is_saved:  # then `theirs` may hold a value that the user has stopped setting, in place of the base's
                kept += [key for key in MOE_TRAINING_KEYS if origin_of(cfg.moe, key) == "weights"]
            fill(cfg.moe, "weights", **{key: value for key, value in vars(theirs.moe).items() if key not in kept})
        elif name not in WEIGHTLESS_KEYS:  # `require_honoured` refuses any other value that the user chose
            fill(cfg, "weights", **{name: getattr(theirs, name)})
        elif origin_of(cfg, name) != "checkpoint":
            _follow(cfg, theirs, name, "weights", _replaced_at(asked, name))
    if config:
        _stretch_from_their_length(cfg.rope_scaling, theirs, text_config(config)[1].get("max_position_embeddings"))
    _require_same_names(theirs, cfg)
    _log_what_gave_way(asked, cfg)
    return cfg


def _file_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns our settings for a Hugging Face config.json, with its load-balancing loss."""
    settings = settings_of(config)
    family, fields = text_config(config)
    if settings["moe"]:
        settings["moe"] = settings["moe"] | {"aux_loss_coeff": family.read_balance_coeff(fields)}
    return settings


def pretrained_balancing(source: str) -> dict[str, float]:
    """Returns the router losses that a pretrained model's config.json states."""
    moe = _file_settings(read_config(source))["moe"] or {}
    return {key: moe[key] for key in MOE_TRAINING_KEYS if key in moe}


def _saved_settings(asked: MegatronPPModelConfig, saved: MegatronPPModelConfig) -> dict[str, Any]:
    """Returns the pretrained model's settings as `saved` has them.

    What the user added to that model is left out and so stays as asked, so that a resume notices a change of it.
    """
    known = asdict(saved) | {"family": architecture_of(saved)["model_cfg.family"] and saved.family}
    own = {"lora", "mtp", *(key for key in ("family", "value_head", *LAYER_PLUG_INS) if getattr(asked, key))}
    return {key: known[key] for key in (*ARCHITECTURE_KEYS, "family") if key not in own}


def _require_same_family(asked: MegatronPPModelConfig, theirs: str | None) -> None:
    if asked.family is not None and family_named(asked.family).name != family_named(str(theirs)).name:
        raise ConfigError(
            f"model_cfg.family={asked.family} contradicts pretrained={asked.pretrained}, a {theirs} model",
            advice="unset family",
        )


def _require_same_names(theirs: MegatronPPModelConfig, cfg: MegatronPPModelConfig) -> None:
    """Raises ConfigError if a setting turns the model into another family that names its weights differently.

    A Llama with a sliding window is a Mistral, which names them alike and so is allowed.
    """
    family = family_of(theirs)
    if (mismatch := family.mismatch(cfg)) and family_of(cfg).layer_names != family.layer_names:
        raise ConfigError(
            f"model_cfg.pretrained={cfg.pretrained} is a {family.name} model, which {mismatch}", advice="unset that"
        )


def _require_clear_positions(asked: MegatronPPModelConfig, theirs: MegatronPPModelConfig) -> None:
    """Raises ConfigError if it is unclear whether the recipe's weightless keys should override the pretrained model's.

    A recipe with the same sizes as that model may mean to change its RoPE settings, or may describe another release.
    """
    if any(is_set(asked, size) and getattr(asked, size) != getattr(theirs, size) for size in SIZE_KEYS):
        return
    for name in WEIGHTLESS_KEYS:
        ours = getattr(asked, name)
        found = getattr(theirs, name)
        if (
            is_set(asked, name)
            and ours not in (None, found)
            and not any(_chosen(asked, name, _replaced_at(asked, name)))
        ):
            raise ConfigError(
                f"the recipe sets model_cfg.{name}={ours}, and pretrained={asked.pretrained}, which was named later, "
                f"has {found}",
                advice=f"set {name} again, after pretrained, to the one that you want",
            )


def _stretch_from_their_length(scaling: RopeScalingConfig | None, theirs: MegatronPPModelConfig, length: Any) -> None:
    """Fills in an unset `original_length` with the sequence length that the weights had before any RoPE scaling."""
    if scaling is None or scaling.kind == "linear" or origin_of(scaling, "original_length") != "default":
        return
    if theirs.rope_scaling and theirs.rope_scaling.kind != "linear":
        length = theirs.rope_scaling.original_length
    if not isinstance(length, int) or length < 1:
        raise ConfigError(
            "the starting weights do not say which length they were trained at",
            advice="set model_cfg.rope_scaling.original_length to it",
        )
    fill(scaling, "weights", original_length=length)


def _log_what_gave_way(asked: MegatronPPModelConfig, cfg: MegatronPPModelConfig) -> None:
    names = (name for name in ARCHITECTURE_KEYS if is_set(asked, name) and getattr(asked, name) is not None)
    if replaced := [name for name in names if getattr(asked, name) != getattr(cfg, name) and not is_set(cfg, name)]:
        logger.info("%s sets the architecture, in place of the recipe's %s", cfg.pretrained, ", ".join(replaced))


def require_honoured(asked: MegatronPPModelConfig, cfg: MegatronPPModelConfig) -> None:
    """Raises ConfigError if `pretrained` or `lora.adapter` contradicts a part of the architecture that the user
    chose."""
    adapter = asked.lora.adapter if asked.lora else None
    for name in ARCHITECTURE_KEYS:
        if name == "lora" or not asked.pretrained:
            source = f"model_cfg.lora.adapter={adapter}"
            since = time_of(asked.lora, "adapter") if adapter else 0
        else:
            source = f"model_cfg.pretrained={asked.pretrained}"
            since = _replaced_at(asked, name)
        chosen = dict(_chosen(asked, name, since))
        if name == "moe" and origin_of(asked, name) == "user" and _only_turns_balancing_off(chosen):
            continue
        for inner, value in chosen.items():
            theirs = getattr(getattr(cfg, name), inner) if inner else getattr(cfg, name)
            if isinstance(value, Section):
                if theirs is None:
                    raise ConfigError(f"model_cfg.{name} has no effect, since {source} has none", advice="drop it")
            elif value != theirs and _is_another_model(cfg, name, inner, value):
                key = f"model_cfg.{name}.{inner}" if inner else f"model_cfg.{name}"
                raise ConfigError(
                    f"{key}={value} contradicts {source}, which sets it to {theirs}", advice="drop one of the two"
                )


def _only_turns_balancing_off(chosen: dict[str | None, Any]) -> bool:
    """Returns whether the chosen MoE keys only turn load balancing off, which a dense base model honours too.

    A recipe that serves several base models may do that.
    """
    inner = {name: value for name, value in chosen.items() if name}
    return bool(inner) and inner.keys() <= set(MOE_TRAINING_KEYS) and not any(inner.values())


def _is_another_model(cfg: MegatronPPModelConfig, name: str, inner: str | None, value: Any) -> bool:
    """Returns whether `value` changes the model, and is not just another spelling, as of a pattern of layer types."""
    if name == "lora" and isinstance(value, list):
        return sorted(value) != sorted(getattr(cfg.lora, str(inner)) or ())
    changed = replace(getattr(cfg, name), **{inner: value}) if inner else value
    return replace(cfg, **{name: changed}).architecture() != cfg.architecture()


def without_replaced_positions(asked: MegatronPPModelConfig) -> MegatronPPModelConfig:
    """Returns a copy in which the rotary settings, window and epsilon that give way to `pretrained` are unset."""
    cfg = copy.copy(asked)
    for name in WEIGHTLESS_KEYS if asked.pretrained else ():
        if not any(_chosen(asked, name, _replaced_at(asked, name))):
            setattr(cfg, name, getattr(MegatronPPModelConfig, name))
            note(cfg, name, "default")
    return cfg
