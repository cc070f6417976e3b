"""Tokenizes files into one dataset, and shows the progress. The token cache and `preprocess` both use it."""

import datetime
import logging
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

from megatron_pp.data.formats.notes import Notes
from megatron_pp.data.formats.text_file import Advance
from megatron_pp.data.readers.documents import Document
from megatron_pp.data.readers.sources import format_suffix
from megatron_pp.data.tokenize.dataset_writer import Written, write_dataset
from megatron_pp.data.tokenize.encoding_pool import EncodingPool
from megatron_pp.errors import DataError

logger = logging.getLogger(__name__)

Read = Callable[[Path, Advance, Notes], Iterable[Document]]
_LINE_SECONDS = 10.0


def tokenize_files(name: str, files: list[Path], read: Read, pool: EncodingPool, prefix: Path) -> Written:
    """Writes the documents of `files` to a dataset at `prefix`. `name` is what messages call the files together."""
    written = Written()
    empty: list[Path] = []
    with _Progress(sum(file.stat().st_size for file in files), written) as progress:
        documents = _documents(files, read, progress.advance, written.notes, empty)
        write_dataset(prefix, pool.encode(documents), pool.tokenizer.vocab_size, written)
    if not written.documents:
        reasons = "".join(f" ({note})" for note in written.notes)
        raise DataError(f"{name} holds no text{reasons}", advice="name a file that does")
    if shards := [file for file in empty if format_suffix(file) != ".py"]:  # an empty __init__.py is no fault
        written.notes[f"a file holds no text, such as {shards[0]}"] = len(shards)
    return written


def _documents(files: list[Path], read: Read, advance: Advance, notes: Notes, empty: list[Path]) -> Iterator[Document]:
    """Yields the documents of all files, and appends each file that has none to `empty`."""
    for file in files:
        document = None
        for document in read(file, advance, notes):
            yield document
        if document is None:
            empty.append(file)


class _Progress:
    """Shows progress as a bar on a terminal, and as an occasional line in a log."""

    def __init__(self, total_bytes: int, written: Written) -> None:
        self._total = max(1, total_bytes)
        self._done = 0
        self._written = written
        self._started = self._last_line = time.monotonic()
        self._bar = Progress(
            BarColumn(), TaskProgressColumn(), TextColumn("{task.description}"), console=Console(), transient=True
        )
        self._task = self._bar.add_task("", total=self._total)
        self._has_bar = logger.isEnabledFor(logging.INFO) and sys.stdout.isatty() and self._bar.console.is_interactive

    def __enter__(self) -> Self:
        if self._has_bar:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._has_bar:
            self._bar.stop()

    def advance(self, count: int) -> None:
        self._done += count
        if self._has_bar:
            self._bar.update(self._task, completed=self._done, description=self._status())
        elif time.monotonic() - self._last_line >= _LINE_SECONDS:
            self._last_line = time.monotonic()
            logger.info("%d%% | %s", 100 * self._done // self._total, self._status())

    def _status(self) -> str:
        seconds = time.monotonic() - self._started
        tokens = self._written.tokens
        left = datetime.timedelta(seconds=round(seconds * max(0, self._total - self._done) / max(1, self._done)))
        return f"{tokens:,} tokens | {tokens / seconds:,.0f} tokens/s | {left} left"
