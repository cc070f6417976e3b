"""Streams the rows of a Parquet or Arrow file."""

import contextlib
import json
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

from megatron_pp.data.formats.text_file import Advance, open_bytes
from megatron_pp.data.readers.fields import Record
from megatron_pp.data.readers.json_records import MAX_NESTING, is_too_deep
from megatron_pp.errors import DataError

_ARROW_FILE_START = b"ARROW1\0\0"
_ARROW_STREAM_END = bytes(4)
_BATCH_ROWS = 256

_Batches = Iterator[tuple[Any, float]]
"""Batches of rows, each with the share of the file that has been read by its end."""
_Convert = Callable[[Any], Any]


def read_table_records(
    path: Path, advance: Advance, choose: Callable[[list[str]], list[str]], is_parquet: bool
) -> Iterator[Record]:
    """Yields each row as a record. Only the columns that `choose` returns are read, and the others hold None."""
    number = reported = 0
    with open_bytes(path) as raw:
        size = path.stat().st_size
        schema, batches_of = _parquet(raw) if is_parquet else _arrow(raw, size)
        wanted = choose(schema.names)
        unread = dict.fromkeys(schema.names)
        require_distinct_columns(path, wanted)
        converters = {name: _converter(schema.field(name).type) for name in wanted}
        for batch, share in batches_of(wanted):
            try:
                rows = batch.to_pylist()
            except UnicodeError as error:
                raise DataError(
                    f"{path}: a value after row {number} is not UTF-8 text", advice="write the file again"
                ) from error
            for row in rows:
                number += 1
                where = f"{path}, row {number}"
                yield where, unread | _converted(row, converters, where)
            advance(int(size * share) - reported)
            reported = int(size * share)


def require_distinct_columns(path: Path, names: list[str]) -> None:
    if len(set(names)) < len(names):
        raise DataError(f"{path} has two columns of one name among {names}", advice="rename one")


def _parquet(raw: BinaryIO) -> tuple[Any, Callable[[list[str]], _Batches]]:
    """Returns a Parquet file's schema, and a function that reads some of its columns in batches."""
    import pyarrow.parquet

    # Without `buffer_size` and `pre_buffer=False`, a whole row group or file is held in memory.
    file = pyarrow.parquet.ParquetFile(raw, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True)

    def batches_of(columns: list[str]) -> _Batches:
        done = 0
        rows = file.metadata.num_rows
        for batch in file.iter_batches(_BATCH_ROWS, columns=columns, use_threads=False):
            done += len(batch)
            yield batch, done / max(rows, 1)
        if done != rows:
            raise pyarrow.ArrowInvalid(f"it has {done:,} of its {rows:,} rows")

    return file.schema_arrow, batches_of


def _arrow(raw: BinaryIO, size: int) -> tuple[Any, Callable[[list[str]], _Batches]]:
    """Returns an Arrow file's schema, and a function that reads some of its columns in batches.

    It reads Arrow's file format, also called Feather, and its stream format, which `save_to_disk` writes.
    """
    import pyarrow.ipc

    is_file = os.pread(raw.fileno(), len(_ARROW_FILE_START), 0) == _ARROW_FILE_START
    reader = pyarrow.ipc.open_file(raw) if is_file else pyarrow.ipc.open_stream(raw)

    def batches_of(columns: list[str]) -> _Batches:
        stored = map(reader.get_batch, range(reader.num_record_batches)) if is_file else reader
        end_of_batches = raw.tell()
        for all_columns in stored:
            batch = all_columns.select(columns)
            end_of_batches = raw.tell()
            batch.validate(full=True)  # Arrow has no checksums, and trusts the offsets that it reads
            for start in range(0, len(batch), _BATCH_ROWS):
                yield batch.slice(start, _BATCH_ROWS), end_of_batches / size
        # Arrow raises nothing for a stream that is cut between two batches, or that has a second stream appended.
        is_complete = end_of_batches < raw.tell() == size and os.pread(raw.fileno(), 4, size - 4) == _ARROW_STREAM_END
        if not is_file and not is_complete:
            raise pyarrow.ArrowInvalid("the file does not end with the end of its stream")

    return reader.schema, batches_of


def _converted(row: dict[str, Any], converters: dict[str, _Convert], where: str) -> dict[str, Any]:
    try:
        return _without_nulls(row, converters)
    except (ValueError, RecursionError) as error:
        raise DataError(f"{where}: a JSON column cannot be read ({error})", advice="fix or remove the row") from error


def _without_nulls(struct: dict[str, Any], converters: dict[str, _Convert]) -> dict[str, Any]:
    """Converts a struct's fields, and drops the nulls that a table fills in, which must not reach a tool call."""
    return {name: converters[name](value) for name, value in struct.items() if value is not None}


def _converter(kind: Any) -> _Convert:
    """Returns the function that gives a value of an Arrow type the form that it would have in a JSON file."""
    from pyarrow import types

    if getattr(kind, "extension_name", None) == "arrow.json":  # the Json() feature of `datasets`
        return _from_json
    if types.is_struct(kind):
        fields = {field.name: _converter(field.type) for field in kind}
        return lambda struct: _without_nulls(struct, fields)
    if types.is_map(kind):
        convert = _converter(kind.item_type)
        return lambda pairs: {_decoded(key): None if item is None else convert(item) for key, item in pairs}
    if types.is_dictionary(kind):
        return _converter(kind.value_type)
    if not hasattr(kind, "value_field"):  # which every kind of list has
        return _decoded
    if types.is_primitive(kind.value_type):
        return list
    convert = _converter(kind.value_type)
    return lambda items: [None if item is None else convert(item) for item in items]


def _from_json(text: str) -> Any:
    value = json.loads(text)
    if text.count("{") + text.count("[") >= MAX_NESTING and is_too_deep([value]):
        raise ValueError(f"nested deeper than {MAX_NESTING} levels")
    return value


def _decoded(value: Any) -> Any:
    """Decodes text that a writer stored as bytes. Other bytes, such as an image's, stay as they are."""
    if isinstance(value, bytes):
        with contextlib.suppress(UnicodeError):
            return value.decode()
    return value
