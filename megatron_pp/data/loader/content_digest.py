"""Computes a content digest of the files under one of `data_cfg`'s paths, without tokenizing them."""

import contextlib
import hashlib
import json
from pathlib import Path
from typing import NamedTuple

from megatron_pp.config.data import BUILTIN_CORPUS, DataConfig
from megatron_pp.data.formats.file_ids import sampled_file_id
from megatron_pp.data.formats.token_files import open_token_file
from megatron_pp.data.formats.url_store import Stores, cache_folder
from megatron_pp.data.readers.documents import standard_library_files
from megatron_pp.data.readers.sources import find_anywhere
from megatron_pp.errors import DataError
from megatron_pp.storage.digests import digest_of_files
from megatron_pp.storage.files import stamps_of, write_atomically
from megatron_pp.utils.background import concurrently

_BYTES_WORTH_A_CACHE = 1 << 26
_DIGESTS_FOLDER = "digests"


class Content(NamedTuple):
    """What identifies the data under one path, whatever its files are called."""

    digest: str
    """A digest that covers every byte of text files. Token files, which may hold terabytes, are only sampled."""
    ids: list[str]
    """The id of each file, as the data-loader state in a checkpoint records it."""


def read_content(path: str, cfg: DataConfig) -> Content | None:
    """Returns the content of a path, or None if it cannot be read.

    The reason is reported later, when the data is opened, unless the run no longer needs that path.
    """
    try:
        if path == BUILTIN_CORPUS:
            return Content(digest_of_files(standard_library_files()), [])
        source = find_anywhere(path, Stores(cfg, "data_cfg.paths"))
        if source.files:
            return Content(_digest_of_text(source.files, cfg), concurrently(sampled_file_id, source.files))
        ids = concurrently(lambda file: open_token_file(file, cfg.token_dtype, False).content_id(), source.token_files)
        return Content(hashlib.sha256(" ".join(ids).encode()).hexdigest(), ids)
    except (DataError, OSError):
        return None


def _digest_of_text(files: list[Path], cfg: DataConfig) -> str:
    """Returns the digest of text files. That of large ones is cached while their sizes and times stay the same."""
    stamps = stamps_of(files)
    if sum(size for _, size, _ in stamps) < _BYTES_WORTH_A_CACHE:
        return digest_of_files(files)
    entry = cache_folder(cfg) / _DIGESTS_FOLDER / hashlib.sha256(json.dumps(stamps).encode()).hexdigest()[:32]
    with contextlib.suppress(OSError):
        return entry.read_text()
    digest = digest_of_files(files)
    with contextlib.suppress(OSError):  # the cache only saves time
        entry.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(entry, digest)
    return digest
