"""Files of a Hugging Face model, from a folder or from the hub."""

import json
import re
from pathlib import Path
from typing import Any

from megatron_pp.errors import DataError, HubError
from megatron_pp.storage.faults import broke_off, is_transient
from megatron_pp.urls import without_secrets


def local_folder(source: str, key: str) -> Path | None:
    """None for a name on the hub. `key` is the setting that named `source`."""
    folder = Path(source).expanduser()
    if folder.is_dir():
        return folder
    if folder.exists() or not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", source):
        raise DataError(f"{key}={source} is neither a folder nor a Hugging Face name such as Qwen/Qwen3-0.6B")
    return None


def find_file(source: str, filename: str, key: str, required: bool = True) -> Path | None:
    """None if the model has no such file.

    Offline, or behind a mirror, an absent file looks like an unreachable hub. That is an error only if `required`.
    A request that the hub began to answer and then failed is always one.
    """
    if folder := local_folder(source, key):
        return folder / filename if (folder / filename).is_file() else None

    from huggingface_hub import hf_hub_download, try_to_load_from_cache
    from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

    try:
        return Path(hf_hub_download(source, filename))
    except Exception as error:  # the client's errors change family between its releases
        if isinstance(error, EntryNotFoundError) and not isinstance(error, LocalEntryNotFoundError):
            return None
        may_exist = broke_off(error) or is_transient(error)
        # For a file that the hub once said it lacks, the cache gives a marker in place of None.
        if not required and (not may_exist or try_to_load_from_cache(source, filename) is not None):
            return None
        reason = without_secrets(str(error).strip().partition("\n")[0], source)
        raise HubError(
            f"{key}={source} is not a folder here, and the Hugging Face hub did not give its {filename} ({reason})",
            advice="check the name, the network and, for a gated model, your login",
        ) from error


def read_json(path: Path) -> dict[str, Any]:
    try:
        values = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise DataError(f"cannot read {path} as JSON: {error}", advice="restore the file") from error
    if not isinstance(values, dict):
        raise DataError(f"{path} must hold a JSON object", advice="restore the file")
    return values
