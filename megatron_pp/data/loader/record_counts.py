"""Counts the documents that each record of a text file becomes. Tokens do not tell which record they came from."""

import hashlib
import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from filelock import FileLock

from megatron_pp.config.data import RecordKeys
from megatron_pp.data.loader.text_groups import FilePart
from megatron_pp.data.readers.chat import Chat
from megatron_pp.data.readers.documents import documents_by_record
from megatron_pp.data.tokenize.cache_permissions import own_entry, restrict_to_readers_of
from megatron_pp.data.tokenize.encoding import encode
from megatron_pp.data.tokenize.token_cache import CACHE_FORMAT_VERSION, CHAT_RULES_VERSION, tokenizing_id
from megatron_pp.data.tokenize.tokenizer import Tokenizer
from megatron_pp.errors import DataError
from megatron_pp.storage.files import hidden_temporary_path, write_synced

_CACHED_FROM_BYTES = 1 << 18


def documents_per_record(part: FilePart, keys: RecordKeys, tokenizer: Tokenizer, cache_dir: Path) -> np.ndarray:
    """Returns the number of documents that each record of a file becomes. The counts of a large file are cached.

    An empty record becomes none. Packed ids, or a chat whose template rewrites earlier turns, may become several.
    """
    file = part.as_file(cache_dir)
    if part.size < _CACHED_FROM_BYTES:
        return np.fromiter(_counts(file, keys, tokenizer), np.uint32)
    stamp = str(file.resolve()), file.stat().st_mtime_ns, part.file_id
    key = json.dumps([CACHE_FORMAT_VERSION, CHAT_RULES_VERSION, stamp, keys.named, tokenizing_id(tokenizer)])
    entry = own_entry(cache_dir / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.counts")
    try:
        if not entry.exists():
            with FileLock(f"{entry}.lock"):  # another rank may count while this one waits
                if not entry.exists():
                    counts = np.fromiter(_counts(file, keys, tokenizer), "<u4")
                    temporary = hidden_temporary_path(entry)
                    write_synced(temporary, counts.tobytes())
                    temporary.rename(entry)
        restrict_to_readers_of([file], entry)
        return np.fromfile(entry, "<u4")
    except OSError as error:
        raise DataError(
            f"cannot write {entry}: {error.strerror}", advice="free space or set data_cfg.cache_dir"
        ) from error


def _counts(file: Path, keys: RecordKeys, tokenizer: Tokenizer) -> Iterator[int]:
    for documents in documents_by_record(file, keys):
        is_rendered = tokenizer.chat_template and documents and isinstance(documents[0], Chat)
        yield len(encode(tokenizer, documents).lengths) if is_rendered else len(documents)
