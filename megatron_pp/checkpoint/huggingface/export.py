"""Exports a checkpoint as a Hugging Face folder that transformers and inference servers load.

Only one shard is in memory at a time.

The export of a model that descends from a pretrained one can take the place of that base's folder. It starts from the
base's config.json (families/base_config.py), and gives its tensors the names, stacking and dtypes of the base
(base_layout.py). The checkpoint has recorded all that (checkpoint/base_record.py). Only tensors that the run never
loaded, such as a vision tower, have to be read from the base's own files (base_files.py).
"""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import torch

from megatron_pp.checkpoint.huggingface.base_files import base_of, with_digests_of
from megatron_pp.checkpoint.huggingface.base_layout import BaseLayout
from megatron_pp.checkpoint.huggingface.base_tensors import BaseTensors, Carried
from megatron_pp.checkpoint.huggingface.exported_configs import model_config, write_configs
from megatron_pp.checkpoint.huggingface.exported_tensors import (
    Exported,
    exported_tensors,
    left_out_of_export,
    merge_adapter,
    require_exportable,
    require_served_correctly,
)
from megatron_pp.checkpoint.huggingface.tower_adapter import towers_to_merge
from megatron_pp.checkpoint.reader import CheckpointReader
from megatron_pp.checkpoint.step_folders import Checkpoint
from megatron_pp.checkpoint.weight_files import INDEX_FILE, SINGLE_FILE
from megatron_pp.config.schema.dtypes import to_dtype
from megatron_pp.data.tokenize.tokenizer import Tokenizer
from megatron_pp.device.accelerator import HOST, release_cached_memory
from megatron_pp.parallel.zero.state_chunks import WEIGHTS, Chunk
from megatron_pp.storage.files import new_folder, write_json
from megatron_pp.storage.retry import retried
from megatron_pp.storage.tensor_files import save_tensors

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ExportOptions:
    """The options of `megatron-pp export`."""

    dtype: str | None
    shard_bytes: int
    text_only: bool
    base: str | None
    allow_other_token_rules: bool
    allow_wrong_serving: bool


def export(checkpoint: Checkpoint, folder: Path, tokenizer: Tokenizer | None, options: ExportOptions) -> None:
    """Writes the model to `folder`, with any LoRA adapter merged in.

    `folder` appears only when it is complete, and every check comes before the first shard is written.
    """
    with new_folder(folder.expanduser().resolve()) as temporary:
        reader = CheckpointReader(checkpoint)
        outline = reader.outline
        biases = reader.read_full(outline.selection_biases)
        require_exportable(outline, any(bias.any() for bias in biases.values()))
        base = base_of(checkpoint, options.base, options.text_only)
        if not options.allow_wrong_serving:
            require_served_correctly(outline.cfg, base.config)
        layout = BaseLayout(outline, base.config, base.record, options.text_only)
        if layout.without_digests:
            base = with_digests_of(base, layout.without_digests)
            layout = BaseLayout(outline, base.config, base.record, options.text_only)
        dtype = to_dtype(options.dtype or outline.cfg.params_dtype)
        config = model_config(checkpoint, base, layout, dtype)
        base_tensors = BaseTensors(base, layout, outline, towers_to_merge(checkpoint))
        carried = base_tensors.carried(dtype, is_dtype_asked=options.dtype is not None)
        write_configs(checkpoint, base, config, tokenizer, temporary, options.allow_other_token_rules)
        for warning in left_out_of_export(outline):
            logger.warning("%s", warning)
        own = [_as_narrow_as_in_base(each, biases, layout, dtype) for each in exported_tensors(outline, dtype, layout)]
        _write_weights([*own, *carried], temporary, options.shard_bytes, reader, base_tensors)


def _as_narrow_as_in_base(
    output: Exported, biases: Mapping[str, torch.Tensor], layout: BaseLayout, dtype: torch.dtype
) -> Exported:
    """Returns `output`, in `dtype` if it is a router's selection bias that the base has in `dtype` and that fits it.

    Any other selection bias stays in fp32.
    """
    bias = biases.get(str(output.source))
    if bias is not None and layout.dtype_in_base(output.name) == dtype and torch.equal(bias, bias.to(dtype).float()):
        return output._replace(dtype=dtype)
    return output


def _write_weights(
    outputs: list[Exported | Carried],
    folder: Path,
    shard_bytes: int,
    reader: CheckpointReader,
    base_tensors: BaseTensors,
) -> None:
    """Writes the tensors in shards of up to `shard_bytes`, with an index if there are several."""
    adapter = reader.outline.under_stored_names(reader.read_full(reader.outline.adapter_shapes))
    shards: list[list[Exported | Carried]] = [[]]
    filled = total = 0
    for output in outputs:
        size = output.bytes
        if filled and filled + size > shard_bytes:
            shards.append([])
            filled = 0
        shards[-1].append(output)
        filled += size
        total += size

    weight_map: dict[str, str] = {}
    for number, shard in enumerate(shards, start=1):
        filename = SINGLE_FILE if len(shards) == 1 else f"model-{number:05d}-of-{len(shards):05d}.safetensors"
        logger.info("writing %s", filename)
        _write_shard(folder / filename, shard, reader, adapter, base_tensors)
        release_cached_memory(HOST)
        weight_map |= {output.name: filename for output in shard}
    if len(shards) > 1:
        write_json(folder / INDEX_FILE, {"metadata": {"total_size": total}, "weight_map": weight_map})


def _write_shard(
    path: Path,
    shard: list[Exported | Carried],
    reader: CheckpointReader,
    adapter: dict[str, torch.Tensor],
    base_tensors: BaseTensors,
) -> None:
    outline = reader.outline
    own = [output for output in shard if isinstance(output, Exported)]
    values = {output.name: [torch.zeros(part.shape, dtype=output.dtype) for part in output.parts] for output in own}
    reader.read_into(
        Chunk(WEIGHTS, output.source, outline.file_shapes[output.source], part.offsets, weight.view(part.box))
        for output in own
        for part, weight in zip(output.parts, values[output.name], strict=True)
        if output.source is not None
    )
    tensors = {output.name: base_tensors.read(output) for output in shard if isinstance(output, Carried)}
    for output in own:
        for part, weight in zip(output.parts, values[output.name], strict=True):
            base_tensors.undo_rounding(output.name, part, weight)
            merge_adapter(part.name, weight, adapter, outline)
        tensors[output.name] = output.join(values.pop(output.name))
    retried(lambda: save_tensors(path, tensors, {}))
