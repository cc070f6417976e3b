"""A checkpoint's manifest.json, which holds its settings and counters, and the checksum of each of its files."""

import contextlib
import functools
import hashlib
import json
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from megatron_pp.config.model import FP8Recipe, MegatronPPModelConfig
from megatron_pp.config.schema.keys import checked
from megatron_pp.errors import CheckpointError, DamagedCheckpointError
from megatron_pp.families.registry import architecture_of
from megatron_pp.migrations.checkpoint import fp8_recipe_of, upgrade_manifest
from megatron_pp.storage.digests import sha256_of
from megatron_pp.storage.files import write_atomically
from megatron_pp.storage.retry import retried

CHECKPOINT_FORMAT_VERSION = 2
MANIFEST_FILE = "manifest.json"


@dataclass
class Manifest:
    """The content of manifest.json. The file is written last, so a folder that has it was once complete."""

    model_cfg: dict[str, Any]
    updates: int
    """The number of optimizer updates so far. It is Adam's step, and the step of the learning-rate schedule."""
    seed: int
    training_passes: int
    """The number of training passes so far. Together with the seed, it determines all random state."""
    extra: dict[str, Any]
    """The caller's own JSON values. The trainer keeps its step, data-loader state and config here."""
    groups: list[str] = field(default_factory=list)
    """The groups of tensors that are stored."""
    base: dict[str, str] | None = None
    """For LoRA, the `folder` beside this one that holds the frozen weights, and their `fingerprint`."""
    files: dict[str, dict[str, Any]] = field(default_factory=dict)
    """The size in `bytes` and the `sha256` of every other file, by its path inside the checkpoint."""
    tokenizer: str | None = None
    """The name `bytes`, or the folder inside the checkpoint that holds the tokenizer."""
    stop_ids: list[int] | None = None
    """The tokens that ended documents and responses in training. Format version 1 has neither these nor a tokenizer."""

    def base_folder(self, folder: Path) -> Path | None:
        """Returns the folder of the frozen weights, for a LoRA checkpoint in `folder`."""
        return folder.resolve().parent / Path(self.base["folder"]).name if self.base else None

    def saved_model_cfg(self) -> MegatronPPModelConfig:
        return checked(MegatronPPModelConfig, self.model_cfg, "model_cfg")

    def fp8_recipe(self) -> FP8Recipe | None:
        """Returns the FP8 recipe of the model's matmuls, or None without FP8."""
        return fp8_recipe_of(self.model_cfg)

    def longest_seq_len(self) -> int:
        """Returns the longest `seq_len` of this run and of those before it, or 0 if the trainer did not save this."""
        if "experiment" not in self.extra:
            return 0
        recorded = [*self.extra.get("data", {}).get("batchings", ()), *self.extra.get("averaged", ())]
        own = max(record.get("seq_len", 0) for record in (self.extra["experiment"]["data_cfg"], *recorded))
        return max(own, self.extra.get("identity", {}).get("parents_length", 0))

    def write(self, folder: Path) -> None:
        content = {"format_version": CHECKPOINT_FORMAT_VERSION, **vars(self)}
        write_atomically(folder / MANIFEST_FILE, json.dumps({**content, "sha256": _digest(content)}, indent=1) + "\n")

    @staticmethod
    def read(folder: Path) -> "Manifest":
        """Reads a folder's manifest. Raises DamagedCheckpointError if it is missing or fails its checksum."""
        path = folder / MANIFEST_FILE
        try:
            return Manifest.parse(retried(path.read_bytes), str(folder))
        except (FileNotFoundError, NotADirectoryError):
            if (folder / "metadata.json").exists():
                raise CheckpointError(
                    f"{folder} was saved by Megatron", advice="convert it with megatron-pp import"
                ) from None
            raise DamagedCheckpointError(f"{path} is missing") from None
        except OSError as error:
            raise _unreadable(path, error) from error

    @staticmethod
    def parse(text: bytes, folder: str) -> "Manifest":
        """Parses and checks a manifest. `folder` is the path or URL that errors name."""
        path = f"{folder}/{MANIFEST_FILE}"
        try:
            content = json.loads(text)
            version = int(content["format_version"])
            digest = content.pop("sha256", None)
        except (ValueError, KeyError, TypeError, OverflowError, RecursionError):
            raise DamagedCheckpointError(f"{path} is not a manifest") from None
        # The checksum is tested first, as damage may have hit the version. So no format version may change how the
        # checksum is computed.
        if digest != _digest(content):
            raise DamagedCheckpointError(f"{path} does not match its checksum")
        if version > CHECKPOINT_FORMAT_VERSION:
            raise CheckpointError(
                f"{folder} has format version {version}, and this release reads up to {CHECKPOINT_FORMAT_VERSION}",
                advice="upgrade megatron_pp",
            )
        del content["format_version"]
        return Manifest(**upgrade_manifest(content))

    def verify_files(self, folder: Path, rank: int = 0, world_size: int = 1) -> None:
        """Checks the size and checksum of this rank's share of the files. Raises DamagedCheckpointError."""
        for name, expected in sorted(self.files.items())[rank::world_size]:
            try:
                found = retried(functools.partial(describe_file, folder / name))
            except FileNotFoundError:
                raise DamagedCheckpointError(f"{folder / name} is missing") from None
            except OSError as error:
                raise _unreadable(folder / name, error) from error
            if found["bytes"] != expected["bytes"]:
                raise DamagedCheckpointError(f"{folder / name} has {found['bytes']:,} bytes, not {expected['bytes']:,}")
            if found != expected:
                raise DamagedCheckpointError(f"{folder / name} does not match its checksum")

    def require_architecture(self, cfg: MegatronPPModelConfig, folder: Path, may_differ: Collection[str]) -> None:
        """Raises CheckpointError if `cfg` differs from the saved architecture in a key that is not in `may_differ`."""
        if differences := architecture_differences(self.saved_model_cfg(), cfg, may_differ):
            if not may_differ:
                other_way = "start a new run in another trainer_cfg.output_dir"
            elif self.base and not cfg.lora:  # only weights are being loaded
                other_way = "export it with its adapter merged, and start from that with model_cfg.pretrained"
            elif self.base or self.model_cfg.get("value_head"):
                other_way = "start from the weights that its own run began with"
            elif self.model_cfg.get("pretrained") and not cfg.pretrained:
                other_way = f"take them from its base with model_cfg.pretrained={self.model_cfg['pretrained']}"
            else:
                other_way = "leave them unset in a run that starts from it with checkpoint_cfg.init_from"
            raise CheckpointError(
                f"{folder} holds another architecture: {', '.join(differences)}",
                advice=f"match its settings, or {other_way}",
            )


