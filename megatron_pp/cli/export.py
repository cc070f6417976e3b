"""Write a run's newest checkpoint as a folder that transformers and inference servers load."""

import argparse
import logging
import re
from pathlib import Path
from typing import get_args

from megatron_pp.checkpoint.adapter_export import export_adapter
from megatron_pp.checkpoint.huggingface_export import ExportOptions, export
from megatron_pp.cli.run_arguments import add_run_arguments, flag_of, open_run
from megatron_pp.config.dtypes import DTYPE_NAMES, dtype_name
from megatron_pp.config.lora import AdapterFormat
from megatron_pp.errors import ConfigError

logger = logging.getLogger(__name__)

_OF_A_WHOLE_MODEL = ("base", "allow_other_token_rules", "allow_wrong_serving")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run_arguments(parser)
    parser.add_argument("out_dir", metavar="OUT_DIR", type=Path, help="a new or empty folder")
    lora = parser.add_mutually_exclusive_group()
    lora.add_argument("--merge", action="store_true", help="of a LoRA run: add the adapter into the weights (default)")
    lora.add_argument("--adapter-only", action="store_true", help="of a LoRA run: write only the adapter")
    text = "with --adapter-only: the program to lay the adapter out for (default: lora.save_format)"
    parser.add_argument("--adapter-format", choices=get_args(AdapterFormat), help=text)
    parser.add_argument(
        "--dtype", type=dtype_name, choices=DTYPE_NAMES, help="default: params_dtype, or an adapter's save_dtype"
    )
    parser.add_argument("--max-shard-size", type=size, default="2GB", help="such as 500MB (default: 2GB)")
    text = "leave out what the run did not load of its base, such as a vision tower or prediction layers"
    parser.add_argument("--text-only", action="store_true", help=text)
    parser.add_argument("--base", help="the folder or hub name that has the run's pretrained model now")
    text = "export even if AutoTokenizer would split text otherwise than training did"
    parser.add_argument("--allow-other-token-rules", action="store_true", help=text)
    text = "export even if vLLM or SGLang would compute another model than the one that was trained"
    parser.add_argument("--allow-wrong-serving", action="store_true", help=text)


def size(text: str) -> int:
    match = re.fullmatch(r"(\d{1,18}(?:\.\d+)?) *([KMG]?)(I?)B?", text.upper())
    if not match or not float(match[1]):
        raise argparse.ArgumentTypeError(f"{text!r} is not a size; write it as 500MB or 2GB")
    return int(float(match[1]) * (1024 if match[3] else 1000) ** " KMG".index(match[2] or " "))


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
        if unused := [name for name in _OF_A_WHOLE_MODEL if getattr(args, name)]:
            raise ConfigError(f"{flag_of(unused[0])} has no effect with --adapter-only", advice="drop one of the two")
        export_adapter(checkpoint, args.out_dir, tokenizer, args.dtype, args.adapter_format, args.text_only)
    else:
        options = ExportOptions(
            args.dtype, args.max_shard_size, args.text_only, **{it: getattr(args, it) for it in _OF_A_WHOLE_MODEL}
        )
        export(checkpoint, args.out_dir, tokenizer, options)
        if tokenizer is None:
            logger.warning("the run names no tokenizer, so the export has none; pass --tokenizer to include one")
    logger.info("exported %s to %s", checkpoint.folder, args.out_dir)
