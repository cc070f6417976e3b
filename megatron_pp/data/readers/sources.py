"""Resolves a data path as the user typed it (a file, a Megatron prefix, a folder or a glob) to its files."""

import glob
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from megatron_pp.data.formats.indexed_dataset import RECORD_SUFFIX
from megatron_pp.data.formats.loss_mask import MASK_SUFFIX
from megatron_pp.data.formats.text_file import COMPRESSIONS
from megatron_pp.data.formats.url_path import DataPath, UrlPath, with_ending
from megatron_pp.data.formats.url_store import WEB, Stores
from megatron_pp.data.readers.folder_checks import mixed_splits, mixed_types
from megatron_pp.errors import DataError
from megatron_pp.utils.background import concurrently
from megatron_pp.utils.urls import is_url, without_credentials

JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
PARQUET_SUFFIXES = (".parquet", ".pq")
ARROW_SUFFIXES = (".arrow", ".feather")
CSV_SUFFIXES = (".csv", ".tsv")
TEXT_SUFFIXES = (".txt", ".text", ".md")
_PAIR_SUFFIXES = (".bin", ".idx")
_OTHER_TOKEN_SUFFIXES = (".ds", ".npy")
_READ_IN_A_FOLDER = (
    (*JSON_SUFFIXES, *PARQUET_SUFFIXES, *TEXT_SUFFIXES, *_PAIR_SUFFIXES),
    (*_OTHER_TOKEN_SUFFIXES, *ARROW_SUFFIXES),
    CSV_SUFFIXES,
)
"""Groups of suffixes. A folder is read for the first group that it has: later ones often describe or repeat the data.
"""
_METADATA_FILES = re.compile(
    r"(readme|licen[sc]e)(\.(md|txt))?|(dataset_(infos?|dict)|state)\.json|_success|thumbs\.db|desktop\.ini"
    r"|cache-[0-9a-f]{16}.*\.arrow",
    re.I,
)
_BESIDE_TOKENS = (MASK_SUFFIX, RECORD_SUFFIX, ".ds.index", ".ds.loss", ".ds.metadata")


class Source(NamedTuple):
    """The files that one path stands for. They are token files or text files, so one of the two lists is empty."""

    token_files: list[DataPath]
    """The token files. A Megatron pair is listed as its .bin."""
    files: list[Path]
    passed_over: list[DataPath]
    """The files of a folder that are not read, since their suffix is not one of data, or not that of the rest."""
    fault: DataError | None = None
    """The error that a new run raises if the path mixes splits, or data of several types."""

    def passed_over_warning(self) -> str:
        names = ", ".join(map(str, self.passed_over[:3]))
        if len(self.passed_over) > 3:
            names += ", ..."
        return (
            f"passed over {len(self.passed_over):,} of another type ({names}); name such files by a glob to read them"
        )


def format_suffix(path: DataPath) -> str:
    """Returns the lower-case suffix under any compression, such as `.jsonl` for `a.JSONL.gz`."""
    return (path.with_suffix("") if path.suffix.lower() in COMPRESSIONS else path).suffix.lower()


def find_source(name: str, prefer_folder: bool = False) -> Source:
    """Returns the files that a name on disk stands for, and refuses a folder that mixes splits or types."""
    source = find_on_disk(name, prefer_folder)
    if source.fault:
        raise source.fault
    return source


def find_on_disk(name: str, prefer_folder: bool = False) -> Source:
    """Returns the files that a name on disk stands for.

    A folder `a` and a pair `a.bin`/`a.idx` can exist side by side. `prefer_folder` says which of them `a` means.
    """
    if is_url(name):
        raise DataError(
            f"{without_credentials(name)} is a URL, and text is only read from disk", advice="download it first"
        )
    return _find(name, Path(os.path.expanduser(name)), prefer_folder)


def find_anywhere(name: str, stores: Stores) -> Source:
    """Returns the files that a path or a URL stands for."""
    return _find_in_store(name, stores) if is_url(name) else find_on_disk(name)


def _find_in_store(url: str, stores: Stores) -> Source:
    """Returns the files that a URL stands for, by the same rules as on a disk. They must be token files."""
    path = UrlPath(*stores.locate(url))
    # A web server's folder is a page, which only the slash tells from a file.
    is_page = url.startswith(WEB) and without_credentials(url).endswith("/")
    return _of_matches(str(path), [], list(_walk(path))) if is_page else _find(str(path), path, prefer_folder=False)


def _find(name: str, path: DataPath, prefer_folder: bool) -> Source:
    try:
        if path.is_file():
            return _classified(name, [path.with_suffix("") if path.name.endswith(".ds.index") else path], [])
        if not (prefer_folder and path.is_dir()) and (prefix := _prefix_of_pair(path)):
            return Source([with_ending(prefix, ".bin")], [], [])
        if path.exists() and not path.is_dir():
            raise DataError(
                f"{name} is a pipe or a device", advice="save its content to a file, compressed if you like"
            )
        named: list[DataPath] = []
        in_folders: list[DataPath] = []
        for match in [path] if path.is_dir() else _matches(name, path):
            if match.is_dir():
                in_folders += _walk(match)
            else:
                named.append(match)
    except OSError as error:
        raise DataError(f"cannot reach {error.filename or name}: {error.strerror}") from error
    return _of_matches(name, named, in_folders)


