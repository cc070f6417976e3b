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
from megatron_pp.data import sources
from megatron_pp.data.chat import Chat
from megatron_pp.data.csv_records import read_csv_records
from megatron_pp.data.fields import Record
from megatron_pp.data.json_records import read_json_records
from megatron_pp.data.notes import Notes
from megatron_pp.data.records import holds_content, may_read, read_records
from megatron_pp.data.table_records import ARROW_MAGIC, PARQUET_MAGIC, read_table_records
from megatron_pp.data.text_file import Advance, first_bytes, open_text, refuse_lfs_pointer
from megatron_pp.data.token_records import Tokens

_PART_CHARS = 1 << 22
_JSON_START = re.compile(rb'(\xef\xbb\xbf)?\s*(\[\s*)?\{\s*"[^"\n]*"\s*:')
_NOT_LIBRARY_CODE = {"site-packages", "dist-packages", "test", "tests", "idle_test", "encodings", "pydoc_data"}


class Part(NamedTuple):
    """A document, or as much of a long one as is tokenized at once."""

    text: str
    starts_document: bool = True
    ends_document: bool = True

    def size(self) -> int:
        return len(self.text)


Document = Part | Chat | Tokens


def standard_library_files() -> list[Path]:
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
    """Each JSON object or row of a table is a record. Any other file is one document."""
    if (records := records_in(path, advance, notes, keys)) is None:
        yield from _read_text(path, advance)
    else:
        yield from _documents_of(records, keys, notes)


def documents_by_record(path: Path, keys: RecordKeys) -> Iterator[list[Document]]:
    """Yields a list for every record, also for one that is left out. A plain text is one record, cut to its start."""
    if (records := records_in(path, lambda _: None, Notes(), keys)) is None:
        yield list(itertools.islice(_read_text(path, lambda _: None), 1))
    else:
        yield from (list(_documents_of([record], keys, Notes())) for record in records)


def _documents_of(records: Iterable[Record], keys: RecordKeys, notes: Notes) -> Iterator[Document]:
    return (Part(it) if isinstance(it, str) else it for it in read_records(records, keys, notes))


def records_in(path: Path, advance: Advance, notes: Notes, keys: RecordKeys) -> Iterable[Record] | None:
    """Returns the records of a file, or None if it is plain text."""
    suffix, head = sources.format_suffix(path), first_bytes(path, 256)
    refuse_lfs_pointer(path, head)
    looks_like_json, is_compressed = _JSON_START.match(head), path.suffix.lower() in sources.COMPRESSED_SUFFIXES
    is_parquet = suffix in sources.PARQUET_SUFFIXES or head.startswith(PARQUET_MAGIC)
    if is_parquet or suffix in sources.ARROW_SUFFIXES or head.startswith(ARROW_MAGIC):
        return read_table_records(path, advance, functools.partial(may_read, keys), is_parquet)
    if suffix in sources.JSON_SUFFIXES or (looks_like_json and is_compressed and suffix not in sources.TEXT_SUFFIXES):
        return read_json_records(path, advance)
    if suffix in sources.CSV_SUFFIXES:
        return read_csv_records(path, advance, notes, functools.partial(holds_content, keys), suffix == ".tsv")
    if looks_like_json:
        notes["a file that looks like JSON is read as one plain text; to read its records, name it .jsonl"] += 1
    return None


def _read_text(path: Path, advance: Advance) -> Iterator[Part]:
    lines: list[str] = []
    size, is_first = 0, True
    with open_text(path, advance) as file:
        while line := file.rest_of_line():
            # Cut before a word, where tokenizers start a new token anyway.
            if size >= _PART_CHARS and (line[0].isalnum() or size >= 2 * _PART_CHARS):
                yield Part("".join(lines), is_first, ends_document=False)
                lines, size, is_first = [], 0, False
            lines.append(line)
            size += len(line)
    if lines:
        yield Part("".join(lines), is_first)
