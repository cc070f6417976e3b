"""Brings a mirror up to date with the run's folder. It reads that folder each time, so nothing waits in a queue.

One pass does this, and may be cut short and repeated at any point:

1. It checks that the mirror is still this job's, or claims it.
2. It withdraws the steps that the run has gone back from, so that no job resumes from them.
3. It sends the small files, so that a checkpoint never arrives without its lines of metrics.
4. It sends the checkpoints that the mirror lacks, the newest first, until another is saved.
5. It sets aside what was withdrawn, and removes what train/state/retention.py says has expired.
"""

import contextlib
import hashlib
import logging
import os
import secrets
from collections.abc import Callable
from pathlib import Path

from megatron_pp.autotune.choice import KERNELS_FOLDER
from megatron_pp.checkpoint.manifest import MANIFEST_FILE, Manifest, manifest_bytes_in
from megatron_pp.checkpoint.remote.node_uploads import NodeUploads
from megatron_pp.checkpoint.remote.upload import Copy, MirroredCheckpoints, manifest_to_upload, pinned
from megatron_pp.checkpoint.search import peek_checkpoint
from megatron_pp.checkpoint.step_folders import (
    CHECKPOINTS_FOLDER,
    REFERENCE_FOLDER,
    Checkpoint,
    saved_steps,
    step_folder,
    step_name,
    step_of,
)
from megatron_pp.errors import ConfigError, DamagedCheckpointError
from megatron_pp.experiment.experiment import Experiment
from megatron_pp.experiment.moved_run import CONFIG_FILE
from megatron_pp.storage.store import Store
from megatron_pp.train.mirror.owner import require_own_mirror
from megatron_pp.train.mirror.record import Claim, RecordKeeper, read_claim
from megatron_pp.train.mirror.source import last_step_that_counts, records_among
from megatron_pp.train.state.identity import Asked, Identity
from megatron_pp.train.state.resume import saved_experiment, saved_training_state
from megatron_pp.train.state.retention import expired_checkpoints, may_delete_at_a_rollback, protected_steps

logger = logging.getLogger(__name__)


class MirrorSync:
    """Rank 0 has one. One thread at a time makes the passes, and any may use `record`."""

    def __init__(
        self,
        asked: Asked,
        exp: Experiment,
        identity: Identity,
        run: Path,
        uploads: NodeUploads,
        first_step: int,
        was_searched: bool,
    ) -> None:
        """`was_searched` says whether the mirror answered when the job searched for its checkpoint."""
        self.store: Store = uploads.store
        self.record = RecordKeeper(run, first_step)
        self.job_step = first_step
        """The step that the job has reached. The job keeps it up to date."""
        self.has_claimed = False
        self.later_step: int | None = None
        """The newest step of a mirror that was not searched, and has turned out to be ahead. Nothing is sent then."""
        self.newest_step: int | None = None
        """The step of the newest whole copy, as far as this job knows."""
        self._asked, self._exp, self._was_searched = asked, exp, was_searched
        self._run, self._root = run, run / CHECKPOINTS_FOLDER
        self._remote = MirroredCheckpoints(self.store, uploads)
        run_id = self.record.snapshot().run_id or secrets.token_hex(8)
        self._claim = Claim(run_id, secrets.token_hex(8), str(run.resolve()), exp.as_stored(), identity)
        self._config = exp.to_yaml().encode()  # the folder's file may be the user's, or older than its mirror
        self._digests_sent: dict[str, bytes] = {}
        self._damaged: set[bytes] = set()
        self._owes_an_older_one = False

    @property
    def has_void_steps(self) -> bool:
        return self.record.snapshot().void_after is not None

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
            if not self._was_searched and self._is_ahead(theirs):
                return
        self.record.note_claim(self._claim, theirs, is_first=not self.has_claimed, was_searched=self._was_searched)
        self._claim.write(self.store)
        self.has_claimed, self._digests_sent = True, {}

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
        turn = self.record.turn
        self._withdraw_void_steps(turn)
        self.newest_step = max(self._whole_steps(), default=None)
        self._withdraw_another_history()
        self._send_small_files()
        for step in self._steps_to_send():
            self._send_step(step, is_wanted=lambda: turn == self.record.turn)
            self._withdraw_another_history()
            if is_outdated():
                break
        if (newest := next(filter(self._is_there, reversed(saved_steps(self._root))), None)) is not None:
            self.record.note_mirrored_step(newest, turn)
        for name, copy in list(self._remote.copies.items()):
            self._remote.clear_old_states(name)
            if copy.is_withdrawn:
                self._move_aside(name)
        self._prune()

    def has_work(self) -> bool:
        """Returns whether the mirror lacks a checkpoint, or holds one that no longer counts. It writes nothing."""
        self._remote.survey()
        return self.has_void_steps or bool(self._steps_to_send())

    def _withdraw_void_steps(self, turn: int) -> None:
        record = self.record.snapshot()
        if record.void_after is None:
            return
        for step, copy in sorted(self._copies().items(), reverse=True):
            if step <= record.void_after or not copy.has_manifest or self._is_there(step):
                continue
            if not record.keeps_void and (manifest := _manifest_of(copy)) and may_delete_at_a_rollback(manifest):
                self._remote.remove(step_name(step))
            else:
                self._remote.withdraw(step_name(step))
        self.record.note_void_steps_withdrawn(turn)

    def _withdraw_another_history(self) -> None:
        """It waits until the mirror's newest checkpoint is ours, so that the mirror always has one to resume from."""
        last = self.record.snapshot().forked_after
        if last is None or (self.newest_step is not None and not self._is_there(self.newest_step)):
            return
        for step, copy in self._copies().items():
            if step > last and copy.has_manifest and not self._is_there(step):
                self._remote.withdraw(step_name(step))
        self.record.note_other_history_withdrawn()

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
        if (newest := peek_checkpoint(self._root)) and (position := saved_training_state(newest)):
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
        aside = self._remote.quarantine_withdrawn(name)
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
        position, saved = saved_training_state(newest), saved_experiment(newest)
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
