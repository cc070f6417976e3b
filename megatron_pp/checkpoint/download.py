"""Finds checkpoints in an object store, and copies them to a local folder. One process does it."""

import contextlib
import logging
import posixpath
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

from megatron_pp.checkpoint.history import (
    CHECKPOINTS_FOLDER,
    DAMAGED_SUFFIX,
    REFERENCE_FOLDER,
    faults_after,
    last_checkpoint_is_unusable,
    require_not_set_aside,
    step_of,
)
from megatron_pp.checkpoint.manifest import MANIFEST_FILE, Manifest, describe_file
from megatron_pp.errors import CheckpointError, DamagedCheckpointError
from megatron_pp.storage.files import hidden_draft, publish_folder, set_aside, sync_to_disk, write_synced
from megatron_pp.storage.store import Store, for_each_file, require_inside

logger = logging.getLogger(__name__)


class RemoteCheckpoint(NamedTuple):
    """One whose manifest is there. That is written last, so its copy was once complete."""

    store: Store
    name: str
    """Of its folder in the store. Empty if the store's URL is the checkpoint itself."""
    manifest: Manifest
    manifest_bytes: bytes

    @staticmethod
    def at(store: Store, name: str) -> "RemoteCheckpoint | None":
        path = posixpath.join(name, MANIFEST_FILE)
        if (content := store.read(path)) is None:
            return None
        return RemoteCheckpoint(store, name, Manifest.parse(content, store.shown(name)), content)

    def __str__(self) -> str:
        return self.store.shown(self.name)

    def sibling(self, name: str) -> "RemoteCheckpoint | None":
        return RemoteCheckpoint.at(self.store, posixpath.join(self.name, "..", name))


def remote_steps(store: Store, root: str = CHECKPOINTS_FOLDER) -> dict[int, str]:
    """The name of each step's folder, newest first. Some may be half-copied."""
    found = {step: posixpath.join(root, name) for name in store.names_in(root) if (step := step_of(name)) is not None}
    return dict(sorted(found.items(), reverse=True))


def names_of_checkpoints(store: Store) -> Iterator[str]:
    """Newest first, for a URL that is one checkpoint, a run or its mirror, or a folder of checkpoints."""
    if store.read(MANIFEST_FILE) is not None:
        yield ""
    else:
        yield from (remote_steps(store) or remote_steps(store, "")).values()


def first_usable(
    store: Store, names: Iterator[str], use: Callable[[RemoteCheckpoint], object], faults: list[str]
) -> RemoteCheckpoint | None:
    """The first for which `use` finds no damage. What was wrong with those before it is added to `faults`."""
    for name in names:
        try:
            if checkpoint := RemoteCheckpoint.at(store, name):
                use(checkpoint)
                return checkpoint
        except DamagedCheckpointError as error:
            faults.append(str(error))
    return None


def use_last_checkpoint(store: Store, use: Callable[[RemoteCheckpoint], object]) -> RemoteCheckpoint:
    """Calls `use` on the last checkpoint at a URL. `use` raises DamagedCheckpointError if its files are damaged."""
    require_not_set_aside(posixpath.basename(store.shown("").partition("?")[0].rstrip("/")), str(store))
    faults: list[str] = []
    for name in names_of_checkpoints(store):
        try:
            if (checkpoint := RemoteCheckpoint.at(store, name)) is None:
                raise DamagedCheckpointError(f"{store.shown(name)} has no {MANIFEST_FILE}, so its copy is not complete")
            if (step := step_of(posixpath.basename(name))) is not None:
                faults += faults_after(step, store.names_in(posixpath.dirname(name)))
            if not faults:
                use(checkpoint)
                return checkpoint
        except DamagedCheckpointError as error:
            faults.append(str(error))
            continue
        raise last_checkpoint_is_unusable(str(store), faults, str(checkpoint))
    raise CheckpointError(
        f"{store} holds no usable checkpoint{f' ({faults[0]})' if faults else ''}; "
        "name a run's mirror, a copy of its output_dir, or a checkpoints/step_N folder in either"
    )


def download(checkpoint: RemoteCheckpoint, folder: Path, before_it_appears: Callable[[], None] = lambda: None) -> None:
    """With its LoRA base. `folder` appears only when all checksums match. A second try keeps the files that do."""
    if base := checkpoint.manifest.base_folder(folder):
        _download_base(checkpoint, base)
    if _is_whole(folder) and (folder / MANIFEST_FILE).read_bytes() == checkpoint.manifest_bytes:
        return before_it_appears()
    draft, files = hidden_draft(folder), checkpoint.manifest.files
    require_inside(files, str(checkpoint))

    def fetch(name: str) -> None:
        path = draft / name
        if path.exists() and describe_file(path) == files[name]:
            return
        if not checkpoint.store.download(posixpath.join(checkpoint.name, name), path):
            raise DamagedCheckpointError(f"{checkpoint}/{name} is missing")
        if describe_file(path) != files[name]:
            raise DamagedCheckpointError(f"{checkpoint}/{name} does not match its checksum")
        sync_to_disk(path)

    draft.mkdir(parents=True, exist_ok=True)
    try:
        for_each_file(fetch, files)
    except DamagedCheckpointError:
        shutil.rmtree(draft, ignore_errors=True)
        raise
    write_synced(draft / MANIFEST_FILE, checkpoint.manifest_bytes)
    before_it_appears()
    if folder.exists():
        set_aside(folder, DAMAGED_SUFFIX)
    publish_folder(draft, folder)


def download_reference(checkpoint: RemoteCheckpoint, root: Path) -> None:
    """The frozen model of a loss such as DPO, if there is one beside the checkpoint."""
    if reference := checkpoint.sibling(REFERENCE_FOLDER):
        download(reference, root / REFERENCE_FOLDER)


def _download_base(checkpoint: RemoteCheckpoint, folder: Path) -> None:
    """A base is named for its weights, so any whole one of that name will do."""
    if not _is_whole(folder):
        if (base := checkpoint.sibling(folder.name)) is None:
            raise DamagedCheckpointError(f"the frozen base {folder.name} of {checkpoint} is missing")
        download(base, folder)


def _is_whole(folder: Path) -> bool:
    with contextlib.suppress(DamagedCheckpointError):
        Manifest.read(folder).verify_files(folder)
        return True
    return False


@contextlib.contextmanager
def explaining_local_errors(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        reason = error.strerror or error
        raise CheckpointError(f"cannot download to {folder}: {reason}; free space or fix the folder") from error
