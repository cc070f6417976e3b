"""Keeps a run's settings the same through a resume, where the user did not choose them.

An unset key gets its value from the starting weights or from the release's defaults. By the time of a resume, those
weights may be gone, and a new release may have other defaults. So such a key takes the value that the checkpoint
recorded. `Identity.user_keys` tells those keys from the ones that the user had set.

In this module, `stored` is the config that a checkpoint holds, as plain dicts.
"""

import copy
from dataclasses import MISSING
from typing import Any

from megatron_pp.config.lora import LORA_STRUCTURE_KEYS
from megatron_pp.config.model import LAYER_PLUG_INS, PRETRAINED_KEY, WEIGHTLESS_KEYS, MegatronPPModelConfig
from megatron_pp.config.moe import MOE_TRAINING_KEYS, MoEConfig
from megatron_pp.config.schema.identity import Setting, settings_in, stored_value
from megatron_pp.config.schema.keys import checked, convert_field
from megatron_pp.config.schema.origins import Origin, fill, note, origin_of
from megatron_pp.errors import MegatronPPError
from megatron_pp.experiment.experiment import Experiment
from megatron_pp.experiment.model import resolve_model
from megatron_pp.migrations.identity import was_set_by_user
from megatron_pp.train.state.identity import (
    ARCHITECTURE,
    BRANCH_KEY,
    INIT_KEY,
    MODEL_FILE_KEYS,
    WEIGHTS_KEYS,
    Identity,
    counted_settings,
    input_names,
)

_SAVE_DTYPE = "model_cfg.lora.save_dtype"
_BALANCE_KEYS = tuple(f"model_cfg.moe.{name}" for name in MOE_TRAINING_KEYS)
_WEIGHTLESS = tuple(f"model_cfg.{name}" for name in WEIGHTLESS_KEYS)
_NEVER_FROM_FILES = (
    *(f"model_cfg.{name}" for name in ("mtp", "value_head", "family", *LAYER_PLUG_INS)),
    *_BALANCE_KEYS,
)


def keep_recorded(exp: Experiment, stored: dict[str, Any], identity: Identity) -> None:
    """Gives each key that is unset now, and was unset before, the value that it has in the run's `stored` config."""
    cfg = exp.model_cfg
    if identity.user_keys is None and cfg.pretrained and cfg.moe is None and stored["model_cfg"].get("moe"):
        fill(cfg, "default", moe=MoEConfig())  # so that the loop below visits its keys
    for setting in settings_in(exp):
        recorded = stored_value(stored, setting.key)
        if recorded is MISSING or setting.is_set or not (setting.counts or setting.key == _SAVE_DTYPE):
            continue
        if not _was_set(setting, recorded, identity):
            _set_to_recorded(setting, recorded)
        elif identity.user_keys is None and setting.key in _BALANCE_KEYS:
            # In the releases that recorded no user keys, load balancing did not follow the base model.
            _set_to_recorded(setting, setting.default)


def follow_weights_again(exp: Experiment, stored: dict[str, Any], identity: Identity) -> None:
    """Gives each key that the user no longer sets the value of the run's starting weights, if the run had any.

    It must be called after `keep_recorded`, and before the model's config is resolved, since resolving turns off the
    losses of frozen routers.
    """
    if identity.inputs.keys().isdisjoint((PRETRAINED_KEY, INIT_KEY, BRANCH_KEY)):
        return
    for setting in settings_in(exp):
        if setting.is_set or setting.key not in (identity.user_keys or ()):
            continue
        if setting.key in _BALANCE_KEYS:
            _set_to_recorded(setting, identity.parents_balancing.get(setting.name, setting.default), "weights")
        elif _is_fixed_by_weights(setting.key) and (recorded := stored_value(stored, setting.key)) is not MISSING:
            _set_to_recorded(setting, recorded)


def _is_fixed_by_weights(key: str) -> bool:
    """Returns whether a key can have had no other value than that of the starting weights."""
    return key.startswith(ARCHITECTURE) and not key.startswith((*_NEVER_FROM_FILES, *_WEIGHTLESS, "model_cfg.lora"))


def _was_set(setting: Setting, recorded: Any, identity: Identity) -> bool:
    """Returns whether the `recorded` value of a setting was the user's choice."""
    if identity.user_keys is not None:
        return setting.key in identity.user_keys
    return was_set_by_user(setting.key, recorded, setting.default)


def _set_to_recorded(setting: Setting, recorded: Any, origin: Origin = "checkpoint") -> None:
    """Sets a key to a `recorded` value, and notes where that value came from."""
    if isinstance(recorded, dict) and setting.value is not None:
        return  # this is a section, and its keys are visited one by one
    value = convert_field(type(setting.holder), setting.name, recorded, setting.key)
    fill(setting.holder, origin, **{setting.name: value})
    note(setting.holder, setting.name, origin)


