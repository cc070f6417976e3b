"""A URL with as much of the interface of `pathlib.Path` as finding and opening token files needs."""

import fnmatch
import glob
import itertools
import posixpath
from dataclasses import dataclass, field, replace
from pathlib import Path, PurePosixPath
from typing import Self, TypeVar

from megatron_pp.data.formats.url_store import Catalog
from megatron_pp.utils.background import concurrently


@dataclass(frozen=True)
class UrlPath:
    catalog: Catalog = field(compare=False, repr=False)
    address: str
    """The URL without its credentials."""

    def __str__(self) -> str:
        return self.address

    def __lt__(self, other: Self) -> bool:
        """Compares folder by folder, as local paths do, so that shards come in the order of their local copy."""
        return self.address.split("/") < other.address.split("/")

    @property
    def name(self) -> str:
        return posixpath.basename(self.address)

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.name).suffix

    @property
    def parent(self) -> Self:
        return replace(self, address=self.address.rpartition("/")[0])

    def with_suffix(self, suffix: str) -> Self:
        return replace(self, address=self.address.removesuffix(self.suffix) + suffix)

    def exists(self) -> bool:
        return self.catalog.entry(self.address) is not None

    def is_dir(self) -> bool:
        return (entry := self.catalog.entry(self.address)) is not None and entry.is_folder

    def is_file(self) -> bool:
        return self.exists() and not self.is_dir()

    def resolve(self) -> Self:
        return self

    def iterdir(self) -> list[Self]:
        return [replace(self, address=address) for address in self.catalog.listing(self.address)]

    def matches(self) -> list[Self]:
        """Returns what this pattern matches, as `glob.glob` would. fsspec's own glob takes hidden files too."""
        parts = self.address.split("/")
        fixed = next((number for number, part in enumerate(parts) if number > 2 and glob.has_magic(part)), None)
        if fixed is None:
            return [self] if self.exists() else []
        found = [replace(self, address="/".join(parts[:fixed]))]
        for number, part in enumerate(parts[fixed:], fixed + 1):
            if part == "**":
                level = found
                while level := _inside(level, "*", only_folders=True):
                    found = found + level
            else:
                found = _inside(found, part, only_folders=number < len(parts))
        return found


Url = TypeVar("Url", bound=UrlPath)
DataPath = Path | UrlPath


def _inside(folders: list[Url], pattern: str, only_folders: bool) -> list[Url]:
    return [
        path
        for path in itertools.chain(*concurrently(lambda folder: folder.iterdir(), folders))
        if fnmatch.fnmatchcase(path.name, pattern)
        and (pattern.startswith(".") or not path.name.startswith("."))
        and (not only_folders or path.is_dir())
    ]


def with_ending(path: DataPath, ending: str) -> DataPath:
    """Returns the path with `ending` appended, such as `a.b.idx` for `a.b` and `.idx`."""
    return Path(f"{path}{ending}") if isinstance(path, Path) else replace(path, address=f"{path}{ending}")
