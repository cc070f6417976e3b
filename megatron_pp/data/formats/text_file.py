"""Opens a file as text. Its suffix chooses the compression, and its byte-order mark the encoding."""

import codecs
import contextlib
import io
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Literal

from xopen import xopen

from megatron_pp.data.formats.url_path import DataPath
from megatron_pp.errors import DataError

MAX_LINE_CHARS = 1 << 28
COMPRESSIONS: dict[str, Literal["gz", "zst", "bz2", "xz"]] = {
    ".gz": "gz",
    ".gzip": "gz",
    ".zst": "zst",
    ".zstd": "zst",
    ".bz2": "bz2",
    ".xz": "xz",
}
JOINTS = "\ufeff\x1a"
"""The marks that concatenating files leaves between records: byte-order marks and DOS end-of-file marks."""
Advance = Callable[[int], object]
"""A progress callback, which is told how many more of a file's bytes have been read."""

_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)  # UTF-32 LE's starts with the first
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")
_PROGRESS_CHARS = 1 << 16


def refuse_lfs_pointer(path: DataPath, head: bytes) -> None:
    if head.startswith(b"version https://git-lfs.github.com/spec/"):
        raise DataError(f"{path} is a Git LFS pointer, not the data", advice="run git lfs pull")


@contextlib.contextmanager
def open_bytes(path: Path) -> Iterator[io.BufferedReader]:
    """Opens a data file, and turns whatever a library raises while it reads the file into a DataError."""
    try:
        with path.open("rb") as file:
            refuse_lfs_pointer(path, file.peek())
            yield file
    except DataError:
        raise
    except Exception as error:  # each format's library has errors of its own
        if isinstance(error, OSError) and error.strerror:
            raise DataError(f"cannot read {path}: {error.strerror}") from error
        raise DataError(
            f"{path} is damaged or cut short, or is not what its suffix says ({' '.join(str(error).split())})",
            advice="copy or download it again, or correct the suffix (a browser may unpack a file and keep its name)",
        ) from error


class TextFile:
    """A reader that drops the byte-order mark, ends every line in \\n, and names the line of any invalid text."""

    def __init__(self, path: Path, stored: io.BufferedReader, text: io.TextIOWrapper, advance: Advance) -> None:
        self.path = path
        self._stored = stored
        self._text = text
        self._advance = advance
        self.line = 1
        """The number of the line in which the next read starts."""
        self._unreported_chars = self._reported_bytes = 0

    def where(self, line: int) -> str:
        return f"{self.path}, line {line}"

    def read(self, size: int) -> str:
        return self._checked(self._text.read, size)

    def lines(self, limit: int) -> Iterator[str]:
        """Yields the remaining lines, and refuses one of more than `limit` characters."""
        while line := self._checked(self._text.readline, limit + 1):
            if len(line) > limit and not line.endswith("\n"):
                raise too_long(self.where(self.line), limit)
            yield line

    def _checked(self, read: Callable[[int], str], size: int) -> str:
        try:
            text = read(size)
        except UnicodeError as error:
            raise DataError(
                f"{self.path} starts as {self._text.encoding.upper()}, but is cut short or goes on in another encoding "
                f"after line {self.line}",
                advice="save it as UTF-8",
            ) from error
        if ("\0" in text or not is_unicode(text)) and (fault := _NOT_TEXT.search(text)):
            raise _not_text(self.where(self.line + text.count("\n", 0, fault.start())), has_zero_byte="\0" in text)
        self.line += text.count("\n")
        self._unreported_chars += len(text)
        if self._unreported_chars >= _PROGRESS_CHARS or not text:
            self._advance(self._stored.tell() - self._reported_bytes)
            self._unreported_chars = 0
            self._reported_bytes = self._stored.tell()
        return text


def _not_text(where: str, has_zero_byte: bool) -> DataError:
    if not has_zero_byte:
        return DataError(
            f"{where}: not UTF-8 text (it may be Windows-1252 or another code page)", advice="save it as UTF-8"
        )
    return DataError(
        f"{where}: not UTF-8 text, since it has a zero byte (it may be UTF-16 without a byte-order mark, or no text)",
        advice="save text as UTF-8 without zero bytes, unpack an archive, save a spreadsheet as CSV, and end the "
        "name of a table in .parquet or .arrow, and that of token ids in .bin or .npy",
    )


def too_long(where: str, limit: int, advice: str = "split it") -> DataError:
    return DataError(f"{where}: longer than {limit:,} characters", advice=advice)


def is_unicode(text: str) -> bool:
    """Returns False if a text has half of a surrogate pair, which no tokenizer takes."""
    try:
        return text.isascii() or bool(text.encode())
    except UnicodeEncodeError:
        return False


@contextlib.contextmanager
def open_text(path: Path, advance: Advance) -> Iterator[TextFile]:
    compression = COMPRESSIONS.get(path.suffix.lower())
    with open_bytes(path) as stored, xopen(stored, "rb", threads=0, format=compression) as content:
        head = content.peek(4)  # type: ignore[attr-defined]
        encoding = json.detect_encoding(head) if head.startswith(_MARKS) else "utf-8-sig"
        # Bad bytes are let through and found later. That gives their line, where the decoder gives a buffer's offset.
        errors = "surrogateescape" if encoding == "utf-8-sig" else "surrogatepass"
        yield TextFile(path, stored, io.TextIOWrapper(content, encoding, errors), advance)
