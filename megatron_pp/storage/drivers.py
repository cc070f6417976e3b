"""Adapters for the differences between fsspec's drivers. `Store` adds retries, a stall timeout and error messages.

Only fsspec's calls on a single path are used. The others (`rm`, `cp`, `cat`, `get`, `put` and the default `mv`) take
their paths for globs.
"""

import contextlib
import functools
import posixpath
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import fsspec
from fsspec.callbacks import Callback

from megatron_pp.storage.attempt import report_progress, stop_if_abandoned
from megatron_pp.storage.faults import on_local_disk
from megatron_pp.storage.files import TEMPORARY_SUFFIX

CHUNK_BYTES = 1 << 20
_VERSION_KEYS = ("ETag", "etag", "generation", "blob_id", "mtime", "last_modified", "Last-Modified", "created")
"""The names under which fsspec's drivers report a file's version, the most reliable first."""

Facts = dict[str, Any]
"""A file's metadata, as a driver's `info` returns it."""


class Entry(NamedTuple):
    """A file or a folder in a store."""

    is_folder: bool
    size: int | None
    version: str | None

    @staticmethod
    def of(facts: Facts) -> "Entry":
        version = next((str(facts[key]).strip('"') for key in _VERSION_KEYS if facts.get(key)), None)
        return Entry(facts["type"] == "directory", facts.get("size"), version)


class Driver:
    """A store with real folders, such as a mounted file system or SFTP. Other kinds of store are subclasses."""

    is_bucket = False
    reports_every_byte = False
    """Whether a transfer reports its progress continuously. Otherwise it does so only between its chunks or parts."""

    def __init__(self, fs: fsspec.AbstractFileSystem, root: str) -> None:
        self.fs = fs
        self.root = root.rstrip("/")

    @staticmethod
    def prepare(url: str) -> tuple[str, dict[str, Any]]:
        """Returns the URL that fsspec should open, and the options that its driver needs."""
        return url, {}

    def needs_new_client(self, error: Exception) -> bool:
        """Returns whether a new client is needed after this transient error. SFTP's, for one, never connects again."""
        return True

    def explain(self, error: Exception, path: str) -> None:
        """Raises a more informative error than `error` for a failed request for `path`, if it can find one."""

    def path(self, name: str) -> str:
        return joined(self.root, name)

    def entry(self, path: str) -> Entry:
        return Entry.of(self.fs.info(path))

    def listing(self, folder: str) -> dict[str, Facts]:
        """Returns what is directly in a folder, by name. It drops the entry that `ls` may give for `folder` itself."""
        found = {facts["name"].strip("/"): facts for facts in self.fs.ls(folder, detail=True)}
        return {posixpath.basename(path): facts for path, facts in found.items() if path != folder.strip("/")}

    def files_under(self, folder: str) -> dict[str, Facts]:
        """Returns all files below a folder. fsspec's `find` would take an unreadable subfolder for an empty one."""
        found = {}
        for name, facts in self.listing(folder).items():
            report_progress(len(name))
            if facts["type"] != "directory":
                found[name] = facts
                continue
            with contextlib.suppress(FileNotFoundError):  # it was removed meanwhile
                below = self.files_under(f"{folder}/{name}")
                found |= {f"{name}/{inner}": inner_facts for inner, inner_facts in below.items()}
        return found

    def read(self, path: str) -> bytes:
        return self.fs.cat_file(path)

    def read_range(self, path: str, known: Entry, start: int, stop: int) -> tuple[bytes, Entry]:
        """Returns the bytes, and the file's entry after they were read."""
        return self.fs.cat_file(path, start=start, end=stop), self.entry(path)

    def chunks(self, path: str) -> Iterator[bytes]:
        with self.fs.open(path, "rb") as file:
            yield from iter(functools.partial(file.read, CHUNK_BYTES), b"")

    def write(self, path: str, content: bytes) -> None:
        """Writes a file, through a temporary one if the store can rename atomically."""
        # The default `mv` is a copy, and a driver that wraps another may pass the call on to that default.
        can_rename = type(self.fs).mv is not fsspec.AbstractFileSystem.mv and not hasattr(self.fs, "fs")
        self._make_folder_of(path)
        self.fs.pipe_file(path + TEMPORARY_SUFFIX if can_rename else path, content)
        if can_rename:
            stop_if_abandoned()
            self.fs.mv(path + TEMPORARY_SUFFIX, path)

    def upload(self, source: Path, path: str) -> None:
        self._write_chunks(_local_chunks(source), path)

    def copy(self, path: str, new_path: str) -> None:
        self._write_chunks(self.chunks(path), new_path)

    def remove_empty_folders(self, folder: str) -> None:
        for name, facts in self.listing(folder).items():
            report_progress(len(name))
            if facts["type"] == "directory":
                with contextlib.suppress(FileNotFoundError):
                    self.remove_empty_folders(f"{folder}/{name}")
        if not self.fs.ls(folder):
            self.fs.rmdir(folder)

    def _write_chunks(self, chunks: Iterator[bytes], path: str) -> None:
        chunk = next(chunks, b"")  # a source that cannot be opened leaves nothing behind
        self._make_folder_of(path)
        with self.fs.open(path, "wb") as file:
            while chunk:
                stop_if_abandoned()
                file.write(chunk)
                report_progress(len(chunk))
                chunk = next(chunks, b"")

    def _make_folder_of(self, path: str) -> None:
        self.fs.makedirs(posixpath.dirname(path), exist_ok=True)
        stop_if_abandoned()


