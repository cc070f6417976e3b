"""Reads documents out of files of text or records, and out of the built-in corpus."""

import functools
import itertools
import os
import re
import sysconfig
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from megatron_pp.config.data import RecordKeys
from megatron_pp.data.formats import text_file
from megatron_pp.data.formats.notes import Notes
from megatron_pp.data.formats.text_file import Advance, open_text
from megatron_pp.data.readers import sources
from megatron_pp.data.readers.chat import Chat
from megatron_pp.data.readers.csv_records import read_csv_records
from megatron_pp.data.readers.fields import Record
from megatron_pp.data.readers.json_records import read_json_records
from megatron_pp.data.readers.records import columns_to_read, holds_content, read_records
from megatron_pp.data.readers.table_records import read_table_records
from megatron_pp.data.readers.token_records import Tokens
from megatron_pp.errors import DataError

_PART_CHARS = 1 << 22
_JSON_START = re.compile(r'\s*(\[\s*)?\{\s*"[^"\n]*"\s*:')
_NOT_LIBRARY_CODE = {"site-packages", "dist-packages", "test", "tests", "idle_test", "encodings", "pydoc_data"}


class Part(NamedTuple):
    """A text document, or as much of a long one as is tokenized at once."""

    text: str
    starts_document: bool = True
    ends_document: bool = True

    def size(self) -> int:
        return len(self.text)


Document = Part | Chat | Tokens


def standard_library_files() -> list[Path]:
    """Returns the files of the built-in corpus, which is the source code of Python's standard library."""
    files = []
    for folder, subfolders, names in os.walk(sysconfig.get_path("stdlib")):
        subfolders[:] = [name for name in subfolders if name not in _NOT_LIBRARY_CODE]
        files += [Path(folder, name) for name in names if name.endswith(".py") and not name.startswith("_sysconfig")]
    return sorted(files)


def read_source_code(path: Path, advance: Advance, notes: Notes) -> Iterator[Part]:
    advance(path.stat().st_size)
    if text := path.read_text(encoding="utf-8", errors="replace"):
        yield Part(text)


def read_documents(path: Path, advance: Advance, notes: Notes, keys: RecordKeys) -> Iterator[Document]:
    """Yields the documents of a file. Each JSON object or table row is a record, and any other file is one document."""
    if (records := records_in(path, advance, keys)) is None:
        yield from _read_text(path, advance, keys)
    else:
        yield from _documents_of(records, keys, notes)


def documents_by_record(path: Path, keys: RecordKeys) -> Iterator[list[Document]]:
    """Yields the documents of each record as a list, which is empty for a record that is left out.

    A plain text counts as one record, and only its first part is read.
    """
    if (records := records_in(path, lambda _: None, keys)) is None:
        yield list(itertools.islice(_read_text(path, lambda _: None, keys), 1))
    else:
        yield from (list(_documents_of([record], keys, Notes())) for record in records)


def _documents_of(records: Iterable[Record], keys: RecordKeys, notes: Notes) -> Iterator[Document]:
    documents = read_records(records, keys, notes)
    return (Part(document) if isinstance(document, str) else document for document in documents)


def records_in(path: Path, advance: Advance, keys: RecordKeys) -> Iterable[Record] | None:
    """Returns the records of a file, or None if it is plain text. Its suffix alone decides."""
    suffix = sources.format_suffix(path)
    if suffix in sources.JSON_SUFFIXES:
        return read_json_records(path, advance)
    if suffix in sources.CSV_SUFFIXES:
        return read_csv_records(path, advance, keys, "\t" if suffix == ".tsv" else ",")
    if suffix in (*sources.PARQUET_SUFFIXES, *sources.ARROW_SUFFIXES):
        choose = functools.partial(columns_to_read, keys)
        return read_table_records(path, advance, choose, suffix in sources.PARQUET_SUFFIXES)
    return None


def _read_text(path: Path, advance: Advance, keys: RecordKeys) -> Iterator[Part]:
    for part in _parts(path, advance):
        if part.starts_document and sources.format_suffix(path) != ".ipynb":  # a notebook is JSON, and one document
            _refuse_records(path, part.text, keys)
        yield part


def _refuse_records(path: Path, text: str, keys: RecordKeys) -> None:
    """Raises DataError if a plain text looks like records, which would be trained on with their syntax and prompts."""
    columns = text[:4096].partition("\n")[0].split("\t")
    if _JSON_START.match(text):
        kind, suffix = "JSON", ".jsonl"
    elif len(columns) > 1 and any(holds_content(keys, name) for name in columns):
        kind, suffix = "a table with tabs", ".tsv"
    else:
        return
    if path.suffix.lower() in text_file.COMPRESSIONS:
        suffix += path.suffix
    raise DataError(
        f"{path} starts like {kind}, but its suffix makes it one plain text",
        advice=f"end its name in {suffix} to read its records, or make it the 'text' of a JSON record to train on it "
        "as it is",
    )


def _parts(path: Path, advance: Advance) -> Iterator[Part]:
    """Yields a plain text in parts that are small enough to tokenize at once."""
    lines: list[str] = []
    size = 0
    is_first = True
    with open_text(path, advance) as file:
        for line in file.lines(text_file.MAX_LINE_CHARS):
            # Cut before a word, where tokenizers start a new token anyway.
            if size >= _PART_CHARS and (line[0].isalnum() or size >= 2 * _PART_CHARS):
                yield Part("".join(lines), is_first, ends_document=False)
                lines = []
                size = 0
                is_first = False
            lines.append(line)
            size += len(line)
    if lines:
        yield Part("".join(lines), is_first)
