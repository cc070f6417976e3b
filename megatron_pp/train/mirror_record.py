"""mirror.json, in a run's folder and in its mirror: whose the mirror is, and which of its steps no longer count."""

from pathlib import Path
from typing import Any

import msgspec

from megatron_pp.checkpoint.history import CHECKPOINTS_FOLDER
from megatron_pp.errors import CheckpointError, ConfigError
from megatron_pp.storage.store import Store
from megatron_pp.train.identity import Identity
from megatron_pp.train.records import read_record

MIRROR_FILE = "mirror.json"

_CLAIM_VERSION = 2


class Claim(msgspec.Struct):
    """The mirror's own file. Each job writes it anew."""

    run_id: str
    job_id: str
    output_dir: str
    experiment: dict[str, Any] | None = None
    """The job's config, as a checkpoint stores it. Version 1 has neither this nor `identity`."""
    identity: Identity | None = None
    version: int = _CLAIM_VERSION

    def write(self, store: Store) -> None:
        store.write(MIRROR_FILE, msgspec.json.format(msgspec.json.encode(self)) + b"\n")


class LocalRecord(msgspec.Struct):
    """The file in the run's folder."""

    version: int = 1
    run_id: str = ""
    void_after: int | None = None
    """The run went on from this step, and the mirror has not heard yet. Its later steps must not be resumed from."""
    keeps_void: bool = True
    """Whether all of those are set aside. After a rollback, those from inside the spike are deleted."""
    job_ids: list[str] = []
    """The last job that this folder knows to have claimed the mirror, and one that may have since."""

    @staticmethod
    def of(run: Path | None) -> "LocalRecord":
        return read_record(run / MIRROR_FILE, LocalRecord) if run else LocalRecord()

    def is_up_to_date(self, claim: Claim | None, run: Path) -> bool:
        """Returns False if the run has gone on from another folder, so that this one knows nothing of later steps."""
        if claim is None:
            return True
        return claim.job_id in self.job_ids if self.job_ids else claim.output_dir == str(run.resolve())


def read_claim(store: Store) -> Claim | None:
    """Returns None for a place that no run uses. One that holds a run but is no mirror is refused."""
    if (content := store.read(MIRROR_FILE)) is None:
        if {CHECKPOINTS_FOLDER, "config.yaml", "manifest.json"} & set(store.names_in("")):
            raise ConfigError(
                f"{store} holds a run's files, but no {MIRROR_FILE}, so it is not this run's mirror",
                advice="name an empty place, and to start from what is there use checkpoint_cfg.init_from or "
                "branch_from",
            )
        return None
    try:
        if (version := msgspec.json.decode(content)["version"]) > _CLAIM_VERSION:
            raise CheckpointError(f"{store} has version {version}, from a newer release", advice="upgrade megatron_pp")
        return msgspec.json.decode(content, type=Claim)
    except (ValueError, LookupError, TypeError) as error:
        raise CheckpointError(
            f"{store.shown(MIRROR_FILE)} is damaged ({error})",
            advice="name a new mirror, and if the run's folder is gone, go on from this one with "
            "checkpoint_cfg.branch_from",
        ) from error
