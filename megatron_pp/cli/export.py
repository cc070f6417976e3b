"""Runs `megatron-pp export`, which writes a checkpoint as a Hugging Face model or as a LoRA adapter."""

import argparse
import logging

from megatron_pp.checkpoint.huggingface.adapter_export import export_adapter
from megatron_pp.checkpoint.huggingface.export import ExportOptions, export
from megatron_pp.cli.run_arguments import flag_of, open_run
from megatron_pp.errors import ConfigError

logger = logging.getLogger(__name__)

_FULL_MODEL_OPTIONS = ("base", "allow_other_token_rules", "allow_wrong_serving")


def run(args: argparse.Namespace) -> None:
    checkpoint, tokenizer = open_run(args)
    cfg = checkpoint.manifest.saved_model_cfg()
    if args.merge and cfg.lora is None:
        raise ConfigError(
            f"{checkpoint.folder} was trained without LoRA, so there is nothing to merge", advice="drop --merge"
        )
    if args.adapter_format and not args.adapter_only:
        raise ConfigError("--adapter-format has no effect without --adapter-only", advice="add that, or drop it")
    if args.adapter_only:
        if unused := [name for name in _FULL_MODEL_OPTIONS if getattr(args, name)]:
            raise ConfigError(f"{flag_of(unused[0])} has no effect with --adapter-only", advice="drop one of the two")
        export_adapter(checkpoint, args.out_dir, tokenizer, args.dtype, args.adapter_format, args.text_only)
    else:
        full_model_options = {name: getattr(args, name) for name in _FULL_MODEL_OPTIONS}
        options = ExportOptions(args.dtype, args.max_shard_size, args.text_only, **full_model_options)
        export(checkpoint, args.out_dir, tokenizer, options)
        if tokenizer is None:
            logger.warning("the run names no tokenizer, so the export has none; pass --tokenizer to include one")
    logger.info("exported %s to %s", checkpoint.folder, args.out_dir)
