"""mirror.json, in a run's folder and in its mirror: whose the mirror is, and which of its steps no longer count."""

from pathlib import Path
from typing import Any

import msgspec

from megatron_pp.checkpoint.history import CHECKPOINTS_FOLDER
from megatron_pp.checkpoint.manifest import MANIFEST_FILE
from megatron_pp.errors import CheckpointError, ConfigError
from megatron_pp.experiment.moved_run import CONFIG_FILE
from megatron_pp.storage.store import Store
from megatron_pp.train.identity import Identity
from megatron_pp.train.records import read_record

MIRROR_FILE = "mirror.json"

_VERSION = 2
_NAME_AN_EMPTY_PLACE = (
    "name an empty place, and to start from what is there use checkpoint_cfg.init_from or branch_from"
)


class Claim(msgspec.Struct):
    """The mirror's own file. Each job writes it anew."""

    run_id: str
    job_id: str
    output_dir: str
    experiment: dict[str, Any] | None = None
    """The job's config, as a checkpoint stores it. Version 1 has neither this nor `identity`."""
    identity: Identity | None = None
    version: int = _VERSION

    def write(self, store: Store) -> None:
        store.write(MIRROR_FILE, msgspec.json.format(msgspec.json.encode(self)) + b"\n")


class LocalRecord(msgspec.Struct):
    """The file in the run's folder. A folder that was copied from a mirror has a `Claim`, which reads as one too."""

    version: int = _VERSION
    run_id: str = ""
    void_after: int | None = None
    """The run went on from this step, and the mirror has not heard yet. Its later steps must not be resumed from."""
    keeps_void: bool = True
    """Whether all of those are set aside. After a rollback, those from inside the spike are deleted."""
    job_ids: list[str] = []
    """The last job that this folder knows to have claimed the mirror, and one that may have since."""

    mirrored_step: int | None = None
    """The newest step of this folder that is known to have reached the mirror. None if that was not recorded."""
    forked_after: int | None = None
    """The mirror's later steps are of another history. They are set aside once one of ours has overtaken them."""

    @staticmethod
    def of(run: Path | None) -> "LocalRecord":
        record = read_record(run / MIRROR_FILE, LocalRecord, _VERSION) if run else LocalRecord()
        return msgspec.structs.replace(record, version=_VERSION)

    def is_up_to_date(self, claim: Claim | None, run: Path) -> bool:
        """Returns False if the run has gone on from another folder, so that this one knows nothing of later steps."""
        if claim is None:
            return True
        return claim.job_id in self.job_ids if self.job_ids else claim.output_dir == str(run.resolve())


def read_claim(store: Store) -> Claim | None:
    """Returns None for a place that no run uses. One that holds a run but is no mirror is refused."""
    if (content := store.read(MIRROR_FILE)) is None:
        if {CHECKPOINTS_FOLDER, CONFIG_FILE, MANIFEST_FILE} & set(store.names_in("")):
            raise ConfigError(
                f"{store} holds a run's files, but no {MIRROR_FILE}, so it is not this run's mirror",
                advice=_NAME_AN_EMPTY_PLACE,
            )
        return None
    try:
        fields = msgspec.json.decode(content)
        if (version := fields["version"]) > _VERSION:
            raise CheckpointError(f"{store} has version {version}, from a newer release", advice="upgrade megatron_pp")
        if "void_after" not in fields:
            return msgspec.convert(fields, Claim)
    except (ValueError, LookupError, TypeError) as error:
        raise CheckpointError(
            f"{store.shown(MIRROR_FILE)} is damaged ({error})",
            advice="name a new mirror, and if the run's folder is gone, go on from this one with "
            "checkpoint_cfg.branch_from",
        ) from error
    raise ConfigError(f"{store} is a run's own folder, so it is not this run's mirror", advice=_NAME_AN_EMPTY_PLACE)
