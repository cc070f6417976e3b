"""Tokenizes text once, into a cache that many ranks and jobs can share."""

import hashlib
import json
import logging
import shutil
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

from megatron_pp.data.formats.indexed_dataset import RECORD_SUFFIX, IndexedStream
from megatron_pp.data.tokenize.cache_permissions import make_cache_dir, own_entry, restrict_to_readers_of
from megatron_pp.data.tokenize.encoding_pool import EncodingPool
from megatron_pp.data.tokenize.tokenize_files import Read, tokenize_files
from megatron_pp.data.tokenize.tokenizer import Tokenizer
from megatron_pp.data.tokenize.tokenizer_record import TokenizerRecord
from megatron_pp.errors import DataError
from megatron_pp.migrations.token_cache import earlier_chat_entry
from megatron_pp.storage.faults import is_transient
from megatron_pp.storage.files import stamps_of, write_synced
from megatron_pp.storage.retry import retried

logger = logging.getLogger(__name__)

CACHE_FORMAT_VERSION = 2
CHAT_RULES_VERSION = 3
"""The version of the rules for chats. Raise it whenever a chat may get other tokens or targets, or be refused."""


class Texts(NamedTuple):
    """Files that are tokenized into one dataset."""

    name: str
    files: list[Path]
    file_ids: list[str]
    read: Read
    reading: object
    """A value that stands, as JSON, for every setting of `read` that changes the documents."""
    may_drop: tuple[str, ...] = ()
    """The names of what `read` may leave out of a chat."""
    is_strict: bool = True
    """False for a run that an earlier release began, which keeps the tokens that were cached then."""


Entry = tuple[IndexedStream, TokenizerRecord]


def cached_tokens(texts: Texts, tokenizer: Tokenizer, cache_dir: Path) -> Entry:
    """Returns the tokens of some text files from the cache. If they are not there, one process tokenizes them."""

    def find_or_build() -> Entry:
        key = [CACHE_FORMAT_VERSION, stamps_of(texts.files), texts.file_ids, texts.reading, tokenizer.fingerprint]
        entry = cache_dir / _digest(json.dumps(key))
        make_cache_dir(cache_dir)
        entry = own_entry(entry, _chat_entry(entry, texts, tokenizer))
        if found := _find(entry, texts, tokenizer):
            return found
        with FileLock(f"{entry}.lock"):  # another process may build it while this one waits
            return _find(entry, texts, tokenizer) or _open(_build(entry, texts, tokenizer), texts.name)

    try:
        return retried(find_or_build)
    except OSError as error:
        raise DataError(
            f"cannot write the token cache in {cache_dir}: {error.strerror}",
            advice="free space or set data_cfg.cache_dir",
        ) from error


def tokenizing_id(tokenizer: Tokenizer) -> str:
    """Returns a short digest of a tokenizer. Two with the same digest give the same tokens for any text or chat."""
    return _digest(f"{tokenizer.fingerprint}:{_template_id(tokenizer)}")[:12]


def _digest(key: str) -> str:
    return hashlib.sha256(key.encode()).hexdigest()[:32]


def _chat_entry(entry: Path, texts: Texts, tokenizer: Tokenizer) -> Path:
    """Returns the name for an entry with chats or notes. Unlike plain text, it depends on the template and rules."""
    rules = json.dumps([CHAT_RULES_VERSION, _template_id(tokenizer), sorted(texts.may_drop)])
    return entry.with_name(f"{entry.name}-{_digest(rules)}")


def _template_id(tokenizer: Tokenizer) -> str:
    return tokenizer.chat_template.fingerprint if tokenizer.chat_template else ""


def _find(entry: Path, texts: Texts, tokenizer: Tokenizer) -> Entry | None:
    """Opens an entry. Returns None if it is absent or damaged, since it can be built again either way."""
    of_earlier_release = [] if texts.is_strict else [earlier_chat_entry(entry, _template_id(tokenizer))]
    for folder in (entry, *of_earlier_release, _chat_entry(entry, texts, tokenizer)):
        try:
            stream, record = _open(folder, texts.name)
        except DataError as error:
            if is_transient(error):
                raise
            continue
        # An earlier release kept text with notes under the plain name, and some of what it noted is refused now.
        if folder != entry or not (texts.is_strict and record.notes):
            restrict_to_readers_of(texts.files, folder)  # the files may have been made private since
            return stream, record
    return None


def _open(entry: Path, name: str) -> Entry:
    stream = IndexedStream(entry / "tokens", name)
    record = TokenizerRecord.read(entry / f"tokens{RECORD_SUFFIX}")
    if record is None or record.content_id != stream.content_id():
        raise DataError(f"{entry} is damaged", advice="delete it")
    stream.known_highest_id = record.highest_id
    return stream, record


def _build(entry: Path, texts: Texts, tokenizer: Tokenizer) -> Path:
    """Tokenizes the texts into a temporary folder, renames that to the entry's name, and returns it."""
    temporary = entry.with_suffix(".partial")
    shutil.rmtree(temporary, ignore_errors=True)
    temporary.mkdir()
    try:
        restrict_to_readers_of(texts.files, temporary)
        logger.info("tokenizing %s into %s", texts.name, entry.parent)
        with EncodingPool(tokenizer) as pool:
            written = tokenize_files(texts.name, texts.files, texts.read, pool, temporary / "tokens")
        record = TokenizerRecord.of(written, tokenizer, IndexedStream(temporary / "tokens", texts.name).content_id())
        write_synced(temporary / f"tokens{RECORD_SUFFIX}", record.to_json())
        write_synced(
            temporary / "info.json", json.dumps({"format_version": CACHE_FORMAT_VERSION, "source": texts.name}).encode()
        )
        final = _chat_entry(entry, texts, tokenizer) if written.has_mask or written.notes else entry
        shutil.rmtree(final, ignore_errors=True)
        return temporary.rename(final)  # readers see the complete entry or none of it
    finally:
        shutil.rmtree(temporary, ignore_errors=True)
