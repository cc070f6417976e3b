"""mirror.json, in a run's folder and in its mirror: whose the mirror is, and which of its steps no longer count."""

import secrets
from pathlib import Path
from typing import Any

import msgspec

from megatron_pp.checkpoint.history import CHECKPOINTS_FOLDER
from megatron_pp.checkpoint.manifest import as_json
from megatron_pp.config.schema import flatten
from megatron_pp.errors import CheckpointError, ConfigError
from megatron_pp.experiment.experiment import Experiment
from megatron_pp.storage.store import Store

MIRROR_KEY = "checkpoint_cfg.mirror"
MIRROR_FILE = "mirror.json"

_VERSION = 1
_KEYS_OF_A_RUN = (
    "data_cfg.",
    "optim_cfg.",
    "model_cfg.pretrained",
    "model_cfg.init_std",
    "model_cfg.hidden_dropout",
    "model_cfg.attention_dropout",
    "checkpoint_cfg.init_from",
    "checkpoint_cfg.branch_from",
    *(f"trainer_cfg.{key}" for key in ("seed", "global_batch_size", "batch_ramp", "skip_steps", "loss")),
)


class LocalRecord(msgspec.Struct):
    version: int = _VERSION
    run_id: str = ""
    void_after: int | None = None
    """The run went on from this step, and the mirror has not heard yet. Its later steps must not be resumed from."""
    keeps_void: bool = True
    """Whether those are set aside. A rollback deletes them, as it does in the run's folder."""


class Claim(msgspec.Struct):
    """The mirror's own file. Each job writes it anew."""

    version: int
    run_id: str
    job_id: str
    output_dir: str
    settings: dict[str, Any]
    """Those that tell one run from another. The layout, the length and what is watched do not."""

    @staticmethod
    def of(exp: Experiment, run: Path, run_id: str) -> "Claim":
        settings = {key: value for key, value in flatten(exp.as_stored()).items() if key.startswith(_KEYS_OF_A_RUN)}
        settings |= exp.model_cfg.architecture()
        del settings["model_cfg.vocab_size"]  # it is filled in later
        return Claim(
            _VERSION, run_id or secrets.token_hex(8), secrets.token_hex(8), str(run.resolve()), as_json(settings)
        )

    def write(self, store: Store) -> None:
        store.write(MIRROR_FILE, msgspec.json.format(msgspec.json.encode(self)) + b"\n")


def read_claim(store: Store) -> Claim | None:
    """None for a place that no run uses. One that holds a run but is no mirror is refused."""
    if (content := store.read(MIRROR_FILE)) is None:
        if {CHECKPOINTS_FOLDER, "config.yaml", "manifest.json"} & set(store.names_in("")):
            raise ConfigError(
                f"{store} holds a run's files, but no {MIRROR_FILE}, so it is not this run's mirror; name an empty "
                "place, and to start from what is there use checkpoint_cfg.init_from or branch_from"
            )
        return None
    try:
        if (version := msgspec.json.decode(content)["version"]) > _VERSION:
            raise CheckpointError(f"{store} has version {version}, from a newer release; upgrade megatron_pp")
        return msgspec.json.decode(content, type=Claim)
    except (ValueError, LookupError, TypeError) as error:
        raise CheckpointError(
            f"{store.shown(MIRROR_FILE)} is damaged ({error}); name a new mirror, and if the run's folder is gone, "
            "go on from this one with checkpoint_cfg.branch_from"
        ) from error


def require_same_run(theirs: Claim, ours: Claim, store: Store, has_other_checkpoints: bool) -> None:
    """A run is known by its folder, or in another folder by its settings."""
    both = sorted(theirs.settings.keys() & ours.settings.keys())
    changed = [key for key in both if theirs.settings[key] != ours.settings[key]]
    if changed and theirs.output_dir != ours.output_dir:
        key = changed[0]
        raise ConfigError(
            f"{store} is the mirror of another run, in {theirs.output_dir} ({key} is {theirs.settings[key]} there and "
            f"{ours.settings[key]} here); give each run a mirror of its own. If this is that run, keep its "
            "output_dir or its settings for this start"
        )
    if has_other_checkpoints:
        raise ConfigError(
            f"{store} is the mirror of another run than the one in {ours.output_dir}; give each run a mirror of "
            "its own, or move that folder away to resume from the mirror"
        )
