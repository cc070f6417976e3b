"""Reads the manifests and folders of checkpoints that earlier releases saved."""

from pathlib import Path
from typing import Any

from megatron_pp.migrations.config import upgrade_experiment, upgrade_model_cfg

_VERSION_1_ASSETS = "export_assets"


def upgrade_manifest(manifest: dict[str, Any]) -> dict[str, Any]:
    """Returns the content of a manifest.json with its configs in today's keys. Check its checksum first."""
    extra = manifest["extra"]
    # Only the trainer and `megatron-pp average` store a config. Any other caller's `extra` is its own.
    if isinstance(extra.get("experiment"), dict) and ("position" in extra or "averaged" in extra):
        extra = extra | {"experiment": upgrade_experiment(extra["experiment"])}
    return manifest | {"model_cfg": upgrade_model_cfg(manifest["model_cfg"]), "extra": extra}


def is_version_1(stop_ids: list[int] | None) -> bool:
    """Returns whether a checkpoint is of version 1, which stored neither `stop_ids` nor a tokenizer."""
    return stop_ids is None


def version_1_assets(checkpoint_folder: Path) -> Path | None:
    """Returns the folder in which a run of version 1 kept its tokenizer and its base's JSON files, if that is there.

    `checkpoints` may be a link to another disk, or the checkpoint may be reached by one.
    """
    runs = (folder.parent.parent for folder in (checkpoint_folder.resolve(), checkpoint_folder.absolute()))
    return next((run / _VERSION_1_ASSETS for run in runs if (run / _VERSION_1_ASSETS).is_dir()), None)


def version_1_tokenizer(assets_folder: Path) -> str | None:
    """Returns a name that loads the tokenizer in such a folder. A file named bytes stands for the byte tokenizer."""
    if (assets_folder / "bytes").exists():
        return "bytes"
    return str(assets_folder) if (assets_folder / "tokenizer.json").exists() else None


def fp8_recipe_of(model_cfg: dict[str, Any]) -> Any:
    """Returns the FP8 recipe of a stored `model_cfg`, or None without FP8. Releases that stored none scaled by row."""
    return model_cfg.get("fp8_recipe") or ("row" if model_cfg.get("fp8") else None)


def digest_of_base(extra: dict[str, Any]) -> str | None:
    """Returns the digest of the base's weights, which some checkpoints have in place of a record of their base."""
    return extra.get("identity", {}).get("inputs", {}).get("model_cfg.pretrained", {}).get("content")


def kept_a_reference(extra: dict[str, Any], loss_tag: str | None) -> bool:
    """Guesses whether a run that did not record it kept a frozen reference, which the loss `loss_tag` needs.

    It is taken to have kept one if it used that same loss.
    """
    loss = extra["experiment"]["trainer_cfg"].get("loss")
    return loss is not None and loss["tag"] == loss_tag
