"""`key=value` overrides from the command line."""

import contextlib
import copy
import functools
import logging
import math
import re
import typing
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from omegaconf import OmegaConf

from megatron_pp.config.schema import convert, field_types, one_of, section_type, split_optional, unknown_key
from megatron_pp.errors import ConfigError

logger = logging.getLogger(__name__)

Config = TypeVar("Config")

_SWITCHES = dict.fromkeys(("true", "yes", "on"), True) | dict.fromkeys(("false", "no", "off"), False)
_LIST_ITEM = re.compile(r"""\s*("(?:[^"\\]|\\.)*"|'(?:[^']|'')*'|[^,]*)\s*(?:,|\Z)""")
_MAX_BRACKETS = 100


def apply_overrides(config: Config, overrides: Iterable[str]) -> Config:
    """A copy of `config` with each `section.key=value` applied in order."""
    config = copy.deepcopy(config)
    typed_words: set[str] = set()
    turned_on: dict[str, str] = {}
    for override in overrides:
        typed, equals, text = override.partition("=")
        if not equals:
            raise ConfigError(
                f"{override!r} is not an override; write key=value with no spaces, "
                "as in trainer_cfg.train_iters=100, or see --help"
            )
        typed_words.update(_spelling(typed.strip().removeprefix("--")).split("."))
        turned_on |= dict.fromkeys(_set(config, full_key(type(config), override), text), override)
    for section, override in turned_on.items():
        if section.rpartition(".")[2] not in typed_words:
            logger.warning(
                "%s is short for %s, so it turned %s on; if you meant that, write the key in full",
                override,
                full_key(type(config), override),
                section,
            )
    return config


def full_key(root: type, override: str) -> str:
    """The dotted key that an override sets. `lr`, `--LR` and `parallel.pp` are short for the one key that ends so."""
    typed = override.partition("=")[0].strip()
    keys = list(_keys(root))
    if typed in keys:
        return typed
    ending = "." + _spelling(typed.removeprefix("--"))
    matches = [key for key in keys if f".{key.lower()}" == ending] or [
        key for key in keys if key.lower().endswith(ending)
    ]
    releases = releases_of_keys()
    oldest = min((releases.get(key, math.inf) for key in matches), default=None)
    matches = [key for key in matches if releases.get(key, math.inf) == oldest]
    if len(matches) > 1:
        raise ConfigError(f"{typed} is short for several keys; write {one_of(matches)}")
    if not matches:
        raise unknown_key(typed, root)
    return matches[0]


@functools.cache
def releases_of_keys() -> dict[str, int]:
    """For each key, the number of the release that added it."""
    _comment, *groups = Path(__file__).with_name("released_keys.txt").read_text().split("\n\n")
    return {key: release for release, group in enumerate(groups) for key in group.split()}


def _keys(section: type) -> Iterator[str]:
    for name, annotation in field_types(section).items():
        yield name
        if inner := section_type(annotation):
            yield from (f"{name}.{key}" for key in _keys(inner))


def _spelling(word: object) -> str:
    return str(word).strip().lower().replace("-", "_")


def _set(config: Any, key: str, text: str) -> list[str]:
    """Returns the sections that were unset, and that a key under them has turned on."""
    *parents, leaf = key.split(".")
    section, turned_on = config, []
    for depth, name in enumerate(parents, 1):
        inner = section_type(field_types(type(section))[name])
        if inner and getattr(section, name) is None:
            setattr(section, name, inner())
            turned_on.append(".".join(parents[:depth]))
        section = getattr(section, name)
    annotation = field_types(type(section))[leaf]
    value = _parse(key, text, annotation)
    if isinstance(value, dict) and section_type(annotation) and getattr(section, leaf) is not None:
        value = vars(getattr(section, leaf)) | value
    setattr(section, leaf, convert(value, annotation, key))
    return turned_on


def _parse(key: str, text: str, annotation: Any) -> Any:
    """By the key's type. YAML alone would turn a folder named 007 into 7, 010 into 8, and 1:30 into 90."""
    kind, optional = split_optional(annotation)
    word, origin = text.strip().lower(), typing.get_origin(kind)
    if optional and word in ("none", "null"):
        return None
    if origin is Annotated:
        return _parse(key, text, typing.get_args(kind)[0])
    if kind is str:
        return _unquoted(text)
    if origin is Literal:
        typed = _unquoted(text.strip())
        return next((choice for choice in typing.get_args(kind) if _spelling(choice) == _spelling(typed)), typed)
    if origin is list:
        return _parse_list(key, text, typing.get_args(kind)[0])
    if kind is bool and _unquoted(word) in _SWITCHES:
        return _SWITCHES[_unquoted(word)]
    if kind in (int, float, bool):
        return _number(key, _unquoted(text.strip()))
    if optional and word in _SWITCHES:  # a section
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


def _parse_list(key: str, text: str, item_type: Any) -> Any:
    listed = _unquoted(text.strip())
    is_paths = key.endswith("paths")  # a path may hold commas and parentheses
    if listed[:1] + listed[-1:] == "[]" or (listed[:1] + listed[-1:] == "()" and not is_paths):
        listed = listed[1:-1]
    elif listed.startswith("["):
        raise _unreadable(key, text)
    elif is_paths or not listed:
        return [_unquoted(text)]
    items = [match[1].strip() for match in _LIST_ITEM.finditer(listed) if match[0].strip()]
    return [_yaml(key, item) if item.startswith(("'", '"')) else _parse(key, item, item_type) for item in items]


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
