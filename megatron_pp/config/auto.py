"""Tracks which settings the automatic layout planner (`parallel.auto`) may choose, and which the user has pinned.

A setting is pinned if the user chose its value, and the planner must then keep it. The planner writes its own choices
into the same fields, so it also records them in `parallel.planned`. When a saved config is read again, a value that
differs from that record is an edit by the user, and counts as pinned too.
"""

import dataclasses
import typing
from collections.abc import Iterable, Mapping
from typing import Any, Protocol, TypeVar

from megatron_pp.config.model import MegatronPPModelConfig
from megatron_pp.config.parallel import ParallelConfig, Setting
from megatron_pp.config.schema.origins import is_set, time_of
from megatron_pp.config.trainer import TrainerConfig

Settings = Mapping[Setting, Any]

_OUTSIDE_PARALLEL = {"recompute": "model_cfg", "offload": "model_cfg", "micro_batch_size": "trainer_cfg"}
KEYS: dict[Setting, str] = {
    name: f"{_OUTSIDE_PARALLEL.get(name, 'model_cfg.parallel')}.{name}" for name in typing.get_args(Setting)
}
"""This maps each setting to its dotted key."""
DEFAULTS: Settings = {
    name: getattr(section, name)
    for section in (ParallelConfig, MegatronPPModelConfig, TrainerConfig)
    for name in KEYS
    if hasattr(section, name)
}


class RunConfig(Protocol):
    """A run's config has the two sections of an `Experiment` that hold the planner's settings."""

    model_cfg: MegatronPPModelConfig
    trainer_cfg: TrainerConfig


Run = TypeVar("Run", bound=RunConfig)


def settings_of(exp: RunConfig) -> Settings:
    return {name: getattr(_section_with(name, exp), name) for name in KEYS}


def put_settings(exp: RunConfig, settings: Settings) -> None:
    for name, value in settings.items():
        setattr(_section_with(name, exp), name, value)


def with_settings(exp: Run, settings: Settings) -> Run:
    """Returns a copy of `exp` that has `settings`."""
    model = dataclasses.replace(exp.model_cfg, parallel=dataclasses.replace(exp.model_cfg.parallel))
    changed = dataclasses.replace(exp, model_cfg=model, trainer_cfg=dataclasses.replace(exp.trainer_cfg))  # type: ignore[type-var]
    put_settings(changed, settings)
    return changed


def _section_with(name: Setting, exp: RunConfig) -> object:
    return getattr(exp, _OUTSIDE_PARALLEL[name]) if name in _OUTSIDE_PARALLEL else exp.model_cfg.parallel


def pinned_settings(exp: RunConfig) -> Settings:
    """Returns the settings in `parallel.pinned`, or else those that were set, and any edited since the last plan."""
    parallel, values = exp.model_cfg.parallel, settings_of(exp)
    names = {*_unlike_defaults(values), *_set_beside_auto(exp)} if parallel.pinned is None else set(parallel.pinned)
    if parallel.planned is not None:
        differing = set(parallel.planned.split()).symmetric_difference(as_record(values).split())
        names.update(word.partition("=")[0] for word in differing)  # type: ignore[misc]
    return {name: value for name, value in values.items() if name in names}


def _set_beside_auto(exp: RunConfig) -> list[Setting]:
    """Returns the settings that the user set for `auto` to keep, even if their value is the default.

    Those that a recipe had set before `auto` was turned on are left out. So are all of a config file's, which states
    every key, `pinned` included.
    """
    parallel = exp.model_cfg.parallel
    if is_set(parallel, "pinned"):
        return []
    turned_on = time_of(parallel, "auto")
    since = turned_on if turned_on > time_of(exp, "model_cfg") else 0
    sections = {name: _section_with(name, exp) for name in KEYS}
    return [name for name, section in sections.items() if is_set(section, name) and time_of(section, name) >= since]


def fewest_ranks(exp: RunConfig) -> int:
    """Returns the smallest world size that the layout needs. Under `auto`, only the pinned settings count."""
    if exp.model_cfg.parallel.auto:
        exp = with_settings(exp, {**DEFAULTS, **pinned_settings(exp)})
    return exp.model_cfg.parallel.smallest_world_size


def pin_typed(exp: RunConfig, typed_keys: Iterable[str]) -> None:
    """Pins each setting that was typed as an override, even if its value is the default."""
    pins, typed = pinned_settings(exp), set(typed_keys)
    wanted = [name for name, key in KEYS.items() if name in pins or key in typed]
    if wanted != list(pins):
        exp.model_cfg.parallel.pinned = wanted


def keep_only_pins(exp: RunConfig) -> None:
    """Lists the pins in `parallel.pinned`, and resets whatever an earlier plan chose to its default."""
    pins, parallel = pinned_settings(exp), exp.model_cfg.parallel
    put_settings(exp, {**DEFAULTS, **pins})
    parallel.pinned, parallel.planned = list(pins), None


def adopt_plan(exp: RunConfig, settings: Settings) -> None:
    """Writes the planner's choices into `exp`, and records them in `parallel.planned`."""
    put_settings(exp, settings)
    exp.model_cfg.parallel.planned = as_record(settings)


def as_record(settings: Settings) -> str:
    """Returns the value of `parallel.planned`. It always includes pp, since an empty string is no valid value."""
    return as_words({"pp": settings["pp"], **_unlike_defaults(settings)})


def as_words(settings: Settings) -> str:
    """Returns the settings as overrides in their short form, such as `pp=2 offload=[optimizer]`."""
    return " ".join(f"{name}={_spelled(value)}" for name, value in settings.items())


def _spelled(value: object) -> str:
    return f"[{','.join(map(str, value))}]" if isinstance(value, list) else str(value)


def _unlike_defaults(settings: Settings) -> Settings:
    return {name: value for name, value in settings.items() if value != DEFAULTS[name]}
