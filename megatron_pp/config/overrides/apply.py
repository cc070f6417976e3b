"""Applies the `key=value` overrides of a command line to a config.

Each override goes through three steps. `short_keys` finds the full dotted key that it means. `_parse` reads its text by
that key's declared type. `_set` then validates the value, stores it, and notes that it came from an override. A section
that is off (None) is turned on with its defaults when a key under it is set.
"""

import contextlib
import copy
import dataclasses
import itertools
import logging
import re
import textwrap
import typing
from collections.abc import Iterable
from typing import Annotated, Any, Literal, TypeVar

from omegaconf import OmegaConf

from megatron_pp.config.auto import pin_typed
from megatron_pp.config.optim import SCHEDULE_KEYS_IN_TOKENS
from megatron_pp.config.overrides.short_keys import (
    full_key,
    keys_ending_as,
    refuse_flag_without_value,
    require_override,
    spelling,
    words_of,
)
from megatron_pp.config.overrides.url_keys import require_whole_urls, with_checked_urls
from megatron_pp.config.schema.fields import field_types
from megatron_pp.config.schema.keys import (
    checked,
    convert,
    convert_field,
    is_section,
    item_type,
    plug_in_type,
    section_type,
    split_optional,
    unknown_key,
    values_of,
    walk,
)
from megatron_pp.config.schema.limits import MAX_YAML_NODES
from megatron_pp.config.schema.origins import Section, fill, note, with_origins_of, without_constructor
from megatron_pp.config.schema.plugins import MissingPlugIn, PlugIn, plug_in_of, require_plug_ins, require_well_formed
from megatron_pp.errors import ConfigError
from megatron_pp.utils.urls import argument_without_credentials

logger = logging.getLogger(__name__)

Config = TypeVar("Config")

_SWITCHES = dict.fromkeys(("true", "yes", "on"), True) | dict.fromkeys(("false", "no", "off"), False)
_LIST_ITEM = re.compile(r"""\s*("(?:[^"\\]|\\.)*"|'(?:[^']|'')*'|[^,]*)\s*(?:,|\Z)""")
_MAX_NESTING = 20
_VALIDATION_SET = re.compile(r"(?:--)?(?:data[_-]cfg\.)?validation\.(.+)")
_IN_TOKENS_OR_STEPS = [
    ("trainer_cfg", "train_tokens", "train_iters"),
    *(("optim_cfg", in_tokens, in_steps) for in_tokens, in_steps in SCHEDULE_KEYS_IN_TOKENS.items()),
]


def apply_overrides(config: Config, overrides: Iterable[str]) -> Config:
    """Returns a copy of `config` with each `section.key=value` applied in order."""
    config = copy.deepcopy(config)
    overrides = list(overrides)
    typed_keys: set[str] = set()
    for number, override in enumerate(overrides):
        refuse_flag_without_value(config, override)
        require_override(override)
        text = override.partition("=")[2]
        if name := validation_set_in(config, override):
            _set_validation_set(config.data_cfg, name, text)  # type: ignore[attr-defined]
            continue
        named_later = {word for later in overrides[number + 1 :] for word in words_of(later)}
        key = full_key(config, override, named_later)
        typed_keys.add(key)
        _set(config, key, text)
    _let_typed_lengths_win(config, typed_keys)
    _let_typed_layouts_win(config, typed_keys)
    for entry in walk(config):
        if is_section(entry.value) and values_of(entry.value).keys() != field_types(type(entry.value)).keys():
            checked(type(entry.value), entry.value, entry.name)  # names the field that no override has set
    return config


def validation_set_in(root: Any, override: str) -> str | None:
    """Returns the NAME of an override `validation.NAME=PATHS`, or None if it is another key, such as a plug-in's."""
    typed = override.partition("=")[0].strip()
    found = _VALIDATION_SET.fullmatch(typed)
    return found[1] if found and not keys_ending_as([key.name for key in walk(root)], typed) else None


def _set_validation_set(data_cfg: Any, name: str, text: str) -> None:
    """Sets the paths of one named validation set. The text `None` removes the set."""
    key = f"data_cfg.validation.{name}"
    paths = _parse(key, text, list[str] | None, is_paths=True)
    require_whole_urls(paths, text.replace("\n", " "), key)
    paths = with_checked_urls(paths, key)
    sets = (data_cfg.validation or {}) | {name: paths}
    data_cfg.validation = {name: paths for name, paths in sets.items() if paths is not None} or None


