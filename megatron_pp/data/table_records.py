"""Streams the rows of a Parquet or Arrow file."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

from megatron_pp.data.fields import Record
from megatron_pp.data.text_file import Advance
from megatron_pp.errors import DataError

PARQUET_MAGIC = b"PAR1\x15"  # with the first byte of a page header, which no text has
ARROW_MAGIC = b"ARROW1\0\0"
_ARROW_STREAM_END = bytes(4)
_BATCH_ROWS = 256

_Batches = Iterator[tuple[Any, float]]
"""Each with the share of the file that is read by its end."""


def read_table_records(
    path: Path, advance: Advance, is_wanted: Callable[[str], bool], is_parquet: bool
) -> Iterator[Record]:
    """Columns that are not wanted are not read, and hold None."""
    import pyarrow

    done = reported = 0
    try:
        with path.open("rb") as raw:
            size = path.stat().st_size
            names, batches_of = _parquet(raw) if is_parquet else _arrow(raw, size)
            wanted, unread = [name for name in names if is_wanted(name)], dict.fromkeys(names)
            if len(set(wanted)) < len(wanted):
                raise DataError(f"{path} has two columns of one name among {wanted}", advice="rename one")
            for batch, share in batches_of(wanted):
                for number, row in enumerate(batch.to_pylist(), done + 1):
                    yield f"{path}, row {number}", unread | _plain(row)
                advance(int(size * share) - reported)
                done, reported = done + len(batch), int(size * share)
    except UnicodeError as error:
        raise DataError(f"{path}: a value after row {done} is not UTF-8 text", advice="write the file again") from error
    except (OSError, OverflowError, MemoryError, pyarrow.ArrowException) as error:
        if isinstance(error, OSError) and error.strerror:
            raise DataError(f"cannot read {path}: {error.strerror}") from error
        reason, kind = " ".join(str(error).split()), "Parquet" if is_parquet else "Arrow"
        raise DataError(
            f"{path} is damaged, cut short or not {kind} ({reason})", advice="copy or download it again"
        ) from error


def _parquet(raw: BinaryIO) -> tuple[list[str], Callable[[list[str]], _Batches]]:
    import pyarrow.parquet

    # Without the first two, a whole row group or file is held in memory.
    file = pyarrow.parquet.ParquetFile(raw, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True)

    def batches_of(columns: list[str]) -> _Batches:
        done, rows = 0, file.metadata.num_rows
        for batch in file.iter_batches(_BATCH_ROWS, columns=columns, use_threads=False):
            done += len(batch)
            yield batch, done / max(rows, 1)
        if done != rows:
            raise pyarrow.ArrowInvalid(f"it has {done:,} of its {rows:,} rows")

    return file.schema_arrow.names, batches_of


def _arrow(raw: BinaryIO, size: int) -> tuple[list[str], Callable[[list[str]], _Batches]]:
    """Arrow's file format, also called Feather, or its stream format, which `save_to_disk` writes."""
    import pyarrow.ipc

    is_file = os.pread(raw.fileno(), len(ARROW_MAGIC), 0) == ARROW_MAGIC
    reader = pyarrow.ipc.open_file(raw) if is_file else pyarrow.ipc.open_stream(raw)

    def batches_of(columns: list[str]) -> _Batches:
        stored = map(reader.get_batch, range(reader.num_record_batches)) if is_file else reader
        end_of_batches = raw.tell()
        for whole in stored:
            batch, end_of_batches = whole.select(columns), raw.tell()
            batch.validate(full=True)  # Arrow has no checksums, and trusts the offsets that it reads
            for start in range(0, len(batch), _BATCH_ROWS):
                yield batch.slice(start, _BATCH_ROWS), end_of_batches / size
        # A stream that is cut between two batches reads like a whole one, and so do the first of two joined.
        is_whole = end_of_batches < raw.tell() == size and os.pread(raw.fileno(), 4, size - 4) == _ARROW_STREAM_END
        if not is_file and not is_whole:
            raise pyarrow.ArrowInvalid("the file does not end with the end of its stream")

    return reader.schema.names, batches_of


def _plain(value: Any) -> Any:
    """As JSON would hold it. Parquet fills in the fields that only other rows have with nulls."""
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        is_map = value and isinstance(value[0], tuple)
        return _plain(dict(value)) if is_map else [_plain(item) for item in value]
    return value.decode() if isinstance(value, bytes) else value
