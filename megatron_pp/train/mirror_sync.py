"""Decides what a mirror gets next, and what it drops. It reads the run's folder, so nothing waits in a queue."""

import contextlib
import hashlib
import logging
import threading
from pathlib import Path

from megatron_pp.checkpoint.history import (
    CHECKPOINTS_FOLDER,
    REFERENCE_FOLDER,
    Checkpoint,
    saved_steps,
    step_folder,
    step_of,
)
from megatron_pp.checkpoint.manifest import MANIFEST_FILE, Manifest
from megatron_pp.checkpoint.upload import MirroredCheckpoints, manifest_to_upload, pinned
from megatron_pp.errors import ConfigError, DamagedCheckpointError
from megatron_pp.experiment.experiment import Experiment
from megatron_pp.storage.store import Store
from megatron_pp.train.fallbacks import fallback_steps
from megatron_pp.train.mirror_record import MIRROR_FILE, MIRROR_KEY, Claim, LocalRecord, read_claim, require_same_run
from megatron_pp.train.records import read_record, write_record
from megatron_pp.train.resume import KEEP_CHECKPOINTS, saved_position
from megatron_pp.tuning.choice import KERNELS_FOLDER

logger = logging.getLogger(__name__)

SMALL_FILE_FOLDERS = ("", KERNELS_FOLDER)


def is_small_file(name: str) -> bool:
    """Whether a file in one of SMALL_FILE_FOLDERS travels with the checkpoints."""
    return name.endswith((".yaml", ".json", ".jsonl")) and name != MIRROR_FILE and not name.startswith(".")


