"""Offline preprocessing: tokenizes files into a dataset that appears under its name only when it is complete."""

import contextlib
import functools
import logging
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from megatron_pp.config.data import RecordKeys
from megatron_pp.data.formats.file_ids import sampled_file_id
from megatron_pp.data.formats.indexed_dataset import RECORD_SUFFIX, IndexedStream
from megatron_pp.data.formats.loss_mask import MASK_SUFFIX
from megatron_pp.data.formats.notes import warn_of
from megatron_pp.data.readers.documents import read_documents
from megatron_pp.data.readers.sources import find_source
from megatron_pp.data.tokenize.dataset_writer import Written
from megatron_pp.data.tokenize.encoding_pool import EncodingPool
from megatron_pp.data.tokenize.tokenize_files import tokenize_files
from megatron_pp.data.tokenize.tokenizer import Tokenizer
from megatron_pp.data.tokenize.tokenizer_record import TokenizerRecord
from megatron_pp.errors import DataError
from megatron_pp.storage.files import hidden_temporary_path, write_synced
from megatron_pp.storage.retry import retried

logger = logging.getLogger(__name__)

_SUFFIXES = (RECORD_SUFFIX, MASK_SUFFIX, ".bin", ".idx")
"""The files in the order of publishing. No reader opens a dataset without its index, so that comes last."""


def preprocess(
    names: list[str], tokenizer: Tokenizer, prefix: Path, keys: RecordKeys, workers: int, overwrite: bool
) -> Written:
    """Tokenizes the files that `names` stand for into a Megatron dataset at `prefix`, on `workers` processes."""
    files = [file for name in names for file in _text_files(name)]
    try:
        with EncodingPool(tokenizer, workers) as pool, _temporary_prefix(prefix) as temporary:
            for path in (Path(f"{prefix}{suffix}") for suffix in reversed(_SUFFIXES)):
                if path.exists() and not (overwrite and path.is_file()):
                    raise DataError(f"{path} already exists", advice="choose another --output, or pass --overwrite")
            logger.info("tokenizing %s", files[0] if len(files) == 1 else f"{len(files):,} files")
            read = functools.partial(read_documents, keys=tokenizer.with_template_variables(keys))
            name = ", ".join(names[:3])
            written = tokenize_files(name, files, read, pool, temporary)
            warn_of(name, written.notes)
            record = TokenizerRecord.of(written, tokenizer, IndexedStream(temporary, name).content_id())
            record.files = [sampled_file_id(file) for file in files if file.stat().st_size]
            retried(lambda: write_synced(Path(f"{temporary}{RECORD_SUFFIX}"), record.to_json()))
            _publish(temporary, prefix)
    except OSError as error:
        raise DataError(
            f"cannot write {prefix}.bin: {error.strerror}", advice="free space or choose another --output"
        ) from error
    return written


def _text_files(name: str) -> list[Path]:
    source = find_source(name, prefer_folder=True)
    if source.token_files:
        raise DataError(f"{source.token_files[0]} is already tokenized", advice="name it in data_cfg.paths as it is")
    if source.passed_over:
        logger.warning("%s: %s", name, source.passed_over_warning())
    return source.files


@contextlib.contextmanager
def _temporary_prefix(prefix: Path) -> Iterator[Path]:
    """Yields a prefix in a locked hidden folder. If a killed process has left that folder, it is cleared first."""
    folder = hidden_temporary_path(prefix)
    folder.mkdir(parents=True, exist_ok=True)
    try:
        held = FileLock(folder / "lock").acquire(timeout=0)
    except Timeout:
        raise DataError(
            f"another process is writing {prefix}.bin", advice="wait for it, or choose another --output"
        ) from None
    with held:
        try:
            for leftover in folder.glob("tokens.*"):
                leftover.unlink()
            yield folder / "tokens"
        finally:
            shutil.rmtree(folder, ignore_errors=True)


def _publish(temporary: Path, prefix: Path) -> None:
    for suffix in reversed(_SUFFIXES):  # an old index must never stand beside new tokens
        Path(f"{prefix}{suffix}").unlink(missing_ok=True)
    for suffix in _SUFFIXES:
        if os.path.exists(f"{temporary}{suffix}"):
            retried(functools.partial(os.replace, f"{temporary}{suffix}", f"{prefix}{suffix}"))
