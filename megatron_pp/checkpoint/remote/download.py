"""Downloads checkpoints from an object store, as a source for checkpoint/search.py.

Each rank downloads its own shards into a shared temporary folder and verifies their checksums. Rank 0 retries the files
that another rank failed to get, and then gives the folder its final name. A download that was interrupted keeps the
files that have arrived.
"""

import functools
import logging
import posixpath
import shutil
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

from megatron_pp.checkpoint.manifest import MANIFEST_FILE, Manifest, describe_file, manifest_bytes_in, rank_of_file
from megatron_pp.checkpoint.step_folders import (
    CHECKPOINTS_FOLDER,
    DAMAGED_SUFFIX,
    REFERENCE_FOLDER,
    Checkpoint,
    damage_of,
    require_not_quarantined,
)
from megatron_pp.distributed.long_work import run_long_on_each_rank, run_long_on_rank_0
from megatron_pp.distributed.mesh import Mesh
from megatron_pp.errors import CheckpointError, DamagedCheckpointError, StoreError
from megatron_pp.storage.files import hidden_temporary_path, publish_folder, quarantine, sync_to_disk, write_synced
from megatron_pp.storage.store import Store, for_each_file, require_inside
from megatron_pp.utils.seeds import derive_seed

logger = logging.getLogger(__name__)

SECONDS_FOR_A_LOOK = 15
"""The time for which a command that can do without a store waits for it."""


class RemoteCheckpoint(NamedTuple):
    """A folder whose manifest is in the store. That is written last, so its copy was once complete."""

    name: str
    manifest: Manifest
    manifest_bytes: bytes


