"""Computes SHA-256 digests of files."""

import hashlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from megatron_pp.utils.liveness import note_progress


def sha256_of(path: Path) -> str:
    """Returns a file's SHA-256. Unlike `hashlib.file_digest`, it reports its progress to the watchdog."""
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
            note_progress()
    return digest.hexdigest()


def digest_of_files(paths: Sequence[Path]) -> str:
    """Returns one SHA-256 for the content of files in this order, whatever their names. Raises OSError."""
    with ThreadPoolExecutor() as pool:
        return hashlib.sha256(bytes.fromhex("".join(pool.map(sha256_of, paths)))).hexdigest()
