"""A data file that is read in small pieces for a whole run, and is open only while it is among the last used.

Nothing is memory-mapped: a mapping holds a descriptor, and answers a storage fault with SIGBUS.
"""

import functools
import os
import weakref
from pathlib import Path
from typing import NamedTuple

import numpy as np

from megatron_pp.data.formats.url_file import UrlFile
from megatron_pp.data.formats.url_path import DataPath
from megatron_pp.errors import DataError
from megatron_pp.storage.faults import is_transient
from megatron_pp.storage.retry import retried

MAX_OPEN_FILES = 256
_RETRY_SECONDS = 120.0
_TAIL_BYTES = 256


class StoredFile:
    def __init__(self, path: Path) -> None:
        """Raises OSError."""
        self.path = path
        self._identity = retried(lambda: _descriptor(self).identity)
        self.size = self._identity[0]

    def read(self, start: int, count: int) -> bytes:
        """Fewer than `count` bytes only at the end of the file."""
        read = functools.partial(self._read, start, max(0, min(count, self.size - start)))
        try:
            try:
                return read()
            except OSError as error:
                if not is_transient(error):
                    raise
                return retried(read, _RETRY_SECONDS)
        except OSError as error:
            raise DataError(f"cannot read {self.path}: {error.strerror}", advice="restore it, and run again") from error

    def _read(self, start: int, count: int) -> bytes:
        try:
            descriptor = _descriptor(self)
            content = os.pread(descriptor.number, count, start)
        except OSError:
            _descriptor.cache_clear()  # a stale handle is cured only by opening the file again
            raise
        if descriptor.identity != self._identity or len(content) < count:
            raise DataError(
                f"{self.path} was changed while the run read it", advice="restore it, or run again to use it as it is"
            )
        return content


class _Descriptor:
    """Closes itself once neither the cache nor a reading thread holds it."""

    def __init__(self, file: StoredFile) -> None:
        self.number = os.open(file.path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.number).atexit = False  # a thread may still be reading at exit
        size = os.fstat(self.number).st_size
        # Not its time, since users touch their files to keep them on scratch space.
        self.identity = size, os.pread(self.number, _TAIL_BYTES, max(0, size - _TAIL_BYTES))


_descriptor = functools.lru_cache(MAX_OPEN_FILES)(_Descriptor)


DataFile = StoredFile | UrlFile


def open_file(path: DataPath) -> DataFile:
    """Raises OSError."""
    return StoredFile(path) if isinstance(path, Path) else UrlFile(path)


class StoredArray(NamedTuple):
    file: DataFile
    dtype: np.dtype
    offset: int
    length: int

    def read(self, start: int, stop: int) -> np.ndarray:
        size = self.dtype.itemsize
        return np.frombuffer(
            self.file.read(self.offset + start * size, (min(stop, self.length) - start) * size), self.dtype
        )

    def at(self, index: int) -> int:
        return int(self.read(index, index + 1)[0])
