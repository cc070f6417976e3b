"""The loss mask file, PREFIX.mask. It has one bit for each token of PREFIX.bin, which is set if the token is a target.

docs/reference/data.md has the format.
"""

import struct
from typing import BinaryIO

import numpy as np

from megatron_pp.data.formats.stored_file import open_file
from megatron_pp.data.formats.url_path import DataPath
from megatron_pp.errors import DataError

MASK_SUFFIX = ".mask"
MASK_FORMAT_VERSION = 1
INDEX_MARK = b"LOSSMASK"
"""The last bytes of a masked dataset's .idx, by which a missing mask file is noticed. Megatron never reads that far."""
_MAGIC = b"MPPMASK\0"
_HEADER = struct.Struct("<8sQQ")  # magic, version, tokens


class LossMaskWriter:
    """Writes a loss mask piece by piece. The header comes last, when the number of tokens is known."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._odd_bits = np.empty(0, dtype=bool)
        """The last bits, which do not fill a byte yet."""
        self.num_tokens = 0
        file.seek(_HEADER.size)

    def add(self, is_target: np.ndarray) -> None:
        self.num_tokens += len(is_target)
        bits = np.concatenate([self._odd_bits, is_target])
        whole, self._odd_bits = np.split(bits, [len(bits) // 8 * 8])
        self._file.write(np.packbits(whole, bitorder="little").tobytes())

    def add_targets_up_to(self, num_tokens: int) -> None:
        """Marks all tokens as targets, from the end of the mask so far up to `num_tokens`."""
        while self.num_tokens < num_tokens:
            self.add(np.ones(min(num_tokens - self.num_tokens, 1 << 24), dtype=bool))

    def finish(self) -> None:
        self._file.write(np.packbits(self._odd_bits, bitorder="little").tobytes())
        self._file.seek(0)
        self._file.write(_HEADER.pack(_MAGIC, MASK_FORMAT_VERSION, self.num_tokens))


class LossMask:
    """A loss mask file that is open for reading."""

    def __init__(self, path: DataPath, num_tokens: int) -> None:
        again = "copy it with the .bin and .idx, or preprocess the dataset again"
        try:
            self._file = open_file(path)
            magic, version, covered = _HEADER.unpack(self._file.read(0, _HEADER.size).ljust(_HEADER.size, b"\0"))
            if magic != _MAGIC:
                raise DataError(f"{path} is not a loss mask", advice=again)
            if version != MASK_FORMAT_VERSION:
                raise DataError(
                    f"{path} has format version {version}, and this release reads {MASK_FORMAT_VERSION}",
                    advice="upgrade megatron_pp",
                )
            if covered != num_tokens or self._file.size != _HEADER.size + -(-num_tokens // 8):
                raise DataError(f"{path} is truncated or does not belong with its {num_tokens:,} tokens", advice=again)
        except OSError as error:
            raise DataError(f"cannot read {path}, which marks the responses: {error.strerror}", advice=again) from error

    def read(self, start: int, stop: int) -> np.ndarray:
        """Returns whether each of the tokens `start` to `stop` is a target."""
        packed = self._file.read(_HEADER.size + start // 8, -(-stop // 8) - start // 8)
        bits = np.unpackbits(np.frombuffer(packed, np.uint8), bitorder="little")
        return bits[start % 8 : start % 8 + stop - start].view(bool)