def _of_matches(name: str, named: list[DataPath], in_folders: list[DataPath]) -> Source:
    """Returns the source of the files that a glob `named`, and of those `in_folders` that have a suffix of data."""
    in_folders = [file for file in in_folders if not file.name.endswith(_BESIDE_TOKENS)]
    kinds = {file: JSON_SUFFIXES[0] if _is_compressed_shard(file) else format_suffix(file) for file in in_folders}
    known = next((suffixes for suffixes in _READ_IN_A_FOLDER if not set(suffixes).isdisjoint(kinds.values())), ())
    unknown = {file for file, kind in kinds.items() if kind not in known}
    source = _classified(name, sorted({*named, *set(in_folders) - unknown}), sorted(unknown - set(named)))
    read = [*source.token_files, *source.files]
    has_plain_text = any(kinds.get(file) in TEXT_SUFFIXES for file in read)
    is_folder_of_records = not named and not all(kinds.get(file) in TEXT_SUFFIXES for file in read)
    fault = mixed_splits(name, read, is_folder_of_records)
    return source._replace(fault=fault or mixed_types(name, read[0], source.passed_over, has_plain_text))


def _prefix_of_pair(path: DataPath) -> DataPath | None:
    """Returns the prefix of the Megatron pair at `path`. Half a pair counts, so that opening it names the other."""
    candidates = [path, path.with_suffix("")] if path.suffix in _PAIR_SUFFIXES else [path]
    for prefix in candidates:
        if any(with_ending(prefix, suffix).is_file() for suffix in _PAIR_SUFFIXES):
            return prefix
    return None


def _is_compressed_shard(path: DataPath) -> bool:
    """Returns whether a compressed file has no suffix of a format, as when a shard's number stands in its place."""
    return path.suffix.lower() in COMPRESSIONS and not format_suffix(path)[1:].isalpha()


def _matches(name: str, pattern: DataPath) -> list[DataPath]:
    if found := _glob(pattern) or _glob(with_ending(pattern, ".idx")):
        return found
    fault = "matches no file" if re.search(r"[*?[]", name) else "does not exist, as a file or as a .bin/.idx pair"
    several = "; several paths of a recipe go in brackets, as in [a,b]" if "," in name else ""
    what = f"path (a relative one starts at {Path.cwd()})" if isinstance(pattern, Path) else "bucket and the path"
    raise DataError(f"{name} {fault}", advice=f"check the {what}{several}")


def _glob(pattern: DataPath) -> list[DataPath]:
    if isinstance(pattern, UrlPath):
        return [*pattern.matches()]
    return [Path(match) for match in glob.glob(str(pattern), recursive=True)]


def _walk(folder: DataPath, above: frozenset[DataPath] = frozenset()) -> Iterator[DataPath]:
    if folder.resolve() in above:  # a symbolic link to a folder above
        return
    paths = [path for path in folder.iterdir() if not path.name.startswith(".") and path.name != "__MACOSX"]
    if isinstance(folder, UrlPath):  # this lists the subfolders concurrently, and the store remembers the listings
        concurrently(lambda path: path.iterdir(), [path for path in paths if path.is_dir()])
    for path in paths:
        if path.is_dir():
            yield from _walk(path, above | {folder.resolve()})
        elif not _METADATA_FILES.fullmatch(path.name):
            yield path


def _classified(name: str, found: list[DataPath], passed_over: list[DataPath]) -> Source:
    """Sorts files into token files and text files, and raises DataError for a mix, or for one that cannot be read."""
    pairs = sorted({path.with_suffix("") for path in found if path.suffix in _PAIR_SUFFIXES})
    others = [path for path in found if path.suffix not in _PAIR_SUFFIXES and not path.name.endswith(_BESIDE_TOKENS)]
    tokens = [with_ending(prefix, ".bin") for prefix in pairs]
    tokens += [path for path in others if path.suffix.lower() in _OTHER_TOKEN_SUFFIXES]
    files = [path for path in others if path.suffix.lower() not in _OTHER_TOKEN_SUFFIXES]
    if tokens and files:
        raise DataError(
            f"{name} holds both tokenized data ({tokens[0]}) and text ({files[0]}), which may be the same documents "
            "twice",
            advice=f"choose with a glob such as '{tokens[0].parent}/*{tokens[0].suffix}'",
        )
    if not tokens and not files:
        raise DataError(
            f"{name} holds no .bin/.idx, .jsonl, .json, .parquet, .txt, .md, .ds, .npy, .arrow, .csv or .tsv file",
            advice="name other text files by a glob, such as 'src/**/*.py'",
        )
    if compressed := [file for file in files if format_suffix(file) in (".bin", *_OTHER_TOKEN_SUFFIXES)]:
        raise DataError(
            f"{compressed[0]} holds compressed token ids, which cannot be read at random", advice="unpack it"
        )
    on_disk = [file for file in files if isinstance(file, Path)]
    if len(on_disk) < len(files):
        raise DataError(
            f"{files[0]} is not a token file, and only those are read from a URL",
            advice="download it and name the copy, or tokenize it with megatron-pp preprocess and upload the output",
        )
    for file in files:
        if not file.is_file():
            raise DataError(
                f"{file} is a broken link, a pipe or a device", advice=f"restore it, or move it out of {name}"
            )
    return Source(tokens, on_disk, passed_over)
