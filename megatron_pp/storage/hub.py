"""Finds the files of a Hugging Face model, in a folder or on the hub."""

import contextlib
import fnmatch
import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from megatron_pp.errors import DataError, HubError
from megatron_pp.storage.faults import broke_off
from megatron_pp.utils.urls import without_secrets


def local_folder(source: str, key: str) -> Path | None:
    """Returns `source` as a folder, or None if it is a name on the hub. `key` is the setting that named it."""
    folder = Path(source).expanduser()
    if folder.is_dir():
        return folder
    if folder.exists() or not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", source):
        raise DataError(f"{key}={source} is neither a folder nor a Hugging Face name such as Qwen/Qwen3-0.6B")
    return None


def matching_files(source: str, patterns: Sequence[str], key: str) -> list[str]:
    """Returns the names of a model's files that match any of the globs. For a hub name, that takes one request.

    If the hub does not answer, the files in its cache stand for the model's, as they do for transformers.
    """
    if folder := local_folder(source, key):
        return _matches_in(folder, patterns)

    # In the other order, the client prints errors about a circular import of its own.
    from huggingface_hub import constants, snapshot_download
    from huggingface_hub.hf_api import model_info

    try:
        names = [file.rfilename for file in model_info(source, timeout=constants.HF_HUB_ETAG_TIMEOUT).siblings or ()]
    except Exception as error:  # the client's errors change family between its releases
        with contextlib.suppress(OSError, ValueError):  # the cache lacks the model, or no model can have that name
            cached = _matches_in(Path(snapshot_download(source, allow_patterns=[], local_files_only=True)), patterns)
            if cached or not broke_off(error):  # a transient fault does not show that files are absent
                return cached
        raise hub_error(error, source, "the list of its files", key) from error
    return sorted(name for name in names if any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns))


def _matches_in(folder: Path, patterns: Sequence[str]) -> list[str]:
    paths = {path for pattern in patterns for path in folder.glob(pattern) if path.is_file()}
    return sorted(path.relative_to(folder).as_posix() for path in paths)


def find_file(source: str, filename: str, key: str, required: bool = True) -> Path | None:
    """Returns the local path of a model's file, which it downloads if need be, or None if there is no such file.

    Offline, or behind a mirror, the request for an absent file fails like any other. Unless the file is `required`, the
    list of the model's files then tells which it was.
    """
    if folder := local_folder(source, key):
        return folder / filename if (folder / filename).is_file() else None

    from huggingface_hub import hf_hub_download, try_to_load_from_cache
    from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

    try:
        return Path(hf_hub_download(source, filename))
    except Exception as error:
        if isinstance(error, EntryNotFoundError) and not isinstance(error, LocalEntryNotFoundError):
            return None
        # For a file that the hub once said it lacks, the cache gives a marker in place of None.
        if not required and (try_to_load_from_cache(source, filename) or not matching_files(source, [filename], key)):
            return None
        # The client reports a refusal or an outage as a miss in its cache.
        cause = error.__cause__ if isinstance(error, LocalEntryNotFoundError) else None
        raise hub_error(cause or error, source, f"its {filename}", key) from error


def hub_error(error: BaseException, source: str, wanted: str, key: str) -> HubError:
    reason = without_secrets(str(error).strip().partition("\n")[0], source)
    return HubError(
        f"{key}={source} is not a folder here, and the Hugging Face hub did not give {wanted} ({reason})",
        advice="check the name, the network and, for a gated model, your login",
    )


def read_json(path: Path) -> dict[str, Any]:
    """Returns the JSON object in a file, or raises DataError."""
    try:
        values = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise DataError(f"cannot read {path} as JSON: {error}", advice="restore the file") from error
    if not isinstance(values, dict):
        raise DataError(f"{path} must hold a JSON object", advice="restore the file")
    return values
