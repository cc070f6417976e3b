"""Brings a run back from its mirror, when that is ahead of the run's folder. Rank 0 does it."""

import contextlib
import copy
import logging
import posixpath
from collections.abc import Callable
from concurrent.futures import wait
from pathlib import Path
from typing import TypeVar

import tenacity

from megatron_pp.background import in_background
from megatron_pp.checkpoint.download import (
    RemoteCheckpoint,
    download,
    download_reference,
    explaining_local_errors,
    first_usable,
    remote_steps,
)
from megatron_pp.checkpoint.history import CHECKPOINTS_FOLDER, Checkpoint, saved_steps, step_folder, step_of
from megatron_pp.errors import CheckpointError, ConfigError, DamagedCheckpointError, NotInStoreError, StoreDownError
from megatron_pp.experiment.experiment import Experiment
from megatron_pp.storage.files import set_aside, write_atomically
from megatron_pp.storage.store import Store
from megatron_pp.train.fallbacks import fallback_steps
from megatron_pp.train.mirror_sync import SMALL_FILE_FOLDERS, MirrorSync, is_small_file
from megatron_pp.train.resume import require_continues, saved_position
from megatron_pp.urls import is_url

logger = logging.getLogger(__name__)

Result = TypeVar("Result")

SECONDS_FOR_A_LOOK = 15
"""How long a job that can do without a store waits for its first answer."""
_LONGEST_OUTAGE_SECONDS = 120  # at a start, while all ranks are idle
_TRIAL_FILE = ".trial"


def through_outages(action: Callable[[], Result], exp: Experiment) -> Result:
    """`action` reads from a store that the job cannot start without, and must be safe to repeat."""
    patience, failing_for = min(60 * exp.checkpoint_cfg.retry_minutes, _LONGEST_OUTAGE_SECONDS), 0.0

    def warn_at_first(state: tenacity.RetryCallState) -> None:
        if state.attempt_number == 1 and state.outcome:
            fault = str(state.outcome.exception()).rpartition(";")[0]
            logger.warning("%s; the job tries again for %.3g seconds", fault, patience)

    def is_spent(state: tenacity.RetryCallState) -> bool:
        """Counted from the first failure, since a download may have run for long before it."""
        nonlocal failing_for
        failing_for = failing_for or (state.seconds_since_start or 0)
        return (state.seconds_since_start or 0) - failing_for >= patience

    try:
        return tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(StoreDownError),
            wait=tenacity.wait_exponential(multiplier=0.25, max=10),
            stop=is_spent,
            before_sleep=warn_at_first,
            reraise=True,
        )(action)
    except NotInStoreError as error:
        raise ConfigError(str(error)) from None


def restore_from_mirror(exp: Experiment, run: Path, own_step: int | None) -> Path | None:
    """Returns the checkpoint that it fetched, if any. `own_step` is that of the newest whole one in `run`.

    It also refuses a mirror that cannot be written to, or that is another run's.
    """
    _require_apart(exp, run)
    sync = MirrorSync(exp, run)
    with explaining_local_errors(run):
        return _restore_or_fail(exp, run, sync) if own_step is None else _restore_if_ahead(exp, run, sync, own_step)


def _restore_or_fail(exp: Experiment, run: Path, sync: MirrorSync) -> Path | None:
    try:
        return through_outages(lambda: _restore(exp, run, sync, _look(sync, run, -1)), exp)
    except StoreDownError as error:
        raise StoreDownError(
            f"{run} has no usable checkpoint, and the mirror may have one: {error}. "
            "To start from step 0 without a mirror, unset checkpoint_cfg.mirror"
        ) from None


def _restore_if_ahead(exp: Experiment, run: Path, sync: MirrorSync, own_step: int) -> Path | None:
    look = in_background(lambda: _look(sync, run, own_step))
    if not wait([look], SECONDS_FOR_A_LOOK).done or isinstance(look.exception(), StoreDownError):
        sync.store.close()
        logger.info("%s does not answer, so the job goes on from its own step_%d", sync.store, own_step)
        return None
    try:
        return through_outages(lambda: _restore(exp, run, sync, look.result()), exp)
    except (DamagedCheckpointError, StoreDownError) as error:
        logger.warning("%s; the job goes on from its own step_%d", str(error).rpartition(";")[0], own_step)
        return None


def _require_apart(exp: Experiment, run: Path) -> None:
    mirror = exp.checkpoint_cfg.mirror or ""
    path = mirror.removeprefix("file://")
    if not is_url(path) and Path(path).expanduser().resolve().is_relative_to(run.resolve()):
        raise ConfigError(f"checkpoint_cfg.mirror={mirror} is in trainer_cfg.output_dir; name a place outside it")