def architecture_differences(
    there: MegatronPPModelConfig, here: MegatronPPModelConfig, may_differ: Collection[str], name_of_here: str = "here"
) -> list[str]:
    """Describes each key in which two architectures differ. `may_differ` names keys directly under `model_cfg`."""
    theirs, ours = architecture_of(there), architecture_of(here)
    return [
        f"{key} is {theirs.get(key)} there and {ours.get(key)} {name_of_here}"
        for key in theirs | ours
        if theirs.get(key) != ours.get(key) and key.split(".")[1] not in may_differ
    ]


def as_json(extra: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a copy of `extra` as a reader of the manifest will see it. Raises CheckpointError unless it is JSON."""
    try:
        return json.loads(json.dumps(dict(extra)))
    except (TypeError, ValueError) as error:
        raise CheckpointError(f"extra must hold only JSON values, since nothing is pickled: {error}") from error


def manifest_bytes_in(folder: Path) -> bytes | None:
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        return (folder / MANIFEST_FILE).read_bytes()
    return None


def files_listed_in(manifest_bytes: bytes | None) -> dict[str, int]:
    """Returns the size of each file that a manifest lists. One that is absent or damaged lists none."""
    with contextlib.suppress(DamagedCheckpointError):
        return {name: facts["bytes"] for name, facts in Manifest.parse(manifest_bytes or b"", "").files.items()}
    return {}


def rank_of_file(name: str, world_size: int) -> int:
    """Returns the rank that wrote a checkpoint's file, or the one that stands in for it in a smaller job."""
    shard = re.fullmatch(r"__(\d+)_\d+\.distcp", name)
    return int(shard[1]) % world_size if shard else 0


def describe_file(path: Path) -> dict[str, Any]:
    """Returns a file's entry in a manifest: its size and its checksum."""
    return {"bytes": path.stat().st_size, "sha256": sha256_of(path)}


def _digest(content: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def _unreadable(path: Path, error: OSError) -> CheckpointError:
    # This does not count as damage: falling back to an older checkpoint after a transient error would discard good
    # steps.
    return CheckpointError(f"cannot read {path}: {error.strerror}", advice="fix that and run again")
