"""Random access to data files on disk, of which only the most recently used are kept open.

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
    """A file that is read in small pieces throughout a run. It retries transient faults, and notices a change."""

    def __init__(self, path: Path) -> None:
        """Opens the file, or raises OSError."""
        self.path = path
        self._identity = retried(lambda: _descriptor(self).identity)
        self.size = self._identity.size

    def read(self, start: int, count: int) -> bytes:
        """Returns `count` bytes from `start`, or fewer at the end of the file."""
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


class _Identity(NamedTuple):
    """What shows that a file has changed. Its time does not, since users touch files to keep them on scratch space."""

    size: int
    tail: bytes


class _Descriptor:
    """An open file descriptor, which closes itself once neither the cache nor a reading thread holds it."""

    def __init__(self, file: StoredFile) -> None:
        self.number = os.open(file.path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.number).atexit = False  # a thread may still be reading at exit
        size = os.fstat(self.number).st_size
        self.identity = _Identity(size, os.pread(self.number, _TAIL_BYTES, max(0, size - _TAIL_BYTES)))


_descriptor = functools.lru_cache(MAX_OPEN_FILES)(_Descriptor)


DataFile = StoredFile | UrlFile


def open_file(path: DataPath) -> DataFile:
    """Opens a file on disk or in a store, or raises OSError."""
    return StoredFile(path) if isinstance(path, Path) else UrlFile(path)


class StoredArray(NamedTuple):
    """An array of `length` items that starts at byte `offset` of a file, and is read on demand."""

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
