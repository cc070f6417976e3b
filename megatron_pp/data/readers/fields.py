"""Looks a record's fields up in any letter case."""

import re
from collections.abc import Iterator
from typing import Any

from megatron_pp.data.formats.text_file import is_unicode
from megatron_pp.errors import DataError

Record = tuple[str, dict[str, Any]]
"""The words that say where it is, and its fields."""
_YES_AND_NO = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}


def folded(name: str) -> str:
    return name.strip().lower()


def words_of(name: str) -> str:
    """Returns the words of a name in lower case, with underscores between them."""
    return "_".join(re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)).lower()


def strings_in(value: Any) -> Iterator[str]:
    """Yields the texts in a field, at any depth, but for those that name a type."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict):
        for key, item in value.items():
            yield from () if key == "type" else strings_in(item)
    elif isinstance(value, list):
        for item in value:
            yield from strings_in(item)


class Fields:
    """A field that holds null counts as absent."""

    def __init__(self, values: dict[str, Any], where: str) -> None:
        self.values, self.where = values, where
        self._spellings: dict[str, list[str]] = {}
        for key, value in values.items():
            if value is not None:
                self._spellings.setdefault(folded(str(key)), []).append(key)

    def find(self, *names: str, fix: str = "keep one of them") -> str | None:
        """The one key that is any of `names`."""
        keys = []
        for name in names:
            spellings = self._spellings.get(folded(name), [])
            keys += [name] if name in spellings else spellings
        if len(keys) > 1:
            raise self.error(f"{keys[0]!r} and {keys[1]!r} could both be meant; {fix}")
        return keys[0] if keys else None

    def get(self, *names: str) -> Any:
        key = self.find(*names)
        return None if key is None else self.values[key]

    def text(self, key: str) -> str:
        value = self.values[key]
        if not isinstance(value, str):
            shown = "null" if value is None else f"{value!r:.40}"
            raise self.error(f"{key!r} is {shown}, not a string; fix or remove the record")
        if not is_unicode(value):
            raise self.error(f"{key!r} has half of a surrogate pair, which is no character; fix the record")
        return value

    def flag(self, key: str) -> bool | None:
        """None for a value that is neither yes nor no. A CSV file has these as text."""
        return _YES_AND_NO.get(folded(str(self.values[key])))

    def error(self, message: str) -> DataError:
        return DataError(f"{self.where}: {message}")
