"""Sequence packing: reads windows of tokens into micro-batches, with targets and with ids that separate documents."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from megatron_pp.data.formats.token_stream import TokenStream
from megatron_pp.data.loader.windows import Span
from megatron_pp.kernels.loss.cross_entropy import NO_TARGET
from megatron_pp.model.modules.pack import PADDING
from megatron_pp.utils.background import concurrently, one_by_one

_PADDED_WITH = {"input_ids": 0, "targets": NO_TARGET, "document_ids": PADDING}


class Sample(NamedTuple):
    """One row of a batch, as spans of a token stream."""

    stream: TokenStream
    spans: list[Span]
    """A sample has several spans if its epoch began under another seq_len, or where long chats are left out."""


def micro_batches(samples: list[Sample], size: int, seq_len: int, vocab_size: int) -> list[dict[str, Tensor]]:
    """Reads the samples into micro-batches of `size` rows, each padded to `seq_len`."""
    # The extra column holds the last token of a row's last span, which is an input only if the row has room for it.
    batches = [
        {name: np.full((len(samples[at : at + size]), seq_len + 1), fill) for name, fill in _PADDED_WITH.items()}
        for at in range(0, len(samples), size)
    ]

    def read(number: int) -> None:
        batch, row = batches[number // size], number % size
        _read_row(
            samples[number], vocab_size, batch["input_ids"][row], batch["targets"][row], batch["document_ids"][row]
        )

    map_over = concurrently if any(sample.stream.is_remote for sample in samples) else one_by_one
    map_over(read, range(len(samples)))
    return [{name: torch.from_numpy(rows[:, :-1]) for name, rows in batch.items()} for batch in batches]


def micro_batch(samples: list[Sample], seq_len: int, vocab_size: int) -> dict[str, Tensor]:
    return micro_batches(samples, len(samples), seq_len, vocab_size)[0]


def _read_row(sample: Sample, vocab_size: int, ids: np.ndarray, targets: np.ndarray, documents: np.ndarray) -> None:
    """Fills one row. A token's successor is its target only within a document, and where the loss mask allows it."""
    stream = sample.stream
    at = 0
    first_document = 0
    for start, stop in sample.spans:
        tokens = stream.read(start, stop + 1)
        numbers = stream.document_numbers(start, stop + 1)
        stream.require_within(vocab_size, stream.highest_of(tokens))
        is_target = numbers[1:] == numbers[:-1]
        if stream.read_mask:
            is_target &= stream.read_mask(start + 1, stop + 1)
        end = at + stop - start
        ids[at : end + 1] = tokens
        documents[at : end + 1] = first_document + numbers
        targets[at:end] = np.where(is_target, tokens[1:], NO_TARGET)
        at = end
        first_document += numbers[-1] + 1
