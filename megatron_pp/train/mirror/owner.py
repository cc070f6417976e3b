"""Checks that a mirror belongs to this run, and does not lie where its files would be mixed with a run's.

A folder that has checkpoints must have the mirror's run id. A folder that has none adopts a mirror only if the
experiment's identity matches, apart from the length of the run.
"""

import contextlib
from dataclasses import replace
from pathlib import Path
from typing import Any

from megatron_pp.checkpoint.manifest import MANIFEST_FILE, manifest_bytes_in
from megatron_pp.checkpoint.remote.download import RemoteSource
from megatron_pp.checkpoint.search import peek_checkpoint, search
from megatron_pp.checkpoint.step_folders import (
    CHECKPOINTS_FOLDER,
    Checkpoint,
    in_checkpoints,
    saved_steps,
    step_folder,
    step_name,
)
from megatron_pp.errors import ConfigError, StoreRefusedError
from megatron_pp.storage.store import Store
from megatron_pp.train.mirror.record import MIRROR_FILE, Claim, LocalRecord
from megatron_pp.train.state.identity import (
    LENGTH_KEYS,
    WEIGHTS_KEYS,
    Identity,
    Input,
    RequestedExperiment,
    file_ids_of,
    input_names,
    saved_identity,
)
from megatron_pp.train.state.recorded_settings import changes_at_a_resume
from megatron_pp.train.state.resume import is_finished, saved_loader_state
from megatron_pp.train.state.run_folder import require_outside_other_runs
from megatron_pp.utils.text import first_few
from megatron_pp.utils.urls import path_on_disk, without_credentials


def require_own_mirror(requested: RequestedExperiment, run: Path | None, store: Store, claim: Claim) -> None:
    """Raises ConfigError if the mirror, which holds `claim`, belongs to another run. It writes nothing.

    `run` is the run's folder, if it has one yet.
    """
    run_id = LocalRecord.of(run).run_id
    own_steps = saved_steps(run / CHECKPOINTS_FOLDER) if run else []
    if own_steps and run_id == claim.run_id:
        return
    found = search([RemoteSource(store)], None)
    found.require_all_listed()
    newest = found.checkpoint
    if run and own_steps:
        if not run_id and _shares_a_checkpoint(run, own_steps, store):  # only the folder's record was lost
            return
        if run_id or newest:
            raise ConfigError(
                f"{store} is the mirror of another run than the one in {run}",
                advice="give each run a mirror of its own, or move that folder away to resume from the mirror",
            )
    if run_id == claim.run_id and newest is None:  # this folder's last job ended before its first checkpoint
        return
    if keys := _keys_differing_from_mirror(requested, claim, newest):
        raise ConfigError(
            f"{store} is the mirror of another run, in {claim.output_dir}, which differs in {first_few(keys)}",
            advice=f"give each run a mirror of its own. To go on from that run with these changes, also set "
            f"checkpoint_cfg.branch_from={store.shown('')}",
        )
    _require_same_length_while_in_use(requested, run, store, claim)


def _require_same_length_while_in_use(
    requested: RequestedExperiment, run: Path | None, store: Store, claim: Claim
) -> None:
    """Raises ConfigError if the mirror's run is unfinished, still has its folder, and has another length.

    Another length means another learning-rate schedule, which the unfinished run would get back through its mirror.
    """
    theirs = Path(claim.output_dir)
    last = peek_checkpoint(theirs / CHECKPOINTS_FOLDER) if run is None or theirs != run.resolve() else None
    if last is None or saved_identity(last) is None or LocalRecord.of(theirs).run_id != claim.run_id:
        return
    cfg = requested.exp.trainer_cfg
    their_cfg = last.manifest.extra["experiment"]["trainer_cfg"]
    key = "train_tokens" if cfg.train_tokens or their_cfg.get("train_tokens") else "train_iters"
    if their_cfg.get(key) != getattr(cfg, key) and not is_finished(last):
        raise ConfigError(
            f"{store} is the mirror of an unfinished run in {theirs}, which has another trainer_cfg.{key}",
            advice=f"give each run a mirror of its own, or set trainer_cfg.output_dir={theirs} to change that run",
        )


