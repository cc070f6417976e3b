"""Implements the chunked gated delta rule in PyTorch. It runs on any device, and never makes the host wait.

For each token, a head's [key_dim, value_dim] state S decays, is corrected towards the value, and is then read:

    S = exp(g) S;    u = beta (v - k S);    S = S + outer(k, u);    output = q S

A chunk's corrections u depend on each other through a triangular system. With that solved, the state after a chunk is
linear in the state before it. So all chunks are computed at once, except for one matmul each that carries the state.
A document starts with a decay of zero, wherever in a chunk that falls.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional

from megatron_pp.kernels.attention.packed_attention import Documents

UNIT_LENGTH_EPS = 1e-6
"""The epsilon of the L2 normalisation of queries and keys, which is added to their squared length."""

_CHUNK = 64
_LEAST_LOG_DECAY = -30  # smaller decays count as zero, as their products would be denormal, which is slow on a CPU


def document_start_flags(starts: Tensor, batch: int, seq_len: int) -> Tensor:
    """Turns `Documents.starts` into a [batch, seq] mask that is true at each document's first token."""
    flags = torch.zeros_like(starts, dtype=torch.bool).index_fill(0, starts.long(), True)
    return flags[:-1].view(batch, seq_len)


def forward(inputs: Sequence[Tensor], documents: Documents) -> Tensor:
    """Returns the rule's output for the `inputs` q, k, v, g and beta.

    The first three are [batch, seq, heads, width], and the last two are fp32 [batch, seq, value heads].
    """
    return _Chunks(*_reset_at_documents(inputs, documents)).output()


def backward(grad: Tensor, inputs: Sequence[Tensor], documents: Documents) -> Sequence[Tensor]:
    """Returns the gradient of each of the `inputs`. It computes the states again."""
    return _Chunks(*_reset_at_documents(inputs, documents)).gradients(grad)


