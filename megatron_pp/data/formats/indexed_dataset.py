"""Reads Megatron-LM's indexed dataset: a .bin file of tokens and its .idx file."""

import struct

import numpy as np

from megatron_pp.data.formats.loss_mask import INDEX_MARK, MASK_SUFFIX, LossMask
from megatron_pp.data.formats.stored_file import DataFile, StoredArray, open_file
from megatron_pp.data.formats.token_stream import TokenStream
from megatron_pp.data.formats.url_path import DataPath, with_ending
from megatron_pp.errors import DataError

RECORD_SUFFIX = ".tokenizer"
"""The suffix of the file beside a dataset that records its tokenizer."""
INDEX_MAGIC = b"MMIDIDX\0\0"
INDEX_HEADER = struct.Struct("<9sQBQQ")  # magic, version, dtype code, sequences, documents + 1
_DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 6: "<f8", 7: "<f4", 8: "<u2"}
_AGAIN = "copy or preprocess the dataset again"


class IndexedStream(TokenStream):
    """The tokens of a .bin/.idx pair.

    After its header, the index has three arrays: each sequence's length in tokens, each sequence's offset in bytes, and
    the number of each document's first sequence.
    """

    def __init__(self, prefix: DataPath, name: str) -> None:
        try:
            index = open_file(with_ending(prefix, ".idx"))
            tokens = open_file(with_ending(prefix, ".bin"))
        except OSError as error:
            raise DataError(
                f"cannot read {error.filename or prefix}: {error.strerror}",
                advice="a dataset needs both its .bin and its .idx",
            ) from error
        dtype, sequences, documents = _checked_header(index)
        lengths = StoredArray(index, np.dtype("<i4"), INDEX_HEADER.size, sequences)
        self._offsets = StoredArray(index, np.dtype("<i8"), INDEX_HEADER.size + 4 * sequences, sequences)
        self._firsts = StoredArray(index, np.dtype("<i8"), INDEX_HEADER.size + 12 * sequences, documents)
        expected = self._offsets.at(sequences - 1) + lengths.at(sequences - 1) * dtype.itemsize
        if not tokens.size:
            raise DataError(f"{tokens.path} is empty", advice=_AGAIN)
        if self._firsts.at(documents - 1) != sequences or expected <= 0:
            raise self._damaged()
        if tokens.size != expected:
            fault = "is truncated" if tokens.size < expected else "does not belong with its index"
            raise DataError(
                f"{tokens.path} {fault}: it has {tokens.size:,} bytes, and {index.path.name} describes {expected:,}",
                advice=_AGAIN,
            )
        super().__init__(name, StoredArray(tokens, dtype, 0, expected // dtype.itemsize))
        self.num_documents = documents - 1
        if index.read(self._firsts.offset + 8 * documents, len(INDEX_MARK) + 1) == INDEX_MARK:
            self.read_mask = LossMask(with_ending(prefix, MASK_SUFFIX), self.num_tokens).read
            self.has_chats = True

    def document_starts(self, first: int, stop: int) -> np.ndarray:
        if not len(sequences := self._firsts.read(first, stop)):
            return sequences
        low, high = int(sequences[0]), int(sequences[-1])
        if low < 0 or high > self._offsets.length or (sequences[1:] < sequences[:-1]).any():
            raise self._damaged()
        starts = self._offsets.read(low, high + 1) // self._tokens.dtype.itemsize
        starts = np.append(starts, self.num_tokens)
        if starts[0] < 0 or (starts[1:] < starts[:-1]).any():
            raise self._damaged()
        return starts[sequences - low]

    def _damaged(self) -> DataError:
        return DataError(f"{self._firsts.file.path} is damaged: its documents do not add up", advice=_AGAIN)


def _checked_header(index: DataFile) -> tuple[np.dtype, int, int]:
    """Returns the token type and the numbers of sequences and of document boundaries in an index that is valid."""
    if index.size < INDEX_HEADER.size:
        raise DataError(f"{index.path} is truncated: it has only {index.size} bytes", advice=_AGAIN)
    magic, version, dtype_code, sequences, documents = INDEX_HEADER.unpack(index.read(0, INDEX_HEADER.size))
    if magic != INDEX_MAGIC or version != 1 or dtype_code not in _DTYPES:
        raise DataError(f"{index.path} is not a Megatron index (MMIDIDX, version 1)", advice=_AGAIN)
    if (dtype := np.dtype(_DTYPES[dtype_code])).kind == "f":
        raise DataError(f"{index.path} describes floating-point values, not token ids", advice=_AGAIN)
    if sequences == 0 or documents < 2:
        raise DataError(f"{index.path} lists no documents", advice=_AGAIN)
    if index.size < (expected := INDEX_HEADER.size + 12 * sequences + 8 * documents):
        raise DataError(f"{index.path} is truncated: it has {index.size:,} bytes of {expected:,}", advice=_AGAIN)
    return dtype, sequences, documents
