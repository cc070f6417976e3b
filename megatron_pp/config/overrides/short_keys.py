"""Finds the key that an override means, such as `optim_cfg.lr` for `lr=3e-4`.

Any ending of a key may stand for it. Where several keys end alike, those that are in use win over those under a section
that is off, over a plug-in that is unset, and over the keys of a list's items. What is left must be one key.
"""

import re
from collections.abc import Collection
from typing import Any

from megatron_pp.config.schema.keys import (
    Key,
    is_section,
    item_type,
    one_of,
    plug_in_type,
    section_type,
    unknown_key,
    walk,
)
from megatron_pp.config.schema.other_tools import find_foreign_key
from megatron_pp.errors import ConfigError
from megatron_pp.utils.urls import argument_without_credentials

_ADVICE = "write key=value with no spaces, as in trainer_cfg.train_iters=100, or see --help"
_OF_THE_REMOVED_BACKEND = ("backend=apex", "backend=torch")
"""These meant `optim_cfg.backend`, so the error names its replacement and not the values of `compile.backend`."""


def spelling(word: object) -> str:
    """Returns a word in lower case and with underscores, the form in which keys and choices are compared."""
    return str(word).strip().lower().replace("-", "_")


def words_of(override: str) -> list[str]:
    """Returns the parts of an override's key."""
    return spelling(override.partition("=")[0].strip().removeprefix("--")).split(".")


def require_override(override: str, advice: str = _ADVICE) -> None:
    """Raises ConfigError unless the argument has the form `key=value`. An `=` inside a URL does not count."""
    key, equals, _ = override.partition("=")
    if not equals and (foreign := find_foreign_key(override)):
        raise foreign.as_bare_flag()
    if not equals or "://" in key:
        raise ConfigError(f"{argument_without_credentials(override)!r} is not an override", advice=advice)


def refuse_flag_without_value(root: Any, argument: str) -> None:
    """Raises ConfigError for an argument such as the first of `--tp 2`. If it is a key of `root`, that is named."""
    if not re.fullmatch(r"[\w.-]+", argument) or find_foreign_key(argument):
        return
    keys = {key.name: key for key in walk(root)}
    if matches := keys_ending_as(keys, argument):
        advice = f"write key=value with no spaces, as in {one_of(f'{key}=VALUE' for key in matches)}"
        raise ConfigError(f"{argument!r} is not an override", advice=advice)
    if argument.startswith("--"):
        raise _unknown(argument, root, keys)


def full_key(root: Any, override: str, named_later: Collection[str] = ()) -> str:
    """Returns the dotted key that an override sets. `root` is a config or its class.

    `named_later` holds the words of the overrides that follow. A section that one of them names counts as on.
    """
    root = root() if isinstance(root, type) else root
    keys = {key.name: key for key in walk(root)}
    typed = override.partition("=")[0].strip()
    named = {*words_of(override), *named_later}
    matches = keys_ending_as(keys, typed)
    if not matches or spelling(override.removeprefix("--")) in _OF_THE_REMOVED_BACKEND:
        raise _unknown(typed, root, keys)
    reachable = [key for key in matches if not _section_that_is_off(keys, key, named)]
    if not reachable:
        raise _would_turn_on(override, matches, keys, named)
    matches = [key for key in reachable if _is_in_use(keys[key])] or reachable
    if len(matches) > 1:
        raise ConfigError(f"{typed} is short for several keys", advice=f"write {one_of(matches)}")
    return matches[0]


def keys_ending_as(keys: Collection[str], typed: str) -> list[str]:
    """Returns the keys that `typed` may stand for. A match of a whole key wins over matches of an ending."""
    if typed in keys:
        return [typed]
    ending = "." + spelling(typed.removeprefix("--"))
    return [key for key in keys if f".{key.lower()}" == ending] or [key for key in keys if key.lower().endswith(ending)]


def _is_in_use(key: Key) -> bool:
    is_unset_plug_in = plug_in_type(key.annotation) and not is_section(key.value)
    return not is_unset_plug_in and not any(word.isdigit() for word in key.name.split("."))


def _section_that_is_off(keys: dict[str, Key], key: str, named: Collection[str]) -> str | None:
    """Returns a section above `key` that is off, and whose name is not among the words `named`."""
    while key := key.rpartition(".")[0]:
        is_off = section_type(keys[key].annotation) and not is_section(keys[key].value)
        if is_off and key.rpartition(".")[2].lower() not in named:
            return key
    return None


def _would_turn_on(override: str, matches: list[str], keys: dict[str, Key], named: Collection[str]) -> ConfigError:
    """Returns the error for a short key that only matches keys in sections that are off."""
    typed = override.partition("=")[0].strip()
    leaf = words_of(override)[-1]
    sections = [str(_section_that_is_off(keys, key, named)) for key in matches]
    alike = [key for key in keys if key.endswith(f"_{leaf}") and not _section_that_is_off(keys, key, named)]
    return ConfigError(
        f"{typed} is a key of {one_of(sections, 'and of')}, which this config does not use",
        advice=f"write {one_of(matches)} to turn that on" + (f", or did you mean {one_of(alike)}?" if alike else ""),
    )


def _unknown(typed: str, root: Any, keys: dict[str, Key]) -> ConfigError:
    """Returns the error for an unknown key. A key under a plug-in gets advice about that plug-in."""
    parent, _, leaf = typed.rpartition(".")
    while parent:
        for name, annotation, _, value in map(keys.__getitem__, keys_ending_as(keys, parent)):
            if plug_in_type(annotation) and (leaf == "tag" or not is_section(value)):
                if (foreign := find_foreign_key(typed)) and foreign.has_section:  # such as torchtitan's optimizer.lr
                    return foreign.as_unknown_key()
                return ConfigError(f"cannot set {typed}", advice=f"choose the plug-in first, as in {name}=TAG")
            if plug_in_type(annotation):
                return unknown_key(typed, value, f"{name}.")
            if isinstance(value, list) and plug_in_type(item_type(annotation)):
                items = ", ".join(f"{index} is {getattr(item, 'tag', item)}" for index, item in enumerate(value))
                return ConfigError(
                    f"cannot set {typed}",
                    advice=f"name a plug-in by its place in {name} ({items or 'which is empty'}), or set the list "
                    f"first, as in {name}=[TAG,TAG]",
                )
        parent = parent.rpartition(".")[0]
    return unknown_key(typed, root)
