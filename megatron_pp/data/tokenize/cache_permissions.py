"""Sets the permissions of cache entries, so that nobody can read one who cannot read the files it was made from.

A team can therefore share one `cache_dir`. Entries of the team's files are shared, and those of a private file are
private. The default cache belongs to one user, and is closed to all others.
"""

import contextlib
import os
import stat
from collections.abc import Iterable
from pathlib import Path

from megatron_pp.storage.files import user_cache_dir

_ACL = "system.posix_acl_access"


def make_cache_dir(cache_dir: Path) -> None:
    """Creates a cache folder, or raises OSError.

    The default cache is closed to other users, which also protects the entries that earlier releases left open.
    """
    cache_dir.mkdir(parents=True, exist_ok=True)
    if cache_dir == user_cache_dir() and not cache_dir.is_symlink():  # a link may lead to a team's folder
        _clear_mode_bits(stat.S_IRWXG | stat.S_IRWXO, cache_dir)


def restrict_to_readers_of(sources: Iterable[Path], entry: Path) -> None:
    """Closes a file or a folder of the cache to those who cannot read all of `sources`. Raises OSError."""
    status = entry.stat()
    if not status.st_mode & (stat.S_IRWXG | stat.S_IRWXO):
        return
    files = {source.resolve() for source in sources}
    closed = 0
    for path in files | {folder for file in files for folder in file.parents}:
        closed |= _closed_classes(path, stat.S_IROTH if path in files else stat.S_IXOTH, status.st_gid)
    _clear_mode_bits(closed, entry)


def _closed_classes(path: Path, access: int, group: int) -> int:
    """Returns the mode bits of an entry's `group`, and of others, if some of them lack `access` to `path`.

    `access` is a permission bit of the class of others, such as S_IROTH.
    """
    status = path.stat()
    others_may = status.st_mode & access
    its_group_may = status.st_mode & (access << 3)
    if others_may and its_group_may:
        return 0
    # With an ACL, the group's bits are only the most that any named user has.
    is_shared = its_group_may and status.st_gid == group and not _has_acl(path)
    return stat.S_IRWXO if is_shared else stat.S_IRWXG | stat.S_IRWXO


def _has_acl(path: Path) -> bool:
    with contextlib.suppress(AttributeError, OSError):  # only Linux has the call, and not on every file system
        return _ACL in os.listxattr(path)
    return False


def _clear_mode_bits(bits: int, path: Path) -> None:
    if (mode := stat.S_IMODE(path.stat().st_mode)) & bits:
        with contextlib.suppress(OSError):  # it is another user's, or its file system is read-only or has no modes
            path.chmod(mode & ~bits)


def own_entry(entry: Path, *other_names: Path) -> Path:
    """Returns `entry`, or a name for this user's own copy if another user's private entry is in the way."""
    is_closed = any(os.path.exists(path) and not os.access(path, os.R_OK) for path in (entry, *other_names))
    return entry.with_stem(f"{entry.stem}-user{os.getuid()}") if is_closed else entry
