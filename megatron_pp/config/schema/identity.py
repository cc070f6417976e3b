"""Defines an experiment's identity: the settings that can change its loss curve.

Every field of every section counts, those of plug-ins too, unless it is declared with `same_curve`. Only values that
the user set are recorded, so a key that a release adds, deletes or gives another default changes no run's identity.
"""

import dataclasses
from collections.abc import Iterator, Mapping
from dataclasses import MISSING
from typing import Any, NamedTuple

from megatron_pp.config.schema.fields import field_types
from megatron_pp.config.schema.keys import is_section
from megatron_pp.config.schema.origins import Section, is_set
from megatron_pp.config.schema.plugins import PlugIn

_CHANGES_CURVE = "changes_curve"


def same_curve(default: Any = MISSING, *, default_factory: Any = MISSING, unless: str | None = None) -> Any:
    """Declares a field that cannot change the loss curve, beyond rounding. Every other field counts.

    `unless` names a key of the experiment that makes this one count while it is true.
    """
    metadata = {_CHANGES_CURVE: unless or False}
    return dataclasses.field(default=default, default_factory=default_factory, metadata=metadata)


class Setting(NamedTuple):
    """A setting is one field of a config, with its value and its role in the experiment's identity."""

    key: str
    value: Any
    """The field's value, in the form that `summary` returns."""
    default: Any
    counts: bool
    """Whether it can change the loss curve."""
    holder: Any
    """The section that the field is in."""
    name: str

    @property
    def is_set(self) -> bool:
        return is_set(self.holder, self.name)

    @property
    def is_recorded(self) -> bool:
        """Whether the identity records this value. A config that was resolved beforehand has values that nobody set."""
        return self.is_set or self.value != self.default


def summary(value: Any) -> Any:
    """Returns a value as JSON holds it. A section has settings of its own, so it is `True`, or its tag."""
    if is_section(value):
        return value.tag if isinstance(value, PlugIn) else True
    if isinstance(value, list | tuple):
        return [summary(item) for item in value]
    if isinstance(value, dict):  # its items get no settings of their own, so a section among them is spelled out
        return {name: summary(vars(item) if is_section(item) else item) for name, item in value.items()}
    return value


def settings_in(config: Any) -> Iterator[Setting]:
    """Yields every setting of a config, each before those under it.

    A section is read only after it has been yielded, so the caller may replace it in between.
    """
    return _settings_in(config, prefix="", counts=True, root=config)


def _settings_in(section: Any, prefix: str, counts: bool, root: Any) -> Iterator[Setting]:
    for field in dataclasses.fields(section):
        if field.name not in field_types(type(section)):
            continue
        key = prefix + field.name
        declared = field.metadata.get(_CHANGES_CURVE, True)
        if isinstance(declared, str):
            declared = _value_at(root, declared)
        default = field.default if field.default_factory is MISSING else field.default_factory()
        value = getattr(section, field.name)
        is_counted = bool(counts and declared)
        yield Setting(key, summary(value), summary(default), is_counted, section, field.name)
        if is_section(value := getattr(section, field.name)):
            yield from _settings_in(value, f"{key}.", is_counted, root)
        for index, item in enumerate(value if isinstance(value, list | tuple) else ()):
            if is_section(item):
                yield from _settings_in(item, f"{key}.{index}.", is_counted, root)


def _value_at(config: Any, key: str) -> Any:
    for name in key.split("."):
        config = getattr(config, name, None)
    return config


def stored_value(stored: Mapping[str, Any], key: str) -> Any:
    """Returns the value of a dotted key in a config that was stored as JSON, or MISSING."""
    value: Any = stored
    for name in key.split("."):
        if isinstance(value, list) and name.isdigit() and int(name) < len(value):
            value = value[int(name)]
        elif isinstance(value, dict) and name in value:
            value = value[name]
        else:
            return MISSING
    return value


def differing_keys(settings: list[Setting], chosen: Mapping[str, Any], follow_weights: tuple[str, ...]) -> list[str]:
    """Returns the keys in which `settings` differ from another experiment, whose user set the values `chosen`.

    To set a key to its default is the same as to leave it alone, except for the keys that start with one of
    `follow_weights`, which take their value from the starting weights while they are unset.
    """

    def differs(setting: Setting) -> bool:
        is_ours = isinstance(setting.holder, Section)
        if is_ours and setting.key.startswith(follow_weights) and setting.is_recorded != (setting.key in chosen):
            return True
        return setting.value != chosen.get(setting.key, setting.default)

    return [setting.key for setting in settings if differs(setting)]
