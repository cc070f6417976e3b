"""A file in a store, read by range through the node's cache."""

import errno
import hashlib
import os
import secrets

from megatron_pp.data.formats.url_path import UrlPath
from megatron_pp.errors import DataError
from megatron_pp.storage.range_cache import BLOCK_BYTES

_INDEX_SUFFIXES = (".idx", ".index")
_INDEX_BLOCKS = 4
"""A search reads neighbouring places of an index, so those come in one request."""
_MOST_BLOCKS_AHEAD, _MOST_BLOCKS_A_REQUEST = 256, 1024


class UrlFile:
    """As a StoredFile. Thread-safe."""

    def __init__(self, path: UrlPath) -> None:
        """Raises FileNotFoundError."""
        entry = path.catalog.entry_to_read(path.address)
        if entry is None or entry.is_folder:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(path))
        if entry.size is None:
            raise DataError(f"the server of {path} does not tell its size", advice="put the file on one that does")
        self.path, self.size, self._entry, self._cache = path, entry.size, entry, path.catalog.stores.cache()
        if entry.version is None:
            path.catalog.warn_of_no_versions(path.address)
        # Blocks of another version have another name. Where the store tells no version, no earlier block is trusted.
        name = repr((path.address, entry.size, entry.version or secrets.token_hex()))
        self._name = int.from_bytes(hashlib.sha256(name.encode()).digest()[:16], "little")
        self._unit = _INDEX_BLOCKS if path.suffix in _INDEX_SUFFIXES else 1
        self._last_fetch = range(0)

    def read(self, start: int, count: int) -> bytes:
        """Fewer than `count` bytes only at the end of the file."""
        if (stop := min(start + count, self.size)) <= start:
            return b""
        numbers, blocks = range(start // BLOCK_BYTES, -(-stop // BLOCK_BYTES)), list[bytes]()
        while rest := numbers[len(blocks) :]:
            cached = self._cache.get(self._name, rest.start)
            blocks += [cached] if cached else self._fetch(rest)
        return b"".join(blocks)[start % BLOCK_BYTES :][: stop - start]

    def _fetch(self, wanted: range) -> list[bytes]:
        """The first block of `wanted`, and as many of the next as one request brings."""
        first = wanted.start - wanted.start % self._unit
        with self._cache.claiming(self._name, first):
            if cached := self._cache.get(self._name, wanted.start):
                return [cached]
            stop, last = wanted.stop + -wanted.stop % self._unit, self._last_fetch
            # A pass through the file, as over a loss mask, takes ever longer strides. It may skip a few cached blocks.
            if last and 0 <= first - last.stop <= 2:
                stop = max(stop, first + min(2 * len(last), _MOST_BLOCKS_AHEAD))
            fetched = self._last_fetch = range(first, min(stop, first + _MOST_BLOCKS_A_REQUEST))
            content = self.path.catalog.fetch(
                self.path.address, self._entry, first * BLOCK_BYTES, min(fetched.stop * BLOCK_BYTES, self.size)
            )
            starts = range(0, len(content), BLOCK_BYTES)
            blocks = [content[start : start + BLOCK_BYTES].ljust(BLOCK_BYTES, b"\0") for start in starts]
            for number, block in enumerate(blocks, first):
                self._cache.put(self._name, number, block)
        return blocks[wanted.start - first : wanted.stop - first]
