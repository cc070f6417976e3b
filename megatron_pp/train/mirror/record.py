"""The two mirror.json files, which say whose a mirror is, and which of its steps must not be resumed from.

The one in the mirror is a `Claim`. The one in the run's folder is a `LocalRecord`. __init__.py explains what void and
forked steps are.
"""

import logging
import threading
from pathlib import Path
from typing import Any

import msgspec

from megatron_pp.checkpoint.manifest import MANIFEST_FILE
from megatron_pp.checkpoint.step_folders import CHECKPOINTS_FOLDER
from megatron_pp.errors import CheckpointError, ConfigError
from megatron_pp.experiment.moved_run import CONFIG_FILE
from megatron_pp.migrations.mirror import upgrade_claim
from megatron_pp.storage.store import Store
from megatron_pp.storage.versioned_json import (
    UnknownVersionError,
    decode_versioned,
    encode_record,
    from_a_newer_release,
    read_record,
    write_record,
)
from megatron_pp.train.state.identity import Identity

logger = logging.getLogger(__name__)

MIRROR_FILE = "mirror.json"

_VERSION = 2
_NAME_AN_EMPTY_PLACE = (
    "name an empty place, and to start from what is there use checkpoint_cfg.init_from or branch_from"
)


class Claim(msgspec.Struct):
    """The mirror.json in a mirror, which names the run and the job that use it. Each job writes it anew."""

    run_id: str
    job_id: str
    output_dir: str
    experiment: dict[str, Any] | None = None
    """The job's config, as a checkpoint stores it. Version 1 of this file has neither this nor `identity`."""
    identity: Identity | None = None
    version: int = _VERSION

    def write(self, store: Store) -> None:
        store.write(MIRROR_FILE, encode_record(self).encode())


class LocalRecord(msgspec.Struct):
    """The mirror.json in a run's folder.

    A folder that was copied from a mirror has a `Claim` there, which can be read as this class too.
    """

    version: int = _VERSION
    run_id: str = ""
    void_after: int | None = None
    """The step that the run went back to, until the mirror has been told. Its later steps must not be resumed from."""
    keeps_void: bool = True
    """Whether all void steps are quarantined. After a rollback it is False, and those inside the spike are deleted."""
    job_ids: list[str] = []
    """The last job that this folder knows to have claimed the mirror, and a job that may have claimed it since."""

    mirrored_step: int | None = None
    """The newest step of this folder that is known to have reached the mirror, or None if that was not recorded."""
    forked_after: int | None = None
    """The step after which the mirror's checkpoints come from another continuation of the run than this folder's.

    They are quarantined once a checkpoint of this folder has overtaken them.
    """

    @staticmethod
    def of(run: Path | None) -> "LocalRecord":
        """Reads the record in a run's folder. Returns an empty one if there is no folder, or no file in it."""
        record = read_record(run / MIRROR_FILE, LocalRecord, _VERSION) if run else LocalRecord()
        return msgspec.structs.replace(record, version=_VERSION)

    def is_up_to_date(self, claim: Claim | None, run: Path) -> bool:
        """Returns whether the mirror's last job ran in this folder.

        If not, the run has continued in another folder, and this record knows nothing of its later steps.
        """
        if claim is None:
            return True
        return claim.job_id in self.job_ids if self.job_ids else claim.output_dir == str(run.resolve())


