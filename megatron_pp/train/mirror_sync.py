"""Brings a mirror up to date with the run's folder. It reads that folder each time, so nothing waits in a queue.

One pass does this, and may be cut short and repeated at any point:

1. It checks that the mirror is still this job's, or claims it.
2. It withdraws the steps that the run has gone back from, so that no job resumes from them.
3. It sends the small files, so that a checkpoint never arrives without its lines of metrics.
4. It sends the checkpoints that the mirror lacks, the newest first, until another is saved.
5. It sets aside what was withdrawn, and removes what train/retention.py says has expired.
"""

import contextlib
import hashlib
import logging
import os
import secrets
import threading
from collections.abc import Callable
from pathlib import Path

from megatron_pp.checkpoint.history import (
    CHECKPOINTS_FOLDER,
    REFERENCE_FOLDER,
    Checkpoint,
    saved_steps,
    step_folder,
    step_name,
    step_of,
)
from megatron_pp.checkpoint.manifest import MANIFEST_FILE, Manifest, manifest_bytes_in
from megatron_pp.checkpoint.node_uploads import NodeUploads
from megatron_pp.checkpoint.search import peek_checkpoint
from megatron_pp.checkpoint.upload import Copy, MirroredCheckpoints, manifest_to_upload, pinned
from megatron_pp.errors import ConfigError, DamagedCheckpointError
from megatron_pp.experiment.experiment import Experiment
from megatron_pp.experiment.moved_run import CONFIG_FILE
from megatron_pp.storage.store import Store
from megatron_pp.train.identity import Asked, Identity
from megatron_pp.train.mirror_owner import require_own_mirror
from megatron_pp.train.mirror_record import MIRROR_FILE, Claim, LocalRecord, read_claim
from megatron_pp.train.mirror_source import last_step_that_counts, records_among
from megatron_pp.train.records import write_record
from megatron_pp.train.resume import saved_experiment, saved_position
from megatron_pp.train.retention import expired_checkpoints, may_delete_at_a_rollback, protected_steps
from megatron_pp.tuning.choice import KERNELS_FOLDER

logger = logging.getLogger(__name__)


