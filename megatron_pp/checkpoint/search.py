"""Finds the newest usable checkpoint in a list of sources, each of them local or remote.

Rank 0 lists every source. The search then tries the steps of all of them together, from the newest down, and takes the
first whose files match its manifest. Where two sources have a step, the earlier in the list comes first.

Without a mesh, one process only peeks: it reads manifests and no tensors, and changes nothing. That finds what the full
search would if no file is damaged.
"""

import contextlib
import functools
import os
import posixpath
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

from megatron_pp.checkpoint.distributed_checkpoint import METADATA_FILE
from megatron_pp.checkpoint.manifest import MANIFEST_FILE, Manifest
from megatron_pp.checkpoint.step_folders import (
    CHECKPOINTS_FOLDER,
    DAMAGED_SUFFIX,
    Checkpoint,
    faults_after,
    real_name,
    require_not_quarantined,
    step_of,
    verified,
)
from megatron_pp.distributed.long_work import run_long_on_rank_0
from megatron_pp.distributed.mesh import Mesh
from megatron_pp.errors import CheckpointError, DamagedCheckpointError, StoreError
from megatron_pp.storage.retry import retried
from megatron_pp.utils.urls import without_credentials

ALL_STEPS = range(sys.maxsize)


class Source(Protocol):
    """A place that holds checkpoints. `peek` and `fetch` return None for a folder that does not count as one."""

    def names(self) -> list[str]:
        """Returns the paths of its folders, such as `checkpoints/step_8`, or `[""]` if it is one checkpoint."""

    def shown(self, name: str) -> str:
        """Returns the path or URL of a folder, for a message."""

    def peek(self, name: str) -> Checkpoint | None:
        """Reads the manifest alone, on one process."""

    def fetch(self, name: str, mesh: Mesh) -> Checkpoint | None:
        """Returns the checkpoint, on disk and verified, or raises DamagedCheckpointError. Every rank calls it."""


class LocalSource:
    """A local path of one checkpoint, of a run's folder, or of a folder of checkpoints."""

    def __init__(self, path: Path, with_base: bool = True) -> None:
        """Without `with_base`, a LoRA checkpoint is usable even if its frozen base is not."""
        self._path, self._with_base = path.expanduser(), with_base

    def names(self) -> list[str]:
        try:
            listed = self._list("")
            if {MANIFEST_FILE, METADATA_FILE} & set(listed) and CHECKPOINTS_FOLDER not in listed:
                require_not_quarantined(real_name(self._path), str(self._path))
                return [""]
            return self._list(CHECKPOINTS_FOLDER) or listed
        except OSError as error:
            raise CheckpointError(
                f"cannot list {error.filename or self._path}: {error.strerror}", advice="fix that and run again"
            ) from error

    def _list(self, folder: str) -> list[str]:
        try:
            names = retried(functools.partial(os.listdir, self._path / folder))
        except (FileNotFoundError, NotADirectoryError):
            return []
        return [posixpath.join(folder, name) for name in names]

    def shown(self, name: str) -> str:
        return str(self._path / name)

    def peek(self, name: str) -> Checkpoint:
        return Checkpoint(self._path / name, Manifest.read(self._path / name))

    def fetch(self, name: str, mesh: Mesh) -> Checkpoint:
        return verified(self._path / name, mesh, self._with_base)


class Found(NamedTuple):
    """The outcome of a search."""

    checkpoint: Checkpoint | None
    faults: list[str]
    """A description of what is wrong with each checkpoint that was skipped."""
    folders: list[str]
    """The name of every folder in the sources, including the quarantined ones."""
    unlisted: StoreError | None
    """The error of a source that could not be listed. It may hold a later checkpoint."""

    @property
    def steps(self) -> set[int]:
        return {step for step in map(step_of, self.folders) if step is not None}

    def require_all_listed(self) -> None:
        if self.unlisted:
            raise self.unlisted


class _Candidate(NamedTuple):
    step: int
    source: int
    """The index of its source in the search's list."""
    name: str


