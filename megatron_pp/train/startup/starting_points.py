"""Searches for the checkpoint that a job starts from, in the one order that start-up, dry runs and rollbacks share.

1. The run's own folder and its mirror are searched together. A checkpoint there makes the job a resume.
2. Otherwise `branch_from` makes it a branch, which continues the training of another run.
3. Otherwise the run is new, and takes its weights from `init_from` if that is set.

The checkpoint of `branch_from` or `init_from` is called the parent. At start-up the search is made twice. `peek` only
reads manifests, in one process, to resolve the config. `find` then downloads and verifies the files on all ranks.
"""

import functools
import logging
from collections.abc import Callable
from pathlib import Path
from typing import Literal, NamedTuple

from megatron_pp.checkpoint.remote.download import SECONDS_FOR_A_LOOK, RemoteSource
from megatron_pp.checkpoint.search import (
    ALL_STEPS,
    Found,
    LocalSource,
    Source,
    last_checkpoint,
    require_no_lost_checkpoint,
    search,
)
from megatron_pp.checkpoint.step_folders import CHECKPOINTS_FOLDER, DOWNLOADS_FOLDER, REFERENCE_FOLDER, Checkpoint
from megatron_pp.distributed.long_work import run_long_on_rank_0
from megatron_pp.distributed.mesh import Mesh
from megatron_pp.distributed.process import current_place
from megatron_pp.errors import DamagedCheckpointError, StoreDownError, StoreError
from megatron_pp.experiment.experiment import Experiment
from megatron_pp.storage.retry import Retry
from megatron_pp.storage.store import Store
from megatron_pp.train.mirror.source import MirrorSource, OwnMirrorSource
from megatron_pp.train.state.identity import BRANCH_KEY, INIT_KEY, MIRROR_KEY, RequestedExperiment, saved_identity
from megatron_pp.utils.urls import is_url, without_credentials

logger = logging.getLogger(__name__)

Kind = Literal["new", "resume", "branch"]
Purpose = Literal["start", "look", "rollback"]
"""Why a search is made. Only a start waits long for an object store.

A look, such as a dry run makes, also does without a store that it cannot reach.
"""

_LONGEST_OUTAGE_SECONDS = 120  # all ranks are idle meanwhile


class Findings(NamedTuple):
    """The result of `StartingPoints.peek`, which has verified no checkpoint."""

    kind: Kind = "new"
    checkpoint: Checkpoint | None = None
    missing_parent: str | None = None
    """The key and value of `branch_from` or `init_from`, if the run needs that checkpoint and none was found."""
    warnings: tuple[str, ...] = ()
    """A warning for each place that a dry run could not reach."""


class _Parent(NamedTuple):
    """The value of `branch_from` or `init_from`, with its key and the kind of start that it gives."""

    kind: Kind
    key: str
    location: str


