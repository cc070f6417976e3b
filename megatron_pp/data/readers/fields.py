"""Looks up a record's fields in any letter case."""

import re
from collections.abc import Iterator
from typing import Any

from megatron_pp.data.formats.text_file import is_unicode
from megatron_pp.errors import DataError

Record = tuple[str, dict[str, Any]]
"""A record's location in its file, as messages print it, and its fields."""
_YES_AND_NO = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}


def folded(name: str) -> str:
    """Returns a field's name in the form in which names are compared."""
    return name.strip().lower()


def words_of(name: str) -> str:
    """Returns the words of a name in lower case, with underscores between them."""
    return "_".join(re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)).lower()


def strings_in(value: Any) -> Iterator[str]:
    """Yields the strings in a field, at any depth, except those under the key `type`."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict):
        for key, item in value.items():
            if key != "type":
                yield from strings_in(item)
    elif isinstance(value, list):
        for item in value:
            yield from strings_in(item)


class Fields:
    """The fields of one record or message. A field that holds null counts as absent."""

    def __init__(self, values: dict[str, Any], where: str) -> None:
        self.values = values
        self.where = where
        self._spellings: dict[str, list[str]] = {}
        for key, value in values.items():
            if value is not None:
                self._spellings.setdefault(folded(str(key)), []).append(key)

    def find(self, *names: str, fix: str = "keep one of them") -> str | None:
        """Returns the key that matches one of `names`, or None. It raises DataError, advising `fix`, if several do."""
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
        """Returns the string in a field, or raises DataError if it holds anything else."""
        value = self.values[key]
        if not isinstance(value, str):
            shown = "null" if value is None else f"{value!r:.40}"
            raise self.error(f"{key!r} is {shown}, not a string; fix or remove the record")
        if not is_unicode(value):
            raise self.error(f"{key!r} has half of a surrogate pair, which is no character; fix the record")
        return value

    def flag(self, key: str) -> bool | None:
        """Returns a field as a boolean, or None if it is neither yes nor no. It may be text, as in a CSV file."""
        return _YES_AND_NO.get(folded(str(self.values[key])))

    def error(self, message: str) -> DataError:
        return DataError(f"{self.where}: {message}")
