"""The one wrapper around fsspec: a folder in an object store, on a web server or on a mounted file system.

Every request goes through the same layers:

1. `Retry` repeats it through an outage (retry.py).
2. Each try is an `Attempt`, which is abandoned if it transfers no byte for a while (attempt.py).
3. The attempt calls a `Driver`, which knows the kind of store (drivers.py).
4. What the driver raises is translated into a StoreError, which is transient or permanent (faults.py).

A request makes progress when it gets further than any of its earlier attempts did. So a slow transfer is waited for as
long as it takes, while one that always breaks at the same place runs out of retries.
"""

import contextlib
import threading
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TypeVar

from megatron_pp.errors import CheckpointError, NotInStoreError, StoreDownError, StoreRefusedError
from megatron_pp.storage.attempt import Abandoned, Attempt, report_progress, stop_if_abandoned
from megatron_pp.storage.drivers import Driver, Entry, Facts, cut_reply, joined
from megatron_pp.storage.faults import LocalFault, as_store_error, on_local_disk, raising_local_faults
from megatron_pp.storage.opening import driver_class, open_driver
from megatron_pp.storage.retry import Retry
from megatron_pp.utils.background import concurrently
from megatron_pp.utils.urls import without_credentials

Result = TypeVar("Result")
Request = Callable[[Driver, str], Result]
"""A call of a driver with a path."""

SILENCE_SECONDS = 30.0
"""The stall timeout: a request that transfers no byte for this long is abandoned."""
SHORTEST_SILENCE_SECONDS = 15.0
"""The shorter stall timeout that applies once the time for retries is spent."""
_SILENCE_WITHIN_A_PART_SECONDS = 900.0  # for drivers that report progress only every tens of megabytes
_FILES_AT_ONCE = 4  # several parts of each file are under way too, and all are held in memory
_PARTS_AT_ONCE = 8
_PART_BYTES = 8 << 20
_SMALL_RANGE_BYTES = 1 << 20


