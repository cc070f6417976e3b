"""Restores a run from its mirror: lists the mirror's checkpoints for the search, and downloads into the run's folder.

With a checkpoint come the run's small files, its frozen reference model, and the older checkpoints that a rollback or a
failed SDC check may need.
"""

import contextlib
import logging
import posixpath
import re
from collections.abc import Iterator
from pathlib import Path

import msgspec

from megatron_pp.autotune.choice import KERNELS_FOLDER
from megatron_pp.checkpoint.manifest import MANIFEST_FILE, manifest_bytes_in
from megatron_pp.checkpoint.remote.download import RemoteCheckpoint, RemoteSource, cannot_download_to
from megatron_pp.checkpoint.step_folders import (
    ABANDONED_SUFFIX,
    CHECKPOINTS_FOLDER,
    REFERENCE_FOLDER,
    SUSPECT_SUFFIX,
    Checkpoint,
    in_checkpoints,
    saved_steps,
    step_folder,
    step_name,
    step_of,
)
from megatron_pp.distributed.long_work import run_long_on_rank_0
from megatron_pp.distributed.mesh import Mesh
from megatron_pp.errors import DamagedCheckpointError, StoreDownError
from megatron_pp.experiment.experiment import Experiment
from megatron_pp.experiment.moved_run import CONFIG_FILE
from megatron_pp.storage.files import EARLIER_SUFFIX, quarantine, write_atomically
from megatron_pp.storage.store import Store
from megatron_pp.storage.versioned_json import write_record
from megatron_pp.train.mirror.owner import (
    require_outside_other_checkpoints,
    require_outside_the_folder,
    require_own_mirror,
)
from megatron_pp.train.mirror.record import MIRROR_FILE, Claim, LocalRecord, read_claim
from megatron_pp.train.state.goodput import STARTS_FILE
from megatron_pp.train.state.identity import RequestedExperiment
from megatron_pp.train.state.resume import saved_training_state
from megatron_pp.train.state.retention import fallback_steps, needs_a_fallback
from megatron_pp.train.state.run_folder import METRICS_FILE

logger = logging.getLogger(__name__)

_RECORDS = METRICS_FILE, STARTS_FILE, "rollbacks.json", "layout.json"
_KERNEL_RECORD = re.compile(r"[0-9a-f]+\.json")
_WRITE_PROBE_FILE = ".trial"


def mirrored_records(kernel_files: list[str]) -> list[str]:
    """Returns the names of the small files that are mirrored with a run's config, given the files in its kernels/."""
    return [*_RECORDS, *(f"{KERNELS_FOLDER}/{name}" for name in kernel_files if _KERNEL_RECORD.fullmatch(name))]


