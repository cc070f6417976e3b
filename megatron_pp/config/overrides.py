"""`key=value` overrides from the command line."""

import contextlib
import copy
import dataclasses
import functools
import logging
import math
import re
import typing
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from omegaconf import OmegaConf

from megatron_pp.config.auto import pin_typed
from megatron_pp.config.fields import field_types
from megatron_pp.config.optim import SCHEDULE_KEYS_IN_TOKENS
from megatron_pp.config.plugins import MissingPlugIn, PlugIn, plug_in_of, require_plug_ins, require_well_formed
from megatron_pp.config.schema import (
    checked,
    convert,
    convert_field,
    is_section,
    item_type,
    one_of,
    plug_in_type,
    section_type,
    split_optional,
    unknown_key,
    values_of,
    walk,
)
from megatron_pp.errors import ConfigError

logger = logging.getLogger(__name__)

Config = TypeVar("Config")

_SWITCHES = dict.fromkeys(("true", "yes", "on"), True) | dict.fromkeys(("false", "no", "off"), False)
_LIST_ITEM = re.compile(r"""\s*("(?:[^"\\]|\\.)*"|'(?:[^']|'')*'|[^,]*)\s*(?:,|\Z)""")
_MAX_BRACKETS = 100
_FIRST_LATE_KEY = "model_cfg.layer_types"
_VALIDATION_SET = re.compile(r"(?:--)?(?:data[_-]cfg\.)?validation\.(.+)")
_IN_TOKENS_OR_STEPS = [
    ("trainer_cfg", "train_tokens", "train_iters"),
    *(("optim_cfg", *pair) for pair in SCHEDULE_KEYS_IN_TOKENS.items()),
]


def apply_overrides(config: Config, overrides: Iterable[str]) -> Config:
    """A copy of `config` with each `section.key=value` applied in order."""
    config = copy.deepcopy(config)
    typed_words: set[str] = set()
    typed_keys: set[str] = set()
    turned_on: dict[str, tuple[str, str]] = {}
    for override in overrides:
        typed, equals, text = override.partition("=")
        if not equals:
            raise ConfigError(
                f"{override!r} is not an override; write key=value with no spaces, "
                "as in trainer_cfg.train_iters=100, or see --help"
            )
        typed_words.update(_spelling(typed.strip().removeprefix("--")).split("."))
        if name := validation_set_in(config, override):
            _set_validation_set(config.data_cfg, name, text)  # type: ignore[attr-defined]
            continue
        typed_keys.add(key := full_key(config, override))
        turned_on |= dict.fromkeys(_set(config, key, text), (override, key))
    _let_typed_lengths_win(config, typed_keys)
    _let_typed_layouts_win(config, typed_keys)
    for entry in walk(config):
        if is_section(entry.value) and values_of(entry.value).keys() != field_types(type(entry.value)).keys():
            checked(type(entry.value), entry.value, entry.name)  # names the field that no override has set
    for section, (override, key) in turned_on.items():
        if section.rpartition(".")[2] not in typed_words:
            later = [other for other in _keys_ending_as(type(config), override.partition("=")[0]) if other != key]
            logger.warning(
                "%s is short for %s, so it turned %s on; if you meant that%s, write the key in full",
                *(override, key, section, f", or {one_of(later)}" if later else ""),
            )
    return config


def validation_set_in(root: Any, override: str) -> str | None:
    """The NAME of `validation.NAME=PATHS`, unless that is short for a plug-in's key."""
    typed = override.partition("=")[0].strip()
    found = _VALIDATION_SET.fullmatch(typed)
    return found[1] if found and not _keys_ending_as(root, typed) else None


def _set_validation_set(data_cfg: Any, name: str, text: str) -> None:
    """None removes it."""
    paths = _parse(f"data_cfg.validation.{name}", text, list[str] | None, is_paths=True)
    sets = (data_cfg.validation or {}) | {name: paths}
    data_cfg.validation = {name: paths for name, paths in sets.items() if paths is not None} or None


def _let_typed_lengths_win(config: Any, typed: set[str]) -> None:
    """A length that is typed in tokens replaces the recipe's in steps, and the other way round."""
    for name, *keys in _IN_TOKENS_OR_STEPS:
        section, given = getattr(config, name, None), [key for key in keys if f"{name}.{key}" in typed]
        if not given or any(getattr(section, key) is None for key in keys):
            continue
        if len(given) == 2 and all(getattr(section, key) for key in keys):
            raise ConfigError(f"{name}.{keys[0]} and {keys[1]} both set one length; drop one of the two")
        for key in keys:
            if key not in given and getattr(section, key) != (default := getattr(type(section), key)):
                logger.warning(
                    "%s.%s takes the place of the recipe's %s=%s", name, given[0], key, getattr(section, key)
                )
                setattr(section, key, default)


