"""A direct-mapped cache of blocks of remote files, in one file of a fixed size that a node's processes share.

Each block has one slot that it can be in, and replaces whatever was there. So there is no index, no eviction policy and
nothing to clean up after a kill. A slot ends in a digest of its block's name and bytes, and one that is torn, empty or
another block's fails that digest. docs/reference/object_stores.md has the format.
"""

import contextlib
import fcntl
import functools
import hashlib
import logging
import os
import threading
import time
import weakref
from collections import OrderedDict
from collections.abc import Iterator
from pathlib import Path

from megatron_pp.errors import ConfigError, DataError

logger = logging.getLogger(__name__)

CACHE_FORMAT_VERSION = 1
CACHE_FILE = f"url_blocks_v{CACHE_FORMAT_VERSION}"
_SLOT_BYTES = 8192
_DIGEST_BYTES = 16
BLOCK_BYTES = _SLOT_BYTES - _DIGEST_BYTES
_BLOCKS_IN_MEMORY = 2048
_CLAIM_POLLS = 100
_POLL_SECONDS = 0.02


class BlockCache:
    """The thread-safe cache. It names a file by an integer of 128 bits, which stands for its address and its version.

    The last blocks stay in memory too, so that a sample is not fetched twice when the disk is full or the cache tiny.
    """

    def __init__(self, folder: Path, gigabytes: float, warns: bool) -> None:
        self._path = folder / CACHE_FILE
        self._slots = int(gigabytes * 1e9) // _SLOT_BYTES
        self._warns = warns
        if not self._slots:
            raise ConfigError(
                f"data_cfg.url_cache_gb={gigabytes:g} holds no block of {_SLOT_BYTES:,} bytes", advice="raise it"
            )
        try:
            folder.mkdir(parents=True, exist_ok=True)
            # The file is private, since the store may not let this machine's other users read the data.
            self._descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o600)
            weakref.finalize(self, os.close, self._descriptor).atexit = False  # a thread may still be reading at exit
            if os.fstat(self._descriptor).st_size > self._slots * _SLOT_BYTES:
                os.ftruncate(self._descriptor, self._slots * _SLOT_BYTES)
        except OSError as error:
            raise DataError(
                f"cannot keep data from URLs in {self._path}: {error.strerror}",
                advice="choose another data_cfg.cache_dir",
            ) from error
        self._lock = threading.Lock()
        self._recent: OrderedDict[tuple[int, int], bytes] = OrderedDict()
        self._claims = weakref.WeakValueDictionary[tuple[int, int], threading.Semaphore]()

    def get(self, file: int, number: int) -> bytes | None:
        """Returns block `number` of a file, or None if it is not cached."""
        if (block := self._recent.get((file, number))) is None:
            try:
                slot = os.pread(self._descriptor, _SLOT_BYTES, self._offset(file, number))
            except OSError:
                return None
            block = slot[:BLOCK_BYTES]
            if slot[BLOCK_BYTES:] != _digest(file, number, block):
                return None
        self._remember(file, number, block)
        return block

    def put(self, file: int, number: int, block: bytes) -> None:
        """Caches a block, which must have BLOCK_BYTES bytes. If the disk refuses it, it warns once."""
        self._remember(file, number, block)
        try:
            os.pwrite(self._descriptor, block + _digest(file, number, block), self._offset(file, number))
        except OSError as error:
            with self._lock:
                warns = self._warns
                self._warns = False
            if warns:
                logger.warning(
                    "cannot write %s (%s), so more is fetched again; free space, or lower data_cfg.url_cache_gb",
                    self._path,
                    error.strerror,
                )

    @contextlib.contextmanager
    def claiming(self, file: int, number: int) -> Iterator[None]:
        """Holds the right to fetch a block, after waiting for any thread or process that is fetching it.

        A node's tensor-parallel and pipeline ranks read the same samples. The claim only saves requests, so it waits
        just briefly for another process, which may be frozen.
        """
        with self._lock:
            among_threads = self._claims.setdefault((file, number), threading.Semaphore())
        # A lock may lie beyond the end of the file, and ends with its process.
        among_processes = functools.partial(fcntl.lockf, self._descriptor)
        byte = (file + number) % 2**62
        with among_threads:
            for _ in range(_CLAIM_POLLS):
                try:
                    among_processes(fcntl.LOCK_EX | fcntl.LOCK_NB, 1, byte)
                    break
                except (BlockingIOError, PermissionError):
                    time.sleep(_POLL_SECONDS)
                except OSError:  # a file system without locks
                    break
            try:
                yield
            finally:
                with contextlib.suppress(OSError):
                    among_processes(fcntl.LOCK_UN, 1, byte)

    def _offset(self, file: int, number: int) -> int:
        return (file + number) % self._slots * _SLOT_BYTES

    def _remember(self, file: int, number: int, block: bytes) -> None:
        with self._lock:
            self._recent[file, number] = block
            self._recent.move_to_end((file, number))
            if len(self._recent) > _BLOCKS_IN_MEMORY:
                self._recent.popitem(last=False)


def _digest(file: int, number: int, block: bytes) -> bytes:
    return hashlib.sha256(file.to_bytes(16, "little") + number.to_bytes(8, "little") + block).digest()[:_DIGEST_BYTES]
