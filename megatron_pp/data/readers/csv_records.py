"""Streams the rows of a CSV or TSV file, whose first row names the columns."""

import csv
import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from megatron_pp.config.data import RecordKeys
from megatron_pp.data.formats.text_file import JOINTS, Advance, TextFile, open_text, too_long
from megatron_pp.data.readers.fields import Record, folded
from megatron_pp.data.readers.records import columns_to_read, holds_content
from megatron_pp.data.readers.table_records import require_distinct_columns
from megatron_pp.errors import DataError

MAX_ROW_CHARS = 1 << 24
_OTHER_DELIMITERS = "\t;,|"  # Excel writes ; where the comma is the decimal mark
_PROSE_KEYS = ("system", "system_prompt", "input", "context")
_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,18})(\.[0-9]+)?([eE][-+]?[0-9]+)?")
_CONSTANTS = {
    **dict.fromkeys(("true", "True", "TRUE"), True),
    **dict.fromkeys(("false", "False", "FALSE"), False),
    **dict.fromkeys(("", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", "None")),
}


def read_csv_records(path: Path, advance: Advance, keys: RecordKeys, delimiter: str) -> Iterator[Record]:
    """Yields each row as a record.

    Cells get the values that the `datasets` library gives them, but prose stays as written, even `007` or `None`.
    """
    with open_text(path, advance) as file:
        rows = _rows(file, delimiter)
        if (header := next(rows, None)) is None:
            return
        names = _column_names(*header, keys)
        require_distinct_columns(path, columns_to_read(keys, names))
        is_prose = {name: holds_content(keys, name) or folded(name) in _PROSE_KEYS for name in names}
        # An empty text is passed over, as in other formats. Any other empty cell is a null.
        empty = {name: "" if folded(name) == folded(keys.text or "") else None for name in names}
        for where, row in rows:
            if len(row) < len(names) or any(row[len(names) :]):
                raise DataError(
                    f"{where}: {len(row)} cells under a header of {len(names)}",
                    advice="the file may be cut short, or a cell with a delimiter or a line break lacks its quotes",
                )
            if row[: len(names)] != names:  # files that were joined repeat the header
                cells = zip(names, row, strict=False)
                yield where, {name: (cell or empty[name]) if is_prose[name] else _typed(cell) for name, cell in cells}


def _column_names(where: str, header: list[str], keys: RecordKeys) -> list[str]:
    while not header[-1]:
        header.pop()
    if not any(holds_content(keys, name) for name in header):
        raise DataError(
            f"{where}: the first row must be the header, but names no column to read ({header!r:.120})",
            advice="delete any title, comment or other line above the header, or name the columns in "
            f"{keys.setting('text')}, or in {keys.setting('prompt')} and {keys.setting('response')}",
        )
    return header


def _rows(file: TextFile, delimiter: str) -> Iterator[tuple[str, list[str]]]:
    """Yields each row that is not blank, with the line on which it starts."""
    start = 1  # the line on which the current row starts
    size = 0  # the characters of that row so far

    def read_lines() -> Iterator[str]:
        nonlocal size
        for line in file.lines(MAX_ROW_CHARS):
            if (size := size + len(line)) > MAX_ROW_CHARS:
                raise too_long(file.where(start), MAX_ROW_CHARS, 'split the row, or close its quote (")')
            yield line.lstrip(JOINTS)

    lines = read_lines()
    header = next(filter(str.strip, lines), "")
    delimiter = next((candidate for candidate in delimiter + _OTHER_DELIMITERS if candidate in header), delimiter)
    is_spaced = header.count(f"{delimiter} ") == header.count(delimiter) > 0  # as in a file that was typed
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARS))
    reader = csv.reader(itertools.chain([header], lines), delimiter=delimiter, skipinitialspace=is_spaced, strict=True)
    try:
        for row in reader:
            if any(cell.strip(" \t") for cell in row):
                yield file.where(start), row
            start = file.line
            size = 0
    except csv.Error as error:
        raise DataError(
            f"{file.where(start)}: a quoted cell does not end properly ({error})",
            advice='the file may be cut short; else put a cell that starts with " in quotes, and double each " in it',
        ) from None


def _typed(cell: str) -> Any:
    """Returns a cell as the number, boolean or null that it spells, or else as it is."""
    word = cell.strip()
    return json.loads(word) if _NUMBER.fullmatch(word) else _CONSTANTS.get(word, cell)
