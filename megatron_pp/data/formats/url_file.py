"""Streams a file from an object store or a web server by range requests, through the node's block cache."""

import errno
import hashlib
import os
import secrets

from megatron_pp.data.formats.url_path import UrlPath
from megatron_pp.errors import DataError
from megatron_pp.storage.range_cache import BLOCK_BYTES

_INDEX_SUFFIXES = (".idx", ".index")
_INDEX_BLOCKS = 4
"""The blocks of an index that one request fetches, since a search reads neighbouring places."""
_MOST_BLOCKS_AHEAD = 256
_MOST_BLOCKS_A_REQUEST = 1024


class UrlFile:
    """The counterpart of `StoredFile` for a URL. It is thread-safe."""

    def __init__(self, path: UrlPath) -> None:
        """Looks the file up in its store, or raises FileNotFoundError."""
        entry = path.catalog.entry_to_read(path.address)
        if entry is None or entry.is_folder:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(path))
        if entry.size is None:
            raise DataError(f"the server of {path} does not tell its size", advice="put the file on one that does")
        self.path = path
        self.size = entry.size
        self._entry = entry
        self._cache = path.catalog.stores.cache()
        if entry.version is None:
            path.catalog.warn_of_no_versions(path.address)
        # Each version of the file has its own name in the cache. If the store reports none, no old block is trusted.
        name = repr((path.address, entry.size, entry.version or secrets.token_hex()))
        self._name = int.from_bytes(hashlib.sha256(name.encode()).digest()[:16], "little")
        self._blocks_per_fetch = _INDEX_BLOCKS if path.suffix in _INDEX_SUFFIXES else 1
        self._last_fetch = range(0)

    def read(self, start: int, count: int) -> bytes:
        """Returns `count` bytes from `start`, or fewer at the end of the file."""
        if (stop := min(start + count, self.size)) <= start:
            return b""
        numbers = range(start // BLOCK_BYTES, -(-stop // BLOCK_BYTES))
        blocks: list[bytes] = []
        while rest := numbers[len(blocks) :]:
            cached = self._cache.get(self._name, rest.start)
            blocks += [cached] if cached else self._fetch(rest)
        return b"".join(blocks)[start % BLOCK_BYTES :][: stop - start]

    def _fetch(self, wanted: range) -> list[bytes]:
        """Returns the first block of `wanted`, and as many of the next as one request brings. It caches them all."""
        first = wanted.start - wanted.start % self._blocks_per_fetch
        with self._cache.claiming(self._name, first):
            if cached := self._cache.get(self._name, wanted.start):
                return [cached]
            stop = wanted.stop + -wanted.stop % self._blocks_per_fetch  # rounded up
            last = self._last_fetch
            # A sequential pass, as over a loss mask, doubles its read-ahead each time. It may skip a few cached blocks.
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
