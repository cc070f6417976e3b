"""Decides which text files of a path are tokenized together, as one dataset.

Files that were one dataset before stay one, so that it keeps its cursor and its held-out end. What is new becomes
another. That includes the records appended to a known JSON Lines file: the file is taken as two parts, of which the
first is the file as it was. So a dataset has either only files that are new to the run, or only files of one earlier
dataset, whose split it then follows (see validation_split.py).
"""

import hashlib
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock

from megatron_pp.data.formats.file_ids import sampled_file_id
from megatron_pp.data.formats.stored_file import StoredFile
from megatron_pp.data.loader.loader_state import Source
from megatron_pp.data.readers.sources import JSON_SUFFIXES, format_suffix
from megatron_pp.data.tokenize.cache_permissions import make_cache_dir, own_entry, restrict_to_readers_of
from megatron_pp.errors import DataError
from megatron_pp.storage.files import hidden_temporary_path, sync_to_disk

_MAX_COMPARISONS = 4096
"""The most pairs of a new and a known file that are compared. Each costs a few reads, so beyond this number only files
of the same name are compared."""
_COPY_BYTES = 1 << 24


class FilePart(NamedTuple):
    """A text file, or a range of its bytes that holds whole records."""

    path: Path
    file_id: str
    start: int
    size: int

    def as_file(self, cache_dir: Path) -> Path:
        """Returns a file that holds just these bytes. A part of a file is copied into the cache, once."""
        status = self.path.stat()
        if self.size == status.st_size:
            return self.path
        key = repr((str(self.path.resolve()), status.st_mtime_ns, self.file_id, self.start))
        copy = own_entry(cache_dir / "parts" / hashlib.sha256(key.encode()).hexdigest()[:32]) / self.path.name
        try:
            make_cache_dir(cache_dir)
            copy.parent.mkdir(parents=True, exist_ok=True)
            restrict_to_readers_of([self.path], copy.parent)
            if not copy.exists():
                self._copy_to(copy)
        except OSError as error:
            raise DataError(
                f"cannot write {copy}: {error.strerror}", advice="free space or set data_cfg.cache_dir"
            ) from error
        return copy

    def _copy_to(self, copy: Path) -> None:
        file = StoredFile(self.path)
        stop = self.start + self.size
        with FileLock(f"{copy.parent}.lock"):
            if copy.exists():  # another rank made it while this one waited
                return
            temporary = hidden_temporary_path(copy)
            with temporary.open("wb") as out:
                for start in range(self.start, stop, _COPY_BYTES):
                    out.write(file.read(start, min(_COPY_BYTES, stop - start)))
            sync_to_disk(temporary)
            temporary.rename(copy)


def name_id(path: object) -> str:
    """Returns a short digest of a file's absolute path, or of its URL."""
    name = os.path.abspath(path) if isinstance(path, Path) else str(path)
    return hashlib.sha256(os.fsencode(name)).hexdigest()[:12]


def parts_of(files: Sequence[Path], known: Sequence[Source]) -> list[FilePart]:
    """Returns the files as parts. A JSON Lines file that begins with a known file is cut where that file ends."""
    wholes = [FilePart(file, sampled_file_id(file), 0, file.stat().st_size) for file in files]
    known_ids = {file_id for source in known for file_id in source.files}
    sizes_by_name: dict[str, set[int]] = {}
    for source in known:
        for name, size in zip(source.name_ids, source.sizes, strict=False):
            sizes_by_name.setdefault(name, set()).add(size)
    all_sizes = set[int]().union(*sizes_by_name.values())
    new = {whole for whole in wholes if whole.file_id not in known_ids and format_suffix(whole.path) in JSON_SUFFIXES}
    parts = []
    for whole in wholes:
        if whole not in new:
            parts.append(whole)
        elif len(new) * len(all_sizes) <= _MAX_COMPARISONS:
            parts += _cut_after_known_files(whole, all_sizes, known_ids)
        else:
            parts += _cut_after_known_files(whole, sizes_by_name.get(name_id(whole.path), ()), known_ids)
    return parts


def _cut_after_known_files(rest: FilePart, sizes: Iterable[int], known_ids: set[str]) -> Iterator[FilePart]:
    """Yields the known files that `rest` begins with, longest first, and then what follows them, unless it is blank."""

    def part(start: int, size: int) -> FilePart:
        return FilePart(rest.path, sampled_file_id(rest.path, start, size), start, size)

    while rest.file_id not in known_ids:
        heads = (part(rest.start, size) for size in sorted(sizes, reverse=True) if 0 < size < rest.size)
        head = next((candidate for candidate in heads if candidate.file_id in known_ids), None)
        if head is None:
            break
        yield head
        rest = part(head.start + head.size, rest.size - head.size)
    is_blank = rest.start and rest.size <= _COPY_BYTES and StoredFile(rest.path).read(rest.start, rest.size).isspace()
    if not is_blank:
        yield rest


def grouped(parts: Sequence[FilePart], known: Sequence[list[str]]) -> list[list[FilePart]]:
    """Returns the parts of each dataset. `known` has the file ids of earlier datasets, the preferred ones first."""
    left: dict[str, list[FilePart]] = {}
    for part in parts:
        left.setdefault(part.file_id, []).append(part)

    def take(file_ids: Iterable[str]) -> list[FilePart]:
        return [left[file_id].pop(0) for file_id in file_ids if left.get(file_id)]

    def is_complete(file_ids: list[str]) -> bool:
        return all(len(left.get(file_id, ())) >= count for file_id, count in Counter(file_ids).items())

    groups = [take(file_ids) for file_ids in known if is_complete(file_ids)]
    known_ids = {file_id for file_ids in known for file_id in file_ids}
    new_ids = [file_id for file_id in left if file_id not in known_ids]
    groups.append(take(new_ids))
    # What remains is copies, and what is left of a dataset that has lost a file.
    for file_ids in (*sorted(known, key=len, reverse=True), new_ids):
        groups.append(take([file_id for file_id in file_ids for _ in left.get(file_id, ())]))
    # Empty files cannot be a dataset by themselves.
    return [group for group in groups if any(part.size for part in group)] or [list(parts)]
