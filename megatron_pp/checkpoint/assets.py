"""The assets that are saved with the weights: the tokenizer, chat templates, stop tokens and the base's settings.

The base is the pretrained model that the weights descend from.
"""

import json
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import msgspec

from megatron_pp.checkpoint.base_record import BaseRecord, files_for_servers
from megatron_pp.checkpoint.step_folders import Checkpoint
from megatron_pp.config.data import DataConfig
from megatron_pp.config.model import PRETRAINED_KEY
from megatron_pp.data.loader.loader_state import LoaderState
from megatron_pp.data.sft.default_template import DefaultFormat, format_for_both
from megatron_pp.data.tokenize.recorded_tokenizer import records_of
from megatron_pp.data.tokenize.tokenizer import ByteTokenizer, Tokenizer
from megatron_pp.data.tokenize.tokenizer_loading import has_tokenizer, tokenizer_files
from megatron_pp.data.tokenize.tokenizer_record import TokenizerRecord
from megatron_pp.errors import CheckpointError, DataError
from megatron_pp.families.registry import read_config, text_config
from megatron_pp.migrations.checkpoint import is_version_1, version_1_assets, version_1_tokenizer
from megatron_pp.storage.hub import find_file, read_json
from megatron_pp.storage.retry import retried
from megatron_pp.utils.urls import is_url

PRETRAINED_FOLDER = "pretrained"
_TOKENIZER_FOLDER, _BYTES = "tokenizer", "bytes"
_MODEL_FILES = ("config.json", "generation_config.json")
_BASE_RECORD_FILE = f"{PRETRAINED_FOLDER}/base.json"
_FOR_SERVERS_FOLDER = f"{PRETRAINED_FOLDER}/for_servers"
MERGED_TOWERS_FOLDER = f"{PRETRAINED_FOLDER}/merged_towers"
"""The folder of the vision-tower adapters that count as merged into the base; see huggingface/tower_adapter.py."""
_OWN_FORMAT_FILE = "chats/own_format.json"
"""The file that names the built-in chat format that the model was trained on, if the tokenizer had no template."""
_RECORDS_FILE = "token_data/records.json"
"""A run that has no tokenizer keeps the tokenizer records of its token files here."""


