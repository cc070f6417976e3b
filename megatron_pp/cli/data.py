"""Runs `megatron-pp data`, which prints the global batch of one step, as text or as JSON."""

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
from megatron_pp.utils.text import counted
from megatron_pp.utils.urls import checked_url

_JSON_FORMAT_VERSION = 1
_SOURCES_SHOWN = 20
_TRAINED_MARKS = "\u27e6{}\u27e7"


def run(args: argparse.Namespace) -> None:
    convert(args.step, Count, "--step")
    paths = [checked_url(path, "--data") for path in args.data]
    for path in paths:
        find_path(path, "--data")
    load_plug_ins(args.plugins)
    if args.json:  # so that standard output holds nothing else
        logging.getLogger("megatron_pp").setLevel(logging.WARNING)
    data = data_of_step(args.run_dir, args.step, paths)
    lines = _as_json(data, args.step) if args.json else _as_text(data, args.step)
    for line in lines:
        print_verbatim(line, sys.stdout)  # a URL in a document is part of what was trained on


def _as_json(data: StepData, step: int) -> Iterator[str]:
    """Yields one line of JSON for each sequence of the batch."""
    for row in data.rows:
        documents = [_document_fields(piece, data.tokenizer) for piece in row.pieces]
        about = {
            "step": step,
            "skipped": data.is_skipped,
            "sample": row.sample,
            "source": row.source,
            "epoch": row.epoch,
        }
        tensors = {key: values.tolist() for key, values in row.tensors.items()}
        yield json.dumps({"format_version": _JSON_FORMAT_VERSION, **about, "documents": documents, "batch": tensors})


def _document_fields(piece: Piece, tokenizer: Tokenizer | None) -> dict[str, object]:
    fields: dict[str, object] = {"document": piece.document, "first_token": piece.first_token, "tokens": len(piece.ids)}
    if tokenizer:
        fields["text"] = _decode(piece.ids, tokenizer)
    return fields


def _as_text(data: StepData, step: int) -> Iterator[str]:
    """Yields a summary of the batch's sources, and then the text of each document in each sequence."""
    length = len(data.rows[0].tensors["input_ids"])
    skipped = ", skipped (skip_steps or a rollback)" if data.is_skipped else ""
    yield f"step {step}: {counted(len(data.rows), 'sequence')} of {length:,} tokens{skipped}"
    for source, count in Counter(row.source for row in data.rows).most_common(_SOURCES_SHOWN):
        yield f"  {count:,} from {source}"
    for row in data.rows:
        yield f"\n=== {_heading(row)}"
        for piece in row.pieces:
            number = "" if piece.document is None else f" {piece.document}"
            place = "" if piece.first_token is None else f", from token {piece.first_token} of the source"
            is_masked = NO_TARGET in piece.targets[:-1]
            legend = f"; those in {_TRAINED_MARKS.format('')} are trained on" if is_masked else ""
            yield _printable(f"--- document{number}: {len(piece.ids):,} tokens{place}{legend}")
            yield _printable(
                _with_trained_marked(piece, data.tokenizer) if is_masked else _decode(piece.ids, data.tokenizer)
            )


def _heading(row: Row) -> str:
    epoch = f", epoch {row.epoch}" if row.epoch else ""
    return f"sample {row.sample}: {row.source}{epoch}, {int((row.tensors['targets'] != NO_TARGET).sum()):,} targets"


def _decode(ids: list[int], tokenizer: Tokenizer | None) -> str:
    return tokenizer.decode(ids, keep_special=True) if tokenizer else " ".join(map(str, ids))


def _with_trained_marked(piece: Piece, tokenizer: Tokenizer | None) -> str:
    """Returns the text of `piece`, with brackets around the tokens that count towards the loss.

    A token counts if it is the target of the one before it. The last target is not among the inputs, so it is appended.
    """
    ids = piece.ids if piece.targets[-1] == NO_TARGET else [*piece.ids, piece.targets[-1]]
    is_trained = [False, *(target != NO_TARGET for target in piece.targets)][: len(ids)]
    text = _decode(ids, tokenizer)
    parts = []
    count = start = 0
    for trained, span in itertools.groupby(is_trained):
        count += len(list(span))
        stop = len(_decode(ids[:count], tokenizer))  # a span that is decoded alone may lose its first space
        parts.append(_TRAINED_MARKS.format(text[start:stop]) if trained else text[start:stop])
        start = stop
    return "".join(parts)


def _printable(text: str) -> str:
    """Escapes what a terminal cannot show. The text behind a loss spike is often binary junk that would garble it."""
    text = "".join(char if char.isprintable() or char in "\n\t" else ascii(char)[1:-1] for char in text)
    encoding = sys.stdout.encoding or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)
