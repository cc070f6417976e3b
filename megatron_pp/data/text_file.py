"""A file as text, whatever its compression, encoding and line endings."""

import codecs
import contextlib
import io
import json
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from xopen import xopen

from megatron_pp.data.url_path import DataPath
from megatron_pp.errors import DataError

MAX_LINE_CHARS = 1 << 28
Advance = Callable[[int], object]
"""Told how many more of a file's bytes have been read."""

_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)  # UTF-32 LE's starts with the first
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")
_WITH_ZERO_BYTES = "an archive, UTF-16 without a byte-order mark, or token ids, whose name must end in .bin or .npy"
_PZSTD_START = b"\x50\x2a\x4d\x18"  # a skippable frame, which xopen does not take for zstd
_PROGRESS_CHARS = 1 << 16


@contextlib.contextmanager
def _unpacked(path: Path) -> Iterator[tuple[Any, Any]]:
    """The file, and its content."""
    try:
        # xopen goes by content when it gets no name. Browsers unpack a download and keep its name.
        with open(os.open(path, os.O_RDONLY), "rb") as file:
            yield file, xopen(file, "rb", threads=0, format="zst" if file.peek().startswith(_PZSTD_START) else None)
    except DataError:
        raise
    except Exception as error:  # each format's library has errors of its own
        if isinstance(error, OSError) and error.strerror:
            raise DataError(f"cannot read {path}: {error.strerror}") from error
        raise DataError(f"{path} is damaged or cut short ({error})", advice="copy or download it again") from error


def first_bytes(path: Path, count: int) -> bytes:
    with _unpacked(path) as (_, content):
        return content.read(count)


def refuse_lfs_pointer(path: DataPath, head: bytes) -> None:
    if head.startswith(b"version https://git-lfs.github.com/spec/"):
        raise DataError(f"{path} is a Git LFS pointer, not the data", advice="run git lfs pull")


class TextFile:
    """Gives text without its byte-order mark and with every line ending \\n, or names the line that is not text."""

    def __init__(self, path: Path, text: io.TextIOWrapper, report_progress: Callable[[], None]) -> None:
        self.path, self._text, self._report_progress = path, text, report_progress
        self.line = 0
        """The number of the line that was last read from."""
        self.offset = 0
        """How many characters have been read."""
        self._is_mid_line, self._reported_offset = False, 0

    def where(self) -> str:
        return f"{self.path}, line {self.line}"

    def readline(self, size: int) -> str:
        self.line += not self._is_mid_line
        try:
            text = self._text.readline(size)
        except UnicodeError as error:
            raise DataError(
                f"{self.path} starts as {self._text.encoding.upper()}, but is cut short or goes on in another encoding "
                f"after line {self.line}",
                advice="save it as UTF-8",
            ) from error
        if ("\0" in text or not is_unicode(text)) and (fault := _NOT_TEXT.search(text)):
            cause = _WITH_ZERO_BYTES if fault[0] == "\0" else "Windows-1252 or another code page"
            raise DataError(
                f"{self.where()}: not UTF-8 text (it may be {cause})", advice="if it is text, save it as UTF-8"
            )
        self._is_mid_line, self.offset = not text.endswith("\n"), self.offset + len(text)
        if self.offset - self._reported_offset >= _PROGRESS_CHARS or not text:
            self._report_progress()
            self._reported_offset = self.offset
        return text

    def read_unchecked(self, size: int) -> str:
        """For a look ahead: it neither counts lines nor refuses what is not text."""
        text = self._text.read(size)
        self.offset += len(text)
        return text

    def rest_of_line(self, start: str = "") -> str:
        """`start` is what has been read of it."""
        line = start if start.endswith("\n") else start + self.readline(max(0, MAX_LINE_CHARS + 1 - len(start)))
        if len(line) - line.endswith("\n") > MAX_LINE_CHARS:
            raise too_long(self.where(), MAX_LINE_CHARS)
        return line


def too_long(where: str, limit: int) -> DataError:
    return DataError(f"{where}: longer than {limit:,} characters", advice="split it")


def is_unicode(text: str) -> bool:
    """False if it has half of a surrogate pair, which no tokenizer takes."""
    try:
        return text.isascii() or bool(text.encode())
    except UnicodeEncodeError:
        return False


@contextlib.contextmanager
def open_text(path: Path, advance: Advance, is_json: bool = False) -> Iterator[TextFile]:
    head, reported = first_bytes(path, 4), 0
    # JSON starts in ASCII, so its zero bytes tell the encoding even without a mark.
    encoding = json.detect_encoding(head) if is_json or head.startswith(_MARKS) else "utf-8-sig"
    # Letting bad bytes through, where raising would report a buffer's offset, keeps the line number exact.
    errors = "surrogateescape" if encoding.startswith("utf-8") else "surrogatepass"

    def report_progress() -> None:
        nonlocal reported
        advance(file.tell() - reported)
        reported = file.tell()

    with _unpacked(path) as (file, content):
        yield TextFile(path, io.TextIOWrapper(content, encoding, errors), report_progress)