@dataclass
class Assets:
    """The files and settings that a checkpoint holds besides its tensors.

    Rank 0 keeps them in memory, so that every checkpoint gets them even if their source is changed or deleted.
    """

    files: dict[str, bytes] = field(default_factory=dict)
    """The content of each file, by its path inside a checkpoint."""
    tokenizer: str | None = None
    """The name `bytes`, or the folder among `files` that holds the tokenizer."""
    stop_ids: list[int] = field(default_factory=list)

    @staticmethod
    def of_pretrained(source: str, with_tokenizer: bool) -> "Assets":
        """Returns the assets of a Hugging Face model, given as a folder or a name on the hub."""
        tokenizer_paths = tokenizer_files(source, PRETRAINED_KEY) if with_tokenizer else {}
        files = _model_files(source) | _contents(tokenizer_paths, PRETRAINED_FOLDER)
        files |= _contents(files_for_servers(source, read_config(source)), _FOR_SERVERS_FOLDER)
        return Assets(files, PRETRAINED_FOLDER if tokenizer_paths else None)._with_base_record(BaseRecord.of(source))

    @staticmethod
    def of_config(source: str) -> "Assets":
        """Returns the assets of a model that takes its config.json from `source`, and its weights from elsewhere."""
        return Assets(_model_files(source))._with_base_record(BaseRecord())

    @staticmethod
    def of_checkpoint(checkpoint: Checkpoint) -> "Assets":
        """Reads the assets that a checkpoint holds."""
        folder, manifest = checkpoint
        if not is_version_1(manifest.stop_ids):
            paths = {name: folder / name for name in manifest.files if "/" in name and _is_inside(name)}
            return Assets(_contents(paths), manifest.tokenizer, manifest.stop_ids or [])
        if (old := version_1_assets(folder)) is None:
            return Assets()
        tokenizer_paths = tokenizer_files(str(old), PRETRAINED_KEY)
        files = _model_files(str(old)) | _contents(tokenizer_paths, _TOKENIZER_FOLDER)
        if version_1_tokenizer(old) == _BYTES:
            return Assets(files, _BYTES)
        return Assets(files, _TOKENIZER_FOLDER if tokenizer_paths else None)

    def trained_with(self, tokenizer: Tokenizer | None, stop_ids: set[int]) -> "Assets":
        """Returns these assets with the tokenizer and the stop tokens of a new run.

        Earlier stop tokens stay, unless their ids are ordinary tokens to this tokenizer.
        """
        earlier = [number for number in self.stop_ids if tokenizer is None or number in tokenizer.special_ids]
        stops = list(dict.fromkeys([*sorted(stop_ids), *earlier]))
        if tokenizer is None:
            return replace(self, stop_ids=stops)
        kept: tuple[str, ...] = (_BASE_RECORD_FILE, _FOR_SERVERS_FOLDER, MERGED_TOWERS_FOLDER, _OWN_FORMAT_FILE)
        kept += tuple(f"{PRETRAINED_FOLDER}/{name}" for name in _MODEL_FILES)
        files = {name: content for name, content in self.files.items() if name.startswith(kept)}
        if isinstance(tokenizer, ByteTokenizer):
            return Assets(files, _BYTES, stops)
        assets = Assets(files | retried(lambda: _saved_files(tokenizer)), _TOKENIZER_FOLDER, stops)
        record = self.base_record()
        if record and record.source in (tokenizer.source, str(Path(tokenizer.source).expanduser().resolve())):
            return assets._with_base_record(msgspec.structs.replace(record, tokenizer=tokenizer.fingerprint))
        return assets

    def own_chat_format(self) -> DefaultFormat | None:
        """Returns the built-in chat format that the model was trained on, if any."""
        return msgspec.json.decode(self.files.get(_OWN_FORMAT_FILE, b"null"), type=DefaultFormat | None)

    def with_own_chat_format(self, own_format: DefaultFormat | None) -> "Assets":
        """Returns these assets with a chat format that covers both `own_format` and that of earlier training."""
        both = format_for_both(self.own_chat_format(), own_format)
        return replace(self, files=self.files | {_OWN_FORMAT_FILE: msgspec.json.encode(both)}) if both else self

    def base_config(self) -> dict[str, Any]:
        """Returns the config.json of the pretrained model that the weights descend from. It is empty if none."""
        return json.loads(self.files.get(f"{PRETRAINED_FOLDER}/config.json", b"{}"))

    def base_record(self) -> BaseRecord | None:
        """Returns None for a model from scratch, and for one that an earlier release loaded from its base."""
        content = self.files.get(_BASE_RECORD_FILE)
        return msgspec.json.decode(content, type=BaseRecord) if content else None

    def files_for_servers(self) -> dict[str, bytes]:
        """Returns the base's processor files and custom code, by their names in its folder."""
        prefix = f"{_FOR_SERVERS_FOLDER}/"
        return {Path(name).name: content for name, content in self.files.items() if name.startswith(prefix)}

    def _with_base_record(self, record: BaseRecord) -> "Assets":
        return replace(self, files=self.files | {_BASE_RECORD_FILE: msgspec.json.encode(record)})

    def with_records(self, records: Iterable[TokenizerRecord]) -> "Assets":
        """Keeps one record for each vocabulary, so that a tokenizer can be checked once the token files are gone."""
        distinct = {(record.vocabulary, *record.added_tokens.items()): record for record in records if record.tokenizer}
        files = {name: content for name, content in self.files.items() if name != _RECORDS_FILE}
        if distinct:
            # What describes the text files is left out. A note may name one whose name is not UTF-8.
            files[_RECORDS_FILE] = msgspec.json.encode(
                [msgspec.structs.replace(record, files=[], notes={}) for record in distinct.values()]
            )
        return replace(self, files=files)


