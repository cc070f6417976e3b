"""Opens token files: Megatron's pairs, datatrove's .ds, NumPy's .npy, and the plain .bin of nanoGPT or llm.c."""

import io
import math
import struct

import numpy as np

from megatron_pp.data.formats.indexed_dataset import IndexedStream
from megatron_pp.data.formats.stored_file import DataFile, StoredArray, open_file
from megatron_pp.data.formats.text_file import refuse_lfs_pointer
from megatron_pp.data.formats.token_stream import TokenStream, sampled_ranges
from megatron_pp.data.formats.url_path import DataPath, with_ending
from megatron_pp.errors import DataError

_KEY = "data_cfg.token_dtype"
_LLM_C_HEADER = struct.Struct("<iii1012x")  # magic, version, tokens
_LLM_C_DTYPES = {20240520: "<u2", 20240801: "<u4"}
_LARGEST_VOCABULARY = 1 << 22
_AGAIN = "copy or download it again"


def open_token_file(path: DataPath, dtype_name: str | None, is_beside_pairs: bool) -> TokenStream:
    """Opens a .ds, .npy or .bin file as a token stream.

    `dtype_name` is the type of the ids in a file that does not state it. With `is_beside_pairs`, a .bin must have an
    .idx, as its neighbours do.
    """
    suffix = path.suffix.lower()
    if suffix == ".bin" and (is_beside_pairs or path.with_suffix(".idx").exists()):
        return IndexedStream(path.with_suffix(""), str(path))
    try:
        file = open_file(path)
        head = file.read(0, 1 << 14)
        refuse_lfs_pointer(path, head)
        if not file.size:
            raise DataError(f"{path} is empty", advice=_AGAIN)
        if head.startswith(np.lib.format.MAGIC_PREFIX):
            return _numpy(file, head)
        if suffix == ".ds":
            return _datatrove(file, dtype_name)
    except OSError as error:
        raise DataError(f"cannot read {error.filename or path}: {error.strerror}") from error
    if len(head) >= _LLM_C_HEADER.size:
        magic, _, num_tokens = _LLM_C_HEADER.unpack_from(head)
        if magic in _LLM_C_DTYPES:
            return TokenStream(str(path), _array(file, np.dtype(_LLM_C_DTYPES[magic]), _LLM_C_HEADER.size, num_tokens))
    lacking = f"cannot read {path.with_suffix('.idx')}: No such file; if there is none, " if suffix == ".bin" else ""
    return TokenStream(str(path), _bare(file, dtype_name, lacking))


def _array(file: DataFile, dtype: np.dtype, offset: int, length: int) -> StoredArray:
    if file.size != (expected := offset + length * dtype.itemsize) or not length:
        raise DataError(
            f"{file.path} has {file.size:,} bytes, where {length:,} tokens take {expected:,}", advice=_AGAIN
        )
    return StoredArray(file, dtype, offset, length)


def _bare(file: DataFile, dtype_name: str | None, lacking: str = "") -> StoredArray:
    """Returns the ids in a file with no header, after checking that `dtype_name` is plausible.

    `lacking` opens the message if no type is given.
    """
    if dtype_name is None:
        raise DataError(
            f"{lacking}{file.path} does not state the type of its token ids",
            advice=f"set {_KEY} to uint16, as is usual below 65,536 tokens, or to uint32",
        )
    dtype = np.dtype(dtype_name).newbyteorder("<")
    tokens = StoredArray(file, dtype, 0, file.size // dtype.itemsize)
    if file.size % dtype.itemsize:
        raise DataError(
            f"{file.path} ends in the middle of a {dtype_name} token id", advice=f"check {_KEY}, or {_AGAIN}"
        )
    pairs = StoredArray(file, np.dtype("<u4"), 0, file.size // 4)
    words = np.concatenate([pairs.read(*places) for places in sampled_ranges(pairs.length, 4, 1024)])
    # Two 16-bit ids make a number that no vocabulary reaches, unless the second is nearly always tiny.
    if dtype_name == "uint32" and words.max() >= _LARGEST_VOCABULARY:
        raise DataError(
            f"{file.path} would hold token id {words.max():,} as uint32", advice=f"check {_KEY}, and the file"
        )
    if dtype_name == "uint16" and len(words) >= 16 and (words >> 16).max() <= 3 < (words & 0xFFFF).max():
        raise DataError(
            f"every second token id of {file.path} would be nearly 0 as uint16", advice=f"set {_KEY}=uint32"
        )
    return tokens


def _numpy(file: DataFile, head: bytes) -> TokenStream:
    """Opens a .npy file. Each row of a matrix is a document."""
    header = io.BytesIO(head)
    npy = np.lib.format
    try:
        read_header = npy.read_array_header_1_0 if npy.read_magic(header) == (1, 0) else npy.read_array_header_2_0
        shape, by_columns, dtype = read_header(header)
    except Exception as error:  # it parses the header as Python
        raise DataError(f"{file.path} has a damaged NumPy header ({error})", advice=_AGAIN) from error
    if dtype.kind not in "iu" or len(shape) not in (1, 2) or (by_columns and min(shape) > 1):
        order = " in Fortran order" if by_columns else ""
        raise DataError(
            f"{file.path} holds {dtype} of shape {list(shape)}{order}, not token ids",
            advice="save one row of integers, or a C-ordered matrix with a sequence in each row",
        )
    stream = TokenStream(str(file.path), _array(file, dtype, header.tell(), math.prod(shape)))
    stream.num_documents = shape[0] if len(shape) == 2 and shape[1] > 1 else 1
    return stream


def _datatrove(file: DataFile, dtype_name: str | None) -> TokenStream:
    """Opens datatrove's .ds file, with its .index and its .loss mask if it has them."""
    index = with_ending(file.path, ".index")
    mask = with_ending(file.path, ".loss")
    stream = (
        _DatatroveStream(file, open_file(index))
        if index.exists()
        else TokenStream(str(file.path), _bare(file, dtype_name))
    )
    if mask.exists():
        flags = _array(open_file(mask), np.dtype("u1"), 0, stream.num_tokens)
        stream.read_mask = lambda start, stop: flags.read(start, stop) != 0
    return stream


class _DatatroveStream(TokenStream):
    """A .ds file with its index. That has the end of each document in tokens, and so also tells the width of an id."""

    def __init__(self, file: DataFile, index: DataFile) -> None:
        self._ends = StoredArray(index, np.dtype("<i8"), 0, index.size // 8)
        length = self._ends.at(self._ends.length - 1) if index.size and not index.size % 8 else 0
        if file.size not in (2 * length, 4 * length):
            raise DataError(
                f"{file.path} has {file.size:,} bytes, and {index.path.name} describes {length:,} tokens",
                advice=f"one of them is cut short, so {_AGAIN}",
            )
        super().__init__(str(file.path), _bare(file, f"uint{8 * file.size // length}"))
        self.num_documents = self._ends.length

    def document_starts(self, first: int, stop: int) -> np.ndarray:
        starts = self._ends.read(max(0, first - 1), stop - 1)
        starts = np.append(0, starts) if first == 0 < stop else starts
        if (np.diff(starts, prepend=0, append=self.num_tokens) < 0).any():
            raise DataError(f"{self._ends.file.path} is damaged: its documents do not add up", advice=_AGAIN)
        return starts
