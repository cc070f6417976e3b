"""Streams the objects of a JSON file: one a line, pretty-printed, or in an array.

The standard library's decoder parses each record, from a window of the file that grows until the record fits.
"""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from megatron_pp.data.formats import text_file
from megatron_pp.data.formats.text_file import JOINTS, Advance, TextFile, open_text, too_long
from megatron_pp.data.readers.fields import Record
from megatron_pp.errors import DataError

MAX_NESTING = 100
_READ_CHARS = 1 << 18
_LONGEST_TOKEN = len("-Infinity")
_NOT_BLANK = re.compile(rf"[^\s{JOINTS}]")
_FIX = 'write one JSON object, such as {"text": "..."}, on each line, with no comments or code fences'
_decode = json.JSONDecoder().raw_decode


def read_json_records(path: Path, advance: Advance) -> Iterator[Record]:
    with open_text(path, advance) as file:
        window = _Window(file)
        count: int | None = None  # the records so far in an array, or None outside of one
        while mark := window.next_mark():
            where = file.where(window.line)
            if mark == "{":
                if count is not None:
                    count += 1
                    where += f", record {count}"
                yield where, window.take_record(where)
                continue
            if mark == ("[" if count is None else "]"):
                count = 0 if count is None else None
            elif mark != "," or count is None:
                raise DataError(f"{where}: not a JSON object (it starts {window.preview()!r})", advice=_FIX)
            window.move_to(window.start + 1)
        if count is not None:
            raise DataError(f"{file.where(window.line)}: the file ends inside its array", advice="it may be cut short")


class _Window:
    """A sliding window over a file's text, in which `start` is the first character that is not parsed yet."""

    def __init__(self, file: TextFile) -> None:
        self._file = file
        # The text always ends in an added line break. No token may hold one, so a string that the window cuts
        # fails there, and not at its opening quote.
        self._text = "\n"
        self.start = 0
        self.line = 1

    def move_to(self, position: int) -> None:
        self.line += self._text.count("\n", self.start, position)
        self.start = position

    def preview(self) -> str:
        return self._text[self.start : self.start + 30].partition("\n")[0]

    def next_mark(self) -> str:
        """Moves to the next character that is not blank, and returns it. It is empty at the end of the file."""
        while not (found := _NOT_BLANK.search(self._text, self.start)):
            self.move_to(len(self._text) - 1)
            if not self._grow():
                return ""
        self.move_to(found.start())
        return found[0]

    def take_record(self, where: str) -> dict[str, Any]:
        """Parses the record at `start` and moves past it, reading more of the file while the record is cut off."""
        while True:
            try:
                record, end = _decode(self._text, self.start)
                break
            except json.JSONDecodeError as error:
                is_cut = error.pos >= len(self._text) - 1 - _LONGEST_TOKEN
                if is_cut:
                    self._require_within_limit(len(self._text) - 1, where)
                if not (is_cut and self._grow()):
                    raise self._not_json(error, where) from None
            except RecursionError:
                raise _too_deep(where) from None
            except ValueError:
                raise DataError(f"{where}: a number has thousands of digits", advice="put it in quotes") from None
        self._require_within_limit(end, where)
        brackets = self._text.count("{", self.start, end) + self._text.count("[", self.start, end)
        if brackets > MAX_NESTING and is_too_deep(record):
            raise _too_deep(where)
        self.move_to(end)
        return record

    def _grow(self) -> bool:
        """Drops what is parsed, and at least doubles the rest, up to the limit.

        Returns False at the end of the file.
        """
        rest = len(self._text) - 1 - self.start
        if more := self._file.read(min(max(rest, _READ_CHARS), text_file.MAX_LINE_CHARS + 1 - rest)):
            self._text = f"{self._text[self.start : -1]}{more}\n"
            self.start = 0
        return bool(more)

    def _require_within_limit(self, end: int, where: str) -> None:
        if end - self.start > text_file.MAX_LINE_CHARS:
            raise too_long(where, text_file.MAX_LINE_CHARS, "split it; if it holds the records, write one on each line")

    def _not_json(self, error: json.JSONDecodeError, where: str) -> DataError:
        if error.pos >= len(self._text) - 1:
            return DataError(f"{where}: not valid JSON (the file ends inside the record)", advice="it may be cut short")
        self.move_to(error.pos)
        reason = f"{error.msg.removesuffix(' at')}, on line {self.line}, at {self.preview() or 'its end'!r}"
        return DataError(f"{where}: not valid JSON ({reason})", advice=_FIX)


def is_too_deep(value: Any) -> bool:
    """Returns whether a list or an object is nested deeper than `MAX_NESTING` levels."""
    level = [value]
    for _ in range(MAX_NESTING):
        inner = (item for outer in level for item in (outer.values() if isinstance(outer, dict) else outer))
        if not (level := [item for item in inner if isinstance(item, dict | list)]):
            return False
    return True


def _too_deep(where: str) -> DataError:
    return DataError(f"{where}: nested deeper than {MAX_NESTING} levels", advice="flatten or remove the record")


def parsed_if_json(value: Any) -> Any:
    """Parses a string that holds a JSON list or object, as tables and APIs often store them. Other values are kept."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    try:
        parsed = json.loads(value)
    except (ValueError, RecursionError):
        return value
    return value if is_too_deep(parsed) else parsed
