"""Brings a mirror up to date with the run's folder. It reads that folder each time, so nothing waits in a queue.

One pass does the following, and may be cut short and repeated at any point:

1. It checks that this job still holds the claim on the mirror, or claims it.
2. It withdraws the steps that the run has gone back from, so that no job resumes from them.
3. It uploads the small files, so that a checkpoint never arrives without its lines of metrics.
4. It uploads the checkpoints that the mirror lacks, newest first, until the run saves another.
5. It quarantines what was withdrawn, and deletes what train/state/retention.py says has expired.

__init__.py explains what a pass is, and what void, forked, withdrawn and pinned steps are.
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
from megatron_pp.train.mirror.source import last_step_that_counts, mirrored_records
from megatron_pp.train.state.identity import Identity, RequestedExperiment
from megatron_pp.train.state.resume import saved_experiment, saved_training_state
from megatron_pp.train.state.retention import expired_checkpoints, may_delete_at_a_rollback, protected_steps

logger = logging.getLogger(__name__)


class MirrorSync:
    """Makes the passes that bring a mirror up to date.

    Only rank 0 has one. One thread at a time makes the passes, but any thread may use `record`.
    """

    def __init__(
        self,
        requested: RequestedExperiment,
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
        """The mirror's newest step, if it was down at the start and turns out to be ahead. Nothing is uploaded then."""
        self.newest_step: int | None = None
        """The step of the newest complete copy, as far as this job knows."""
        self._requested = requested
        self._exp = exp
        self._was_searched = was_searched
        self._run = run
        self._root = run / CHECKPOINTS_FOLDER
        self._remote = MirroredCheckpoints(self.store, uploads)
        run_id = self.record.snapshot().run_id or secrets.token_hex(8)
        self._claim = Claim(
            run_id=run_id,
            job_id=secrets.token_hex(8),
            output_dir=str(run.resolve()),
            experiment=exp.as_stored(),
            identity=identity,
        )
        self._config = exp.to_yaml().encode()  # the folder's file may be the user's, or older than its mirror
        self._digests_sent: dict[str, bytes] = {}
        self._damaged: set[bytes] = set()
        """The manifests of the local checkpoints that were found damaged, which are not tried again."""
        self._older_goes_next = False
        """Whether the last upload was the newest checkpoint, so that an older, protected one goes next.

        A run that saves faster than it uploads always has a newer checkpoint. Without these turns, those that retention
        protects, such as milestones, would never be uploaded.
        """

    @property
    def has_void_steps(self) -> bool:
        """Whether the mirror may still offer steps that the run has gone back from."""
        return self.record.snapshot().void_after is not None

    def claim(self) -> None:
        """Claims the mirror for this job, or checks that the job still holds it.

        Of two jobs of one run, the later takes the mirror over. The earlier then raises here, and stops writing.
        """
        theirs = read_claim(self.store)
        if theirs and self.has_claimed:
            if theirs.job_id != self._claim.job_id:
                raise ConfigError(
                    f"{self.store} was taken over by a job in {theirs.output_dir}",
                    advice="give each run a mirror of its own",
                )
            return
        if theirs and theirs.job_id != self._claim.job_id:
            require_own_mirror(self._requested, self._run, self.store, theirs)
            self._claim.run_id = theirs.run_id
            if not self._was_searched and self._is_ahead(theirs):
                return
        self.record.note_claim(self._claim, theirs, is_first=not self.has_claimed, was_searched=self._was_searched)
        self._claim.write(self.store)
        self.has_claimed = True
        self._digests_sent = {}

    def _is_ahead(self, theirs: Claim) -> bool:
        """Returns whether the mirror has a step to resume from that is later than this job's, and sets `later_step`."""
        self._remote.survey()
        last = last_step_that_counts(self._run, theirs)
        later = [step for step in self._complete_steps() if step > self.job_step and (last is None or step <= last)]
        self.later_step = max(later, default=None)
        return bool(later)

    def make_a_pass(self, is_outdated: Callable[[], bool] = lambda: False) -> None:
        """Makes one pass. `is_outdated` returns whether the run's folder has changed since the pass began."""
        self.claim()
        if not self.has_claimed:
            return
        self._remote.survey()
        # The generation rises whenever the run goes back to an earlier step. If it does so during this pass, the
        # uploads are abandoned, and the record ignores what the pass reports.
        generation = self.record.generation
        self._withdraw_void_steps(generation)
        self.newest_step = max(self._complete_steps(), default=None)
        self._withdraw_forked_steps()
        self._send_small_files()
        for step in self._steps_to_send():
            self._send_step(step, is_wanted=lambda: generation == self.record.generation)
            self._withdraw_forked_steps()
            if is_outdated():
                break
        for step in reversed(saved_steps(self._root)):
            if self._is_mirrored(step):
                self.record.note_mirrored_step(step, generation)
                break
        for name, copy in list(self._remote.copies.items()):
            self._remote.clear_old_states(name)
            if copy.is_withdrawn:
                self._quarantine(name)
        self._prune()

    def has_work(self) -> bool:
        """Returns whether the mirror lacks a checkpoint, or holds a void one. It writes nothing."""
        self._remote.survey()
        return self.has_void_steps or bool(self._steps_to_send())

    def _withdraw_void_steps(self, generation: int) -> None:
        """Withdraws the mirror's checkpoints after the step that the run went back to.

        After a rollback, `keeps_void` is False, and those that a rollback may delete are deleted instead.
        """
        record = self.record.snapshot()
        if record.void_after is None:
            return
        for step, copy in sorted(self._copies().items(), reverse=True):
            if step <= record.void_after or not copy.has_manifest or self._is_mirrored(step):
                continue
            if not record.keeps_void and (manifest := _manifest_of(copy)) and may_delete_at_a_rollback(manifest):
                self._remote.remove(step_name(step))
            else:
                self._remote.withdraw(step_name(step))
        self.record.note_void_steps_withdrawn(generation)

    def _withdraw_forked_steps(self) -> None:
        """Withdraws the checkpoints that come from another continuation of the run.

        It waits until the mirror's newest checkpoint is this folder's, so that the mirror always has one to resume
        from.
        """
        last = self.record.snapshot().forked_after
        if last is None or (self.newest_step is not None and not self._is_mirrored(self.newest_step)):
            return
        for step, copy in self._copies().items():
            if step > last and copy.has_manifest and not self._is_mirrored(step):
                self._remote.withdraw(step_name(step))
        self.record.note_forked_steps_withdrawn()

    def _send_small_files(self) -> None:
        kernels = self._run / KERNELS_FOLDER
        contents = {CONFIG_FILE: self._config}
        for name in mirrored_records(os.listdir(kernels) if kernels.is_dir() else []):
            with contextlib.suppress(FileNotFoundError):
                contents[name] = (self._run / name).read_bytes()
        for name, content in contents.items():
            if self._digests_sent.get(name) != (digest := hashlib.sha256(content).digest()):
                self.store.write(name, content)
                self._digests_sent[name] = digest

    def _steps_to_send(self) -> list[int]:
        """Returns the steps that the mirror lacks, in the order in which they are uploaded.

        The newest comes first, and then the protected ones. If uploads cannot keep up with the run, the newest and the
        protected ones take turns.
        """
        local = saved_steps(self._root)
        expired: set[int] = set()
        protected: set[int] = set()
        if (newest := peek_checkpoint(self._root)) and (state := saved_training_state(newest)):
            steps = {*local, *self._complete_steps()}
            expired = set(expired_checkpoints(steps, state, self._exp))
            protected = protected_steps(local, state, self._exp)
        missing = [step for step in reversed(local) if step not in expired and self._is_missing(step)]
        older = sorted(missing[1:], key=lambda step: step not in protected)
        order = missing[:1] + older
        if self._older_goes_next and protected.intersection(older):
            order[0], order[1] = order[1], order[0]
        return order

    def _is_missing(self, step: int) -> bool:
        content = manifest_bytes_in(step_folder(self._root, step))
        return content is not None and content not in self._damaged and not self._remote.has(step_name(step), content)

    def _send_step(self, step: int, is_wanted: Callable[[], bool]) -> None:
        folder = step_folder(self._root, step)
        content = manifest_bytes_in(folder)
        with pinned(folder) as source:
            try:
                self._send_dependencies(folder)
                self._send(source, folder.name, is_wanted)
            except (DamagedCheckpointError, FileNotFoundError) as error:
                if content is not None and content == manifest_bytes_in(folder):  # otherwise it was just pruned
                    self._damaged.add(content)
                    logger.warning("the mirror does not get %s, since %s", folder.name, error)
        if self._remote.has(folder.name):
            self.newest_step = max(step, self.newest_step or 0)
        self._older_goes_next = step == self.newest_step

    def _send_dependencies(self, folder: Path) -> None:
        """Uploads the LoRA base and the frozen reference model that a checkpoint depends on.

        Neither is ever pruned, so they need not be pinned.
        """
        base = Manifest.read(folder).base_folder(folder)
        reference = self._root / REFERENCE_FOLDER
        if base and not self._remote.has(base.name):  # it is named for its weights, so any complete copy will do
            self._send(base, base.name)
        if folder != reference and reference.exists():
            self._send_dependencies(reference)
            self._send(reference, reference.name)

    def _send(self, source: Path, name: str, is_wanted: Callable[[], bool] = lambda: True) -> None:
        """Uploads the checkpoint in `source` as `name`. Another checkpoint of that name is quarantined first."""
        content = manifest_to_upload(source)
        if self._remote.has(name, content) or not is_wanted():
            return
        copy = self._remote.copies.get(name)
        if copy and copy.has_manifest and copy.manifest_bytes != content:
            self._remote.withdraw(name)
        if copy and copy.is_withdrawn:
            self._quarantine(name)
        if self._remote.upload(source, name, content, is_wanted):
            self.claim()  # a long upload leaves another job time to take over
            self._remote.finish(name)

    def _quarantine(self, name: str) -> None:
        new_name = self._remote.quarantine_withdrawn(name)
        logger.warning(
            "the mirror's %s is no longer part of this run; it is now %s, until you delete it", name, new_name
        )

    def _prune(self) -> None:
        """Deletes expired copies and abandoned uploads.

        A damaged copy stays, since a person may yet salvage something.
        """
        local = {step for step in saved_steps(self._root) if (step_folder(self._root, step) / MANIFEST_FILE).exists()}
        abandoned = {step for step, copy in self._copies().items() if copy.is_incomplete}
        for step in sorted((self._expired_steps() | abandoned) - local):
            self._remote.remove(step_name(step))

    def _expired_steps(self) -> set[int]:
        """Returns the steps that have expired under this job's settings and those of the mirror's newest checkpoint.

        The latter count too, because a resume from the mirror starts at that checkpoint.
        """
        complete = self._complete_steps()
        if not complete or (manifest := _manifest_of(self._remote.copies[step_name(complete[-1])])) is None:
            return set()
        newest = Checkpoint(self._root, manifest)
        state = saved_training_state(newest)
        saved = saved_experiment(newest)
        if state is None or saved is None:
            return set()
        return set(expired_checkpoints(complete, state, saved)) & set(expired_checkpoints(complete, state, self._exp))

    def _copies(self) -> dict[int, Copy]:
        return {step: copy for name, copy in self._remote.copies.items() if (step := step_of(name)) is not None}

    def _complete_steps(self) -> list[int]:
        return sorted(step for step, copy in self._copies().items() if copy.is_complete)

    def _is_mirrored(self, step: int) -> bool:
        """Returns whether the mirror has the very checkpoint that the run's folder has for `step`."""
        content = manifest_bytes_in(step_folder(self._root, step))
        return content is not None and self._remote.has(step_name(step), content)


def _manifest_of(copy: Copy) -> Manifest | None:
    with contextlib.suppress(DamagedCheckpointError):
        return Manifest.parse(copy.manifest_bytes or b"", "the mirror")
    return None