def keep_what_files_replaced(exp: Experiment, stored: dict[str, Any], identity: Identity) -> bool:
    """Keeps the architecture of an old run whose files overrode its recipe.

    Earlier releases let `pretrained` and `lora.adapter` replace a recipe's architecture, RoPE scaling included. A run
    that began that way keeps the architecture that it has. The result says whether the recipe asks for another
    `rope_scaling` than that.
    """
    named_by_both = input_names(exp.as_stored()).keys() & input_names(stored)
    scaling = copy.copy(exp.model_cfg.rope_scaling)
    has_base, has_adapter = (key in named_by_both for key in MODEL_FILE_KEYS)
    for setting in settings_in(exp) if identity.began_unrecorded else ():
        key = setting.key
        recorded = stored_value(stored, key)
        if key.startswith("model_cfg.lora"):
            is_replaced = has_adapter and key.removeprefix("model_cfg.lora.") in LORA_STRUCTURE_KEYS
        else:
            is_replaced = has_base and key.startswith(ARCHITECTURE) and not key.startswith(_NEVER_FROM_FILES)
        if is_replaced and recorded is not MISSING and origin_of(setting.holder, setting.name) == "user":
            _set_to_recorded(setting, recorded)
    return scaling not in (None, exp.model_cfg.rope_scaling)


def _summary_of_stored(value: Any) -> Any:
    """Returns a stored value in the form that `summary` in config/schema/identity.py gives to a live config's value."""
    if isinstance(value, list):
        return [_summary_of_stored(item) for item in value]
    return value.get("tag", True) if isinstance(value, dict) else value


def user_keys(requested: Experiment, stored: dict[str, Any] | None, earlier: Identity | None) -> list[str]:
    """Returns the keys whose values are the user's choice.

    Repeating a recorded value does not make it the user's choice, since a run's own config.yaml repeats all of them.
    """

    def repeats(setting: Setting) -> bool:
        recorded = stored_value(stored or {}, setting.key)
        return bool(
            earlier and _summary_of_stored(recorded) == setting.value and not _was_set(setting, recorded, earlier)
        )

    return [setting.key for setting in settings_in(requested) if setting.is_set and not repeats(setting)]


def changes_at_a_resume(requested: Experiment, stored: dict[str, Any], identity: Identity) -> list[str]:
    """Returns the keys of the identity that would change if `requested` resumed a run. It reads no file."""
    exp = checked(Experiment, requested)
    keep_recorded(exp, stored, identity)
    follow_weights_again(exp, stored, identity)
    keep_what_files_replaced(exp, stored, identity)
    settings = counted_settings(exp)
    stored_names = input_names(stored)
    outside_the_model = [setting for setting in settings if not setting.key.startswith(ARCHITECTURE)]
    if changes := _differing(outside_the_model, stored):
        # There is a change already, so the slow work of resolving the model is skipped, and the list may be partial.
        follows_weights = not stored_names.keys().isdisjoint(WEIGHTS_KEYS)
        known = [
            setting
            for setting in settings
            if setting.is_set or (setting.key == "model_cfg.moe" and not follows_weights)
        ]
        return list(dict.fromkeys(changes + _differing(known, stored)))
    names = input_names(requested.as_stored())
    if any(names.get(key) != stored_names.get(key) for key in MODEL_FILE_KEYS):
        return []  # those files decide the model, and the caller compares them
    try:
        saved = checked(MegatronPPModelConfig, stored["model_cfg"], "model_cfg")
        exp.model_cfg = resolve_model(exp.model_cfg, saved)
    except MegatronPPError:
        return ["model_cfg"]
    exp.model_cfg.vocab_size = exp.model_cfg.vocab_size or saved.vocab_size
    return _differing(counted_settings(exp), stored)


def _differing(settings: list[Setting], stored: dict[str, Any]) -> list[str]:
    return [setting.key for setting in settings if not has_stored_value(setting, stored)]


def has_stored_value(setting: Setting, stored: dict[str, Any]) -> bool:
    """Returns whether a run's `stored` config has this setting's value.

    A key that is newer than the run is taken to have had its default. A budget in tokens is stored without
    `train_iters`.
    """
    recorded = stored_value(stored, setting.key)
    if recorded is MISSING:
        return not setting.is_set or setting.value == setting.default or setting.key == "trainer_cfg.train_iters"
    return setting.value in (recorded, _summary_of_stored(recorded))
