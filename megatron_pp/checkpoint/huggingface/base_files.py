"""Finds the files of a checkpoint's base, the pretrained model that it descends from, and checks they are unchanged."""

from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from megatron_pp.checkpoint.assets import Assets, base_file
from megatron_pp.checkpoint.base_record import BaseRecord
from megatron_pp.checkpoint.step_folders import Checkpoint
from megatron_pp.checkpoint.weight_files import SCALE_SUFFIX, StoredTensors
from megatron_pp.checkpoint.weights_digest import digest_of_safetensors
from megatron_pp.config.model import PRETRAINED_KEY
from megatron_pp.errors import CheckpointError, MegatronPPError
from megatron_pp.families.base_config import is_multimodal, possible_prediction_layers
from megatron_pp.families.registry import read_config, text_config
from megatron_pp.migrations.checkpoint import digest_of_base
from megatron_pp.storage.hub import hub_error, local_folder


class Base(NamedTuple):
    """What an export knows of its base. All fields are empty for a model that was trained from scratch."""

    config: dict[str, Any]
    record: BaseRecord
    files_for_servers: dict[str, bytes]
    places: list[str]
    """The folders, or the name on the hub, in which its tensors may be."""
    revision: str | None = None
    """The commit to take from the hub. None stands for the newest."""


def base_of(checkpoint: Checkpoint, moved_to: str | None, text_only: bool) -> Base:
    """Returns the base as the checkpoint has recorded it. Where an earlier release kept no record, it reads the base.

    `moved_to` is the value of `--base`: the base's new location.
    """
    config = base_file(checkpoint, "config.json")
    assets = Assets.of_checkpoint(checkpoint)
    if "model_type" not in config:
        if moved_to:
            raise CheckpointError(f"{checkpoint.folder} does not descend from a pretrained model", advice="drop --base")
        return Base({}, BaseRecord(), {}, [])
    record = assets.base_record()
    named = checkpoint.manifest.model_cfg["pretrained"]
    # The name in the run's config may be relative, and then survives a move of the whole project.
    places = [moved_to] if moved_to else [place for place in (record and record.source, named) if place]
    revision = record.revision if record and places[:1] == [record.source] else None
    if record or "imported" in checkpoint.manifest.extra:
        return Base(config, record or BaseRecord(), assets.files_for_servers(), places, revision)

    needs_base_tensors = not text_only and (
        is_multimodal(config) or possible_prediction_layers(*text_config(config)) > 0
    )
    try:
        if not places:
            raise CheckpointError("the checkpoint does not say where that is")
        if needs_base_tensors or Path(places[0]).expanduser().is_dir():
            _require_the_recorded_model(checkpoint, config, places[0])
            assets = Assets.of_pretrained(places[0], with_tokenizer=False)
    except MegatronPPError as error:
        if needs_base_tensors or moved_to:
            raise _cannot_copy("what the run did not load", error) from error
    if record := assets.base_record():
        return Base(config, record, assets.files_for_servers(), places, record.revision)
    return Base({name: value for name, value in config.items() if name != "auto_map"}, BaseRecord(), {}, [])


def folder_with(base: Base, names: Collection[str]) -> Path:
    """Returns a folder that has these tensors of the base, unchanged and with their scales. Raises CheckpointError."""
    names = [*names, *(scale for name in names if (scale := name + SCALE_SUFFIX) in base.record.dtypes)]
    try:
        folder = _local_folder_of(base) or _download(base, names)
        require_unchanged(base, folder, names)
    except MegatronPPError as error:
        raise _cannot_copy(f"{len(names)} tensors that the run did not train, such as {names[0]},", error) from error
    return folder


def with_digests_of(base: Base, names: Collection[str]) -> Base:
    """Returns `base` with the digests of these tensors, whose shards on the hub the run had no need to download."""
    digests = BaseRecord.of(str(folder_with(base, names))).digests | base.record.digests
    return base._replace(record=msgspec.structs.replace(base.record, digests=digests))


def folder_on_disk(base: Base) -> Path | None:
    """Returns a folder that may have the base's tensors. Of a model on the hub, it downloads nothing."""
    from huggingface_hub import try_to_load_from_cache

    if not base.revision:
        return _local_folder_of(base)
    cached = try_to_load_from_cache(base.places[0], base.record.weights_file, revision=base.revision)
    return Path(cached).parent if isinstance(cached, str) else None


def require_unchanged(base: Base, folder: Path, names: Iterable[str]) -> None:
    """Raises CheckpointError unless the named tensors in `folder` match the digests that the checkpoint recorded."""
    now = BaseRecord.of(str(folder)).digests
    for name in names:
        if name not in now or base.record.digests.get(name, now[name]) != now[name]:
            raise CheckpointError(f"{folder} holds another model than the run began with: its {name} differs")


def _local_folder_of(base: Base) -> Path | None:
    """Returns the base's local folder, if any. A folder that merely has the name of a hub model does not count."""
    folders = [] if base.revision else [Path(place).expanduser() for place in base.places]
    return next((folder for folder in folders if folder.is_dir()), None)


def _download(base: Base, names: Iterable[str]) -> Path:
    """Downloads the shards that hold the named tensors, and returns their folder in the hub's cache."""
    from huggingface_hub import hf_hub_download

    source = base.places[0]
    if source.startswith(("/", "~", ".")):
        raise CheckpointError(f"{source} is gone")

    def fetch(filename: str) -> Path:
        try:
            return Path(hf_hub_download(source, filename, revision=base.revision))
        except Exception as error:  # the client's error classes change between its releases
            raise hub_error(error, source, f"its {filename}", PRETRAINED_KEY) from error

    folder = (fetch(base.record.weights_file) if base.revision else StoredTensors(source).entry).parent
    file_of = StoredTensors(str(folder)).file_of
    for filename in sorted({"config.json", *(file_of[name] for name in names if name in file_of)}):
        fetch(filename)
    return folder


def _require_the_recorded_model(checkpoint: Checkpoint, config: dict[str, Any], place: str) -> None:
    """Raises unless `place` matches what earlier releases recorded: config.json, and any digest of the weights."""
    began_with = digest_of_base(checkpoint.manifest.extra)
    folder = local_folder(place, "its base")
    if read_config(place) != config or (began_with and folder and digest_of_safetensors(folder) != began_with):
        raise CheckpointError(f"{place} holds another model than the run began with")


def _cannot_copy(what: str, error: MegatronPPError) -> CheckpointError:
    return CheckpointError(
        f"an export takes {what} from the files of its base, but {error.problem}",
        advice="name a copy of the base with --base, or export the text model alone with --text-only",
    )