class MirrorSync:
    """Rank 0 has one. One thread at a time makes the passes, and any may call `go_back_to`."""

    def __init__(
        self, asked: Asked, exp: Experiment, identity: Identity, run: Path, uploads: NodeUploads, first_step: int
    ) -> None:
        self.store: Store = uploads.store
        self.job_step = first_step
        """The step that the job has reached. The job keeps it up to date."""
        self.was_searched = True
        """Whether the mirror answered when the job searched for its checkpoint."""
        self.later_step: int | None = None
        """If it did not, and has turned out to be ahead of the job, this is its newest step. Nothing is sent then."""
        self.newest_step: int | None = None
        """The step of the newest whole copy, as far as this job knows."""
        self._asked, self._exp, self._run, self._root = asked, exp, run, run / CHECKPOINTS_FOLDER
        self._remote = MirroredCheckpoints(self.store, uploads)
        self._record = LocalRecord.of(run)
        run_id = self._record.run_id or secrets.token_hex(8)
        self._claim = Claim(run_id, secrets.token_hex(8), str(run.resolve()), exp.as_stored(), identity)
        self._config = exp.to_yaml().encode()  # the folder's file may be the user's, or older than its mirror
        self.has_claimed = False
        self._lock, self._times_gone_back, self._earliest_step = threading.Lock(), 0, first_step
        self._digests_sent: dict[str, bytes] = {}
        self._damaged: set[bytes] = set()
        self._owes_an_older_one = False

    @property
    def has_void_steps(self) -> bool:
        return self._record.void_after is not None

    def go_back_to(self, step: int, keeps_later: bool) -> None:
        """The mirror's later steps no longer count. That is recorded here first, since the mirror may be down."""
        with self._lock:
            self._earliest_step = min(self._earliest_step, step)
            self._note_void_steps(step, keeps_later)
            self._write_record()

    def _note_void_steps(self, step: int, keeps_later: bool) -> None:
        record = self._record
        if record.void_after is not None:
            step, keeps_later = min(step, record.void_after), keeps_later or record.keeps_void
        record.void_after, record.keeps_void = step, keeps_later
        if record.mirrored_step is not None:
            record.mirrored_step = min(record.mirrored_step, step)
        self._times_gone_back += 1

    def _write_record(self) -> None:
        try:
            write_record(self._run / MIRROR_FILE, self._record)
        except OSError as error:
            logger.warning("cannot write %s (%s); training goes on", self._run / MIRROR_FILE, error.strerror)

    def claim(self) -> None:
        """Of two jobs of one run, the later takes the mirror over, and the earlier stops writing."""
        theirs = read_claim(self.store)
        if theirs and self.has_claimed:
            if theirs.job_id != self._claim.job_id:
                raise ConfigError(
                    f"{self.store} was taken over by a job in {theirs.output_dir}",
                    advice="give each run a mirror of its own",
                )
            return
        if theirs and theirs.job_id != self._claim.job_id:
            require_own_mirror(self._asked, self._run, self.store, theirs)
            self._claim.run_id = theirs.run_id
            if not self.was_searched and self._is_ahead(theirs):
                return
        with self._lock:
            if theirs and not self.has_claimed:
                self._note_later_steps(theirs)
            self._record.run_id = self._claim.run_id
            self._record.job_ids = [it.job_id for it in (theirs, self._claim) if it]
            self._write_record()
        self._claim.write(self.store)
        self.has_claimed, self._digests_sent = True, {}

    def _note_later_steps(self, theirs: Claim) -> None:
        """Records what becomes of the steps that the mirror has and that this job did not go on from."""
        record = self._record
        if not record.is_up_to_date(theirs, self._run):  # the run has also gone on in another folder
            record.void_after = None
            record.forked_after = self._earliest_step if record.mirrored_step is None else record.mirrored_step
        if self.was_searched:  # which found them unusable
            self._note_void_steps(self._earliest_step, keeps_later=True)
        elif record.forked_after is None:
            record.forked_after = self._earliest_step

    def _is_ahead(self, theirs: Claim) -> bool:
        self._remote.survey()
        last = last_step_that_counts(self._run, theirs)
        later = [step for step in self._whole_steps() if step > self.job_step and (last is None or step <= last)]
        self.later_step = max(later, default=None)
        return bool(later)

    def make_a_pass(self, is_outdated: Callable[[], bool] = lambda: False) -> None:
        """`is_outdated` says whether the run's folder has changed since the pass began."""
        self.claim()
        if not self.has_claimed:
            return
        self._remote.survey()
        turn = self._void_later_steps()
        self.newest_step = max(self._whole_steps(), default=None)
        self._withdraw_another_history()
        self._send_small_files()
        for step in self._steps_to_send():
            self._send_step(step, is_wanted=lambda: turn == self._times_gone_back)
            self._withdraw_another_history()
            if is_outdated():
                break
        self._record_mirrored_step(turn)
        for name, copy in list(self._remote.copies.items()):
            self._remote.clear_old_states(name)
            if copy.is_withdrawn:
                self._move_aside(name)
        self._prune()

    def _record_mirrored_step(self, turn: int) -> None:
        newest = next(filter(self._is_there, reversed(saved_steps(self._root))), None)
        with self._lock:
            if newest not in (None, self._record.mirrored_step) and turn == self._times_gone_back:
                self._record.mirrored_step = newest
                self._write_record()

    def has_work(self) -> bool:
        """Returns whether the mirror lacks a checkpoint, or holds one that no longer counts. It writes nothing."""
        self._remote.survey()
        return self.has_void_steps or bool(self._steps_to_send())

    def _void_later_steps(self) -> int:
        with self._lock:
            turn, last, keeps = self._times_gone_back, self._record.void_after, self._record.keeps_void
        if last is None:
            return turn
        for step, copy in sorted(self._copies().items(), reverse=True):
            if step <= last or not copy.has_manifest or self._is_there(step):
                continue
            if not keeps and (manifest := _manifest_of(copy)) and may_delete_at_a_rollback(manifest):
                self._remote.remove(step_name(step))
            else:
                self._remote.withdraw(step_name(step))
        with self._lock:
            if turn == self._times_gone_back:
                self._record.void_after = None
                self._write_record()
        return turn

    def _withdraw_another_history(self) -> None:
        """It waits until the mirror's newest checkpoint is ours, so that the mirror always has one to resume from."""
        last = self._record.forked_after
        if last is None or (self.newest_step is not None and not self._is_there(self.newest_step)):
            return
        for step, copy in self._copies().items():
            if step > last and copy.has_manifest and not self._is_there(step):
                self._remote.withdraw(step_name(step))
        with self._lock:
            self._record.forked_after = None
            self._write_record()

    def _send_small_files(self) -> None:
        kernels = self._run / KERNELS_FOLDER
        contents = {CONFIG_FILE: self._config}
        for name in records_among(os.listdir(kernels) if kernels.is_dir() else []):
            with contextlib.suppress(FileNotFoundError):
                contents[name] = (self._run / name).read_bytes()
        for name, content in contents.items():
            if self._digests_sent.get(name) != (digest := hashlib.sha256(content).digest()):
                self.store.write(name, content)
                self._digests_sent[name] = digest

    def _steps_to_send(self) -> list[int]:
        """The newest comes first. But a mirror that cannot keep up takes turns with those that must stay."""
        local = saved_steps(self._root)
        expired, protected = set[int](), set[int]()
        if (newest := peek_checkpoint(self._root)) and (position := saved_position(newest)):
            steps = {*local, *self._whole_steps()}
            expired = set(expired_checkpoints(steps, position, self._exp))
            protected = protected_steps(local, position, self._exp)
        missing = [step for step in reversed(local) if step not in expired and self._is_missing(step)]
        order = missing[:1] + sorted(missing[1:], key=lambda step: step not in protected)
        if self._owes_an_older_one and protected.intersection(missing[1:]):
            order[:2] = reversed(order[:2])
        return order

    def _is_missing(self, step: int) -> bool:
        content = manifest_bytes_in(step_folder(self._root, step))
        return content is not None and content not in self._damaged and not self._remote.has(step_name(step), content)

    def _send_step(self, step: int, is_wanted: Callable[[], bool]) -> None:
        folder = step_folder(self._root, step)
        content = manifest_bytes_in(folder)
        with pinned(folder) as source:
            try:
                self._send_what_it_needs(folder)
                self._send(source, folder.name, is_wanted)
            except (DamagedCheckpointError, FileNotFoundError) as error:
                if content is not None and content == manifest_bytes_in(folder):  # otherwise it was just pruned
                    self._damaged.add(content)
                    logger.warning("the mirror does not get %s, since %s", folder.name, error)
        if self._remote.has(folder.name):
            self.newest_step = max(step, self.newest_step or 0)
        self._owes_an_older_one = step == self.newest_step

    def _send_what_it_needs(self, folder: Path) -> None:
        """A LoRA base and a frozen reference go first. Neither is ever pruned, so they need no pinning."""
        base, reference = Manifest.read(folder).base_folder(folder), self._root / REFERENCE_FOLDER
        if base and not self._remote.has(base.name):  # it is named for its weights, so any whole one will do
            self._send(base, base.name)
        if folder != reference and reference.exists():
            self._send_what_it_needs(reference)
            self._send(reference, reference.name)

    def _send(self, source: Path, name: str, is_wanted: Callable[[], bool] = lambda: True) -> None:
        content = manifest_to_upload(source)
        if self._remote.has(name, content) or not is_wanted():
            return
        copy = self._remote.copies.get(name)
        if copy and copy.has_manifest and copy.manifest_bytes != content:
            self._remote.withdraw(name)
        if copy and copy.is_withdrawn:
            self._move_aside(name)
        if self._remote.upload(source, name, content, is_wanted):
            self.claim()  # a long upload leaves another job time to take over
            self._remote.finish(name)

    def _move_aside(self, name: str) -> None:
        aside = self._remote.move_aside(name)
        logger.warning("the mirror's %s is no longer part of this run; it is now %s, until you delete it", name, aside)

    def _prune(self) -> None:
        """A damaged copy stays, since a person may yet save something of it."""
        local = {step for step in saved_steps(self._root) if (step_folder(self._root, step) / MANIFEST_FILE).exists()}
        given_up = {step for step, copy in self._copies().items() if copy.is_incomplete}
        for step in sorted((self._expired_steps() | given_up) - local):
            self._remote.remove(step_name(step))

    def _expired_steps(self) -> set[int]:
        """A resume from the mirror starts at its newest checkpoint, so that one's settings count as well as ours."""
        whole = self._whole_steps()
        if not whole or (manifest := _manifest_of(self._remote.copies[step_name(whole[-1])])) is None:
            return set()
        newest = Checkpoint(self._root, manifest)
        position, saved = saved_position(newest), saved_experiment(newest)
        if position is None or saved is None:
            return set()
        return set(expired_checkpoints(whole, position, saved)) & set(expired_checkpoints(whole, position, self._exp))

    def _copies(self) -> dict[int, Copy]:
        return {step: copy for name, copy in self._remote.copies.items() if (step := step_of(name)) is not None}

    def _whole_steps(self) -> list[int]:
        return sorted(step for step, copy in self._copies().items() if copy.is_whole)

    def _is_there(self, step: int) -> bool:
        content = manifest_bytes_in(step_folder(self._root, step))
        return content is not None and self._remote.has(step_name(step), content)


def _manifest_of(copy: Copy) -> Manifest | None:
    with contextlib.suppress(DamagedCheckpointError):
        return Manifest.parse(copy.manifest_bytes or b"", "the mirror")
    return None
