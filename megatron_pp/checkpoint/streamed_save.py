"""Writes a checkpoint without a live model, from tensors that are made one after another."""

import functools
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from megatron_pp.checkpoint.assets import Assets
from megatron_pp.checkpoint.manifest import Manifest
from megatron_pp.checkpoint.saver import Part, complete, write_part
from megatron_pp.device.accelerator import HOST, release_cached_memory
from megatron_pp.errors import CheckpointError
from megatron_pp.model.shard import region_at
from megatron_pp.parallel.zero.state_chunks import Chunk, boxes
from megatron_pp.storage.files import is_free, new_folder
from megatron_pp.storage.retry import retried

FILE_BYTES = 1 << 29
"""Tensors wait in memory until they fill a file of this size."""


def free_output(path: Path) -> Path:
    """Returns a command's `--output` as an absolute path, or raises CheckpointError if it is in use.

    A command calls it before it reads anything large.
    """
    folder = path.expanduser().resolve()
    try:
        if not is_free(folder):
            raise CheckpointError(f"--output {path} already exists and is not empty", advice="choose a new folder")
    except OSError as error:
        raise CheckpointError(
            f"cannot use --output {path}: {error.strerror}", advice="choose another folder"
        ) from error
    return folder


def save_streamed(folder: Path, chunks: Iterable[Chunk], manifest: Manifest, assets: Assets) -> None:
    """Writes the chunks, which must cover each tensor once, as a checkpoint. `folder` appears only when complete."""
    with new_folder(folder) as temporary:
        parts: list[Part] = []
        for batch in _batches_for_files(chunks):
            parts.append(retried(functools.partial(write_part, temporary, batch, len(parts))))
            batch.clear()  # else it would stay in memory while the next one fills
            release_cached_memory(HOST)
        manifest = replace(manifest, tokenizer=assets.tokenizer, stop_ids=assets.stop_ids)
        retried(lambda: complete(temporary, parts, manifest, assets.files))


def _batches_for_files(chunks: Iterable[Chunk]) -> Iterator[list[Chunk]]:
    """Yields the chunks in batches that each fill a file.

    They are split as finely as a rank's own chunks, since a reader has to load all of a stored chunk.
    """
    batch: list[Chunk] = []
    filled = 0
    for chunk in chunks:
        for start, sizes in boxes(chunk.values.shape, 0, chunk.values.numel()):
            offsets = tuple(outer + inner for outer, inner in zip(chunk.offsets, start, strict=True))
            batch.append(chunk._replace(offsets=offsets, values=chunk.values[region_at(start, sizes)]))
        filled += chunk.values.nbytes
        if filled >= FILE_BYTES:
            yield batch
            batch, filled = [], 0
    if batch:
        yield batch
