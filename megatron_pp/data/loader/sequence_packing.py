"""Reads windows out of a stream, into micro-batches."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from megatron_pp.data.formats.token_stream import TokenStream
from megatron_pp.data.loader.windows import Span
from megatron_pp.kernels.loss.cross_entropy import NO_TARGET
from megatron_pp.model.modules.pack import PADDING
from megatron_pp.utils.background import concurrently, one_by_one

_FILLS = {"input_ids": 0, "targets": NO_TARGET, "document_ids": PADDING}


class Sample(NamedTuple):
    stream: TokenStream
    spans: list[Span]
    """A sample has several spans if its epoch began under another seq_len, or where long chats are left out."""


def micro_batches(samples: list[Sample], size: int, seq_len: int, vocab_size: int) -> list[dict[str, Tensor]]:
    # One column more, for the last token of a row's last span. It is an input only where the row has room for it.
    batches = [
        {name: np.full((len(samples[at : at + size]), seq_len + 1), fill) for name, fill in _FILLS.items()}
        for at in range(0, len(samples), size)
    ]

    def read(number: int) -> None:
        _read_row(samples[number], vocab_size, *(rows[number % size] for rows in batches[number // size].values()))

    each = concurrently if any(sample.stream.is_remote for sample in samples) else one_by_one
    each(read, range(len(samples)))
    return [{name: torch.from_numpy(rows[:, :-1]) for name, rows in batch.items()} for batch in batches]


def micro_batch(samples: list[Sample], seq_len: int, vocab_size: int) -> dict[str, Tensor]:
    return micro_batches(samples, len(samples), seq_len, vocab_size)[0]


def _read_row(sample: Sample, vocab_size: int, ids: np.ndarray, targets: np.ndarray, documents: np.ndarray) -> None:
    stream, at, first_document = sample.stream, 0, 0
    for start, stop in sample.spans:
        tokens, numbers = stream.read(start, stop + 1), stream.document_numbers(start, stop + 1)
        stream.require_within(vocab_size, stream.highest_of(tokens))
        is_target = numbers[1:] == numbers[:-1]
        if stream.read_mask:
            is_target &= stream.read_mask(start + 1, stop + 1)
        end = at + stop - start
        ids[at : end + 1], documents[at : end + 1] = tokens, first_document + numbers
        targets[at:end] = np.where(is_target, tokens[1:], NO_TARGET)
        at, first_document = end, first_document + numbers[-1] + 1