class BucketDriver(Driver):
    """An object store, which has no folders, and in which an object appears complete or not at all.

    It never calls `makedirs`, which would create a bucket whose name is misspelt.
    """

    is_bucket = True

    def files_under(self, folder: str) -> dict[str, Facts]:
        found = self.fs.find(folder, detail=True)
        return {posixpath.relpath(path, folder): facts for path, facts in found.items() if not path.endswith("/")}

    def write(self, path: str, content: bytes) -> None:
        self.fs.pipe_file(path, content)

    def upload(self, source: Path, path: str) -> None:
        with on_local_disk():
            source.open("rb").close()
        try:
            self.fs.put_file(str(source), path, callback=self._after_each_part())
        except OSError as error:
            # The driver reads the file itself, so the fault may be local. Reading it again here shows that.
            if error.errno and not error.__cause__:
                for _ in _local_chunks(source):
                    stop_if_abandoned()
            raise

    def _after_each_part(self) -> Callback:
        reported = 0

        def report(_size: int | None, done: int, **_: Any) -> None:
            nonlocal reported
            report_progress(max(0, done - reported))
            reported = done

        return Callback(hooks={"progress": report})

    def copy(self, path: str, new_path: str) -> None:
        self.fs.cp_file(path, new_path)

    def remove_empty_folders(self, folder: str) -> None:
        pass


class HubDriver(Driver):
    """The Hugging Face hub. Its driver always caches listings, so a repository's ranges are read at one commit."""

    def __init__(self, fs: fsspec.AbstractFileSystem, root: str) -> None:
        super().__init__(fs, root)
        self._commits: dict[tuple[str, str, str], str | None] = {}

    def needs_new_client(self, error: Exception) -> bool:
        return False

    def read_range(self, path: str, known: Entry, start: int, stop: int) -> tuple[bytes, Entry]:
        place = self.fs.resolve_path(path)
        if not hasattr(place, "revision"):  # one of the hub's buckets, which have no commits
            content = _range_without_read_ahead(self.fs, path, known, start, stop)
            return content, Entry.of(self.fs.info(path, refresh=True))
        prefix = "" if place.repo_type == "model" else f"{place.repo_type}s/"
        commit = self._commit_of(place.repo_type, place.repo_id, place.revision)
        pinned = f"{prefix}{place.repo_id}@{commit}/{place.path_in_repo}"
        now = self.entry(pinned)
        return _range_without_read_ahead(self.fs, pinned, known, start, stop) if now == known else b"", now

    def _commit_of(self, kind: str, name: str, revision: str) -> str | None:
        from huggingface_hub import HfApi

        if (repository := (kind, name, revision)) not in self._commits:
            hub = HfApi(endpoint=self.fs.endpoint, token=self.fs.token)
            self._commits.setdefault(repository, hub.repo_info(name, repo_type=kind, revision=revision).sha)
        return self._commits[repository]


