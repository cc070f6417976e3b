"""Streams the rows of a CSV or TSV file."""

import csv
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from megatron_pp.data.fields import Record
from megatron_pp.data.notes import Notes
from megatron_pp.data.text_file import Advance, TextFile, open_text, too_long
from megatron_pp.errors import DataError

MAX_ROW_CHARS = 1 << 24
_DELIMITERS = ",\t;|"  # Excel writes ; where the comma is the decimal mark
_LINES_FOR_HEADER = 20


class _Header(NamedTuple):
    names: list[str]
    delimiter: str
    is_spaced: bool
    """Whether a space follows each delimiter, as in a file that was typed. Then it is no part of a cell."""


def read_csv_records(
    path: Path, advance: Advance, notes: Notes, is_wanted: Callable[[str], bool], is_tsv: bool
) -> Iterator[Record]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARS))
    with open_text(path, advance) as file:
        names, delimiter, is_spaced = _header(file, notes, is_wanted, "\t" * is_tsv + _DELIMITERS)
        wanted = [name for name in names if is_wanted(name)]
        if len(set(wanted)) < len(wanted):
            raise DataError(f"{path} has two columns of one name among {wanted}", advice="rename one")
        for where, row in _rows(file, delimiter, is_spaced):
            if row == names:
                notes["a row repeats the header, as in files that were joined, and is left out"] += 1
            elif any(cell.strip(" \t\x1a") for cell in row):
                if len(row) < len(names) or any(row[len(names) :]):
                    raise DataError(
                        f"{where}: {len(row)} cells under a header of {len(names)}",
                        advice=f"the file may be cut short, or a cell that holds {delimiter!r} or a line break lacks "
                        'its quotes ("...")',
                    )
                yield where, dict(zip(names, row, strict=False))


def _header(file: TextFile, notes: Notes, is_wanted: Callable[[str], bool], delimiters: str) -> _Header:
    """The first line that names a column to read. The delimiter is the one that makes it do so."""
    above: list[str] = []
    while len(above) < _LINES_FOR_HEADER and (line := _line_of_row(file)):
        for delimiter in delimiters:
            names = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            if any(map(is_wanted, set(names))) and not line.startswith("#"):
                if above:
                    notes["a line above the header is left out"] += len(above)
                while not names[-1]:
                    names.pop()
                is_spaced = line.count(f"{delimiter} ") >= max(1, len(names) - 1)
                typed = next(csv.reader([line], delimiter=delimiter, skipinitialspace=is_spaced))
                return _Header(typed[: len(names)], delimiter, is_spaced)
        if line.strip() and not line.lower().startswith(("sep=", '"sep=')):
            above.append(line.strip())
    if above:
        raise DataError(
            f"{file.path} has no header that names a column to read (it starts {above[0][:80]!r})",
            advice="name the column 'text', or set data_cfg.text_key or --text-key to its name",
        )
    return _Header([], delimiters[0], False)


def _rows(file: TextFile, delimiter: str, is_spaced: bool) -> Iterator[tuple[str, list[str]]]:
    def further_lines(where: str, size: int) -> Iterator[str]:
        while line := _line_of_row(file, where, size):
            size += len(line)
            yield line

    while first := _line_of_row(file):
        where, start, first = file.where(), file.line, first.lstrip("\ufeff")
        lines = itertools.chain([first], further_lines(where, len(first)))
        try:
            row = next(csv.reader(lines, delimiter=delimiter, skipinitialspace=is_spaced, strict=True))
        except csv.Error as error:
            if delimiter != "\t" or file.line > start or not first.endswith("\n"):
                raise DataError(
                    f"{where}: a quoted cell does not end properly ({error})",
                    advice='the file may be cut short, or a " inside a cell is not doubled',
                ) from None
            row = first[:-1].split("\t")  # many TSV files never quote, so a cell may just start with a quotation
        yield where, row


def _line_of_row(file: TextFile, row_start: str | None = None, row_chars: int = 0) -> str:
    """The next line: of a new row, or of one that began at `row_start` and has `row_chars` so far."""
    line = file.readline(MAX_ROW_CHARS + 1 - row_chars)
    if row_chars + len(line) > MAX_ROW_CHARS:
        raise too_long(row_start or file.where(), MAX_ROW_CHARS)
    return line
