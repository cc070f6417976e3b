"""Identifies text files by a digest of their size and of a few samples of their content."""

import hashlib
from pathlib import Path

from megatron_pp.data.formats.stored_file import StoredFile
from megatron_pp.data.formats.token_stream import sampled_ranges
from megatron_pp.errors import DataError

# Checkpoints hold the ids of text files, so these must never change.
_ID_PLACES = 8
_ID_BYTES = 4096


def sampled_file_id(path: Path, start: int = 0, size: int | None = None) -> str:
    """Returns the id that a text file, or a range of its bytes, has in checkpoints."""
    try:
        file = StoredFile(path)
    except OSError as error:
        raise DataError(f"cannot read {path}: {error.strerror}") from error
    size = file.size if size is None else size
    parts = (file.read(start + low, high - low) for low, high in sampled_ranges(size, _ID_PLACES, _ID_BYTES))
    return hashlib.sha256(b"%d:" % size + b"".join(parts)).hexdigest()[:16]