class Store:
    """A thread-safe folder in a store. Names are relative to its URL, and are never globs.

    A fault of the store is raised as a StoreError, and one of the local side of a transfer as its OSError.
    """

    def __init__(self, url: str, key: str, retry: Retry | None = None) -> None:
        """Makes no request yet. `key` is the setting that errors name. Without `retry`, each request is tried once."""
        self._url = url
        self.key = key
        self._retry = retry
        self.bytes_moved = 0
        """A count that grows whenever a transfer gets further, and with each request that is answered."""
        self._kind = driver_class(url, key)
        self._driver: Driver | None = None
        self._lock = threading.Lock()
        self._has_answered = False
        self._is_closed = threading.Event()

    def __str__(self) -> str:
        return f"{self.key}={without_credentials(self._url)}"

    def shown(self, name: str) -> str:
        """Returns a file's URL without credentials, for messages."""
        return joined(without_credentials(self._url), name)

    def close(self) -> None:
        """Makes the requests that are under way fail, and refuses new ones. Any thread may call it."""
        self._is_closed.set()

    def entry(self, name: str) -> Entry | None:
        """Returns the kind, size and version of a file or folder, or None if it does not exist."""
        return self._unless_missing(name, lambda driver, path: driver.entry(path))

    def entries_in(self, folder: str) -> dict[str, Entry]:
        """Returns the files and folders that are directly in `folder`, by name. A missing folder is empty."""
        found = self._unless_missing(folder, lambda driver, path: driver.listing(path)) or {}
        return {name: Entry.of(facts) for name, facts in found.items()}

    def names_in(self, folder: str) -> list[str]:
        return list(self.entries_in(folder))

    def files_under(self, folder: str) -> dict[str, Facts]:
        """Returns the metadata, such as `size`, of each file below `folder`, by its path from there."""
        return self._unless_missing(folder, lambda driver, path: driver.files_under(path)) or {}

    def read(self, name: str) -> bytes | None:
        """Returns a file's content, or None if there is no such file."""
        return self._unless_missing(name, lambda driver, path: driver.read(path))

    def read_range(self, name: str, known: Entry, start: int, stop: int) -> tuple[bytes, Entry | None]:
        """Returns the bytes and the entry of the file that they came from, which is None if it is gone.

        The bytes are the range that was asked for only if that entry equals `known`.
        """

        def request(driver: Driver, path: str) -> tuple[bytes, Entry | None]:
            content, now = driver.read_range(path, known, start, stop)
            if now == known and len(content) < stop - start:
                raise cut_reply()
            if now == known and len(content) > stop - start:
                raise ValueError(f"it gave {len(content):,} bytes for a range of {stop - start:,}")
            return content, now

        return self._unless_missing(name, request, is_transfer=stop - start > _SMALL_RANGE_BYTES) or (b"", None)

    def write(self, name: str, content: bytes) -> None:
        """Replaces a file atomically: a reader gets the old content or the new."""
        self._request(name, lambda driver, path: driver.write(path, content))

    def upload(self, source: Path, name: str) -> None:
        with raising_local_faults():
            self._request(name, lambda driver, path: driver.upload(source, path), is_transfer=True)

    def download(self, name: str, target: Path) -> bool:
        """Downloads a file, and returns False if there is none. A download that fails leaves no part of it behind."""
        if (known := self.entry(name)) is None or known.is_folder:
            return False
        target.parent.mkdir(parents=True, exist_ok=True)
        is_complete = False
        try:
            with raising_local_faults(), contextlib.suppress(NotInStoreError):
                if self._kind.is_bucket:
                    self._download_in_parts(name, known, target)
                else:
                    self._download_in_order(name, target)
                is_complete = True
        finally:
            if not is_complete and target.is_file():
                target.unlink()
        return is_complete

    def _download_in_parts(self, name: str, known: Entry, target: Path) -> None:
        """Downloads ranges concurrently, and retries each by itself.

        The thread that waited for a range writes it, so an abandoned attempt never does.
        """
        size = known.size or 0
        if size <= _PART_BYTES:
            target.write_bytes(self._request(name, lambda driver, path: driver.read(path), is_transfer=True))
            return

        def download_part(start: int) -> None:
            content, now = self.read_range(name, known, start, min(start + _PART_BYTES, size))
            if now is None:
                raise NotInStoreError(f"{self.shown(name)} was deleted while it was downloaded")
            if now != known:
                raise StoreDownError(f"{self.shown(name)} was replaced while it was downloaded", advice="try again")
            with target.open("r+b") as file:
                file.seek(start)
                file.write(content)

        target.write_bytes(b"")
        concurrently(download_part, range(0, size, _PART_BYTES), _PARTS_AT_ONCE, lets_others_end=True)

    def _download_in_order(self, name: str, target: Path) -> None:
        """Streams a file. Attempts write under a lock, and one that was abandoned learns so before it writes."""
        write_lock = threading.Lock()

        def request(driver: Driver, path: str) -> int:
            size = 0
            for chunk in driver.chunks(path):
                with write_lock, on_local_disk():
                    report_progress(len(chunk))
                    file.seek(size)
                    size += file.write(chunk)
            return size

        with target.open("wb") as file:
            file.truncate(self._request(name, request, is_transfer=True))

    def copy(self, name: str, new_name: str) -> None:
        self._request(name, lambda driver, path: driver.copy(path, driver.path(new_name)), is_transfer=True)

    def remove_file(self, name: str) -> None:
        self._unless_missing(name, lambda driver, path: driver.fs.rm_file(path))

    def remove_empty_folders(self, name: str) -> None:
        """Removes the folder and those in it, as far as they hold no file. A bucket has none."""
        if not self._kind.is_bucket:
            self._unless_missing(name, lambda driver, path: driver.remove_empty_folders(path))

    def _unless_missing(self, name: str, request: Request[Result], is_transfer: bool = False) -> Result | None:
        with contextlib.suppress(NotInStoreError):
            return self._request(name, request, is_transfer)
        return None

    def _request(self, name: str, request: Request[Result], is_transfer: bool = False) -> Result:
        """Runs a request with retries and the stall timeout. `is_transfer` marks one that may carry many bytes."""
        is_unobserved = is_transfer and not self._kind.reports_every_byte
        longest_silence = _SILENCE_WITHIN_A_PART_SECONDS if is_unobserved else SILENCE_SECONDS
        furthest = 0

        def on_progress(moved: int) -> None:
            nonlocal furthest
            if moved > furthest:
                self._note_progress(moved - furthest)
                furthest = moved

        def try_once() -> Result:
            self._require_open()
            return self._await(Attempt(lambda: self._call(name, request), on_progress), longest_silence)

        return self._retry(try_once) if self._retry else try_once()

    def _await(self, attempt: Attempt[Result], longest_silence: float) -> Result:
        def should_abandon() -> bool:
            silence = attempt.silent_seconds
            is_out_of_time = self._retry is not None and self._retry.is_spent(silence)
            limit = min(SHORTEST_SILENCE_SECONDS, longest_silence) if is_out_of_time else longest_silence
            return silence >= limit or self._is_closed.is_set()

        try:
            result = attempt.result(should_abandon)
        except Abandoned:
            self._require_open()
            if self._retry:
                self._retry.note_silence(attempt.silent_seconds)
            self._drop_broken_client(self._driver, TimeoutError())
            raise StoreDownError(f"{self} does not answer", advice="check the store and the network") from None
        except StoreRefusedError:  # a refusal is an answer too, and ends an outage
            self._note_progress(1)
            raise
        self._has_answered = True
        self._note_progress(1)
        return result

    def _call(self, name: str, request: Request[Result]) -> Result:
        """Runs a request on the thread of an `Attempt`, and translates its errors."""
        driver = None
        try:
            driver = self._open_driver()
            path = driver.path(name)
            stop_if_abandoned()
            try:
                return request(driver, path)
            except OSError as error:
                driver.explain(error, path)
                raise
        except (Abandoned, LocalFault):
            raise
        except Exception as error:
            fault = as_store_error(error, self._url, self.key, self._has_answered)
            if fault.is_transient:
                self._drop_broken_client(driver, error)
            raise fault from None

    def _open_driver(self) -> Driver:
        if driver := self._driver:
            return driver
        # Threads share one client. But one that hangs as it connects must not hold up every later try.
        is_first = self._lock.acquire(timeout=SHORTEST_SILENCE_SECONDS)
        try:
            self._driver = driver = self._driver or open_driver(self._kind, self._url)
        finally:
            if is_first:
                self._lock.release()
        return driver

    def _drop_broken_client(self, driver: Driver | None, error: Exception) -> None:
        if driver is not None and driver is self._driver and driver.needs_new_client(error):
            self._driver = None

    def _note_progress(self, count: int) -> None:
        self.bytes_moved += count
        if self._retry:
            self._retry.note_progress()

    def _require_open(self) -> None:
        if self._is_closed.is_set():
            raise StoreDownError(f"{self} was closed", is_transient=False)  # no retry would get past it


def for_each_file(action: Callable[[str], object], names: Iterable[str]) -> None:
    """Runs `action` on several names at a time. After an error it begins no more, and raises once the others end."""
    concurrently(action, list(names), _FILES_AT_ONCE, lets_others_end=True)


def require_inside(names: Iterable[str], owner: str) -> None:
    """Raises CheckpointError if a name from a store would lead out of the folder that it is written to."""
    for name in names:
        if not name or name.startswith("/") or ".." in name.split("/"):
            raise CheckpointError(
                f"{owner} names the file {name!r}, which lies outside it", advice="use another checkpoint"
            )
