"""Streams the objects of a JSON file: one a line, pretty-printed, or in an array."""

import contextlib
import io
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import json_stream
from json_stream.base import StreamingJSONBase, TokenType
from json_stream.select_tokenizer import default_tokenizer

from megatron_pp.data import text_file
from megatron_pp.data.fields import Record
from megatron_pp.data.json_lengths import record_ends
from megatron_pp.data.text_file import Advance, TextFile, open_text, too_long
from megatron_pp.errors import DataError

MAX_NESTING = 100
_MAX_INTEGER_BITS = 14_000  # Python refuses to print much more
_READ_CHARS = 1 << 20
_JOINTS = "\ufeff\x1a"  # joining files leaves their byte-order marks and DOS end-of-file marks between records
_BLANKS = f" \t\n\f\v\x85\xa0\u2028\u2029{_JOINTS}"
_FIX = 'write one JSON object, such as {"text": "..."}, on each line'


def read_json_records(path: Path, advance: Advance) -> Iterator[Record]:
    with open_text(path, advance, is_json=True) as file:
        while piece := file.readline(_READ_CHARS):
            if piece.lstrip(_BLANKS).startswith("{"):
                piece = file.rest_of_line(piece)
            if not (line := piece.strip(_BLANKS)):
                continue
            try:
                record = json.loads(line)
            except (json.JSONDecodeError, RecursionError):
                record = None
            except ValueError:
                raise _too_many_digits(file) from None
            if not isinstance(record, dict):
                with contextlib.closing(record_ends(path, _READ_CHARS)) as ends:
                    yield from _streamed(_Feed(file, piece, ends))
                return
            if line.count("{") + line.count("[") > MAX_NESTING and is_too_deep(record):
                raise _too_deep(file.where())
            yield file.where(), record


class _Feed(io.TextIOBase):
    """Gives json-stream at most a line at a time, so that the file knows the line of each token."""

    def __init__(self, file: TextFile, first: str, ends: Iterator[int]) -> None:
        self.file, self._first = file, first
        self._ends, self._measured_offset = ends, 0
        self.record_start: str | None = None
        self.record_offset = 0
        self.fault: BaseException | None = None
        """json-stream hides what its input raises."""

    def read(self, size: int | None = -1) -> str:
        if size == 0:
            return ""
        try:
            if self.record_start and self._is_too_long():
                raise too_long(self.record_start, text_file.MAX_LINE_CHARS)
            piece, self._first = self._first or self.file.readline(_READ_CHARS), ""
        except BaseException as error:
            self.fault = error
            raise
        return piece if self.record_start or not piece else piece.lstrip(_JOINTS) or " "

    def _is_too_long(self) -> bool:
        record_chars = self.file.offset - self.record_offset
        if record_chars > 2 * _READ_CHARS and self._measured_offset < self.file.offset:
            self._measured_offset = next((end for end in self._ends if end >= self.file.offset), 0)
            if not self._measured_offset:
                return True
        return record_chars > text_file.MAX_LINE_CHARS


def _streamed(feed: _Feed) -> Iterator[Record]:
    """The rest of a file whose records are not one a line."""
    tokens, count = _within_limits(default_tokenizer(feed, buffering=_READ_CHARS, correct_cursor=False), feed), None
    try:
        for kind, token in tokens:
            mark, where = token if kind == TokenType.OPERATOR else None, feed.file.where()
            if mark == "{":
                count = None if count is None else count + 1
                feed.record_start, feed.record_offset = where + f", record {count}" * bool(count), feed.file.offset
                record = json_stream.to_standard_types(StreamingJSONBase.factory(token, tokens, persistent=False))
                yield feed.record_start, record
                feed.record_start = None
            elif mark == ("[" if count is None else "]"):
                count = 0 if count is None else None
            elif mark != "," or count is None:
                raise DataError(f"{where}: not a JSON object (it starts {token!r:.30})", advice=f"{_FIX}")
    except DataError:
        raise
    except (ValueError, OSError, StopIteration) as error:
        if feed.fault:
            raise feed.fault from feed.fault.__cause__
        where = feed.record_start or feed.file.where()
        reason = str(error).partition(" at index")[0][:120] or "Unexpected end of file"
        raise DataError(f"{where}: not valid JSON ({reason}, on line {feed.file.line})", advice=f"{_FIX}") from None
    if count is not None:
        raise DataError(f"{feed.file.where()}: the file ends inside its array", advice="it may be cut short")


def _within_limits(tokens: Iterator[tuple[int, Any]], feed: _Feed) -> Iterator[tuple[int, Any]]:
    depth = 0
    for kind, token in tokens:
        if kind == TokenType.OPERATOR and (feed.record_start or token == "{"):
            depth += (token in "{[") - (token in "}]")
            if depth > MAX_NESTING:
                feed.fault = _too_deep(str(feed.record_start))
                raise feed.fault
        elif type(token) is int and token.bit_length() > _MAX_INTEGER_BITS:
            feed.fault = _too_many_digits(feed.file)
            raise feed.fault
        yield kind, token


def is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MAX_NESTING):
        inner = (item for outer in level for item in (outer.values() if isinstance(outer, dict) else outer))
        if not (level := [item for item in inner if isinstance(item, dict | list)]):
            return False
    return True


def _too_deep(where: str) -> DataError:
    return DataError(f"{where}: nested deeper than {MAX_NESTING} levels", advice="flatten or remove the record")


def _too_many_digits(file: TextFile) -> DataError:
    return DataError(f"{file.where()}: a number has thousands of digits", advice="put it in quotes")


def parsed_if_json(value: Any) -> Any:
    """Tables and APIs often keep a list or an object as a string. Anything else comes back as it is."""
    if not isinstance(value, str) or not value.lstrip().startswith(("[", "{")):
        return value
    try:
        parsed = json.loads(value)
    except (ValueError, RecursionError):
        return value
    return value if is_too_deep(parsed) else parsed
