"""Writes a checkpoint as a folder that transformers loads, holding one output shard in memory at a time."""

import logging
import math
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch

from megatron_pp.checkpoint.adapter_files import under_their_names, write_adapter
from megatron_pp.checkpoint.history import Checkpoint
from megatron_pp.checkpoint.huggingface_configs import write_configs, write_json
from megatron_pp.checkpoint.huggingface_import import INDEX_FILE, SINGLE_FILE
from megatron_pp.checkpoint.reader import CheckpointReader
from megatron_pp.config.model import MegatronPPModelConfig
from megatron_pp.data.tokenizer import Tokenizer
from megatron_pp.errors import CheckpointError
from megatron_pp.files import new_folder, save_tensors
from megatron_pp.kernels.device import HOST, release_cached_memory
from megatron_pp.lora.inject import adapter_shapes
from megatron_pp.model.decoder import parameter_shapes
from megatron_pp.model.huggingface import HuggingFaceTensor, huggingface_tensors
from megatron_pp.parallel.chunks import WEIGHTS, Chunk, whole_chunk
from megatron_pp.retries import retried

logger = logging.getLogger(__name__)


class _Output(NamedTuple):
    tensor: HuggingFaceTensor
    source: str | None
    """Our parameter, or None for zeros."""
    source_shape: tuple[int, ...]


def export(
    checkpoint: Checkpoint, folder: Path, tokenizer: Tokenizer | None, dtype: torch.dtype, shard_bytes: int
) -> None:
    """With any adapter merged in. `folder` appears only when whole."""
    with new_folder(folder.expanduser().resolve()) as draft:
        write_configs(checkpoint, draft, tokenizer, dtype)
        _write_weights(checkpoint, draft, dtype, shard_bytes)


def export_adapter(checkpoint: Checkpoint, folder: Path, dtype: str | None) -> None:
    cfg, base = checkpoint.manifest.saved_model_cfg(), checkpoint.manifest.base
    if cfg.lora is None or base is None:
        raise CheckpointError(f"{checkpoint.folder} was trained without LoRA, so it has no adapter; export it whole")
    weights = _adapter_weights(CheckpointReader(checkpoint), cfg)
    write_adapter(folder.expanduser().resolve(), weights, cfg, base["fingerprint"], dtype or cfg.lora.save_dtype)


def _adapter_weights(reader: CheckpointReader, cfg: MegatronPPModelConfig) -> dict[str, torch.Tensor]:
    weights = {name: torch.empty(shape) for name, shape in adapter_shapes(cfg)}
    reader.read_into(whole_chunk(name, tensor) for name, tensor in weights.items())
    return weights


def _require_exportable(reader: CheckpointReader, cfg: MegatronPPModelConfig) -> None:
    if cfg.lora and cfg.lora.moe_lora_mode != "per_projection":
        raise CheckpointError(
            f"a {cfg.lora.moe_lora_mode} adapter bypasses the experts, so it cannot be merged into their weights; "
            "export it alone with --adapter-only"
        )
    if cfg.moe:
        layers = range(cfg.moe.num_dense_layers, cfg.num_layers)
        biases = {f"layers.{layer}.mlp.router.selection_bias": torch.empty(cfg.moe.num_experts) for layer in layers}
        reader.read_into(whole_chunk(name, bias) for name, bias in biases.items())
        if any(bias.any() for bias in biases.values()):
            raise CheckpointError(
                "the routers have selection biases (model_cfg.moe.bias_update_rate), which neither Qwen3-MoE nor "
                "Mixtral can hold, so this run cannot be exported"
            )


def _outputs(cfg: MegatronPPModelConfig) -> Iterator[_Output]:
    for name, shape in parameter_shapes(cfg):
        yield from (_Output(part, name, shape) for part in huggingface_tensors(name, shape, cfg))
        if cfg.qk_norm and cfg.qkv_bias and name.endswith("attention.out.weight"):
            # Qwen3's attention_bias covers the output projection too.
            (bias,) = huggingface_tensors(name.replace(".weight", ".bias"), shape[:1], cfg)
            yield _Output(bias, None, ())


def _write_weights(checkpoint: Checkpoint, folder: Path, dtype: torch.dtype, shard_bytes: int) -> None:
    cfg, reader = checkpoint.manifest.saved_model_cfg(), CheckpointReader(checkpoint)
    _require_exportable(reader, cfg)
    adapter = under_their_names(_adapter_weights(reader, cfg), cfg) if cfg.lora else {}
    shards: list[list[_Output]] = [[]]
    filled = total = 0
    for output in _outputs(cfg):
        size = math.prod(output.tensor.shape) * dtype.itemsize
        if filled and filled + size > shard_bytes:
            shards.append([])
            filled = 0
        shards[-1].append(output)
        filled, total = filled + size, total + size

    weight_map: dict[str, str] = {}
    for number, shard in enumerate(shards, start=1):
        filename = SINGLE_FILE if len(shards) == 1 else f"model-{number:05d}-of-{len(shards):05d}.safetensors"
        logger.info("writing %s", filename)
        _write_shard(folder / filename, shard, reader, dtype, adapter, cfg.lora.scale if cfg.lora else 0)
        release_cached_memory(HOST)
        weight_map |= {output.tensor.name: filename for output in shard}
    if len(shards) > 1:
        write_json(folder / INDEX_FILE, {"metadata": {"total_size": total}, "weight_map": weight_map})


def _write_shard(
    path: Path,
    shard: list[_Output],
    reader: CheckpointReader,
    dtype: torch.dtype,
    adapter: dict[str, torch.Tensor],
    scale: float,
) -> None:
    tensors = {output.tensor.name: torch.zeros(output.tensor.shape, dtype=dtype) for output in shard}
    reader.read_into(
        Chunk(WEIGHTS, source, shape, tensor.offsets, tensors[tensor.name].view(tensor.box))
        for tensor, source, shape in shard
        if source is not None
    )
    for name, weight in tensors.items():
        a, b = (adapter.get(f"{name.removesuffix('.weight')}.lora_{side}.weight") for side in "AB")
        if a is not None and b is not None:
            weight.copy_(torch.addmm(weight.float(), b, a, alpha=scale))
    retried(lambda: save_tensors(path, tensors, {}))
