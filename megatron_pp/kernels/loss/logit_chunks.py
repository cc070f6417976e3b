"""Computes the head's logits a chunk of tokens at a time, into one buffer, and only for the tokens that need them."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from megatron_pp.kernels.linear.matmul import Matmuls
from megatron_pp.kernels.loss.softmax import Softmax


class LogitChunk(NamedTuple):
    """A chunk of tokens and their logits, which the next chunk overwrites."""

    tokens: slice | Tensor
    """The indices of the chunk's tokens among all tokens."""
    hidden: Tensor
    """Their hidden states, as [chunk, hidden]."""
    logits: Tensor
    """Their logits, as [chunk, vocab + spare]. The spare columns are zeros, and stay so as gradients."""
    softmax_input: Tensor
    """A view of the logits without the spare columns. For a compiled softmax, rows of zeros pad it to one shape."""
    is_compiled: bool

    def take(self, per_token: Tensor) -> Tensor:
        """Returns this chunk's part of a vector over all tokens, with an element for each row of `softmax_input`."""
        own = per_token[self.tokens]
        missing = len(self.softmax_input) - len(self.logits)
        # Even padding of 0 makes a copy. Given a view, a compiled graph would specialise on the shape of its base.
        return torch.nn.functional.pad(own, (0, missing)) if self.is_compiled else own

    def put(self, per_token: Tensor, values: Tensor) -> None:
        """Writes this chunk's rows of a tensor that has a row for each of all tokens."""
        if isinstance(self.tokens, slice):
            per_token[self.tokens] = values[: len(self.logits)]
        else:
            per_token.index_copy_(0, self.tokens, values[: len(self.logits)].to(per_token.dtype))


def logit_chunks(
    hidden: Tensor, rows: Tensor | None, head: Tensor, vocab: int, buffer: Tensor, matmuls: Matmuls, softmax: Softmax
) -> Iterator[LogitChunk]:
    """Yields the chunks of `hidden[rows] @ head.T`, or of all tokens without `rows`. `head` has its spare rows."""
    count = len(hidden if rows is None else rows)
    size = len(buffer)
    if not count and softmax.is_compiled:
        rows, count = None, 1  # a token without a target, so that the softmax compiles now and not in a later step
    for start in range(0, count, size):
        span = slice(start, min(start + size, count))
        tokens = span if rows is None else rows[span]
        x = hidden[tokens] if isinstance(tokens, slice) else hidden.index_select(0, tokens)
        logits = matmuls.project(x, head, out=buffer[: len(x)])
        if softmax.is_compiled:
            buffer[len(x) :].zero_()
        yield LogitChunk(tokens, x, logits, (buffer if softmax.is_compiled else logits)[:, :vocab], softmax.is_compiled)
