"""Requests to the stores that hold token files, tried again through an outage."""

import functools
import itertools
import logging
import re
import threading
import time
from collections.abc import Callable
from concurrent.futures import wait
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import tenacity
from fsspec.asyn import sync

from megatron_pp.background import in_background
from megatron_pp.config.data import URL_ANSWER_SECONDS, DataConfig
from megatron_pp.data.block_cache import BlockCache
from megatron_pp.distributed.process import current_place
from megatron_pp.errors import ConfigError, DataError, NotInStoreError, StoreDownError
from megatron_pp.storage.drivers import explaining_store_errors, open_store
from megatron_pp.storage.files import user_cache_dir
from megatron_pp.urls import split_login, without_credentials

logger = logging.getLogger(__name__)

Result = TypeVar("Result")

WEB = ("http://", "https://")
_CONNECTIONS = 64
_LONGEST_PAUSE_SECONDS = 5
_VERSION_KEYS = ("ETag", "etag", "generation", "blob_id", "mtime", "last_modified", "Last-Modified", "created")
"""What fsspec's drivers call the thing that changes with a file, the surest first."""


def cache_folder(cfg: DataConfig) -> Path:
    return Path(cfg.cache_dir).expanduser() if cfg.cache_dir else user_cache_dir()


class Entry(NamedTuple):
    is_folder: bool
    size: int | None
    version: str | None

    @staticmethod
    def of(info: dict[str, Any]) -> "Entry":
        version = next((str(info[key]).strip('"') for key in _VERSION_KEYS if info.get(key)), None)
        return Entry(info["type"] == "directory", info.get("size"), version)


class Stores:
    """What the URLs of one list of paths share: a client for each bucket or host, and the cache.

    `key` is what messages call the list. Without `retries`, the first failure is raised.
    """

    def __init__(self, cfg: DataConfig, key: str, retries: bool = True) -> None:
        self._cfg, self.key, self.retry_minutes = cfg, key, cfg.url_retry_minutes * retries
        self.warns = retries and current_place().local_rank == 0
        self._lock = threading.Lock()
        self._opened: dict[tuple[str, str], Store] = {}
        self._cache: BlockCache | None = None

    def cache(self) -> BlockCache:
        """Made when first needed, so that a check of the paths writes nothing."""
        with self._lock:
            self._cache = self._cache or BlockCache(cache_folder(self._cfg), self._cfg.url_cache_gb, self.warns)
            return self._cache

    def locate(self, url: str) -> tuple["Store", str]:
        """The store of a URL, and the URL without credentials, which is the address that the store takes."""
        address = without_credentials(url)
        if "::" in address.partition("://[")[0]:
            raise DataError(f"{address} is a chain of URLs; name the store alone, since ranges are cached already")
        query = found[0] if (found := re.search(r"\?[^?/=]*=.*", url)) and found[0] not in address else ""
        root = "/".join(address.split("/")[:3])
        with self._lock:
            if (known := (f"{root} {split_login(url)[1:]}", query)) not in self._opened:
                self._opened[known] = Store(self, url, address, query)
            return self._opened[known], re.sub(r"(?<=[^/:])/+\Z", "", address)


