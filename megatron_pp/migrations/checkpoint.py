"""Reads the manifests and folders of checkpoints that earlier releases saved."""

from typing import Any

from megatron_pp.migrations.config import upgrade_experiment, upgrade_model_cfg


def upgrade_manifest(manifest: dict[str, Any]) -> dict[str, Any]:
    """Returns the content of a manifest.json with its configs in today's keys. Check its checksum first."""
    extra = manifest["extra"]
    # Only the trainer and `megatron-pp average` store a config. Any other caller's `extra` is its own.
    if isinstance(extra.get("experiment"), dict) and ("position" in extra or "averaged" in extra):
        extra = extra | {"experiment": upgrade_experiment(extra["experiment"])}
    return manifest | {"model_cfg": upgrade_model_cfg(manifest["model_cfg"]), "extra": extra}