class WebDriver(Driver):
    """A web server. The URL's query is a signature, which every file beside it needs too."""

    def __init__(self, fs: fsspec.AbstractFileSystem, root: str) -> None:
        root, mark, query = root.partition("?")
        super().__init__(fs, root)
        self._query = mark + query

    @staticmethod
    def prepare(url: str) -> tuple[str, dict[str, Any]]:
        import aiohttp

        # By default aiohttp ends any request after five minutes, even one that is still receiving bytes.
        timeout = aiohttp.ClientTimeout(total=None, sock_connect=30, sock_read=60)
        configured = fsspec.config.conf.get("http", {}).get("client_kwargs", {})
        return url, {"client_kwargs": {"timeout": timeout} | configured}

    def needs_new_client(self, error: Exception) -> bool:
        return False

    def path(self, name: str) -> str:
        return super().path(name) + self._query

    def listing(self, folder: str) -> dict[str, Facts]:
        """Returns the links on a folder's page. It reads the page twice, since one of no stated length may be cut."""
        folder = folder.replace(self._query, "")
        found = self._links_of(folder)
        if found != self._links_of(folder):
            raise cut_reply()
        return found

    def _links_of(self, folder: str) -> dict[str, Facts]:
        found = {}
        for facts in self.fs.ls(folder + self._query, detail=True):
            # The driver puts a link's name after the query.
            parent, _, name = facts["name"].replace(self._query, "").rstrip("/").rpartition("/")
            if parent == folder and not name.startswith(("?", "#")):
                found[name] = facts
        return found

    def read(self, path: str) -> bytes:
        content = bytearray()
        for chunk in self.chunks(path):
            content += chunk
            report_progress(len(chunk))
        return bytes(content)

    def read_range(self, path: str, known: Entry, start: int, stop: int) -> tuple[bytes, Entry]:
        return _range_without_read_ahead(self.fs, path, known, start, stop), self.entry(path)

    def chunks(self, path: str) -> Iterator[bytes]:
        """Yields a file's bytes. It asks for the size first, since a reply of no stated length may be cut."""
        size = self.entry(path).size
        received = 0
        with self.fs.open(path, "rb", block_size=0, size=size) as file:
            while chunk := file.read(CHUNK_BYTES):
                received += len(chunk)
                yield chunk
        if size is not None and received < size:
            raise cut_reply()


def cut_reply() -> OSError:
    """Returns the transient error for a reply that was truncated."""
    return ConnectionError("the reply ended early")


def joined(root: str, name: str) -> str:
    """Returns `name` under `root`. It resolves a leading `..`, which a store would take for a folder's name."""
    while name == ".." or name.startswith("../"):
        root = root.rstrip("/").rpartition("/")[0]
        name = name[3:]
    return f"{root.rstrip('/')}/{name.rstrip('/')}" if name else root


def _range_without_read_ahead(fs: fsspec.AbstractFileSystem, path: str, known: Entry, start: int, stop: int) -> bytes:
    """Reads just a range. `cat_file` gets 5 MiB more from the hub, and all from a server that ignores ranges."""
    with fs.open(path, size=known.size, cache_type="none") as file:
        file.seek(start)
        return file.read(stop - start)


def _local_chunks(source: Path) -> Iterator[bytes]:
    with on_local_disk(), source.open("rb") as file:
        yield from iter(functools.partial(file.read, CHUNK_BYTES), b"")