def _shares_a_checkpoint(run: Path, steps: list[int], store: Store) -> bool:
    """Returns whether the folder and the mirror have the same manifest for any of `steps`."""
    for step in reversed(steps):
        ours = manifest_bytes_in(step_folder(run / CHECKPOINTS_FOLDER, step))
        if ours and ours == store.read(in_checkpoints(step_name(step), MANIFEST_FILE)):
            return True
    return False


def _keys_differing_from_mirror(requested: RequestedExperiment, claim: Claim, newest: Checkpoint | None) -> list[str]:
    """Returns the keys in which the requested experiment differs from the mirror's.

    It may match either the mirror's newest checkpoint, or the claim of a later job that has not saved one there yet.
    """
    theirs = []
    if newest and (identity := saved_identity(newest)):
        theirs.append((newest.manifest.extra["experiment"], identity))
    if claim.experiment and claim.identity:
        theirs.append((claim.experiment, claim.identity))
    return min(
        (_keys_differing_from(requested, stored, identity, newest) for stored, identity in theirs), key=len, default=[]
    )


def _keys_differing_from(
    requested: RequestedExperiment, stored: dict[str, Any], identity: Identity, newest: Checkpoint | None
) -> list[str]:
    """Returns the keys in which the requested experiment differs from a `stored` config, ignoring the run's length."""
    cfg, their_cfg = requested.exp.trainer_cfg, stored["trainer_cfg"]
    length = {key: their_cfg.get(key, getattr(cfg, key)) for key in LENGTH_KEYS}
    of_their_length = replace(requested.exp, trainer_cfg=replace(cfg, **length))
    ours, theirs = without_credentials(requested.names), input_names(stored)
    if keys := changes_at_a_resume(of_their_length, stored, identity) + sorted(ours.keys() ^ theirs.keys()):
        return keys  # so no file need be read
    loader_state = saved_loader_state(newest) if newest else None
    trained_on = file_ids_of(loader_state, loader_state.sources) if loader_state else set()

    def is_same(key: str) -> bool:
        if key in WEIGHTS_KEYS or ".paths." not in key:
            return _has_the_same_files(requested, key, theirs[key], identity.inputs.get(key))
        if ours[key] == theirs[key]:
            return True
        content = requested.read_content(requested.names[key])
        return content is not None and bool(content.ids) and trained_on.issuperset(content.ids)

    keys = [key for key in ours if not is_same(key)]
    if not keys and not requested.has_the_data_of(newest):
        return ["the content of data_cfg.paths"]
    return keys


def _has_the_same_files(requested: RequestedExperiment, key: str, their_name: str, began_with: Input | None) -> bool:
    """Returns whether weights or a tokenizer are the same: by content where that is known, and otherwise by name."""
    theirs = began_with if began_with and began_with.name == their_name else Input(their_name)
    if theirs.content is None and their_name != without_credentials(requested.names[key]):
        theirs = requested.input_named(key, their_name)
    return requested.input(key).is_same(theirs) or requested.input(key).is_later_than(theirs)


def require_outside_the_folder(mirror: str, run: Path, store: Store) -> None:
    """Raises ConfigError if the mirror is inside the run's own folder."""
    if (path := path_on_disk(mirror)) and path.resolve().is_relative_to(run.resolve()):
        raise ConfigError(f"{store} is in trainer_cfg.output_dir", advice="name a place outside it")


def require_outside_other_checkpoints(mirror: str, store: Store) -> None:
    """Raises ConfigError if a new mirror would lie among the checkpoints of any run or mirror."""
    if path := path_on_disk(mirror):
        return require_outside_other_runs(path, store.key)
    parts = store.shown("").rstrip("/").split("/")[3:]  # these are the parts after the bucket or the host
    for depth, part in enumerate(reversed(parts), 1):
        if part != CHECKPOINTS_FOLDER:
            continue
        above = "/".join([".."] * depth)
        with contextlib.suppress(StoreRefusedError):  # the credentials may reach no further than the mirror
            if store.read(f"{above}/{MIRROR_FILE}") is not None:
                raise ConfigError(
                    f"{store} is among the checkpoints of the mirror {store.shown(above)}",
                    advice="name a place outside it",
                )
