"""Access to token files in object stores: a client and a catalog for each store, and the cache that they share."""

import contextlib
import logging
import posixpath
import re
import threading
from collections.abc import Iterator
from pathlib import Path

from megatron_pp.config.data import DataConfig
from megatron_pp.distributed.process import current_place
from megatron_pp.errors import DataError, DataInStoreError, MegatronPPError, StoreDownError, StoreRefusedError
from megatron_pp.storage.drivers import Entry
from megatron_pp.storage.files import user_cache_dir
from megatron_pp.storage.range_cache import BlockCache
from megatron_pp.storage.retry import Retry
from megatron_pp.storage.store import Store
from megatron_pp.utils.urls import credentials_of, without_credentials

logger = logging.getLogger(__name__)

WEB = ("http://", "https://")


def cache_folder(cfg: DataConfig) -> Path:
    """Returns the folder in which tokenized text and downloaded ranges are cached."""
    return Path(cfg.cache_dir).expanduser() if cfg.cache_dir else user_cache_dir()


class Stores:
    """What the URLs of one list of paths share: a client for each bucket or host, and the cache.

    `key` is what messages call the list. Without `retries`, the first failure is raised.
    """

    def __init__(self, cfg: DataConfig, key: str, retries: bool = True) -> None:
        self._cfg = cfg
        self.key = key
        self.retry_minutes = cfg.url_retry_minutes if retries else 0
        self.warns = retries and current_place().local_rank == 0
        self._lock = threading.Lock()
        self._opened: dict[tuple[str, str, str], Catalog] = {}
        """The catalog of each combination of a bucket or host, a login and a query."""
        self._cache: BlockCache | None = None

    def cache(self) -> BlockCache:
        """Returns the block cache. It is made on first use, so that a check of the paths writes nothing."""
        with self._lock:
            self._cache = self._cache or BlockCache(cache_folder(self._cfg), self._cfg.url_cache_gb, self.warns)
            return self._cache

    def locate(self, url: str) -> tuple["Catalog", str]:
        """Returns the catalog of a URL's store, and the URL's address, which is the URL without its credentials."""
        address = without_credentials(url)
        if "::" in address.partition("://[")[0]:
            raise DataError(
                f"{address} is a chain of URLs", advice="name the store alone, since ranges are cached already"
            )
        root = "/".join(address.split("/")[:3])
        address = re.sub(r"(?<=[^/:])/+\Z", "", address)
        with self._lock:
            if (known := (root, *credentials_of(url))) not in self._opened:
                self._opened[known] = Catalog(self, url, address)
            return self._opened[known], address


class Catalog:
    """The token files of one bucket or host, as they were when first seen. Files are named by their addresses.

    It is thread-safe. Its methods raise StoreDownError or DataInStoreError.
    """

    def __init__(self, stores: Stores, url: str, address: str) -> None:
        """Takes any `url` in the store, and its `address`, which is that URL without its credentials."""
        self.stores = stores
        self._first_address = address
        self._store = Store(url, stores.key, Retry(60 * stores.retry_minutes, self._warn_of_outage))
        self._lock = threading.Lock()
        self._is_failing = False
        self._lacks_versions = False
        self._entries: dict[str, Entry | None] = {}
        self._listings: dict[str, dict[str, Entry]] = {}

    def entry(self, address: str) -> Entry | None:
        """Returns a file or folder as it was when first asked for or listed, or None if it did not exist."""
        if (listing := self._listings.get(address.rpartition("/")[0])) is not None:
            return listing.get(address)
        if address not in self._entries:
            self._entries[address] = self._entry_now(address)
        return self._entries[address]

    def entry_to_read(self, address: str) -> Entry | None:
        """Returns an entry in the form that `fetch` compares with.

        That may take a request of its own, since only S3 is known to describe a file alike in a listing and by itself.
        """
        entry = self.entry(address)
        if entry is None or address in self._entries or (address.startswith(("s3://", "s3a://")) and entry.version):
            return entry
        return self._entry_now(address)

    def _entry_now(self, address: str) -> Entry | None:
        with self._requesting(address) as name:
            return self._store.entry(name)

    def listing(self, folder: str) -> dict[str, Entry]:
        """Returns the entries of a folder by address. A folder that does not exist has none."""
        if folder not in self._listings:
            with self._requesting(folder) as name:
                found = self._store.entries_in(name)
            self._listings[folder] = {f"{folder}/{inner}": entry for inner, entry in found.items()}
        return self._listings[folder]

    def fetch(self, address: str, known: Entry, start: int, stop: int) -> bytes:
        """Returns a range of a file's bytes, and raises an error if the file is no longer the one `known` describes."""
        with self._requesting(address) as name:
            content, now = self._store.read_range(name, known, start, stop)
        if now != known:
            raise DataInStoreError(
                f"{address} was {'changed' if now else 'deleted'} while the run read it",
                advice="restore it, or run again to use the data as it is",
            )
        return content

    def warn_of_no_versions(self, address: str) -> None:
        with self._lock:
            is_new = not self._lacks_versions
            self._lacks_versions = True
        if is_new and self.stores.warns:
            logger.warning("the store of %s tells no version, so a change that keeps its size goes unnoticed", address)

    @contextlib.contextmanager
    def _requesting(self, address: str) -> Iterator[str]:
        """Yields the store's name for `address`, and rewords the errors of a request for it in terms of the data."""
        try:
            yield _relative(address, self._first_address)
        except StoreRefusedError as error:
            raise DataInStoreError(error.problem, advice=error.advice) from None
        except StoreDownError as error:
            if not (minutes := self.stores.retry_minutes):
                raise
            problem = f"no request has worked for data_cfg.url_retry_minutes={minutes:g}: {error.problem}"
            raise StoreDownError(problem, advice=error.advice) from None
        with self._lock:
            was_failing = self._is_failing
            self._is_failing = False
        if was_failing and self.stores.warns:
            logger.info("%s answers again", address)

    def _warn_of_outage(self, error: BaseException) -> None:
        self._is_failing = True
        if self.stores.warns and isinstance(error, MegatronPPError):
            minutes = self.stores.retry_minutes
            logger.warning("%s; trying again for up to data_cfg.url_retry_minutes=%g", error.problem, minutes)


def _relative(address: str, start: str) -> str:
    """Returns `address` relative to `start`.

    Unlike `relpath`, it keeps the empty parts and dots that a key may have.
    """
    parts, start_parts = address.split("/"), start.split("/")
    shared = len(posixpath.commonprefix([parts, start_parts]))
    return "/".join([".."] * (len(start_parts) - shared) + parts[shared:])
