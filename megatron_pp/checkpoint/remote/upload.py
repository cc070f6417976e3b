"""Writes and removes the checkpoints of a mirror. A store cannot rename a folder, so the manifest's name is the state.

    manifest.json              The copy is complete. This is written last, and removed first.
    manifest.json.incomplete   The copy is being written or removed.
    manifest.json.abandoned    The run has gone back, and the copy waits to be quarantined.

So wherever a job or the store is killed, no job resumes from half a copy, an upload goes on from the files that have
arrived, and a removal knows which files are ours. No other file is ever removed.
"""

import collections
import contextlib
import hashlib
import os
import secrets
import shutil
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from megatron_pp.checkpoint.manifest import MANIFEST_FILE, Manifest, files_listed_in, manifest_bytes_in
from megatron_pp.checkpoint.remote.node_uploads import NodeUploads
from megatron_pp.checkpoint.step_folders import ABANDONED_SUFFIX, CHECKPOINTS_FOLDER, in_checkpoints
from megatron_pp.errors import DamagedCheckpointError
from megatron_pp.storage.files import TEMPORARY_SUFFIX, hidden_temporary_path
from megatron_pp.storage.store import Store, for_each_file

_INCOMPLETE, _WITHDRAWN = f"{MANIFEST_FILE}.incomplete", MANIFEST_FILE + ABANDONED_SUFFIX
_STATES = MANIFEST_FILE, _WITHDRAWN, _INCOMPLETE
"""The names that a copy's manifest may have. A killed job may leave two, and then the earlier in this list counts."""


@dataclass
class Copy:
    """The copy of one checkpoint: a folder under the mirror's checkpoints/."""

    sizes: dict[str, int] = field(default_factory=dict)
    """The size of each file in it."""
    state: str | None = None
    """The name of its manifest, which is one of `_STATES`, or None if it has none."""
    manifest_bytes: bytes | None = None
    is_complete: bool = False
    """Whether all of its files are there with the right sizes. Checksums are verified only by a download."""

    @property
    def has_manifest(self) -> bool:
        return self.state == MANIFEST_FILE

    @property
    def is_withdrawn(self) -> bool:
        return self.state == _WITHDRAWN

    @property
    def is_incomplete(self) -> bool:
        return self.state == _INCOMPLETE

    def listed_files(self) -> set[str]:
        """Returns the files that are there, and that its manifest lists."""
        return self.sizes.keys() & files_listed_in(self.manifest_bytes)