class Store:
    """One bucket or host. Thread-safe. It raises StoreDownError or DataError."""

    def __init__(self, stores: Stores, url: str, address: str, query: str) -> None:
        self.stores, self._url = stores, url
        self._fs, path = open_store(url, stores.key)
        self._query = query if path.endswith(query) else ""  # a signature, which the files beside this one need too
        # A URL and its path in the driver end alike. What comes before that is the same for every file of the store.
        path, address = path.removesuffix(self._query).rstrip("/"), address.rstrip("/")
        shared = sum(itertools.takewhile(bool, map(str.__eq__, reversed(path), reversed(address))))
        self._path_root, self._address_root = path[: len(path) - shared], address[: len(address) - shared]
        self._is_s3 = address.startswith(("s3://", "s3a://"))
        if self._is_s3:
            self._fs.config_kwargs.setdefault("max_pool_connections", _CONNECTIONS)
        self._lock = threading.Lock()
        self._failing_since: float | None = None
        self._lacks_versions = False
        self._entries: dict[str, Entry | None] = {}
        self._listings: dict[str, dict[str, Entry]] = {}

    def entry(self, address: str) -> Entry | None:
        """As it was when first asked for, or when its folder was listed. None if there is no such file or folder."""
        if (listing := self._listings.get(address.rpartition("/")[0])) is not None:
            return listing.get(address)
        if address not in self._entries:
            self._entries[address] = self._entry_now(address)
        return self._entries[address]

    def entry_to_read(self, address: str) -> Entry | None:
        """In the form that `fetch` compares. Only S3 is known to describe a file alike in a listing and by itself."""
        entry = self.entry(address)
        if entry is None or address in self._entries or (self._is_s3 and entry.version):
            return entry
        return self._entry_now(address)

    def _entry_now(self, address: str) -> Entry | None:
        info = self._ask(address, lambda path: self._fs.info(path + self._query))
        return None if info is None else Entry.of(info)

    def listing(self, folder: str) -> dict[str, Entry]:
        """By address. Empty if there is no such folder."""
        if folder not in self._listings:
            found = {}
            for info in self._ask(folder, lambda path: self._fs.ls(path, detail=True)) or ():
                parent, _, name = info["name"].rstrip("/").rpartition("/")
                if parent == self._path_of(folder).rstrip("/"):  # not the folder's own marker, or a link to elsewhere
                    found[f"{folder}/{name}"] = Entry.of(info)
            self._listings[folder] = found
        return self._listings[folder]

    def fetch(self, address: str, known: Entry, start: int, stop: int) -> bytes:
        """A range of the file, which must still be the one that `known` describes."""
        if self._is_s3:
            content, now = self._ask(address, lambda path: self._s3_range(path, known, start, stop)) or (b"", None)
        else:
            content = self._ask(address, lambda path: self._range(path + self._query, known, start, stop)) or b""
            now = self._entry_now(address)
        if now != known:
            raise DataError(
                f"{address} was {'changed' if now else 'deleted'} while the run read it; "
                "restore it, or run again to use the data as it is"
            )
        if len(content) != stop - start:
            raise DataError(
                f"{address} gave {len(content):,} bytes for a range of {stop - start:,}; "
                "put the file on a server that answers range requests, or download it"
            )
        return content

    def _range(self, path: str, known: Entry, start: int, stop: int) -> bytes:
        if not path.startswith(WEB):
            return self._fs.cat_file(path, start=start, end=stop)
        # From a web server that ignores ranges, `cat_file` would take the whole file.
        with self._fs.open(path, size=known.size, cache_type="none") as file:
            file.seek(start)
            return file.read(stop - start)

    def _s3_range(self, path: str, known: Entry, start: int, stop: int) -> tuple[bytes, Entry]:
        """S3's answer names its version. fsspec's own call drops that, and so costs a second request."""
        bucket, key, _ = self._fs.split_path(path)
        try:
            answer = self._fs.call_s3("get_object", Bucket=bucket, Key=key, Range=f"bytes={start}-{stop - 1}")
        except OSError as error:
            if "InvalidRange" not in str(error.__cause__):
                raise
            return b"", known._replace(size=None)  # it has become shorter
        try:
            return sync(self._fs.loop, answer["Body"].read), Entry.of(answer | {"type": "file", "size": known.size})
        finally:
            self._fs.loop.call_soon_threadsafe(answer["Body"].close)

    def warn_of_no_versions(self, address: str) -> None:
        with self._lock:
            is_new, self._lacks_versions = not self._lacks_versions, True
        if is_new and self.stores.warns:
            logger.warning("the store of %s tells no version, so a change that keeps its size goes unnoticed", address)

    def _path_of(self, address: str) -> str:
        return self._path_root + address.removeprefix(self._address_root)

    def _ask(self, address: str, request: Callable[[str], Result]) -> Result | None:
        """None if the store says that there is no such file. An outage counts from the first request that it met."""
        since = self._failing_since or time.monotonic()
        deadline = since + 60 * self.stores.retry_minutes
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(StoreDownError),
            wait=tenacity.wait_random_exponential(0.1, min(_LONGEST_PAUSE_SECONDS, deadline - since)),
            stop=lambda _: time.monotonic() >= deadline,
            reraise=True,
        )
        try:
            answer = retrying(self._attempt, address, request, since, deadline)
        except StoreDownError as error:
            if not self.stores.retry_minutes:
                raise
            raise StoreDownError(
                f"no request has worked for data_cfg.url_retry_minutes={self.stores.retry_minutes:g}: {error}"
            ) from None
        with self._lock:
            failing_since, self._failing_since = self._failing_since, None
        if failing_since and self.stores.warns:
            logger.info("%s answers again, after %.0f s", address, time.monotonic() - failing_since)
        return answer

    def _attempt(self, address: str, request: Callable[[str], Result], since: float, deadline: float) -> Result | None:
        """A driver may wait far longer than we do, so it runs on a thread that can be left behind."""
        pending = in_background(functools.partial(self._send, address, request))
        silence = StoreDownError(f"{self.stores.key}={address} does not answer; check the store and the network")
        if not wait([pending], URL_ANSWER_SECONDS).done:
            self._note_failure(silence, since)
            if not wait([pending], max(0, deadline - time.monotonic())).done:
                raise silence
        try:
            return pending.result()
        except StoreDownError as error:
            self._note_failure(error, since)
            raise

    def _send(self, address: str, request: Callable[[str], Result]) -> Result | None:
        try:
            with explaining_store_errors(self._url, self.stores.key):
                return request(self._path_of(address))
        except NotInStoreError:
            return None
        except ConfigError as error:
            raise DataError(str(error)) from None

    def _note_failure(self, error: StoreDownError, since: float) -> None:
        with self._lock:
            is_new, self._failing_since = self._failing_since is None, self._failing_since or since
        if is_new and self.stores.warns:
            logger.warning(
                "%s; trying again for up to data_cfg.url_retry_minutes=%g",
                *(str(error).rpartition(";")[0], self.stores.retry_minutes),
            )