def saved_tokenizer(checkpoint: Checkpoint) -> str | None:
    """Returns a name or path that loads the tokenizer which a checkpoint was trained with, if that is known."""
    folder, manifest = checkpoint
    if not is_version_1(manifest.stop_ids):
        name = manifest.tokenizer
        return name if name is None or name == _BYTES else str(folder.absolute() / Path(name).name)
    if old := version_1_assets(folder):
        return version_1_tokenizer(old)
    # Format version 1 kept the tokenizer beside the checkpoints, and this checkpoint has been moved away from it. Its
    # settings may still name the tokenizer.
    named = manifest.extra.get("experiment", {}).get("data_cfg", {}).get("tokenizer")
    pretrained = manifest.model_cfg["pretrained"]
    try:
        if named == _BYTES or (named and (Path(named).expanduser().is_file() or has_tokenizer(named, PRETRAINED_KEY))):
            return named
        return pretrained if pretrained and not named and has_tokenizer(pretrained, PRETRAINED_KEY) else None
    except DataError:
        return None


def base_file(checkpoint: Checkpoint, name: str) -> dict[str, Any]:
    """Returns a JSON file of the pretrained model that a checkpoint descends from. It is empty if none was kept."""
    folder, manifest = checkpoint
    kept = version_1_assets(folder) if is_version_1(manifest.stop_ids) else folder / PRETRAINED_FOLDER
    return read_json(kept / name) if kept and (kept / name).is_file() else {}


def base_config(checkpoint: Checkpoint) -> dict[str, Any]:
    """Returns the base's config.json, with the fields of its text model and its family's defaults filled in."""
    config = base_file(checkpoint, "config.json")
    if "model_type" not in config:  # an import from Megatron-LM records only a length
        return config
    _, text_fields = text_config(config)
    return text_fields | {name: value for name, value in config.items() if value is not None}


def records_of_training_data(checkpoint: Checkpoint) -> list[TokenizerRecord]:
    """Returns the tokenizer records of the token files that a checkpoint last trained on.

    Earlier releases kept no copy of them, so there they are known only while those files are on disk.
    """
    if _RECORDS_FILE in checkpoint.manifest.files:
        (content,) = _contents({_RECORDS_FILE: checkpoint.folder / _RECORDS_FILE}).values()
        return msgspec.json.decode(content, type=list[TokenizerRecord])
    loader_state = msgspec.convert(checkpoint.manifest.extra.get("data", {}), LoaderState)
    groups = loader_state.phases[-1].groups if loader_state.phases else []
    used = {cursor.source: loader_state.sources[cursor.source] for group in groups for cursor in group.cursors}
    # A path is absolute. The name of a shard in it may be relative, and then survives a move of the whole project.
    names = {source.path: source.name for source in used.values() if not source.files}
    places = [*names, *names.values()]
    records = records_of((path for path in places if path and not is_url(path)), DataConfig())
    return [record for record in records if record.content_id in used]


def _model_files(source: str) -> dict[str, bytes]:
    paths = {name: path for name in _MODEL_FILES if (path := find_file(source, name, PRETRAINED_KEY, required=False))}
    return _contents(paths, PRETRAINED_FOLDER)


def _is_inside(name: str) -> bool:
    return not name.startswith("/") and ".." not in name.split("/")


def _saved_files(tokenizer: Tokenizer) -> dict[str, bytes]:
    with tempfile.TemporaryDirectory() as name:
        tokenizer.save(folder := Path(name))
        paths = {path.relative_to(folder).as_posix(): path for path in folder.rglob("*") if path.is_file()}
        return _contents(paths, _TOKENIZER_FOLDER)


def _contents(paths: dict[str, Path], folder: str = "") -> dict[str, bytes]:
    """Reads the files at `paths`, and returns their contents under their names inside `folder`."""
    try:
        return {Path(folder, name).as_posix(): retried(path.read_bytes) for name, path in paths.items()}
    except OSError as error:
        raise CheckpointError(
            f"cannot read {error.filename}: {error.strerror}", advice="fix that and run again"
        ) from error
