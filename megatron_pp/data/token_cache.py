"""Tokenizes text once, into a cache that many ranks and jobs can share."""

import hashlib
import json
import logging
import shutil
from pathlib import Path

from filelock import FileLock

from megatron_pp.data.encoding_pool import EncodingPool
from megatron_pp.data.indexed import TokenStream
from megatron_pp.data.tokenizer import HuggingFaceTokenizer, Tokenizer
from megatron_pp.data.tokenizing import Read, tokenize_files
from megatron_pp.errors import DataError

logger = logging.getLogger(__name__)

CACHE_FORMAT_VERSION = 1


def cached_tokens(
    name: str, files: list[Path], read: Read, reading: object, tokenizer: Tokenizer, cache_dir: Path
) -> TokenStream:
    """`reading` stands, as JSON, for any setting of `read` that changes the documents."""
    stamps = [(str(file.resolve()), file.stat().st_size, file.stat().st_mtime_ns) for file in files]
    entry = cache_dir / _digest(json.dumps([CACHE_FORMAT_VERSION, stamps, reading, tokenizer.fingerprint]))
    if stream := _find(entry, name, tokenizer):
        return stream
    try:
        cache_dir.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{entry}.lock"):
            if stream := _find(entry, name, tokenizer):  # another process built it while this one waited
                return stream
            logger.info("tokenizing %s into %s", name, cache_dir)
            return _open_whole(_build(entry, name, files, read, tokenizer), name)
    except OSError as error:
        raise DataError(
            f"cannot write the token cache in {cache_dir}: {error.strerror}; free space or set data_cfg.cache_dir"
        ) from error


def _digest(key: str) -> str:
    return hashlib.sha256(key.encode()).hexdigest()[:32]


def _chat_entry(entry: Path, tokenizer: Tokenizer) -> Path:
    """Only chats depend on the template, so only their entries are named after it."""
    template = tokenizer.chat_template if isinstance(tokenizer, HuggingFaceTokenizer) else None
    return entry.with_name(f"{entry.name}-{_digest(template.fingerprint if template else '')}")


def _find(entry: Path, name: str, tokenizer: Tokenizer) -> TokenStream | None:
    return _open(entry, name) or _open(_chat_entry(entry, tokenizer), name)


def _open_whole(entry: Path, name: str) -> TokenStream:
    return TokenStream(entry / "tokens", name, json.loads((entry / "info.json").read_bytes())["highest_id"])


def _open(entry: Path, name: str) -> TokenStream | None:
    """None for an entry that is absent or damaged; either way it can be built again."""
    try:
        return _open_whole(entry, name)
    except (OSError, ValueError, KeyError):
        return None


def _build(entry: Path, name: str, files: list[Path], read: Read, tokenizer: Tokenizer) -> Path:
    draft = entry.with_suffix(".partial")
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir()
    try:
        with EncodingPool(tokenizer) as pool:
            written = tokenize_files(name, files, read, pool, draft / "tokens")
        info = {"format_version": CACHE_FORMAT_VERSION, "source": name, "highest_id": written.highest_id}
        (draft / "info.json").write_text(json.dumps(info))
        final = _chat_entry(entry, tokenizer) if written.has_mask else entry
        shutil.rmtree(final, ignore_errors=True)
        return draft.rename(final)  # readers see the whole entry or none of it
    finally:
        shutil.rmtree(draft, ignore_errors=True)