def _look(sync: MirrorSync, run: Path, own_step: int) -> list[str]:
    """The mirror's folders that the job would rather resume from, newest first."""
    sync.require_ours()
    sync.store.write(_TRIAL_FILE, b"")
    sync.store.remove_file(_TRIAL_FILE)
    limits = [limit for limit in (sync.void_after, _last_step_before_suspects(run)) if limit is not None]
    return [name for step, name in remote_steps(sync.store).items() if own_step < step <= min(limits, default=step)]


def _last_step_before_suspects(run: Path) -> int | None:
    """For a job that was killed between setting suspect checkpoints aside and recording that for its mirror."""
    root = run / CHECKPOINTS_FOLDER
    newest = max(saved_steps(root), default=None)
    suspects = (step_of(path.stem) or 0 for path in root.glob("step_*.suspect*"))
    return newest if newest is not None and max(suspects, default=-1) > newest else None


def _restore(exp: Experiment, run: Path, sync: MirrorSync, names: list[str]) -> Path | None:
    root, faults = run / CHECKPOINTS_FOLDER, list[str]()

    def fetch(checkpoint: RemoteCheckpoint) -> None:
        folder = root / posixpath.basename(checkpoint.name)
        is_ahead = max(saved_steps(root), default=-1) < (step_of(folder.name) or 0)
        _require_same_model(checkpoint, exp)
        size = sum(facts["bytes"] for facts in checkpoint.manifest.files.values())
        logger.info("restoring %s (%.3g GB)", checkpoint, size / 1e9)

        def fetch_the_rest() -> None:
            sync.record_run_id()
            download_reference(checkpoint, root)
            _fetch_small_files(sync.store, run, is_ahead)
            _fetch_fallbacks(checkpoint, root, exp)

        download(checkpoint, folder, before_it_appears=fetch_the_rest)

    found = first_usable(sync.store, iter(names), fetch, faults)
    if found is None and faults:
        raise DamagedCheckpointError(
            f"no later checkpoint in {sync.store} is usable ({', '.join(faults)}); "
            "restore one from a backup, or start again with another mirror"
        )
    for fault in faults:
        logger.warning("%s, so %s is used", fault, found)
    if found is None and not saved_steps(root):
        logger.info("%s holds no checkpoint of this run yet", sync.store)
    return found and root / posixpath.basename(found.name)


def _require_same_model(checkpoint: RemoteCheckpoint, exp: Experiment) -> None:
    """Before the download, so that a wrong command leaves the folder as it was."""
    asked = copy.deepcopy(exp)
    asked.model_cfg.vocab_size = asked.model_cfg.vocab_size or checkpoint.manifest.model_cfg["vocab_size"]
    try:
        require_continues(Checkpoint(Path(posixpath.basename(checkpoint.name)), checkpoint.manifest), asked)
    except CheckpointError as error:
        raise ConfigError(
            f"{checkpoint.store} is the mirror of another run, whose {str(error).partition(';')[0]}; "
            "match its settings, or give this run a mirror of its own"
        ) from None


def _fetch_fallbacks(newest: RemoteCheckpoint, root: Path, exp: Experiment) -> None:
    cfg, position = exp.trainer_cfg, saved_position(Checkpoint(root, newest.manifest))
    if position is None or not (cfg.replay_interval or cfg.rollback_on_spike):
        return
    earlier = {}
    for step, name in remote_steps(newest.store).items():
        with contextlib.suppress(DamagedCheckpointError):
            if step <= position.step and (checkpoint := RemoteCheckpoint.at(newest.store, name)):
                earlier[step] = checkpoint
    for step in sorted(fallback_steps(earlier, position, cfg) - {position.step}):
        try:
            download(earlier[step], step_folder(root, step))
        except DamagedCheckpointError as error:
            logger.warning("%s, so the run cannot fall back on step_%d", error, step)


def _fetch_small_files(store: Store, run: Path, is_ahead: bool) -> None:
    """The folder's own stay if it had got as far as the mirror. Else they are set aside."""
    names = [posixpath.join(top, it) for top in SMALL_FILE_FOLDERS for it in store.names_in(top) if is_small_file(it)]
    for name in names:
        path = run / name
        if (is_ahead or not path.exists()) and (content := store.read(name)) is not None:
            if path.exists() and not content.startswith(path.read_bytes()):
                set_aside(path, ".earlier")
            path.parent.mkdir(exist_ok=True)
            write_atomically(path, content.decode(errors="replace"))