def _let_typed_layouts_win(config: Any, typed: set[str]) -> None:
    parallel = getattr(getattr(config, "model_cfg", None), "parallel", None)
    if getattr(parallel, "auto", False):
        pin_typed(config, typed)


def full_key(root: Any, override: str) -> str:
    """The dotted key that an override sets. `lr`, `--LR` and `parallel.pp` are short for the one key that ends so.

    `root` is a config or its class. A plug-in's field gets a short form unless one of our early keys has it.
    """
    typed = override.partition("=")[0].strip()
    matches = matching_keys(root if isinstance(root, type) else type(root), override)
    if all(map(is_late_key, matches)) and typed not in matches:
        matches = [key for key in _keys_ending_as(root, typed) if key not in releases_of_keys()] or matches
    if len(matches) > 1:
        raise ConfigError(f"{typed} is short for several keys; write {one_of(matches)}")
    if not matches:
        raise _unknown(typed, root)
    return matches[0]


def matching_keys(root: Any, override: str) -> list[str]:
    """The keys that an override may mean. A key of an earlier release wins over later ones."""
    matches = _keys_ending_as(root, override.partition("=")[0].strip())
    releases = releases_of_keys()
    oldest = min((releases.get(key, math.inf) for key in matches), default=None)
    return [key for key in matches if releases.get(key, math.inf) == oldest]


def _keys_ending_as(root: Any, typed: str) -> list[str]:
    keys = [key.name for key in walk(root)]
    if typed in keys:
        return [typed]
    ending = "." + _spelling(typed.removeprefix("--"))
    return [key for key in keys if f".{key.lower()}" == ending] or [key for key in keys if key.lower().endswith(ending)]


def _unknown(typed: str, root: Any) -> ConfigError:
    """A key under a plug-in gets advice about that plug-in."""
    parent, _, leaf = typed.rpartition(".")
    keys = {key.name: key for key in walk(root)}
    while parent:
        if len(matches := matching_keys(root, parent)) == 1:
            name, annotation, _, value = keys[matches[0]]
            if plug_in_type(annotation) and (leaf == "tag" or not is_section(value)):
                return ConfigError(f"cannot set {typed}; choose the plug-in first, as in {name}=TAG")
            if plug_in_type(annotation):
                return unknown_key(typed, value, f"{name}.")
            if isinstance(value, list) and plug_in_type(item_type(annotation)):
                items = ", ".join(f"{index} is {getattr(item, 'tag', item)}" for index, item in enumerate(value))
                return ConfigError(
                    f"cannot set {typed}; name a plug-in by its place in {name} ({items or 'which is empty'}), "
                    f"or set the list first, as in {name}=[TAG,TAG]"
                )
        parent = parent.rpartition(".")[0]
    return unknown_key(typed, root)


@functools.cache
def releases_of_keys() -> dict[str, int]:
    """For each key, the number of the release that added it."""
    _comment, *groups = Path(__file__).with_name("released_keys.txt").read_text().split("\n\n")
    return {key: release for release, group in enumerate(groups) for key in group.split()}


def is_late_key(key: str) -> bool:
    """Whether it must take no short form from a plug-in, and change no run's folder while it has its default."""
    releases = releases_of_keys()
    return releases.get(key, 0) >= releases[_FIRST_LATE_KEY]


def _spelling(word: object) -> str:
    return str(word).strip().lower().replace("-", "_")


def _set(config: Any, key: str, text: str) -> list[str]:
    """Returns the sections that were unset, and that a key under them has turned on."""
    *parents, leaf = key.split(".")
    section, turned_on = config, []
    annotation: Any = type(config)
    for depth, name in enumerate(parents, 1):
        annotation = _type_at(section, annotation, name)
        if (inner := section_type(annotation)) and _get(section, name) is None:
            _put(section, name, _with_defaults(inner, ".".join(parents[:depth])))
            turned_on.append(".".join(parents[:depth]))
        section = _get(section, name)
    annotation, current = _type_at(section, annotation, leaf), _get(section, leaf)
    value = _parse(key, text, annotation)
    if plug_in_type(annotation):
        value = _chosen_plug_in(value, current, annotation, key)
    elif isinstance(value, list) and plug_in_type(item_type(annotation)):
        value = _chosen_plug_ins(value, current or [], item_type(annotation), key)
    else:
        if isinstance(value, dict) and section_type(annotation) and is_section(current):
            value = values_of(current) | value
        value = (
            convert_field(type(section), leaf, value, key) if is_section(section) else convert(value, annotation, key)
        )
    _put(section, leaf, value)
    return turned_on


