"""Writes a Megatron .bin/.idx pair, and a loss mask if one is needed, in constant memory.

megatron-core's builder keeps the whole index in Python lists, about 100 bytes a document.
"""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from megatron_pp.data.formats.indexed_dataset import INDEX_HEADER, INDEX_MAGIC
from megatron_pp.data.formats.loss_mask import INDEX_MARK, MASK_SUFFIX, LossMaskWriter
from megatron_pp.data.formats.notes import Notes
from megatron_pp.data.sft.default_template import DefaultFormat, format_for_both
from megatron_pp.data.tokenize.encoding import Encoded
from megatron_pp.errors import DataError

_UINT16_CODE = 8
_INT32_CODE = 4
_UINT16_VOCABULARY = 65500  # Megatron's own threshold


@dataclass
class Written:
    """The counts and other facts of what has been written to a dataset."""

    tokens: int = 0
    sequences: int = 0
    documents: int = 0
    highest_id: int = 0
    masked_out: int = 0
    has_mask: bool = False
    stop_ids: set[int] = field(default_factory=set)
    """The tokens that end its texts and responses. There are none if all its records were pre-tokenized."""
    own_chat_format: DefaultFormat | None = None
    has_given_ids: bool = False
    """Whether any record was pre-tokenized."""
    is_used: np.ndarray = field(default_factory=lambda: np.zeros(0, dtype=bool))
    """Whether the data holds each id of the tokenizer."""
    notes: Notes = field(default_factory=Notes)


def write_dataset(prefix: Path, batches: Iterable[Encoded], vocab_size: int, written: Written) -> None:
    """Writes the batches to PREFIX.bin and PREFIX.idx, and syncs them. It keeps `written` up to date as it goes."""
    dtype, code = (np.dtype("<u2"), _UINT16_CODE) if vocab_size < _UINT16_VOCABULARY else (np.dtype("<i4"), _INT32_CODE)
    written.is_used = np.zeros(vocab_size, dtype=bool)
    with contextlib.ExitStack() as stack:
        files = [stack.enter_context(open(f"{prefix}{suffix}", "wb")) for suffix in (".bin", ".idx")]
        tokens, index = files
        # The index is three arrays in a row. The last two wait in temporary files until the first is complete.
        pointers, boundaries = (stack.enter_context(tempfile.TemporaryFile(dir=prefix.parent)) for _ in range(2))
        index.seek(INDEX_HEADER.size)
        boundaries.write(bytes(8))
        mask = None
        for batch in batches:
            if batch.has_given_ids and not written.tokens:  # pre-tokenized ids may be of a larger vocabulary
                dtype, code = np.dtype("<i4"), _INT32_CODE
            written.highest_id = int(batch.tokens.max(initial=written.highest_id))
            if written.highest_id > np.iinfo(dtype).max:
                raise DataError(
                    f"a record holds token id {written.highest_id}, and the text before it has a tokenizer of "
                    f"{vocab_size:,} tokens",
                    advice="name the tokenizer that made the ids",
                )
            tokens.write(batch.tokens.astype(dtype).tobytes())
            index.write(batch.lengths.astype("<i4").tobytes())
            starts = written.tokens + np.cumsum(batch.lengths, dtype=np.int64) - batch.lengths
            pointers.write((starts * dtype.itemsize).astype("<i8").tobytes())
            boundaries.write((written.sequences + 1 + np.flatnonzero(batch.ends_document)).astype("<i8").tobytes())
            if batch.is_target is not None:
                if mask is None:
                    files.append(stack.enter_context(open(f"{prefix}{MASK_SUFFIX}", "wb")))
                    mask = LossMaskWriter(files[-1])
                    written.has_mask = True
                mask.add_targets_up_to(written.tokens)
                mask.add(batch.is_target)
                written.masked_out += int(np.count_nonzero(~batch.is_target))
            written.tokens += len(batch.tokens)
            written.sequences += len(batch.lengths)
            written.documents += int(batch.ends_document.sum())
            written.is_used[np.minimum(batch.tokens, vocab_size - 1, dtype=np.int32)] = True
            written.stop_ids |= batch.chat_format.stop_ids
            written.own_chat_format = format_for_both(written.own_chat_format, batch.chat_format.own_format)
            written.has_given_ids |= batch.has_given_ids
            written.notes += batch.notes
        for spilled in (pointers, boundaries):
            spilled.seek(0)
            shutil.copyfileobj(spilled, index)
        if mask is not None:
            mask.add_targets_up_to(written.tokens)
            mask.finish()
            index.write(INDEX_MARK)
        index.seek(0)
        index.write(INDEX_HEADER.pack(INDEX_MAGIC, 1, code, written.sequences, written.documents + 1))
        for file in files:
            file.flush()
            os.fsync(file.fileno())