def search(
    sources: Sequence[Source], mesh: Mesh | None, steps: range = ALL_STEPS, only_the_last: bool = False
) -> Found:
    """Finds the newest usable checkpoint among `steps`. Every rank of `mesh` calls it.

    With `only_the_last`, it does not fall back: if a later checkpoint is damaged or quarantined, it raises
    DamagedCheckpointError, which names the older checkpoint that it has peeked at.
    """
    listings, unlisted = run_long_on_rank_0(mesh, lambda: _list_all(sources)) if mesh else _list_all(sources)
    folders = [posixpath.basename(name) for names in listings for name in names]
    faults: list[str] = []
    for step, number, name in _candidates(listings, steps):
        source = sources[number]
        lost = faults + faults_after(step, folders) if only_the_last else []
        try:
            if mesh is None:
                checkpoint = source.peek(name)
            elif lost:
                checkpoint = run_long_on_rank_0(mesh, functools.partial(source.peek, name))
            else:
                checkpoint = source.fetch(name, mesh)
        except DamagedCheckpointError as error:
            if not name:  # the user has named this very checkpoint
                raise
            faults.append(f"{posixpath.basename(name)} is damaged: {error}")
            continue
        if checkpoint and lost:
            raise DamagedCheckpointError(
                f"the last checkpoint of {source.shown('')} cannot be used ({', '.join(lost)})",
                advice=f"restore it, or take the older step by naming {source.shown(name)}",
                on_every_rank=True,
            )
        if checkpoint:
            return Found(checkpoint, faults, folders, unlisted)
    return Found(None, faults, folders, unlisted)


def _list_all(sources: Sequence[Source]) -> tuple[list[list[str]], StoreError | None]:
    """Returns the folders of each source, and the error of a source that could not be listed, if any."""
    listings, unlisted = [], None
    for source in sources:
        try:
            listings.append(source.names())
        except StoreError as error:
            listings.append([])
            unlisted = error
            unlisted.on_every_rank = True
    return listings, unlisted


def _candidates(listings: list[list[str]], steps: range) -> list[_Candidate]:
    """Returns the folders that are among `steps`, newest first."""
    found = [
        _Candidate(step, number, name)
        for number, names in enumerate(listings)
        for name in names
        if (step := step_of(posixpath.basename(name)) if name else 0) is not None and step in steps
    ]
    return sorted(found, key=lambda candidate: (-candidate.step, candidate.source))


def require_no_lost_checkpoint(found: Found, place: str, advice: str) -> None:
    """Raises if a search found nothing although there were checkpoints, or because a source could not be listed."""
    if found.checkpoint:
        return
    found.require_all_listed()
    damaged_earlier = [name for name in sorted(found.folders) if name.startswith("step_") and DAMAGED_SUFFIX in name]
    if faults := found.faults + [f"{name} was quarantined earlier" for name in damaged_earlier]:
        raise DamagedCheckpointError(
            f"no checkpoint in {place} is usable ({', '.join(faults)})", advice=advice, on_every_rank=True
        )


def last_checkpoint(source: Source, mesh: Mesh) -> Checkpoint:
    """Returns the last checkpoint of a source that the user named, and never an older one, which is another model."""
    found, place = search([source], mesh, only_the_last=True), source.shown("")
    require_no_lost_checkpoint(found, place, advice="restore one from a backup, or name another run")
    if found.checkpoint is None:
        is_absent = isinstance(source, LocalSource) and not os.path.exists(place)
        raise CheckpointError(
            f"{place} {'does not exist' if is_absent else 'holds no checkpoint'}",
            advice="name a run's output_dir, or a checkpoints/step_N folder in it",
            on_every_rank=True,
        )
    return found.checkpoint


def find_checkpoint(path: Path, mesh: Mesh) -> Checkpoint:
    """Returns the last checkpoint under a local path."""
    if ":/" in str(path) and not path.exists():  # a Path keeps one slash of a URL's two
        raise CheckpointError(
            f"{without_credentials(str(path).replace(':/', '://', 1))} is a URL, which only checkpoint_cfg.init_from "
            "and branch_from take",
            advice="download it, and name the copy",
            on_every_rank=True,
        )
    return last_checkpoint(LocalSource(path), mesh)


def peek_checkpoint(path: Path) -> Checkpoint | None:
    """Peeks under a local path. Whatever is wrong there is left for `find_checkpoint` to report."""
    with contextlib.suppress(CheckpointError):
        return search([LocalSource(path)], None).checkpoint
    return None
