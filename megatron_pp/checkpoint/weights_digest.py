"""Digests that identify a set of weights by its content, without loading it."""

import hashlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from megatron_pp.checkpoint.manifest import Manifest
from megatron_pp.checkpoint.weight_files import INDEX_FILE, SINGLE_FILE
from megatron_pp.data.formats.token_stream import sampled_ranges
from megatron_pp.lora.peft_files import WEIGHTS_FILE
from megatron_pp.storage.hub import read_json
from megatron_pp.utils.background import concurrently

_BYTES_TO_READ = 1 << 28
_PLACES_IN_A_TENSOR = 4


def digest_of_checkpoint(manifest: Manifest) -> str:
    """Returns a digest of a checkpoint's content, from the checksums in its manifest."""
    files = sorted(facts["sha256"] for name, facts in manifest.files.items() if "/" not in name)
    return hashlib.sha256(json.dumps([files, (manifest.base or {}).get("fingerprint")]).encode()).hexdigest()


def digest_of_safetensors(folder: Path) -> str | None:
    """Returns a digest of a Hugging Face model or adapter, however it is sharded, or None if it cannot be read.

    It covers every tensor's name, dtype and shape, and up to 256 MB of values, which all tensors share evenly.
    """
    try:
        unsharded = [name for name in (SINGLE_FILE, WEIGHTS_FILE) if (folder / name).is_file()]
        names = unsharded[:1] or sorted(set(read_json(folder / INDEX_FILE)["weight_map"].values()))
        headers = concurrently(header_of, [folder / name for name in names])
        length = max(64, _BYTES_TO_READ // (_PLACES_IN_A_TENSOR * sum(len(tensors) for *_, tensors in headers)))
        of_files = concurrently(lambda header: _digests_of_tensors(*header, length), headers)
    except (OSError, ValueError, LookupError, TypeError, AttributeError, ZeroDivisionError):  # loading will explain it
        return None
    all_digests = sorted(digest for digests in of_files for digest in digests)
    return hashlib.sha256(json.dumps(all_digests).encode()).hexdigest()


def header_of(path: Path) -> tuple[Path, int, dict[str, dict]]:
    """Returns a safetensors file's path, the offset at which its values start, and each tensor's header entry."""
    with path.open("rb") as file:
        size = min(int.from_bytes(file.read(8), "little"), _BYTES_TO_READ)
        tensors = json.loads(file.read(size))
    return path, 8 + size, {name: facts for name, facts in tensors.items() if name != "__metadata__"}


def samples_of(file: BinaryIO, offset: int, facts: dict, length: int) -> Iterator[bytes]:
    """Yields `length` bytes from each of a few places in a tensor. `offset` and `facts` come from `header_of`."""
    first, end = facts["data_offsets"]
    for start, stop in sampled_ranges(end - first, _PLACES_IN_A_TENSOR, length):
        yield os.pread(file.fileno(), stop - start, offset + first + start)


def _digests_of_tensors(path: Path, offset: int, tensors: dict[str, dict], length: int) -> list[str]:
    digests = []
    with path.open("rb") as file:
        for name, facts in tensors.items():
            digest = hashlib.sha256(json.dumps([name, facts["dtype"], facts["shape"]]).encode())
            for sample in samples_of(file, offset, facts, length):
                digest.update(sample)
            digests.append(digest.hexdigest())
    return digests
