"""Finds the tokenizer that `preprocess` recorded beside token files, before a run opens them."""

import contextlib
import functools
import os
from collections.abc import Iterable

from megatron_pp.config.data import BUILTIN_CORPUS, DataConfig
from megatron_pp.data.formats.indexed_dataset import RECORD_SUFFIX, IndexedStream
from megatron_pp.data.formats.url_store import Stores
from megatron_pp.data.readers.sources import find_anywhere
from megatron_pp.data.tokenize.tokenizer import load_tokenizer
from megatron_pp.data.tokenize.tokenizer_record import TokenizerRecord, first_mismatch
from megatron_pp.errors import DataError
from megatron_pp.utils.background import concurrently, one_by_one
from megatron_pp.utils.urls import is_url


def records_of(paths: Iterable[str], cfg: DataConfig) -> list[TokenizerRecord]:
    """Returns a record for each path that has one. The run compares a path's other shards when it opens them."""
    paths = [path for path in dict.fromkeys(paths) if path != BUILTIN_CORPUS]
    map_over = concurrently if any(map(is_url, paths)) else one_by_one
    found = map_over(functools.partial(_first_record, stores=Stores(cfg, "data_cfg.paths")), paths)
    return [record for record in found if record]


def _first_record(path: str, stores: Stores) -> TokenizerRecord | None:
    with contextlib.suppress(DataError):  # the run reports these faults when it opens the path
        for file in find_anywhere(path, stores).token_files:
            if not (beside := file.with_suffix(RECORD_SUFFIX)).exists():
                continue
            record = TokenizerRecord.read(beside)
            is_current = record and record.content_id == IndexedStream(file.with_suffix(""), path).content_id()
            if record and record.tokenizer and is_current:
                return record
    return None


def recorded_tokenizer(records: list[TokenizerRecord]) -> str | None:
    """Returns the first of the recorded tokenizers that still loads, and that gives all these ids their meaning."""
    for name in dict.fromkeys(name for record in records for name in _names_to_try(record)):
        with contextlib.suppress(DataError):
            if first_mismatch(records, load_tokenizer(name)) is None:
                return name
    return None


def _names_to_try(record: TokenizerRecord) -> list[str]:
    """Returns the names that may load a record's tokenizer. A path that is gone would pass for a name on the hub."""
    assert record.tokenizer is not None
    if record.tokenizer_path is None:
        return [record.tokenizer]
    return [path for path in (record.tokenizer_path, os.path.expanduser(record.tokenizer)) if os.path.exists(path)]