def _let_typed_lengths_win(config: Any, typed: set[str]) -> None:
    """Lets a length that is typed in tokens replace the recipe's in steps, and the other way round."""
    for name, *keys in _IN_TOKENS_OR_STEPS:
        section = getattr(config, name, None)
        given = [key for key in keys if f"{name}.{key}" in typed]
        if not given or any(getattr(section, key) is None for key in keys):
            continue
        if len(given) == 2 and all(getattr(section, key) for key in keys):
            raise ConfigError(f"{name}.{keys[0]} and {keys[1]} both set one length", advice="drop one of the two")
        for key in keys:
            if key not in given and getattr(section, key) != (default := getattr(type(section), key)):
                logger.info("%s.%s takes the place of the recipe's %s=%s", name, given[0], key, getattr(section, key))
                fill(section, "default", **{key: default})


def _let_typed_layouts_win(config: Any, typed: set[str]) -> None:
    """Pins the typed settings under `parallel.auto`, so that the planner keeps them."""
    parallel = getattr(getattr(config, "model_cfg", None), "parallel", None)
    if getattr(parallel, "auto", False):
        pin_typed(config, typed)


def _set(config: Any, key: str, text: str) -> None:
    """Sets the dotted `key` to the value that `text` spells, and turns on any section above it that is off."""
    *parents, leaf = key.split(".")
    section = config
    annotation: Any = type(config)
    for depth, name in enumerate(parents, 1):
        annotation = _type_at(section, annotation, name)
        if (inner := section_type(annotation)) and _get(section, name) is None:
            _put(section, name, _with_defaults(inner, ".".join(parents[:depth])))
            note(section, name, "override")
        section = _get(section, name)
    annotation = _type_at(section, annotation, leaf)
    current = _get(section, leaf)
    value = _parse(key, text, annotation)
    require_whole_urls(value, text.replace("\n", " "), key)
    if plug_in_type(annotation):
        value = _chosen_plug_in(value, current, annotation, key)
    elif isinstance(value, list) and plug_in_type(item_type(annotation)):
        value = _chosen_plug_ins(value, current or [], item_type(annotation), key)
    elif isinstance(value, dict) and section_type(annotation):
        value = _with_changes(current, value, annotation, key)
    elif is_section(section):
        value = convert_field(type(section), leaf, value, key)
    else:
        value = convert(value, annotation, key)
    _put(section, leaf, with_checked_urls(value, key) if isinstance(section, Section) else value)
    note(section, leaf, "override")


def _with_changes(current: Any, changes: dict[str, Any], annotation: Any, key: str) -> Any:
    """Returns the section `current`, or a new one, with `changes`. Its other keys keep their values and origins."""
    section = convert((values_of(current) if is_section(current) else {}) | changes, annotation, key)
    with_origins_of(current, section)
    for name in changes:
        note(section, name, "override")
    return section


def _type_at(holder: Any, holders_type: Any, name: str) -> Any:
    """Returns the type of `name` in `holder`, which is a section, or a list in which `name` is an index."""
    return item_type(holders_type) if isinstance(holder, list) else field_types(type(holder))[name]


def _get(holder: Any, name: str) -> Any:
    return holder[int(name)] if isinstance(holder, list) else getattr(holder, name, None)


def _put(holder: Any, name: str, value: Any) -> None:
    if isinstance(holder, list):
        holder[int(name)] = value
    else:
        object.__setattr__(holder, name, value)  # a user's section may be frozen, and this one is our copy


def _with_defaults(cls: type, key: str, values: dict[str, Any] | None = None) -> Any:
    """Returns a new section with its defaults and `values`. A required field stays unset, for a later override."""
    section: Any = without_constructor(cls)
    for field in dataclasses.fields(cls):
        if field.default_factory is not dataclasses.MISSING:
            _put(section, field.name, field.default_factory())
        elif field.default is not dataclasses.MISSING and field.init:
            _put(section, field.name, field.default)
    for name, value in (values or {}).items():
        if name not in field_types(cls):
            raise unknown_key(f"{key}.{name}", cls, f"{key}.")
        _put(section, name, convert_field(cls, name, value, f"{key}.{name}"))
    return section


def _chosen_plug_in(choice: Any, current: Any, annotation: Any, key: str) -> Any:
    """Returns the plug-in that `choice` (a tag, a mapping or None) selects. If that is `current`, it keeps its other
    values."""
    kind = plug_in_type(annotation)
    if kind is None or not isinstance(choice, str | dict):
        return convert(choice, annotation, key)
    values = {"tag": choice} if isinstance(choice, str) else choice
    is_same = isinstance(current, kind) and values.get("tag", current.tag) == current.tag
    if is_same:
        values = {"tag": current.tag} | values_of(current) | values
    cls = type(current) if is_same and not isinstance(current, MissingPlugIn) else plug_in_of(kind, values, key)
    require_well_formed(cls, key)
    chosen = _with_defaults(cls, key, {name: value for name, value in values.items() if name != "tag"})
    require_plug_ins(chosen, key)
    return chosen


