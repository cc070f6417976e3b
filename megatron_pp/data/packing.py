"""Reads windows out of a stream, into micro-batches."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from megatron_pp.data.token_stream import TokenStream
from megatron_pp.data.windows import Span
from megatron_pp.kernels.cross_entropy import NO_TARGET
from megatron_pp.model.pack import PADDING


class Sample(NamedTuple):
    stream: TokenStream
    spans: list[Span]
    """Several only in the rest of an epoch that began under another seq_len or val_fraction."""


def micro_batches(samples: list[Sample], size: int, seq_len: int, vocab_size: int) -> list[dict[str, Tensor]]:
    return [micro_batch(samples[at : at + size], seq_len, vocab_size) for at in range(0, len(samples), size)]


def micro_batch(samples: list[Sample], seq_len: int, vocab_size: int) -> dict[str, Tensor]:
    # One column more, for the last token of a row's last span. It is an input only where the row has room for it.
    ids, targets, documents = (np.full((len(samples), seq_len + 1), fill) for fill in (0, NO_TARGET, PADDING))
    for row, (stream, spans) in enumerate(samples):
        at = first_document = 0
        for start, stop in spans:
            tokens, numbers = stream.read(start, stop + 1), stream.document_numbers(start, stop + 1)
            stream.require_within(vocab_size, stream.highest_of(tokens))
            is_target = numbers[1:] == numbers[:-1]
            if stream.read_mask:
                is_target &= stream.read_mask(start + 1, stop + 1)
            end = at + stop - start
            ids[row, at : end + 1], documents[row, at : end + 1] = tokens, first_document + numbers
            targets[row, at:end] = np.where(is_target, tokens[1:], NO_TARGET)
            at, first_document = end, first_document + numbers[-1] + 1
    columns = {"input_ids": ids, "targets": targets, "document_ids": documents}
    return {name: torch.from_numpy(values[:, :-1]) for name, values in columns.items()}