class RemoteSource:
    """A URL of one checkpoint, a run's folder or its mirror, or a folder of checkpoints."""

    def __init__(self, store: Store, root: Path = Path(), with_reference: bool = False) -> None:
        """Downloads go under `root`. With `with_reference`, so does the frozen model of a loss such as DPO."""
        self.store, self._root, self._with_reference = store, root, with_reference

    def names(self) -> list[str]:
        if self.store.read(MANIFEST_FILE) is not None:
            require_not_quarantined(posixpath.basename(self.shown("").partition("?")[0].rstrip("/")), str(self.store))
            return [""]
        return self._names_in(CHECKPOINTS_FOLDER) or self._names_in("")

    def _names_in(self, folder: str) -> list[str]:
        return [posixpath.join(folder, name) for name in self.store.names_in(folder)]

    def shown(self, name: str) -> str:
        return self.store.shown(name)

    def peek(self, name: str) -> Checkpoint | None:
        """Reads the manifest alone. Nothing is downloaded, so the returned checkpoint's folder does not exist."""
        remote = self._read_step(name)
        return remote and Checkpoint(Path(self.shown(name)), remote.manifest)

    def fetch(self, name: str, mesh: Mesh) -> Checkpoint | None:
        if (remote := run_long_on_rank_0(mesh, lambda: self._read_step(name))) is None:
            return None
        size = sum(facts["bytes"] for facts in remote.manifest.files.values())
        logger.info("fetching %s (%.3g GB)", self.shown(name), size / 1e9)
        folder = self._folder_for(name)
        self._download(remote, folder, mesh, lambda: self._fetch_what_goes_with(remote, folder, mesh))
        return Checkpoint(folder, remote.manifest)

    def _folder_for(self, name: str) -> Path:
        """Returns the download's local folder. Each URL has its own, so runs never share a reference model."""
        parent, last_part = posixpath.split(self.shown(name).rstrip("/"))
        return self._root / f"{derive_seed(parent) % 16**8:08x}" / last_part

    def _read_step(self, name: str) -> RemoteCheckpoint | None:
        if (remote := self._read(name)) is None:
            raise DamagedCheckpointError(f"{self.shown(name)} has no {MANIFEST_FILE}, so its copy is not complete")
        return remote

    def _read(self, name: str) -> RemoteCheckpoint | None:
        if (content := self.store.read(posixpath.join(name, MANIFEST_FILE))) is None:
            return None
        manifest = Manifest.parse(content, self.shown(name))
        require_inside(manifest.files, self.shown(name))
        return RemoteCheckpoint(name, manifest, content)

    def _fetch_what_goes_with(self, remote: RemoteCheckpoint, folder: Path, mesh: Mesh) -> None:
        """Downloads what a checkpoint needs beside it.

        It runs before `folder` appears, so that a job which is killed meanwhile fetches all of it again.
        """
        if self._with_reference:
            self._download_if_there(_beside(remote.name, REFERENCE_FOLDER), folder.with_name(REFERENCE_FOLDER), mesh)

    def _download_if_there(self, name: str, folder: Path, mesh: Mesh) -> bool:
        if remote := run_long_on_rank_0(mesh, lambda: self._read(name)):
            self._download(remote, folder, mesh)
        return remote is not None

    def _download(
        self, remote: RemoteCheckpoint, folder: Path, mesh: Mesh, before_it_appears: Callable[[], None] = lambda: None
    ) -> None:
        """Fetches a checkpoint and its LoRA base. `folder` appears only when all checksums match."""
        # A base is named after its weights' fingerprint, so any intact one of that name will do.
        base = remote.manifest.base_folder(folder)
        if (
            base
            and not _is_intact(base, mesh)
            and not self._download_if_there(_beside(remote.name, base.name), base, mesh)
        ):
            raise DamagedCheckpointError(
                f"the frozen base {base.name} of {self.shown(remote.name)} is missing", on_every_rank=True
            )
        has_this_manifest = run_long_on_rank_0(mesh, lambda: manifest_bytes_in(folder) == remote.manifest_bytes)
        if has_this_manifest and _is_intact(folder, mesh):
            return before_it_appears()
        temporary = hidden_temporary_path(folder)
        own_files = [file for file in remote.manifest.files if rank_of_file(file, mesh.world_size) == mesh.rank]
        failed = mesh.gather_object(
            run_long_on_each_rank(mesh, lambda: self._try_files(remote, own_files, temporary, mesh.rank))
        )
        run_long_on_rank_0(
            mesh, lambda: self._fetch_files(remote, [file for files in failed for file in files], temporary)
        )
        before_it_appears()
        run_long_on_rank_0(mesh, lambda: _publish(remote, temporary, folder))

    def _try_files(self, remote: RemoteCheckpoint, files: list[str], temporary: Path, rank: int) -> list[str]:
        """Downloads a rank's files, and returns those that are left to rank 0, which alone may reach the store."""
        try:
            for_each_file(functools.partial(self._fetch_file, remote, temporary), files)
        except (StoreError, DamagedCheckpointError) as error:
            if rank or isinstance(error, DamagedCheckpointError):
                return files
            raise
        return []

    def _fetch_files(self, remote: RemoteCheckpoint, files: Iterable[str], temporary: Path) -> None:
        try:
            for_each_file(functools.partial(self._fetch_file, remote, temporary), files)
        except DamagedCheckpointError:
            shutil.rmtree(temporary, ignore_errors=True)
            raise

    def _fetch_file(self, remote: RemoteCheckpoint, temporary: Path, file: str) -> None:
        """Downloads and verifies one file, unless an earlier attempt has already fetched it."""
        path = temporary / file
        name = posixpath.join(remote.name, file)
        expected = remote.manifest.files[file]
        try:
            if path.exists() and describe_file(path) == expected:
                return
            if not self.store.download(name, path):
                raise DamagedCheckpointError(f"{self.shown(name)} is missing")
            if describe_file(path) != expected:
                raise DamagedCheckpointError(f"{self.shown(name)} does not match its checksum")
            sync_to_disk(path)
        except OSError as error:
            raise cannot_download_to(temporary.parent, error) from error


def _beside(name: str, other: str) -> str:
    return posixpath.normpath(posixpath.join(name, "..", other))


def _is_intact(folder: Path, mesh: Mesh) -> bool:
    """Returns whether `folder` exists and its checksums match.

    Only rank 0 tests whether it exists, since NFS would make the other nodes cache that it does not.
    """
    return mesh.broadcast_object(mesh.rank == 0 and folder.exists()) and damage_of(folder, mesh) is None


def _publish(remote: RemoteCheckpoint, temporary: Path, folder: Path) -> None:
    """Adds the manifest to the temporary folder and renames it. A damaged folder of that name is quarantined."""
    try:
        for path in temporary.glob("*.distcp"):  # an earlier try may have fetched this step as another layout saved it
            if path.name not in remote.manifest.files:
                path.unlink()
        write_synced(temporary / MANIFEST_FILE, remote.manifest_bytes)
        if folder.exists():
            quarantine(folder, DAMAGED_SUFFIX)
        publish_folder(temporary, folder)
    except OSError as error:
        raise cannot_download_to(folder.parent, error) from error


def cannot_download_to(folder: Path, error: OSError) -> CheckpointError:
    return CheckpointError(
        f"cannot download to {folder}: {error.strerror or error}", advice="free space or fix the folder"
    )