def _chosen_plug_ins(choices: list[Any], current: Iterable[Any], annotation: Any, key: str) -> list[Any]:
    """Returns the plug-ins that `choices` select. One that is already among `current` keeps its other values."""
    unused = [item for item in current if isinstance(item, PlugIn)]
    chosen = []
    for index, choice in enumerate(choices):
        tag = choice.get("tag") if isinstance(choice, dict) else choice
        same = next((unused.pop(place) for place, item in enumerate(unused) if item.tag == tag), None)
        chosen.append(_chosen_plug_in(choice, same, annotation, f"{key}.{index}"))
    return chosen


def _parse(key: str, text: str, annotation: Any, is_paths: bool = False) -> Any:
    """Parses `text` by the key's type. YAML alone would turn a folder named 007 into 7, 010 into 8 and 1:30 into 90."""
    kind, optional = split_optional(annotation)
    word = text.strip().lower()
    origin = typing.get_origin(kind) or kind
    if optional and word in ("none", "null"):
        return None
    if origin is Annotated:
        return _parse(key, text, typing.get_args(kind)[0])
    if kind is str:
        return _unquoted(text)
    if origin is Literal:
        typed = _unquoted(text.strip())
        alike = [choice for choice in typing.get_args(kind) if spelling(choice) == spelling(typed)]
        return alike[0] if len(alike) == 1 else typed
    if origin in (list, tuple):
        return _parse_list(key, text, kind, is_paths or key.endswith("paths"))
    plug_in = plug_in_type(kind)
    tag = _unquoted(text.strip())
    if plug_in and (tag in plug_in.registered or not (word in _SWITCHES or word.startswith("{"))):
        return tag
    if kind is bool and _unquoted(word) in _SWITCHES:
        return _SWITCHES[_unquoted(word)]
    if kind in (int, float, bool):
        return _number(key, _unquoted(text.strip()))
    if optional and word in _SWITCHES and dataclasses.is_dataclass(kind):
        return {} if _SWITCHES[word] else None
    return _yaml(key, text)


def _unquoted(text: str) -> str:
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"" else text


def _number(key: str, text: str) -> Any:
    """Parses a number. Other text is returned as it is, for the message that refuses it."""
    with contextlib.suppress(ValueError):
        number = float(text)
        return int(text) if abs(number) < 2**64 and re.fullmatch(r"[-+]?[\d_]+", text) else number
    is_yamls_own = re.fullmatch(r"[-+]?(0x[\da-f]{1,16}|0b[01]{1,64}|\.inf|\.nan)|null|~", text.lower())
    return _yaml(key, text) if is_yamls_own else text


def _parse_list(key: str, text: str, annotation: Any, is_paths: bool) -> Any:
    """Parses a list, with or without brackets. Paths without brackets are one item, which may hold commas."""
    listed = _unquoted(text.strip())
    first = split_optional(item_type(annotation))[0]
    is_scalar = first in (bool, int, float, str) or typing.get_origin(first) in (Annotated, Literal)
    if not is_scalar and re.search(r"[{\[]", listed.removeprefix("[")):
        return _yaml(key, listed)  # its items hold commas of their own
    ends = listed[:1] + listed[-1:]
    if ends == "[]" or (ends == "()" and not is_paths):
        listed = listed[1:-1]
    elif listed.startswith("["):
        raise _unreadable(key, text)
    elif is_paths or not listed:
        return [_unquoted(text)]
    items = [match[1].strip() for match in _LIST_ITEM.finditer(listed) if match[0].strip()]
    try:
        return [
            _yaml(key, item) if item.startswith(("'", '"')) else _parse(key, item, item_type(annotation, index))
            for index, item in enumerate(items)
        ]
    except ConfigError:
        if "://" in text:  # the item's own error may quote a piece of a password that was cut at a comma
            raise _unreadable(key, text) from None
        raise


def _yaml(key: str, text: str) -> Any:
    depths = itertools.accumulate(1 if bracket in "[{" else -1 for bracket in re.findall(r"[][{}]", text))
    if any(depth > _MAX_NESTING for depth in depths):
        raise ConfigError(f"{key} nests more than {_MAX_NESTING} brackets", advice="set its keys one by one")
    try:
        parsed = OmegaConf.to_container(
            OmegaConf.create(f"value:\n{textwrap.indent(text, ' ')}", max_yaml_expanded_nodes=MAX_YAML_NODES),
            resolve=False,
        )
    except Exception as error:  # YAML and omegaconf raise unrelated families of errors
        raise _unreadable(key, text) from (None if "://" in text else error)  # which may quote credentials
    assert isinstance(parsed, dict)
    return parsed["value"]


def _unreadable(key: str, text: str) -> ConfigError:
    text = argument_without_credentials(text)
    return ConfigError(
        f"cannot read {key}={text[:200]}{'...' if text[200:] else ''}",
        advice="close every bracket and quote, and put the whole override in single quotes if it has spaces, as in "
        f"'{key}=[a, b]'",
    )