class MirrorSource(RemoteSource):
    """A run's mirror, as a source for checkpoint/search.py. It leaves out the steps that the run has gone back from."""

    def __init__(self, store: Store, exp: Experiment, run: Path | None, requested: RequestedExperiment | None) -> None:
        """If `requested` is given, listing the mirror raises unless the mirror belongs to that experiment."""
        super().__init__(store)
        self._exp = exp
        self._run = run
        self._requested = requested
        self._claim: Claim | None = None
        self._steps: list[int] = []

    def names(self) -> list[str]:
        mirror = self._exp.checkpoint_cfg.mirror or ""
        if self._requested and self._run:
            require_outside_the_folder(mirror, self._run, self.store)
        self._claim = read_claim(self.store)
        if self._requested and self._claim:
            require_own_mirror(self._requested, self._run, self.store, self._claim)
        elif self._requested:
            require_outside_other_checkpoints(mirror, self.store)
        last = last_step_that_counts(self._run, self._claim) if self._run else None
        steps = (step for step in map(step_of, self.store.names_in(CHECKPOINTS_FOLDER)) if step is not None)
        self._steps = [step for step in steps if last is None or step <= last]
        return [in_checkpoints(step_name(step)) for step in self._steps]

    def require_writable(self) -> None:
        """Writes and deletes an empty file, so that a mirror which refuses writes is found before the first step."""
        with contextlib.suppress(StoreDownError):  # training does not wait for the mirror
            self.store.write(_WRITE_PROBE_FILE, b"")
            self.store.remove_file(_WRITE_PROBE_FILE)

    def fetch_reference(self, mesh: Mesh) -> None:
        """Downloads the frozen reference model of a loss such as DPO, if the mirror has one. Every rank calls it."""
        self._download_if_there(in_checkpoints(REFERENCE_FOLDER), self._folder_for(REFERENCE_FOLDER), mesh)

    def _folder_for(self, name: str) -> Path:
        assert self._run is not None
        return self._run / CHECKPOINTS_FOLDER / posixpath.basename(name)

    def _read_step(self, name: str) -> RemoteCheckpoint | None:
        """Returns None for a copy without a manifest, since that is an unfinished upload and not damage."""
        return self._read(name)

    def _fetch_what_goes_with(self, remote: RemoteCheckpoint, folder: Path, mesh: Mesh) -> None:
        run_long_on_rank_0(mesh, lambda: self._fetch_small_files(step_of(folder.name) or 0))
        self.fetch_reference(mesh)
        for step in run_long_on_rank_0(mesh, lambda: self._fallbacks_of(remote)):
            try:
                self._download_if_there(in_checkpoints(step_name(step)), step_folder(folder.parent, step), mesh)
            except DamagedCheckpointError as error:
                if mesh.rank == 0:
                    logger.warning("%s, so the run cannot fall back on step_%d", error.problem, step)

    def _fallbacks_of(self, newest: RemoteCheckpoint) -> list[int]:
        """Returns the older steps in the mirror that a run which resumes from `newest` may have to go back to."""
        state = saved_training_state(Checkpoint(Path(), newest.manifest))
        if state is None or not needs_a_fallback(self._exp.trainer_cfg):
            return []
        complete = [state.step]
        for step in (step for step in self._steps if step < state.step):
            with contextlib.suppress(DamagedCheckpointError):
                if self._read(in_checkpoints(step_name(step))):
                    complete.append(step)
        return sorted(fallback_steps(complete, state, self._exp.trainer_cfg) - {state.step})

    def _fetch_small_files(self, step: int) -> None:
        """Downloads the config and records that go with the checkpoint of `step`.

        If the folder had got as far as `step`, it keeps its own files. Otherwise those that differ are quarantined.
        """
        run = self._run
        assert run is not None and self._claim is not None
        try:
            write_record(run / MIRROR_FILE, msgspec.structs.replace(LocalRecord.of(run), run_id=self._claim.run_id))
            is_ahead = max(saved_steps(run / CHECKPOINTS_FOLDER), default=-1) < step
            for path, content in self._small_files_to_fetch(run, is_ahead):
                if path.exists() and not content.startswith(path.read_bytes()):
                    quarantine(path, EARLIER_SUFFIX)
                path.parent.mkdir(exist_ok=True)
                write_atomically(path, content.decode(errors="replace"))
        except OSError as error:
            raise cannot_download_to(run, error) from error

    def _small_files_to_fetch(self, run: Path, is_ahead: bool) -> Iterator[tuple[Path, bytes]]:
        records = mirrored_records(self.store.names_in(KERNELS_FOLDER))
        for name in [CONFIG_FILE, *records]:
            is_wanted = not (run / name).exists() or (is_ahead and name in records)  # the config may be the user's
            if is_wanted and (content := self.store.read(name)) is not None:
                yield run / name, content

    def reconcile_with_folder(self, resumed: Path) -> None:
        """Brings the folder's record up to date, if the job resumes from a checkpoint that the mirror has too.

        If the run went on from another folder, this folder's checkpoints after the fork are quarantined. Otherwise they
        would replace those of the mirror.
        """
        run, claim = self._run, self._claim
        record = LocalRecord.of(run)
        assert run is not None
        if claim is None or self._manifest_there(resumed) != manifest_bytes_in(resumed):
            return
        try:
            if record.forked_after is not None or not record.is_up_to_date(claim, run):
                last_shared = record.mirrored_step if record.forked_after is None else record.forked_after
                for step in (step for step in saved_steps(resumed.parent) if step < (step_of(resumed.name) or 0)):
                    is_before_the_fork = last_shared is None or step <= last_shared
                    self._abandon_unless_shared(step_folder(resumed.parent, step), is_before_the_fork)
                record = LocalRecord()
            record.run_id = claim.run_id
            record.job_ids = [claim.job_id]
            record.mirrored_step = step_of(resumed.name)
            write_record(run / MIRROR_FILE, record)
        except OSError as error:
            raise cannot_download_to(run, error) from error

    def _abandon_unless_shared(self, folder: Path, is_before_the_fork: bool) -> None:
        """Quarantines a local checkpoint that differs from the mirror's, or that the mirror lacks after the fork."""
        ours, theirs = manifest_bytes_in(folder), self._manifest_there(folder)
        if ours and ours != theirs and (theirs or not is_before_the_fork):
            quarantine(folder, ABANDONED_SUFFIX)
            logger.warning("the run went on elsewhere without %s, which now ends in %s", folder, ABANDONED_SUFFIX)

    def _manifest_there(self, folder: Path) -> bytes | None:
        return self.store.read(in_checkpoints(folder.name, MANIFEST_FILE))


class OwnMirrorSource(MirrorSource):
    """The mirror as a running job searches it for a rollback. That job's folder lacks nothing but the checkpoint."""

    def names(self) -> list[str]:
        """Lists the mirror's checkpoints, but only while this job holds the claim."""
        names = super().names()
        record = LocalRecord.of(self._run)
        return names if self._claim and self._claim.job_id in record.job_ids else []

    def _fetch_what_goes_with(self, remote: RemoteCheckpoint, folder: Path, mesh: Mesh) -> None:
        pass


def last_step_that_counts(run: Path, claim: Claim | None) -> int | None:
    """Returns the step that the run in this folder went back to, if its mirror has not been told yet, or else None."""
    record = LocalRecord.of(run)
    root = run / CHECKPOINTS_FOLDER
    if not record.is_up_to_date(claim, run):
        return None
    limits = [] if record.void_after is None else [record.void_after]
    # A job may have been killed between quarantining suspect checkpoints and recording that.
    newest = max(saved_steps(root), default=None)
    suspects = [step_of(path.stem) or 0 for path in root.glob(f"step_*{SUSPECT_SUFFIX}*")]
    if newest is not None and max(suspects, default=-1) > newest:
        limits.append(newest)
    return min(limits, default=None)
