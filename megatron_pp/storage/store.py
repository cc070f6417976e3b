"""A folder in an object store, with the few operations that copying checkpoints needs."""

import collections
import contextlib
import posixpath
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import wait
from pathlib import Path
from typing import Any

from fsspec.callbacks import Callback

from megatron_pp.background import in_background
from megatron_pp.errors import CheckpointError, NotInStoreError, StoreDownError
from megatron_pp.storage.drivers import explaining_store_errors, open_store
from megatron_pp.storage.files import DRAFT_SUFFIX
from megatron_pp.storage.retry import Retry
from megatron_pp.urls import without_credentials

_FILES_AT_ONCE = 4  # a driver also sends several parts of each file at once, and holds them in memory
# These have no folders, and an object appears whole or not at all. Their `makedirs` would create a misspelt bucket.
_BUCKET_PROTOCOLS = {"s3", "gs", "gcs", "abfs", "az"}


class Store:
    """Names are relative to the URL. Errors are those of `explaining_store_errors`, but a missing file is no error."""

    def __init__(self, url: str, key: str, retry: Retry | None = None) -> None:
        self._url, self.key, self._retry = url, key, retry
        self.bytes_moved = 0
        """A count that grows whenever a transfer gets further."""
        self._fs, path = open_store(url, key)
        protocols = {self._fs.protocol} if isinstance(self._fs.protocol, str) else set(self._fs.protocol)
        self._is_bucket = bool(protocols & _BUCKET_PROTOCOLS)
        root, mark, query = path.partition("?") if "http" in protocols else (path, "", "")
        self._root, self._query = root.rstrip("/"), mark + query
        self._is_closed = threading.Event()

    def __str__(self) -> str:
        return f"{self.key}={without_credentials(self._url)}"

    def shown(self, name: str) -> str:
        return _joined(without_credentials(self._url), name)

    def close(self) -> None:
        """Any thread may call it. Transfers fail at their next part, and nothing new is begun."""
        self._is_closed.set()

    def names_in(self, folder: str) -> list[str]:
        with contextlib.suppress(NotInStoreError), self._calling():
            paths = self._fs.ls(self._path(folder), detail=False)
            return [posixpath.basename(path.partition("?")[0].rstrip("/")) for path in paths]
        return []

    def files_under(self, folder: str) -> dict[str, dict[str, Any]]:
        """The driver's facts, such as `size`, by each file's path from `folder`."""
        top = self._path(folder)
        with contextlib.suppress(NotInStoreError), self._calling():
            # Without `on_error`, a folder that cannot be read would pass for an empty one.
            found = self._fs.find(top, detail=True, **({} if self._is_bucket else {"on_error": _unless_missing}))
            return {posixpath.relpath(path, top): facts for path, facts in found.items() if not path.endswith("/")}
        return {}

    def read(self, name: str) -> bytes | None:
        with contextlib.suppress(NotInStoreError), self._calling():
            return self._fs.cat_file(self._path(name))
        return None

    def write(self, name: str, content: bytes) -> None:
        """A reader meets the old content or the new."""
        with self._calling():
            path = self._with_its_folder(name)
            if self._is_bucket:
                self._fs.pipe_file(path, content)
            else:
                self._fs.pipe_file(path + DRAFT_SUFFIX, content)
                self._fs.mv(path + DRAFT_SUFFIX, path)

    def upload(self, source: Path, name: str) -> None:
        with self._calling():
            self._fs.put_file(str(source), self._with_its_folder(name), callback=self._between_parts())

    def download(self, name: str, target: Path) -> bool:
        """False if there is no such file."""
        target.parent.mkdir(parents=True, exist_ok=True)
        with contextlib.suppress(NotInStoreError), self._calling():
            self._fs.get_file(self._path(name), str(target), callback=self._between_parts())
            return True
        return False

    def copy(self, name: str, new_name: str) -> None:
        with self._calling():
            self._fs.cp_file(self._path(name), self._with_its_folder(new_name))

    def remove_file(self, name: str) -> None:
        with contextlib.suppress(NotInStoreError), self._calling():
            self._fs.rm_file(self._path(name))

    def remove_empty_folders(self, name: str) -> None:
        """Removes the folder and those in it, as far as they hold no file. A bucket has none."""
        if not self._is_bucket:
            with contextlib.suppress(NotInStoreError), self._calling():
                for folder, *_ in list(self._fs.walk(self._path(name), topdown=False)):
                    if not self._fs.ls(folder):
                        self._fs.rmdir(folder)

    def remove_folder(self, name: str) -> None:
        with contextlib.suppress(NotInStoreError), self._calling():
            self._fs.rm(self._path(name), recursive=True)

    def _path(self, name: str) -> str:
        return _joined(self._root, name) + self._query

    def _with_its_folder(self, name: str) -> str:
        if not self._is_bucket:
            self._fs.makedirs(posixpath.dirname(self._path(name)), exist_ok=True)
        return self._path(name)

    @contextlib.contextmanager
    def _calling(self) -> Iterator[None]:
        self._require_open()
        with explaining_store_errors(self._url, self.key):
            yield

    def _between_parts(self) -> Callback:
        return Callback(hooks={"open": lambda *_: self._require_open()})

    def _require_open(self) -> None:
        if self._is_closed.is_set():
            raise StoreDownError(f"{self} was closed")


def for_each_file(action: Callable[[str], object], names: Iterable[str]) -> None:
    """Several at a time. After an error no more are begun, and it is raised once those under way have ended."""
    waiting = collections.deque(names)

    def work() -> None:
        try:
            while name := _next_of(waiting):
                action(name)
        finally:
            waiting.clear()

    for worker in wait([in_background(work) for _ in range(_FILES_AT_ONCE)]).done:
        worker.result()


def _next_of(names: collections.deque[str]) -> str | None:
    with contextlib.suppress(IndexError):
        return names.popleft()
    return None


def require_inside(names: Iterable[str], owner: str) -> None:
    """Names that come from a store must not lead out of the folder that they are written to."""
    for name in names:
        if not name or name.startswith("/") or ".." in name.split("/"):
            raise CheckpointError(f"{owner} names the file {name!r}, which lies outside it; use another checkpoint")


def _joined(root: str, name: str) -> str:
    """`name` may begin with `..`, which a store would take for a folder's name."""
    for part in filter(None, name.split("/")):
        root = root.rstrip("/").rpartition("/")[0] if part == ".." else f"{root.rstrip('/')}/{part}"
    return root


def _unless_missing(error: OSError) -> None:
    if not isinstance(error, FileNotFoundError):
        raise error