class RecordKeeper:
    """Keeps the `LocalRecord` of a running job up to date. Any thread may call it.

    The run may go back to an earlier step while the upload thread is at work. So that thread reads `generation` first,
    and passes it in with what it has done. If the run has gone back since, that work is out of date and is not
    recorded.
    """

    def __init__(self, run: Path, first_step: int) -> None:
        self._run = run
        self._record = LocalRecord.of(run)
        self._earliest_step = first_step
        self._lock = threading.Lock()
        self.generation = 0
        """The number of times that the job has gone back to an earlier step."""

    def snapshot(self) -> LocalRecord:
        """Returns a copy of the record."""
        with self._lock:
            return msgspec.structs.replace(self._record)

    def go_back_to(self, step: int, keeps_later: bool) -> None:
        """Marks the mirror's steps after `step` as void. That is recorded here first, since the mirror may be down."""
        with self._lock:
            self._earliest_step = min(self._earliest_step, step)
            self._void_steps_after(step, keeps_later)
            self._write()

    def note_claim(self, ours: Claim, theirs: Claim | None, is_first: bool, was_searched: bool) -> None:
        """Records that the claim `ours` is about to replace `theirs` in the mirror.

        It must be called before that write, so that the record knows the mirror's claim wherever a kill falls.
        `is_first` says that this job has not claimed the mirror before.
        """
        with self._lock:
            if theirs and is_first:
                self._note_later_steps(theirs, was_searched)
            self._record.run_id = ours.run_id
            self._record.job_ids = [claim.job_id for claim in (theirs, ours) if claim]
            self._write()

    def note_mirrored_step(self, step: int, generation: int) -> None:
        with self._lock:
            if generation == self.generation and step != self._record.mirrored_step:
                self._record.mirrored_step = step
                self._write()

    def note_void_steps_withdrawn(self, generation: int) -> None:
        with self._lock:
            if generation == self.generation:
                self._record.void_after = None
                self._write()

    def note_forked_steps_withdrawn(self) -> None:
        with self._lock:
            self._record.forked_after = None
            self._write()

    def _note_later_steps(self, theirs: Claim, was_searched: bool) -> None:
        """Marks as void or forked the mirror's steps after the one that this job started from."""
        record = self._record
        if not record.is_up_to_date(theirs, self._run):  # the run has also gone on in another folder
            record.void_after = None
            record.forked_after = self._earliest_step if record.mirrored_step is None else record.mirrored_step
        if was_searched:  # the search saw the later steps, and found them unusable
            self._void_steps_after(self._earliest_step, keeps_later=True)
        elif record.forked_after is None:
            record.forked_after = self._earliest_step

    def _void_steps_after(self, step: int, keeps_later: bool) -> None:
        record = self._record
        if record.void_after is not None:
            step = min(step, record.void_after)
            keeps_later = keeps_later or record.keeps_void
        record.void_after = step
        record.keeps_void = keeps_later
        if record.mirrored_step is not None:
            record.mirrored_step = min(record.mirrored_step, step)
        self.generation += 1

    def _write(self) -> None:
        try:
            write_record(self._run / MIRROR_FILE, self._record)
        except OSError as error:
            logger.warning("cannot write %s (%s); training goes on", self._run / MIRROR_FILE, error.strerror)


class _AnyMirrorFile(msgspec.Struct):
    """As much of a mirror.json as tells a `LocalRecord` from a `Claim`."""

    void_after: Any = msgspec.UNSET

    @property
    def is_local_record(self) -> bool:
        return self.void_after is not msgspec.UNSET


def read_claim(store: Store) -> Claim | None:
    """Returns the mirror's claim, or None if no run uses the place. Raises if it holds a run but is not a mirror."""
    if (content := store.read(MIRROR_FILE)) is None:
        if {CHECKPOINTS_FOLDER, CONFIG_FILE, MANIFEST_FILE} & set(store.names_in("")):
            raise ConfigError(
                f"{store} holds a run's files, but no {MIRROR_FILE}, so it is not this run's mirror",
                advice=_NAME_AN_EMPTY_PLACE,
            )
        return None
    versions = range(_VERSION + 1)
    try:
        if not decode_versioned(content, _AnyMirrorFile, versions).is_local_record:
            return decode_versioned(content, Claim, versions, upgrade_claim)
    except UnknownVersionError as error:
        raise from_a_newer_release(store, error) from None
    except (ValueError, LookupError, TypeError) as error:
        raise CheckpointError(
            f"{store.shown(MIRROR_FILE)} is damaged ({error})",
            advice="name a new mirror, and if the run's folder is gone, go on from this one with "
            "checkpoint_cfg.branch_from",
        ) from error
    raise ConfigError(f"{store} is a run's own folder, so it is not this run's mirror", advice=_NAME_AN_EMPTY_PLACE)