class StartingPoints:
    """The places that may hold the first checkpoint of one experiment in one folder."""

    def __init__(
        self, exp: Experiment, run: Path | None, purpose: Purpose, requested: RequestedExperiment | None = None
    ) -> None:
        """`run` is the run's folder, if it has one yet. With `requested`, another experiment's mirror is refused."""
        self._exp = exp
        self._run = run
        self._purpose = purpose
        self._requested = requested
        self._stores: dict[str, Store] = {}
        self.own_steps: set[int] = set()
        """The steps that the run's folder and its mirror hold. `find` sets it."""
        self.mirror_was_searched = True
        """Whether the mirror answered, if there is one. `find` sets it."""

    def peek(self) -> Findings:
        """Finds the checkpoint from manifests alone, in one process.

        It changes nothing, and leaves damage to `find`.
        """
        self._exp.checkpoint_cfg.validate()
        warnings: list[str] = []
        if own := self._peek_at(self._own_sources, warnings, self._require_the_mirror):
            return Findings("resume", own, warnings=tuple(warnings))
        if (parent := self._parent()) is None:
            return Findings(warnings=tuple(warnings))
        checkpoint = self._peek_at([self._source_of(parent)], warnings, Found.require_all_listed)
        missing = None if checkpoint else f"{parent.key}={without_credentials(parent.location)}"
        return Findings(parent.kind, checkpoint, missing, tuple(warnings))

    def _peek_at(
        self, sources: list[Source], warnings: list[str], require: Callable[[Found], None]
    ) -> Checkpoint | None:
        try:
            found = search(sources, None)
        except DamagedCheckpointError:
            return None
        if self._purpose == "start":
            require(found)
        elif found.unlisted:
            warnings.append(f"{found.unlisted.problem}, so the recipe was checked without it")
        return found.checkpoint

    def find(self, mesh: Mesh) -> tuple[Kind, Checkpoint | None]:
        """Returns the kind of start and its checkpoint, which is verified and on disk. Every rank calls it."""
        if own := self._own_checkpoint(mesh):
            return "resume", own
        parent = self._parent()
        return (parent.kind, self.parent_checkpoint(mesh)) if parent else ("new", None)

    def own_checkpoint_among(self, steps: range, mesh: Mesh) -> Found:
        """Searches the run's folder and its mirror for a checkpoint to go back to. Every rank calls it."""
        found = search(self._own_sources, mesh, steps)
        if found.checkpoint and mesh.rank == 0:
            for fault in found.faults:
                logger.warning("%s; it is not deleted, and %s is used", fault, found.checkpoint.folder.name)
        return found

    def parent_checkpoint(self, mesh: Mesh, key: str | None = None) -> Checkpoint | None:
        """Returns the checkpoint that `key` names, or else the first of `branch_from` and `init_from` that is set."""
        if (parent := self._parent(key)) is None:
            return None
        checkpoint = last_checkpoint(self._source_of(parent), mesh)
        if parent.kind == "new":
            logger.info("starting from the weights of %s", checkpoint.folder)
        return checkpoint

    def _parent(self, key: str | None = None) -> _Parent | None:
        cfg = self._exp.checkpoint_cfg
        parents = _Parent("branch", BRANCH_KEY, cfg.branch_from or ""), _Parent("new", INIT_KEY, cfg.init_from or "")
        return next((parent for parent in parents if parent.location and key in (None, parent.key)), None)

    def _own_checkpoint(self, mesh: Mesh) -> Checkpoint | None:
        """Returns the run's newest usable checkpoint, if it has one, and checks that its mirror can be used."""
        found = self.own_checkpoint_among(ALL_STEPS, mesh)
        mirror = self._mirror
        self.own_steps = found.steps
        self.mirror_was_searched = found.unlisted is None
        self._require_the_mirror(found)
        places = " or ".join(source.shown("") for source in self._own_sources)
        elsewhere = "another trainer_cfg.output_dir" + (", with another mirror" if mirror else "")
        require_no_lost_checkpoint(found, places, advice=f"restore one from a backup, or start again in {elsewhere}")
        if mirror and found.unlisted:
            logger.info("%s does not answer, so the job goes on from its own folder", mirror.store)
        elif mirror:
            run_long_on_rank_0(mesh, mirror.require_writable)
            if checkpoint := found.checkpoint:
                run_long_on_rank_0(mesh, lambda: mirror.reconcile_with_folder(checkpoint.folder))
                self._restore_a_lost_reference(mirror, checkpoint, mesh)
        return found.checkpoint

    def _require_the_mirror(self, found: Found) -> None:
        """Raises if the mirror could not be listed, unless that is an outage and the run's folder has a checkpoint."""
        if (error := found.unlisted) and not error.is_transient:
            raise error
        if error and found.checkpoint is None:
            raise StoreDownError(
                f"{self._run} has no usable checkpoint, and the mirror may have one: {error.problem}",
                advice=f"{error.advice or 'wait for it'}. To start from step 0 without a mirror, unset {MIRROR_KEY}",
                on_every_rank=True,
            )

    def _restore_a_lost_reference(self, mirror: MirrorSource, checkpoint: Checkpoint, mesh: Mesh) -> None:
        """Downloads the frozen reference model from the mirror, if the run has one and its folder has lost it."""
        if (identity := saved_identity(checkpoint)) and identity.has_reference:
            folder = checkpoint.folder.with_name(REFERENCE_FOLDER)
            if not run_long_on_rank_0(mesh, folder.exists):
                mirror.fetch_reference(mesh)

    @functools.cached_property
    def _mirror(self) -> MirrorSource | None:
        if (url := self._exp.checkpoint_cfg.mirror) is None:
            return None
        kind = OwnMirrorSource if self._purpose == "rollback" else MirrorSource
        return kind(self._store(url, MIRROR_KEY), self._exp, self._run, self._requested)

    @property
    def _own_sources(self) -> list[Source]:
        # A damaged LoRA base does not make the run's own checkpoints unusable, since it can be made again.
        local = self._run and LocalSource(self._run / CHECKPOINTS_FOLDER, with_base=False)
        return [source for source in (local, self._mirror) if source]

    def _source_of(self, parent: _Parent) -> Source:
        """Returns the source to search for a parent.

        A parent at a URL is downloaded into the run's folder, and stays there until the run has saved.
        """
        if not is_url(parent.location):
            return LocalSource(Path(parent.location))
        downloads = self._run / DOWNLOADS_FOLDER if self._run else Path()
        return RemoteSource(self._store(parent.location, parent.key), downloads, with_reference=parent.kind == "branch")

    def _store(self, url: str, key: str) -> Store:
        """Returns the store at `url`. It is opened once, so that `peek` and `find` together wait for an outage once."""
        longest = _LONGEST_OUTAGE_SECONDS if self._purpose == "start" else SECONDS_FOR_A_LOOK
        seconds = min(60 * self._exp.checkpoint_cfg.retry_minutes, longest)

        def warn(error: BaseException) -> None:
            if self._purpose == "start" and current_place().rank == 0 and isinstance(error, StoreError):
                logger.warning("%s; the job tries again for %.3g seconds", error.problem, seconds)

        if key not in self._stores:
            self._stores[key] = Store(url, key, Retry(seconds, warn))
        return self._stores[key]
