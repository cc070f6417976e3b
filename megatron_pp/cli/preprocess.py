"""Runs `megatron-pp preprocess`, which tokenizes files into a Megatron indexed dataset (.bin and .idx)."""

import argparse
import contextlib
import gc
import logging
import os
import re
import shlex
import signal
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from megatron_pp.config.data import Dropping, RecordKeys, template_day
from megatron_pp.config.schema.keys import Count, convert
from megatron_pp.data.formats.loss_mask import MASK_SUFFIX
from megatron_pp.data.tokenize.preprocess import preprocess
from megatron_pp.data.tokenize.tokenizer import load_tokenizer
from megatron_pp.errors import ConfigError

logger = logging.getLogger(__name__)


def run(args: argparse.Namespace) -> None:
    started = time.monotonic()
    prefix = _prefix(args.output)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    workers = convert(cores if args.workers is None else args.workers, Count, "--workers")
    text_key = None if args.text_key.lower() in ("none", "null") else args.text_key
    dropping = Dropping(tuple(re.findall(r"[^,\s\[\]]+", args.allow_dropping)), "--allow-dropping {}")
    keys = RecordKeys(text_key, args.prompt_key, args.response_key, "--{}-key", dropping)
    keys.validate()
    day = template_day(args.template_date, "--template-date")
    tokenizer = load_tokenizer(args.tokenizer, "--tokenizer", day.isoformat())
    gc.freeze()  # so that no garbage collection, in the workers or at exit, scans the imported modules
    with _unwinding_on_sigterm():
        written = preprocess(args.files, tokenizer, prefix, keys, workers, args.overwrite)
    logger.info(
        "wrote %s.bin%s and .idx in %.0f s: %s documents, %s tokens%s",
        prefix,
        f", {MASK_SUFFIX}" if written.has_mask else "",
        time.monotonic() - started,
        f"{written.documents:,}",
        f"{written.tokens:,}",
        f", of which {written.tokens - written.masked_out:,} are trained on" if written.has_mask else "",
    )
    logger.info("train with %s", shlex.join([f"data_cfg.paths={prefix}", f"data_cfg.tokenizer={args.tokenizer}"]))


def _prefix(output: str) -> Path:
    """Returns `--output` as a path without a .bin or .idx suffix. Raises ConfigError if it names a folder."""
    path = Path(os.path.expanduser(output))
    if output.endswith(os.sep) or path.name in ("", ".."):
        raise ConfigError(
            f"--output {output} is a folder", advice=f"add a name for the dataset, as in {path / 'corpus'}"
        )
    return path.with_suffix("") if path.suffix in (".bin", ".idx") else path


@contextlib.contextmanager
def _unwinding_on_sigterm() -> Iterator[None]:
    """Turns SIGTERM into SystemExit, so that a cancelled job removes its temporary files, which can be terabytes."""
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)