def continue_from(state: Tensor | None, inputs: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Continues the rule from a state, for decoding, and returns the output and the next state.

    A state is fp32 [batch, value heads, key_dim, value_dim].
    """
    q, k, v, log_decay, beta = inputs
    if state is None or v.shape[1] > 1:
        chunks = _Chunks(q, k, v, log_decay, beta, state)
        return chunks.output(), chunks.last_state
    q, k = (each.float().repeat_interleave(v.shape[2] // k.shape[2], 2).transpose(1, 2) for each in (q, k))
    state = state * log_decay.exp().mT[..., None]
    state = state + k.mT * (beta.mT[..., None] * (v.transpose(1, 2) - k @ state))
    return (q @ state).transpose(1, 2).to(v.dtype), state


def _reset_at_documents(
    inputs: Sequence[Tensor], documents: Documents
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Returns the inputs with a decay of zero at each document's first token, which resets the state."""
    q, k, v, log_decay, beta = inputs
    is_start = document_start_flags(documents.starts, *v.shape[:2])
    return q, k, v, log_decay.masked_fill(is_start[..., None], -torch.inf), beta


def _decay_of(log_decay: Tensor) -> Tensor:
    return torch.threshold_(log_decay.clamp(min=_LEAST_LOG_DECAY - 1).exp_(), math.exp(_LEAST_LOG_DECAY), 0)


def _row_dots(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum(-1, keepdim=True, dtype=torch.float32)


def _carry(transitions: Tensor, additions: Tensor, order: range) -> None:
    """Turns `additions` into states in place, by the recurrence state = transition @ previous state + addition."""
    matrices, states = transitions.unbind(), additions.unbind()
    for chunk in order:
        states[chunk].baddbmm_(matrices[chunk], states[chunk - order.step])


class _Chunks:
    """The intermediate results that the forward and the backward share.

    Their tensors are [chunk, batch * value heads, token, ...].
    """

    def __init__(
        self, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor, state: Tensor | None = None
    ) -> None:
        self.batch, self.seq_len, self.heads, _ = v.shape
        self.key_heads = k.shape[2]
        self.size = min(_CHUNK, self.seq_len)
        self.result_dtype = v.dtype
        # Matmuls take this dtype. Decays, the triangular system and the carried state are always fp32.
        self.dtype = dtype = torch.float32 if v.is_cpu else v.dtype
        self.q, self.k, self.v = q, k, v = [self._in_chunks(each, dtype) for each in (q, k, v)]
        log_decay, self.beta = (self._in_chunks(each[..., None], torch.float32) for each in (log_decay, beta))

        # Each span is summed by itself. A difference of running sums would lose a weak decay behind a strong one.
        spans = log_decay.expand(-1, -1, -1, self.size).tril(-1).cumsum_(-2)
        self.decays = _decay_of(spans).tril_()  # [to token, from token]
        self.from_start = _decay_of(log_decay.cumsum(-2))
        self.to_end = self.decays[..., -1, :, None]
        self.overlaps = k @ k.mT
        identity = torch.eye(self.size, device=v.device)
        # The system's inverse has the same decays as the system, so it is solved without them.
        inverse = torch.linalg.solve_triangular(self.beta * self.overlaps, identity, upper=False, unitriangular=True)
        self.inverse = (self.decays * inverse).to(dtype)
        self.scores = (q @ k.mT).mul_(self.decays)

        # corrections = value_terms - readers @ (the state at the chunk's start)
        weights = self.inverse * self.beta.mT.to(dtype)
        value_terms = weights @ v
        self.readers = (weights * self.from_start.mT.to(dtype)) @ k
        self.writers = k * self.to_end.to(dtype)
        self.transitions = (self.writers.mT @ self.readers).float().neg_()
        self.transitions.diagonal(dim1=-2, dim2=-1).add_(self.from_start[..., -1, :])
        states = self._allocate_states()
        states[1:] = self.writers.mT @ value_terms
        states[0] = 0 if state is None else state.flatten(0, 1)
        states[1].baddbmm_(self.transitions[0], states[0])
        _carry(self.transitions, states[1:], range(1, len(v)))
        self.states = states[:-1].to(dtype)
        self.last_state = states[-1].unflatten(0, (self.batch, -1)).clone()
        self.corrections = value_terms.sub_(self.readers @ self.states)

    def output(self) -> Tensor:
        output = (self.scores @ self.corrections).addcmul_(self.q @ self.states, self.from_start.to(self.dtype))
        return self._in_tokens(output).to(self.result_dtype)

    def gradients(self, grad: Tensor) -> list[Tensor]:
        """Returns the gradients of q, k, v, g and beta. `d_x` names the gradient of `x`."""
        q, k, beta = self.q, self.k, self.beta
        states, corrections = self.states, self.corrections
        dtype = self.dtype
        grad = self._in_chunks(grad, dtype)
        decayed_grad = grad * self.from_start.to(dtype)
        d_corrections = self.scores.mT @ grad
        d_states = self._allocate_states()
        d_states[:-1] = (q.mT @ decayed_grad).sub_(self.readers.mT @ d_corrections)
        d_states[-1] = 0
        _carry(self.transitions.mT, d_states[:-1], range(len(q) - 2, -1, -1))
        d_ends = d_states[1:].to(dtype)  # the states after each chunk
        del d_states, self.transitions

        # The system is (I + beta * overlaps * decays) @ corrections = targets = beta * (v - from_start * k @ state).
        d_targets = self.inverse.mT @ d_corrections.add_(self.writers @ d_ends)
        d_q = decayed_grad @ states.mT
        d_writers = corrections @ d_ends.mT
        d_reads = d_targets @ states.mT
        d_scores = grad @ corrections.mT
        d_system = (d_targets @ corrections.mT).mul_(self.decays).tril_(-1).neg_()
        through_reads = -self.from_start * _row_dots(d_reads, k)
        through_system = d_system * self.overlaps
        d_beta = _row_dots(d_targets, self.v) + through_reads + through_system.sum(-1, True, dtype=torch.float32)

        # A token's g is in every span that covers it. Column 0 is for the spans from the chunk's start.
        from_start = _row_dots(d_q, q) + beta * through_reads
        d_spans = torch.cat([from_start, torch.addcmul(d_scores * self.scores, beta, through_system)], -1)
        d_spans[..., -1, 1:] += _row_dots(d_writers, self.writers)[..., 0]
        d_spans[..., -1, :1] += self.from_start[..., -1, :] * _row_dots(states.flatten(-2), d_ends.flatten(-2))
        d_log_decay = d_spans.flip(-2).cumsum_(-2).flip(-2).tril_().sum(-1, keepdim=True)

        d_scores.mul_(self.decays)
        d_overlaps = d_system.mul_(beta)
        d_q += d_scores @ k
        d_k = (d_scores.mT @ q).add_((d_overlaps + d_overlaps.mT) @ k).addcmul_(d_writers, self.to_end.to(dtype))
        d_k.addcmul_(d_reads, (beta * self.from_start).to(dtype), value=-1)
        d_q, d_k = (self._in_tokens(each).unflatten(2, (self.key_heads, -1)).sum(3) for each in (d_q, d_k))
        wide = [each.to(self.result_dtype) for each in (d_q, d_k, self._in_tokens(d_targets.mul_(beta)))]
        return [*wide, *(self._in_tokens(each)[..., 0] for each in (d_log_decay, d_beta))]

    def _allocate_states(self) -> Tensor:
        """Allocates a state for the start of the first chunk, and one for the end of each chunk."""
        chunks, heads, _, value_dim = self.v.shape
        return self.v.new_empty(chunks + 1, heads, self.k.shape[-1], value_dim, dtype=torch.float32)

    def _in_chunks(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        """Splits [batch, seq, heads, width] into chunks. Key heads are repeated, and padding tokens have no effect."""
        if spare := -self.seq_len % self.size:
            x = functional.pad(x, (0, 0, 0, 0, 0, spare))
        x = x.unflatten(1, (-1, self.size)).permute(1, 0, 3, 2, 4)[:, :, :, None]
        x = x.expand(-1, -1, -1, self.heads // x.shape[2], -1, -1)
        return x.new_empty(x.shape, dtype=dtype).copy_(x).flatten(1, 3)

    def _in_tokens(self, x: Tensor) -> Tensor:
        return x.unflatten(1, (self.batch, -1)).permute(1, 0, 3, 2, 4).flatten(1, 2)[:, : self.seq_len]
