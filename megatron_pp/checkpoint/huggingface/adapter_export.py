"""Exports the LoRA adapter of a checkpoint without its base, and with the tokenizer that it was trained with."""

import functools
from pathlib import Path

from megatron_pp.checkpoint.assets import base_file
from megatron_pp.checkpoint.huggingface.adapter_files import has_multimodal_base, write_adapter
from megatron_pp.checkpoint.huggingface.exported_configs import write_files_beside_adapter
from megatron_pp.checkpoint.huggingface.tower_adapter import TowerAdapter
from megatron_pp.checkpoint.reader import CheckpointReader
from megatron_pp.checkpoint.step_folders import Checkpoint
from megatron_pp.config.lora import AdapterFormat
from megatron_pp.data.tokenize.tokenizer import Tokenizer
from megatron_pp.errors import CheckpointError
from megatron_pp.lora.saved_layout import SavedLayout


def export_adapter(
    checkpoint: Checkpoint,
    folder: Path,
    tokenizer: Tokenizer | None,
    dtype: str | None,
    save_format: AdapterFormat | None = None,
    text_only: bool = False,
) -> None:
    """Writes a checkpoint's adapter to `folder`. The dtype and the format are the run's, unless they are given.

    With `text_only`, the tensors are named for the text-only class of a multimodal base.
    """
    cfg, base = checkpoint.manifest.saved_model_cfg(), checkpoint.manifest.base
    if cfg.lora is None or base is None:
        raise CheckpointError(
            f"{checkpoint.folder} was trained without LoRA, so it has no adapter", advice="export the full model"
        )
    reader = CheckpointReader(checkpoint)
    outline = reader.outline
    assert outline.targets is not None
    is_multimodal = not text_only and has_multimodal_base(outline, base_file(checkpoint, "config.json"))
    write_adapter(
        folder.expanduser().resolve(),
        reader.read_full(outline.adapter_shapes),
        outline,
        SavedLayout(outline.targets, save_format or cfg.lora.save_format, is_multimodal),
        TowerAdapter.of_checkpoint(checkpoint),
        base["fingerprint"],
        dtype or cfg.lora.save_dtype or cfg.params_dtype,
        functools.partial(write_files_beside_adapter, checkpoint, tokenizer) if tokenizer else None,
    )
