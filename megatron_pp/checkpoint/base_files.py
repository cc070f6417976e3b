"""Finds the files of the pretrained model that a checkpoint descends from, and checks that they are still that one."""

from collections.abc import Collection, Iterable
from pathlib import Path
from typing import Any, NamedTuple

from megatron_pp.checkpoint.assets import Assets, base_file
from megatron_pp.checkpoint.base_record import BaseRecord
from megatron_pp.checkpoint.history import Checkpoint
from megatron_pp.checkpoint.weight_files import SCALE_SUFFIX, StoredTensors
from megatron_pp.checkpoint.weights_digest import digest_of_safetensors
from megatron_pp.config.model import PRETRAINED_KEY
from megatron_pp.errors import CheckpointError, HubError, MegatronPPError
from megatron_pp.families.base_config import is_multimodal, possible_prediction_layers
from megatron_pp.families.registry import read_config, text_config
from megatron_pp.hub import local_folder
from megatron_pp.urls import without_secrets


class Base(NamedTuple):
    """What an export knows of its base. For a model from scratch that is nothing."""

    config: dict[str, Any]
    record: BaseRecord
    files_for_servers: dict[str, bytes]
    places: list[str]
    """The folders, or the name on the hub, in which its tensors may be."""


def base_of(checkpoint: Checkpoint, moved_to: str | None, text_only: bool) -> Base:
    """Returns what the checkpoint has recorded. For one of an earlier release, that is read from the base itself."""
    config, assets = base_file(checkpoint, "config.json"), Assets.of_checkpoint(checkpoint)
    if "model_type" not in config:
        if moved_to:
            raise CheckpointError(f"{checkpoint.folder} does not descend from a pretrained model", advice="drop --base")
        return Base({}, BaseRecord(), {}, [])
    if moved_to and local_folder(moved_to, "--base") is None:
        moved_to = BaseRecord.of(moved_to).source  # which reports a name that the hub does not have
    record, named = assets.base_record(), checkpoint.manifest.model_cfg["pretrained"]
    # The name in the run's config may be relative, and then survives a move of the whole project.
    places = [moved_to] if moved_to else [it for it in (record and record.source, named) if it]
    if record or "imported" in checkpoint.manifest.extra:
        return Base(config, record or BaseRecord(), assets.files_for_servers(), places)

    may_carry = not text_only and (is_multimodal(config) or possible_prediction_layers(*text_config(config)) > 0)
    try:
        if not places:
            raise CheckpointError("the checkpoint does not say where that is")
        if may_carry or Path(places[0]).expanduser().is_dir():
            _require_the_recorded_model(checkpoint, config, places[0])
            assets = Assets.of_pretrained(places[0], with_tokenizer=False)
    except MegatronPPError as error:
        if may_carry or moved_to:
            raise _cannot_carry("what the run did not load", error) from error
    if record := assets.base_record():
        return Base(config, record, assets.files_for_servers(), places)
    return Base({name: value for name, value in config.items() if name != "auto_map"}, BaseRecord(), {}, [])


def folder_with(base: Base, names: Collection[str], is_moved: bool) -> Path:
    """Returns a folder that has these tensors of the base as they were, with their scales. Raises CheckpointError."""
    record = base.record
    names = [*names, *(scale for name in names if (scale := name + SCALE_SUFFIX) in record.dtypes)]
    try:
        folder = _fetched(base, names, is_moved)
        now = BaseRecord.of(str(folder))
        for name in names:
            if name not in now.digests or record.digests.get(name, now.digests[name]) != now.digests[name]:
                raise CheckpointError(f"{folder} holds another model than the run began with: its {name} differs")
    except MegatronPPError as error:
        raise _cannot_carry(f"{len(names)} tensors that the run did not train, such as {names[0]},", error) from error
    return folder


def folder_at_hand(base: Base, is_moved: bool) -> Path | None:
    """Returns a folder that may have the base's tensors. Of a model on the hub, it downloads nothing."""
    from huggingface_hub import try_to_load_from_cache

    record = base.record
    if record.source and record.revision and not is_moved:
        cached = try_to_load_from_cache(record.source, record.weights_file, revision=record.revision)
        return Path(cached).parent if isinstance(cached, str) else None
    return next((folder for it in base.places if (folder := Path(it).expanduser()).is_dir()), None)


def _fetched(base: Base, names: Iterable[str], is_moved: bool) -> Path:
    record = base.record
    if is_moved and local_folder(base.places[0], "--base") is None:
        record = BaseRecord.of(base.places[0])
    elif is_moved or not record.revision:
        if folder := folder_at_hand(base, is_moved):
            return folder
        raise CheckpointError(f"{base.places[0]} is gone")
    folder = _download(record, record.weights_file).parent
    file_of = StoredTensors(str(folder)).file_of
    for filename in sorted({"config.json", *(file_of[name] for name in names if name in file_of)}):
        _download(record, filename)
    return folder


def _download(record: BaseRecord, filename: str) -> Path:
    from huggingface_hub import hf_hub_download

    source = str(record.source)
    try:
        return Path(hf_hub_download(source, filename, revision=record.revision))
    except Exception as error:  # the client's errors change family between its releases
        reason = without_secrets(str(error).strip().partition("\n")[0], source)
        raise HubError(f"the Hugging Face hub did not give {filename} of {source} ({reason})") from error


def _require_the_recorded_model(checkpoint: Checkpoint, config: dict[str, Any], place: str) -> None:
    """Earlier releases kept the base's config.json, and some a digest of the weights in a folder."""
    began_with = checkpoint.manifest.extra.get("identity", {}).get("inputs", {}).get(PRETRAINED_KEY, {}).get("content")
    folder = local_folder(place, "its base")
    if read_config(place) != config or (began_with and folder and digest_of_safetensors(folder) != began_with):
        raise CheckpointError(f"{place} holds another model than the run began with")


def _cannot_carry(what: str, error: MegatronPPError) -> CheckpointError:
    return CheckpointError(
        f"an export takes {what} from the files of its base, but {error.problem}",
        advice="name a copy of the base with --base, or export the text model alone with --text-only",
    )