def _type_at(holder: Any, holders_type: Any, name: str) -> Any:
    """`holder` is a section, or a list in which `name` is an index."""
    return item_type(holders_type) if isinstance(holder, list) else field_types(type(holder))[name]


def _get(holder: Any, name: str) -> Any:
    return holder[int(name)] if isinstance(holder, list) else getattr(holder, name, None)


def _put(holder: Any, name: str, value: Any) -> None:
    if isinstance(holder, list):
        holder[int(name)] = value
    else:
        object.__setattr__(holder, name, value)  # a user's section may be frozen, and this one is our copy


def _with_defaults(cls: type, key: str, values: dict[str, Any] | None = None) -> Any:
    """A new section. A field with no default is left unset, since a later override may set it."""
    section: Any = object.__new__(cls)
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
    """`choice` is a tag, a mapping or None. If it names the plug-in that is there, that keeps its other values."""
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
    unused, chosen = [item for item in current if isinstance(item, PlugIn)], []
    for index, choice in enumerate(choices):
        tag = choice.get("tag") if isinstance(choice, dict) else choice
        same = next((unused.pop(place) for place, item in enumerate(unused) if item.tag == tag), None)
        chosen.append(_chosen_plug_in(choice, same, annotation, f"{key}.{index}"))
    return chosen


def _parse(key: str, text: str, annotation: Any, is_paths: bool = False) -> Any:
    """By the key's type. YAML alone would turn a folder named 007 into 7, 010 into 8, and 1:30 into 90."""
    kind, optional = split_optional(annotation)
    word, origin = text.strip().lower(), typing.get_origin(kind) or kind
    if optional and word in ("none", "null"):
        return None
    if origin is Annotated:
        return _parse(key, text, typing.get_args(kind)[0])
    if kind is str:
        return _unquoted(text)
    if origin is Literal:
        typed = _unquoted(text.strip())
        alike = [choice for choice in typing.get_args(kind) if _spelling(choice) == _spelling(typed)]
        return alike[0] if len(alike) == 1 else typed
    if origin in (list, tuple):
        return _parse_list(key, text, kind, is_paths or key.endswith("paths"))
    plug_in, tag = plug_in_type(kind), _unquoted(text.strip())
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
    """What is no number comes back as text, for the message that refuses it."""
    with contextlib.suppress(ValueError):
        number = float(text)
        return int(text) if abs(number) < 2**64 and re.fullmatch(r"[-+]?[\d_]+", text) else number
    is_yamls_own = re.fullmatch(r"[-+]?(0x[\da-f]{1,16}|0b[01]{1,64}|\.inf|\.nan)|null|~", text.lower())
    return _yaml(key, text) if is_yamls_own else text


def _parse_list(key: str, text: str, annotation: Any, is_paths: bool) -> Any:
    """A path may hold commas and parentheses."""
    listed, first = _unquoted(text.strip()), split_optional(item_type(annotation))[0]
    is_scalar = first in (bool, int, float, str) or typing.get_origin(first) in (Annotated, Literal)
    if not is_scalar and re.search(r"[{\[]", listed.removeprefix("[")):
        return _yaml(key, listed)  # its items hold commas of their own
    if listed[:1] + listed[-1:] == "[]" or (listed[:1] + listed[-1:] == "()" and not is_paths):
        listed = listed[1:-1]
    elif listed.startswith("["):
        raise _unreadable(key, text)
    elif is_paths or not listed:
        return [_unquoted(text)]
    items = [match[1].strip() for match in _LIST_ITEM.finditer(listed) if match[0].strip()]
    return [
        _yaml(key, item) if item.startswith(("'", '"')) else _parse(key, item, item_type(annotation, index))
        for index, item in enumerate(items)
    ]


def _yaml(key: str, text: str) -> Any:
    if text.count("[") + text.count("{") > _MAX_BRACKETS:
        raise ConfigError(f"{key} has more than {_MAX_BRACKETS} brackets; set its keys one by one")
    try:
        parsed = OmegaConf.to_container(OmegaConf.from_dotlist([f"value={text}"]), resolve=False)
    except Exception as error:  # YAML and omegaconf raise unrelated families of errors
        raise _unreadable(key, text) from error
    assert isinstance(parsed, dict)
    return parsed["value"]


def _unreadable(key: str, text: str) -> ConfigError:
    return ConfigError(
        f"cannot read {key}={text}; close every bracket and quote, and put the whole override "
        f"in single quotes if it has spaces, as in '{key}=[a, b]'"
    )
