"""Runs `megatron-pp data`: prints the batch of one step, as text or as JSON."""

import argparse
import itertools
import json
import logging
import sys
from collections import Counter
from collections.abc import Iterator

from megatron_pp.config.schema.keys import Count, convert
from megatron_pp.data.loader.datasets import find_path
from megatron_pp.data.tokenize.tokenizer import Tokenizer
from megatron_pp.kernels.loss.cross_entropy import NO_TARGET
from megatron_pp.launch.recipes import load_plug_ins
from megatron_pp.train.startup.step_data import Piece, Row, StepData, data_of_step
from megatron_pp.utils.terminal import print_verbatim
from megatron_pp.utils.urls import checked_url

_JSON_FORMAT_VERSION = 1
_SOURCES_SHOWN = 20
_TRAINED = "\u27e6{}\u27e7"


def run(args: argparse.Namespace) -> None:
    convert(args.step, Count, "--step")
    paths = [checked_url(path, "--data") for path in args.data]
    for path in paths:
        find_path(path, "--data")
    load_plug_ins(args.plugins)
    if args.json:  # so that standard output holds nothing else
        logging.getLogger("megatron_pp").setLevel(logging.WARNING)
    data = data_of_step(args.run_dir, args.step, paths)
    for line in (_as_json if args.json else _as_text)(data, args.step):
        print_verbatim(line, sys.stdout)  # a URL in a document is part of what was trained on


def _as_json(data: StepData, step: int) -> Iterator[str]:
    for row in data.rows:
        documents = [
            {"document": it.document, "first_token": it.first_token, "tokens": len(it.ids)}
            | ({"text": _text(it.ids, data.tokenizer)} if data.tokenizer else {})
            for it in row.pieces
        ]
        about = {
            "step": step,
            "skipped": data.is_skipped,
            "sample": row.sample,
            "source": row.source,
            "epoch": row.epoch,
        }
        tensors = {key: values.tolist() for key, values in row.tensors.items()}
        yield json.dumps({"format_version": _JSON_FORMAT_VERSION, **about, "documents": documents, "batch": tensors})


def _as_text(data: StepData, step: int) -> Iterator[str]:
    length, skipped = len(data.rows[0].tensors["input_ids"]), ", skipped (skip_steps or a rollback)" * data.is_skipped
    yield f"step {step}: {len(data.rows):,} sequences of {length:,} tokens{skipped}"
    for source, count in Counter(row.source for row in data.rows).most_common(_SOURCES_SHOWN):
        yield f"  {count:,} from {source}"
    for row in data.rows:
        yield f"\n=== {_heading(row)}"
        for piece in row.pieces:
            number = "" if piece.document is None else f" {piece.document}"
            place = "" if piece.first_token is None else f", from token {piece.first_token} of the source"
            is_masked = NO_TARGET in piece.targets[:-1]
            legend = f"; those in {_TRAINED.format('')} are trained on" if is_masked else ""
            yield _printable(f"--- document{number}: {len(piece.ids):,} tokens{place}{legend}")
            yield _printable(_marked(piece, data.tokenizer) if is_masked else _text(piece.ids, data.tokenizer))


def _heading(row: Row) -> str:
    epoch = f", epoch {row.epoch}" if row.epoch else ""
    return f"sample {row.sample}: {row.source}{epoch}, {int((row.tensors['targets'] != NO_TARGET).sum()):,} targets"


def _text(ids: list[int], tokenizer: Tokenizer | None) -> str:
    return tokenizer.decode(ids, keep_special=True) if tokenizer else " ".join(map(str, ids))


def _marked(piece: Piece, tokenizer: Tokenizer | None) -> str:
    """A token is trained on if it is the target of the one before. The last target may be no input, and is added."""
    ids = piece.ids if piece.targets[-1] == NO_TARGET else [*piece.ids, piece.targets[-1]]
    is_trained = [False, *(target != NO_TARGET for target in piece.targets)][: len(ids)]
    whole, parts, count, start = _text(ids, tokenizer), [], 0, 0
    for trained, run in itertools.groupby(is_trained):
        count += len(list(run))
        stop = len(_text(ids[:count], tokenizer))  # a run that is decoded alone may lose its first space
        parts.append(_TRAINED.format(whole[start:stop]) if trained else whole[start:stop])
        start = stop
    return "".join(parts)


def _printable(text: str) -> str:
    """A spike's text is often binary junk, whose control characters would garble a terminal."""
    text = "".join(char if char.isprintable() or char in "\n\t" else ascii(char)[1:-1] for char in text)
    encoding = sys.stdout.encoding or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)