class MirroredCheckpoints:
    """The checkpoints in a mirror. One thread at a time may use it, and must call `survey` again after an error."""

    def __init__(self, store: Store, uploads: NodeUploads) -> None:
        self._store, self._uploads = store, uploads
        self.copies: dict[str, Copy] = {}
        """Each folder by its name, as of the last `survey` and the changes since."""
        self._listings: dict[str, dict[str, Any]] = {}

    def survey(self) -> None:
        """Lists the mirror once, and reads the manifests of the folders that have changed."""
        listings: dict[str, dict[str, Any]] = collections.defaultdict(dict)
        for path, facts in self._store.files_under(CHECKPOINTS_FOLDER).items():
            name, _, inside = path.partition("/")
            listings[name][inside] = facts
        self.copies = {
            name: self.copies[name] if self._listings.get(name) == files else self._inspect(name, files)
            for name, files in listings.items()
        }
        self._listings = listings

    def _inspect(self, name: str, files: dict[str, Any]) -> Copy:
        copy = Copy({file: facts["size"] for file, facts in files.items()})
        if state := next((state for state in _STATES if state in files), None):
            copy.state, copy.manifest_bytes = state, self._store.read(in_checkpoints(name, state))
        if state == MANIFEST_FILE and (listed := files_listed_in(copy.manifest_bytes)):
            copy.is_complete = all(copy.sizes.get(file) == size for file, size in listed.items())
        return copy

    def has(self, name: str, manifest_bytes: bytes | None = None) -> bool:
        """Returns whether there is a complete copy of this name, and with this manifest if one is given."""
        copy = self.copies.get(name)
        return copy is not None and copy.is_complete and manifest_bytes in (None, copy.manifest_bytes)

    def upload(self, source: Path, name: str, manifest_bytes: bytes, is_wanted: Callable[[], bool]) -> bool:
        """Sends the files that have not arrived yet, and returns whether it went on to the end.

        A complete or withdrawn checkpoint of that name must have been quarantined first. `finish` completes the copy.
        """
        self._uploads.settle()
        listed = files_listed_in(manifest_bytes)
        if (copy := self.copies.get(name)) and copy.manifest_bytes != manifest_bytes:
            self.remove(name)
            self._remove_files(name, listed.keys() & copy.sizes)  # or one of them might pass for a file that arrived
        copy = self._set_state(name, _INCOMPLETE, manifest_bytes)
        missing = [file for file, size in listed.items() if copy.sizes.get(file) != size]
        copy.sizes |= listed
        self._uploads.send(source, in_checkpoints(name), missing, in_checkpoints(name, _INCOMPLETE), is_wanted)
        return is_wanted()

    def finish(self, name: str) -> None:
        """Marks an uploaded copy as complete, by giving its manifest its final name."""
        self._set_state(name, MANIFEST_FILE).is_complete = True

    def withdraw(self, name: str) -> None:
        """Stops jobs from resuming from a copy. It takes two requests; `quarantine_withdrawn` copies all files."""
        self._set_state(name, _WITHDRAWN)

    def quarantine_withdrawn(self, name: str) -> str:
        """Makes a withdrawn folder a checkpoint again, under a name that only a person will use. Returns its URL."""
        copy = self.copies[name]
        content = copy.manifest_bytes or b""
        quarantined = f"{name}{ABANDONED_SUFFIX}-{hashlib.sha256(content).hexdigest()[:8]}"
        for_each_file(
            lambda file: self._store.copy(in_checkpoints(name, file), in_checkpoints(quarantined, file)),
            copy.listed_files(),
        )
        self._store.write(in_checkpoints(quarantined, MANIFEST_FILE), content)
        self.remove(name)
        return self._store.shown(in_checkpoints(quarantined))

    def remove(self, name: str) -> None:
        """Removes the files that a copy's manifest lists, and then the manifest."""
        if self.copies[name].state is not None:
            self._remove_files(name, self._set_state(name, _INCOMPLETE).listed_files())
            self._remove_files(name, [_INCOMPLETE])
            self._store.remove_empty_folders(in_checkpoints(name))

    def clear_old_states(self, name: str) -> None:
        """Removes what a change of state leaves behind, if a kill has not let it finish."""
        copy = self.copies[name]
        leftovers = {*_STATES, *(state + TEMPORARY_SUFFIX for state in _STATES)} - {copy.state}
        self._remove_files(name, leftovers & copy.sizes.keys())

    def _set_state(self, name: str, state: str, manifest_bytes: bytes | None = None) -> Copy:
        """Writes the copy's manifest under the name `state`, and removes it under any other."""
        copy = self.copies.setdefault(name, Copy())
        self._listings.pop(name, None)
        content = manifest_bytes or copy.manifest_bytes or b""
        if copy.state != state:
            self._store.write(in_checkpoints(name, state), content)
        copy.state, copy.manifest_bytes, copy.is_complete = state, content, False
        copy.sizes.pop(state + TEMPORARY_SUFFIX, None)
        copy.sizes[state] = len(content)
        self.clear_old_states(name)
        return copy

    def _remove_files(self, name: str, files: Iterable[str]) -> None:
        if not (files := sorted(files)):
            return
        self._listings.pop(name, None)
        for_each_file(lambda file: self._store.remove_file(in_checkpoints(name, file)), files)
        copy = self.copies[name]
        copy.sizes = {file: size for file, size in copy.sizes.items() if file not in files}
        if copy.state in files:
            copy.state, copy.manifest_bytes = None, None


def manifest_to_upload(folder: Path) -> bytes:
    """Returns a local checkpoint's manifest, or raises DamagedCheckpointError if a file is missing or truncated.

    It checks only the sizes, since checksums would read every file a second time.
    """
    try:
        content = (folder / MANIFEST_FILE).read_bytes()
        for name, facts in Manifest.parse(content, folder.name).files.items():
            if (folder / name).stat().st_size != facts["bytes"]:
                raise DamagedCheckpointError(f"its {name} has the wrong size")
        return content
    except FileNotFoundError as error:
        raise DamagedCheckpointError(f"its {Path(error.filename).name} is missing") from None


@contextlib.contextmanager
def pinned(folder: Path) -> Iterator[Path]:
    """Yields hard links to a manifest and the files that it lists, which cost no space and outlive their pruning.

    On a file system without links, it yields the folder itself.
    """
    # The name is new each time, since other nodes may have cached what an earlier one held.
    links = hidden_temporary_path(folder.with_name(f"uploading-{secrets.token_hex(4)}"))
    try:
        for name in (MANIFEST_FILE, *files_listed_in(manifest_bytes_in(folder))):
            (links / name).parent.mkdir(parents=True, exist_ok=True)
            os.link(folder / name, links / name)
        source = links
    except OSError:
        source = folder
    try:
        yield source
    finally:
        shutil.rmtree(links, ignore_errors=True)
