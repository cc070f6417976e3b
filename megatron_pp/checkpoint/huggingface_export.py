"""Writes a checkpoint as a folder that transformers loads, holding one output shard in memory at a time."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch

from megatron_pp.checkpoint.exported_tensors import (
    Exported,
    exported_tensors,
    left_out_of_export,
    merge_adapter,
    require_exportable,
)
from megatron_pp.checkpoint.history import Checkpoint
from megatron_pp.checkpoint.huggingface_configs import require_same_token_rules, write_configs, write_json
from megatron_pp.checkpoint.reader import CheckpointReader
from megatron_pp.checkpoint.weight_files import INDEX_FILE, SINGLE_FILE
from megatron_pp.data.tokenizer import Tokenizer
from megatron_pp.kernels.device import HOST, release_cached_memory
from megatron_pp.parallel.chunks import WEIGHTS, Chunk, whole_chunk
from megatron_pp.storage.files import new_folder, save_tensors
from megatron_pp.storage.retry import retried

logger = logging.getLogger(__name__)


def export(
    checkpoint: Checkpoint,
    folder: Path,
    tokenizer: Tokenizer | None,
    dtype: torch.dtype,
    shard_bytes: int,
    allow_other_token_rules: bool,
) -> None:
    """With any adapter merged in. `folder` appears only when whole."""
    with new_folder(folder.expanduser().resolve()) as draft:
        write_configs(checkpoint, draft, tokenizer, dtype)
        if tokenizer is not None:
            require_same_token_rules(draft, tokenizer, allow_other_token_rules)
        _write_weights(checkpoint, draft, dtype, shard_bytes)


def _read_whole(reader: CheckpointReader, shapes: Mapping[str, Sequence[int]]) -> dict[str, torch.Tensor]:
    tensors = {name: torch.empty(shape) for name, shape in shapes.items()}
    reader.read_into(whole_chunk(name, tensor) for name, tensor in tensors.items())
    return tensors


def _write_weights(checkpoint: Checkpoint, folder: Path, dtype: torch.dtype, shard_bytes: int) -> None:
    reader = CheckpointReader(checkpoint)
    outline = reader.outline
    require_exportable(outline, any(bias.any() for bias in _read_whole(reader, outline.selection_biases).values()))
    for warning in left_out_of_export(outline):
        logger.warning("%s", warning)
    adapter = outline.under_stored_names(_read_whole(reader, outline.adapter_shapes))
    shards: list[list[Exported]] = [[]]
    filled = total = 0
    for output in exported_tensors(outline, dtype):
        size = output.bytes
        if filled and filled + size > shard_bytes:
            shards.append([])
            filled = 0
        shards[-1].append(output)
        filled, total = filled + size, total + size

    weight_map: dict[str, str] = {}
    for number, shard in enumerate(shards, start=1):
        filename = SINGLE_FILE if len(shards) == 1 else f"model-{number:05d}-of-{len(shards):05d}.safetensors"
        logger.info("writing %s", filename)
        _write_shard(folder / filename, shard, reader, adapter)
        release_cached_memory(HOST)
        weight_map |= {output.name: filename for output in shard}
    if len(shards) > 1:
        write_json(folder / INDEX_FILE, {"metadata": {"total_size": total}, "weight_map": weight_map})


def _write_shard(path: Path, shard: list[Exported], reader: CheckpointReader, adapter: dict[str, torch.Tensor]) -> None:
    outline = reader.outline
    values = {part.name: torch.zeros(part.shape, dtype=output.dtype) for output in shard for part in output.parts}
    reader.read_into(
        Chunk(WEIGHTS, source, outline.file_shapes[source], part.offsets, values[part.name].view(part.box))
        for _, parts, source, _ in shard
        for part in parts
        if source is not None
    )
    for name, weight in values.items():
        merge_adapter(name, weight, adapter, outline)
    tensors = {output.name: output.join([values.pop(part.name) for part in output.parts]) for output in shard}
    retried(lambda: save_tensors(path, tensors, {}))