class MirrorSync:
    """Rank 0's. One thread calls `advance`, and any may call `go_back_to`."""

    def __init__(self, exp: Experiment, run: Path) -> None:
        assert exp.checkpoint_cfg.mirror is not None
        self.store = Store(exp.checkpoint_cfg.mirror, MIRROR_KEY)
        self._exp, self._run, self._root = exp, run, run / CHECKPOINTS_FOLDER
        self._remote = MirroredCheckpoints(self.store)
        self._record = read_record(run / MIRROR_FILE, LocalRecord)
        self._claim, self._has_claimed = Claim.of(exp, run, self._record.run_id), False
        self._lock, self._times_gone_back = threading.Lock(), 0
        self._small_files: dict[str, bytes] = {}
        """The digest of what was last sent under each name."""
        self._damaged: set[bytes] = set()
        self._owes_an_older_one = False
        self.newest_step: int | None = None
        """Of the whole copies, as far as this job knows."""

    @property
    def void_after(self) -> int | None:
        return self._record.void_after

    def go_back_to(self, step: int, keeps_later: bool) -> None:
        """The mirror's later steps no longer count. That is recorded here first, since the mirror may be down."""
        with self._lock:
            record, earlier = self._record, self._record.void_after
            record.void_after = step if earlier is None else min(earlier, step)
            record.keeps_void = keeps_later or (earlier is not None and record.keeps_void)
            self._times_gone_back += 1
            self._write_record()

    def _write_record(self) -> None:
        try:
            write_record(self._run / MIRROR_FILE, self._record)
        except OSError as error:
            logger.warning("cannot write %s (%s); training goes on", self._run / MIRROR_FILE, error.strerror)

    def require_ours(self) -> None:
        """Raises unless the mirror is free, or this run's. It writes nothing there."""
        if (theirs := read_claim(self.store)) is None:
            return
        local = saved_steps(self._root)
        is_foreign = bool(local) and theirs.run_id != self._claim.run_id
        if is_foreign:  # or else the record here was lost
            self._remote.survey()
            is_foreign = bool(self._whole_steps()) and not any(map(self._is_there, local))
        require_same_run(theirs, self._claim, self.store, is_foreign)
        self._claim.run_id = theirs.run_id

    def record_run_id(self) -> None:
        with self._lock:
            self._record.run_id = self._claim.run_id
            self._write_record()

    def claim(self) -> None:
        """Of two jobs with one mirror, the later takes it over, and the earlier stops writing."""
        if self._has_claimed and (theirs := read_claim(self.store)):
            if theirs.job_id != self._claim.job_id:
                raise ConfigError(f"{self.store} was taken over by a job in {theirs.output_dir}")
            return
        self.require_ours()
        self.record_run_id()
        self._claim.write(self.store)
        self._has_claimed, self._small_files = True, {}

    def advance(self) -> bool:
        """Copies one checkpoint, and tidies up. Returns whether there is more to do."""
        self.claim()
        self._remote.survey()
        turn = self._void_later_steps()
        self._send_small_files()  # first, so that a checkpoint never arrives without its lines of metrics
        if (step := self._next_step()) is not None:
            self._send_step(step, turn)
        self.newest_step = max(self._whole_steps(), default=None)
        for name in [name for name, copy in self._remote.copies.items() if copy.is_withdrawn]:
            self._clear(name)
        self._prune()
        return bool(self._missing_steps())

    def _void_later_steps(self) -> int:
        with self._lock:
            turn, last, keeps = self._times_gone_back, self._record.void_after, self._record.keeps_void
        if last is None:
            return turn
        for step, name in sorted(self._remote_steps().items(), reverse=True):
            if step > last and not self._is_there(step):
                (self._remote.withdraw if keeps else self._remote.remove)(name)
        with self._lock:
            if turn == self._times_gone_back:
                self._record.void_after = None
                self._write_record()
        return turn

    def _send_small_files(self) -> None:
        for path in sorted(path for folder in SMALL_FILE_FOLDERS for path in (self._run / folder).glob("*")):
            if is_small_file(path.name) and path.is_file():
                name, content = path.relative_to(self._run).as_posix(), path.read_bytes()
                if self._small_files.get(name) != (digest := hashlib.sha256(content).digest()):
                    self.store.write(name, content)
                    self._small_files[name] = digest

    def _next_step(self) -> int | None:
        """The newest. But a mirror that cannot keep up takes turns with those that must stay, or it would get none."""
        if not (missing := self._missing_steps()):
            return None
        must_stay = sorted(self._steps_that_stay(saved_steps(self._root)).intersection(missing[:-1]))
        step = must_stay[-1] if must_stay and self._owes_an_older_one else missing[-1]
        self._owes_an_older_one = False
        return step

    def _missing_steps(self) -> list[int]:
        manifests = {step: _manifest_bytes(step_folder(self._root, step)) for step in saved_steps(self._root)}
        return [
            step
            for step, content in manifests.items()
            if content and content not in self._damaged and not self._remote.has(_name(step), content)
        ]

    def _send_step(self, step: int, turn: int) -> None:
        folder = step_folder(self._root, step)
        with pinned(folder) as source:
            try:
                manifest, content = manifest_to_upload(folder)
                self._send_what_it_needs(folder, manifest)
            except DamagedCheckpointError as error:
                if (damaged := _manifest_bytes(folder)) is not None:  # else it was just pruned
                    self._damaged.add(damaged)
                    logger.warning("the mirror does not get %s, since %s", folder.name, error)
                return
            if _manifest_bytes(source) == content:  # else the step was saved again after it was pinned
                self._clear(folder.name, for_manifest=content)
                self._remote.upload(source, folder.name, content, is_wanted=lambda: turn == self._times_gone_back)
        self._owes_an_older_one = step == max(self._whole_steps(), default=None)

    def _send_what_it_needs(self, folder: Path, manifest: Manifest) -> None:
        """A LoRA base and a frozen reference go first. Neither is ever pruned, so they need no pinning."""
        base, reference = manifest.base_folder(folder), self._root / REFERENCE_FOLDER
        if base and not self._remote.has(base.name):  # it is named for its weights, so any whole one will do
            self._remote.upload(base, base.name, manifest_to_upload(base)[1])
        if folder != reference and reference.exists():
            manifest, content = manifest_to_upload(reference)
            self._send_what_it_needs(reference, manifest)
            if not self._remote.has(reference.name, content):
                self._clear(reference.name, for_manifest=content)
                self._remote.upload(reference, reference.name, content)

    def _clear(self, name: str, for_manifest: bytes | None = None) -> None:
        """Sets aside what was withdrawn, or what another checkpoint is about to replace."""
        if self._remote.has(name) and not self._remote.has(name, for_manifest):
            self._remote.withdraw(name)
        if name in self._remote.copies and self._remote.copies[name].is_withdrawn:
            aside = self._remote.move_aside(name)
            logger.warning(
                "the mirror's %s is no longer part of this run; it is now %s, until you delete it", name, aside
            )

    def _prune(self) -> None:
        """Removes a step that is gone from the run's folder, once the mirror has `keep` newer ones."""
        whole, local, keep = self._whole_steps(), saved_steps(self._root), self._exp.checkpoint_cfg.keep
        stays = self._steps_that_stay(whole).union(local, whole[-keep:] if keep else whole)
        for step, name in self._remote_steps().items():
            copy = self._remote.copies[name]
            is_half_copied = copy.manifest_bytes is None
            is_damaged = not is_half_copied and not copy.is_whole  # a person may yet save something of it
            if step not in stays and not is_damaged and (is_half_copied or step < whole[-1]):
                self._remote.remove(name)

    def _steps_that_stay(self, steps: list[int]) -> set[int]:
        """Milestones and fallbacks, as the mirror's newest checkpoint knows them. A resume from it will need those."""
        cfg, whole = self._exp.checkpoint_cfg, self._whole_steps()
        content = self._remote.copies[_name(whole[-1])].manifest_bytes if whole else None
        position = content and saved_position(Checkpoint(self._root, Manifest.parse(content, str(self.store))))
        if not position or cfg.keep is None:
            return set(steps)
        spared = {step for step in steps if position.spares(KEEP_CHECKPOINTS, step)}
        spared |= {step for step in steps if cfg.keep_every and step and step % cfg.keep_every == 0}
        return spared | fallback_steps(steps, position, self._exp.trainer_cfg)

    def _remote_steps(self) -> dict[int, str]:
        return {step: name for name in self._remote.copies if (step := step_of(name)) is not None}

    def _whole_steps(self) -> list[int]:
        return sorted(step for step, name in self._remote_steps().items() if self._remote.has(name))

    def _is_there(self, step: int) -> bool:
        content = _manifest_bytes(step_folder(self._root, step))
        return content is not None and self._remote.has(_name(step), content)


def _name(step: int) -> str:
    return step_folder(Path(), step).name


def _manifest_bytes(folder: Path) -> bytes | None:
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        return (folder / MANIFEST_FILE).read_bytes()
    return None
