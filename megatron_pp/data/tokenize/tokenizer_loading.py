"""Loads a tokenizer through transformers, from a hub name, a folder or a single file."""

import importlib.util
import tempfile
from pathlib import Path
from typing import Any

from megatron_pp.errors import DataError
from megatron_pp.storage.hub import find_file, hub_error, local_folder, matching_files
from megatron_pp.utils.garbage_collection import collector_paused

_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "tiktoken.model", "tekken.json")
_SETTINGS_FILES = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "chat_template.jinja")
_TEMPLATES_FOLDER = "additional_chat_templates"
_TOKENIZER_FILES = (*_VOCABULARY_FILES, _SETTINGS_FILES[0])
"""The files of which any one shows that a model has a tokenizer."""
_PLACEHOLDER_TOKENS = 16


def has_tokenizer(source: str, key: str) -> bool:
    return bool(matching_files(source, _TOKENIZER_FILES, key))


def has_vocabulary_file(source: str, key: str) -> bool:
    return bool(matching_files(source, _VOCABULARY_FILES, key))


def tokenizer_files(source: str, key: str) -> dict[str, Path]:
    """Returns the tokenizer files of a model's folder or hub name, if it has any. It does not import transformers."""
    names = matching_files(source, (*_VOCABULARY_FILES, "merges.txt", *_SETTINGS_FILES, f"{_TEMPLATES_FOLDER}/*"), key)
    if set(names).isdisjoint(_TOKENIZER_FILES):
        return {}
    return {name: path for name in names if (path := find_file(source, name, key))}


def transformers_tokenizer(source: str, key: str) -> Any:
    """Returns transformers' tokenizer for `source`, or raises DataError. `key` is the setting that named it."""
    path = Path(source).expanduser()
    if not path.is_file():
        return _load(local_folder(source, key) or source, source, key)
    if path.name in ("tokenizer.json", "vocab.json", "merges.txt", _SETTINGS_FILES[0]):
        return _load(path.parent, source, key)
    with tempfile.TemporaryDirectory() as name:  # transformers takes only a folder, and goes by the names in it
        folder = Path(name)
        is_model = path.suffix in (".model", ".tiktoken") or ".model." in path.name
        (folder / ("tokenizer.model" if is_model else "tokenizer.json")).symlink_to(path.absolute())
        for beside in (path.with_name(name) for name in (*_SETTINGS_FILES, _TEMPLATES_FOLDER)):
            if beside.exists():
                (folder / beside.name).symlink_to(beside.absolute())
        return _load(folder, source, key)


@collector_paused()  # importing transformers makes no garbage, only work for the garbage collector
def _load(place: Path | str, source: str, key: str) -> Any:
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(str(place), trust_remote_code=False)
    except Exception as error:  # each kind of file has a library of its own
        raise _explained(error, place, source, key) from error
    if tokenizer.vocab_size < _PLACEHOLDER_TOKENS and not _has_vocabulary(place):
        raise _no_vocabulary(source, key)  # given only a config.json, transformers makes up an empty tokenizer
    return tokenizer


def _has_vocabulary(place: Path | str) -> bool:
    return isinstance(place, Path) and any(
        any(place.glob(pattern)) for pattern in (*_VOCABULARY_FILES, "*.model", "vocab.txt")
    )


def _no_vocabulary(source: str, key: str) -> DataError:
    return DataError(
        f"{key}={source} has no tokenizer.json, tokenizer.model or vocab.json",
        advice="name a folder written by a tokenizer's save_pretrained",
    )


def _explained(error: Exception, place: Path | str, source: str, key: str) -> DataError:
    reason = " ".join(str(error).split())[:300]
    if isinstance(place, str) and isinstance(error, OSError):
        return hub_error(error, source, "its tokenizer", key)
    if isinstance(place, Path) and not _has_vocabulary(place):
        return _no_vocabulary(source, key)
    missing = [name for name in ("sentencepiece", "tiktoken") if importlib.util.find_spec(name) is None]
    is_model_file = isinstance(place, Path) and any(place.glob("*.model")) and not (place / "tokenizer.json").exists()
    if missing and (is_model_file or any(name in reason.lower() for name in missing)):
        return DataError(
            f"{key}={source} is in SentencePiece's or tiktoken's format, which needs that library",
            advice=f"run `pip install {' '.join(missing)}`",
        )
    return DataError(
        f"{key}={source} is not a readable tokenizer ({reason})", advice="restore its files, or name another"
    )
