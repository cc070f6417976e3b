"""Writes and removes the checkpoints of a mirror. A folder's manifest is written last and removed first.

So a folder with a manifest is complete, whenever a job or the store was killed, and also if a step is written again.
"""

import collections
import contextlib
import hashlib
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from megatron_pp.checkpoint.history import CHECKPOINTS_FOLDER
from megatron_pp.checkpoint.manifest import MANIFEST_FILE, Manifest
from megatron_pp.errors import DamagedCheckpointError
from megatron_pp.storage.files import hidden_draft
from megatron_pp.storage.store import Store, for_each_file

ABANDONED_SUFFIX = ".abandoned"
_WITHDRAWN_MANIFEST = MANIFEST_FILE + ABANDONED_SUFFIX


class Copy(NamedTuple):
    """A folder under the mirror's checkpoints/."""

    manifest_bytes: bytes | None
    is_whole: bool
    """By its manifest and the sizes of its files. Checksums are verified on the way back."""
    is_withdrawn: bool


class MirroredCheckpoints:
    """One thread at a time may use it."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self.copies: dict[str, Copy] = {}
        """By the name of their folder, as of the last `survey` and the changes since."""
        self._known: dict[str, tuple[object, Copy]] = {}
        self._unfinished: tuple[bytes, set[str]] = b"", set()
        """The manifest of an upload that failed, and the files that had arrived."""

    def survey(self) -> None:
        """One listing, and the manifests of the folders that have changed since the last."""
        folders: dict[str, dict[str, Any]] = collections.defaultdict(dict)
        for path, facts in self._store.files_under(CHECKPOINTS_FOLDER).items():
            name, _, inside = path.partition("/")
            folders[name][inside] = facts
        for name, files in folders.items():
            if name not in self._known or self._known[name][0] != files:
                self._known[name] = files, self._inspect(name, files)
        self._known = {name: self._known[name] for name in folders}
        self.copies = {name: copy for name, (_, copy) in self._known.items()}

    def _inspect(self, name: str, files: dict[str, Any]) -> Copy:
        content = self._store.read(_path(name, MANIFEST_FILE)) if MANIFEST_FILE in files else None
        is_whole = False
        with contextlib.suppress(DamagedCheckpointError):
            if content is not None:
                expected = Manifest.parse(content, self._store.shown(_path(name))).files
                is_whole = all(files.get(file, {}).get("size") == facts["bytes"] for file, facts in expected.items())
        return Copy(content, is_whole, _WITHDRAWN_MANIFEST in files)

    def has(self, name: str, manifest_bytes: bytes | None = None) -> bool:
        """Whether it has a whole copy: any, or that of this manifest."""
        copy = self.copies.get(name)
        return copy is not None and copy.is_whole and manifest_bytes in (None, copy.manifest_bytes)

    def upload(
        self, source: Path, name: str, manifest_bytes: bytes, is_wanted: Callable[[], bool] = lambda: True
    ) -> None:
        """What is there under `name` is replaced. It is left incomplete once `is_wanted` says no."""
        files = Manifest.parse(manifest_bytes, str(source)).files
        if self._unfinished[0] != manifest_bytes:
            self._unfinished = manifest_bytes, set()
            if name in self.copies:
                self.remove(name)
        arrived = self._unfinished[1]

        def send(file: str) -> None:
            if is_wanted():
                self._store.upload(source / file, _path(name, file))
                arrived.add(file)

        self._note(name, Copy(None, is_whole=False, is_withdrawn=False))
        for_each_file(send, sorted(files.keys() - arrived))
        if arrived == files.keys() and is_wanted():
            self._unfinished = b"", set()
            self._store.write(_path(name, MANIFEST_FILE), manifest_bytes)
            self._note(name, Copy(manifest_bytes, is_whole=True, is_withdrawn=False))

    def withdraw(self, name: str) -> None:
        """From here on no job resumes from it. It takes two requests, where `move_aside` copies every file."""
        if (content := self.copies[name].manifest_bytes) is not None:
            self._store.write(_path(name, _WITHDRAWN_MANIFEST), content)
            self._store.remove_file(_path(name, MANIFEST_FILE))
            self._note(name, Copy(None, is_whole=False, is_withdrawn=True))

    def move_aside(self, name: str) -> str:
        """Makes a withdrawn folder a checkpoint again, under a name that only a person will use. Returns its URL."""
        content = self._store.read(_path(name, _WITHDRAWN_MANIFEST)) or b""
        aside = f"{name}{ABANDONED_SUFFIX}-{hashlib.sha256(content).hexdigest()[:8]}"
        files = self._store.files_under(_path(name)).keys() - {MANIFEST_FILE, _WITHDRAWN_MANIFEST}
        for_each_file(lambda file: self._store.copy(_path(name, file), _path(aside, file)), files)
        self._store.write(_path(aside, MANIFEST_FILE), content)
        self.remove(name)
        return self._store.shown(_path(aside))

    def remove(self, name: str) -> None:
        self._store.remove_file(_path(name, MANIFEST_FILE))
        self._store.remove_folder(_path(name))
        self._unfinished[1].clear()
        self._known.pop(name, None)
        self.copies.pop(name, None)

    def _note(self, name: str, copy: Copy) -> None:
        self._known.pop(name, None)
        self.copies[name] = copy


def manifest_to_upload(folder: Path) -> tuple[Manifest, bytes]:
    """Raises DamagedCheckpointError unless all files are there with their sizes. Checksums would read them twice."""
    manifest = Manifest.read(folder)
    try:
        if wrong := [name for name, it in manifest.files.items() if (folder / name).stat().st_size != it["bytes"]]:
            raise DamagedCheckpointError(f"{folder / wrong[0]} has the wrong size")
        return manifest, (folder / MANIFEST_FILE).read_bytes()
    except FileNotFoundError as error:
        raise DamagedCheckpointError(f"{error.filename} is missing") from None


@contextlib.contextmanager
def pinned(folder: Path) -> Iterator[Path]:
    """Yields hard links to a checkpoint's files, which cost no space and outlive its pruning.

    On a file system without links, it yields the folder itself.
    """
    links = hidden_draft(folder.with_name("uploading"))
    shutil.rmtree(links, ignore_errors=True)
    try:
        source = Path(shutil.copytree(folder, links, copy_function=os.link))
    except OSError:
        source = folder
    try:
        yield source
    finally:
        shutil.rmtree(links, ignore_errors=True)


def _path(*names: str) -> str:
    return "/".join([CHECKPOINTS_FOLDER, *names])
