"""The gated delta rule in flash-linear-attention's Triton kernels, with the signatures of delta_chunks.py.

Its `chunk_gated_delta_rule` breaks a compiled graph, waits for the GPU, and keeps more than its inputs. So the steps
inside it are called directly. The calls were checked against the source of fla-core 0.6.2.

The library keeps a state for each chunk, and every document starts a chunk. So that thousands of short documents do not
take gigabytes, one call gets at most `MOST_DOCUMENTS` of them.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from megatron_pp.kernels.attention import Documents
from megatron_pp.kernels.attention_backend import Spans
from megatron_pp.kernels.attention_pieces import cut

MOST_DOCUMENTS = 128
_CHUNK = 64


def forward(inputs: Sequence[Tensor], documents: Documents) -> Tensor:
    return _in_pieces(_forward, inputs, documents)[0].view(inputs[2].shape)


def backward(grad: Tensor, inputs: Sequence[Tensor], documents: Documents) -> Sequence[Tensor]:
    found = _in_pieces(_backward, [grad, *inputs], documents)
    return [each.view(like.shape).to(like.dtype) for each, like in zip(found, inputs, strict=True)]


def _forward(tensors: Sequence[Tensor], chunks: dict[str, Any]) -> Sequence[Tensor]:
    from fla.ops.gated_delta_rule.chunk_fwd import chunk_gated_delta_rule_fwd

    return chunk_gated_delta_rule_fwd(*tensors, scale=1.0, initial_state=None, output_final_state=False, **chunks)[1:2]


def _backward(tensors: Sequence[Tensor], chunks: dict[str, Any]) -> Sequence[Tensor]:
    from fla.ops.common.chunk_delta_h import chunk_gated_delta_rule_fwd_h
    from fla.ops.gated_delta_rule.chunk_bwd import chunk_gated_delta_rule_bwd
    from fla.ops.gated_delta_rule.chunk_fwd_intra import chunk_gated_delta_rule_fwd_intra
    from fla.ops.utils import chunk_local_cumsum

    grad, q, k, v, log_decay, beta = tensors
    sums = chunk_local_cumsum(g=log_decay, scale=1 / math.log(2), **chunks)  # its kernels take powers of two
    w, u, inverses = chunk_gated_delta_rule_fwd_intra(k=k, v=v, g=sums, beta=beta, **chunks)
    states, corrections, _ = chunk_gated_delta_rule_fwd_h(k=k, w=w, u=u, g=sums, **chunks)
    recomputed = {"g": sums, "A": inverses, "w": w, "v_new": corrections, "h": states}
    of_q, of_k, of_v, of_beta, of_log_decay, *_ = chunk_gated_delta_rule_bwd(
        q=q, k=k, v=v, beta=beta, scale=1.0, initial_state=None, do=grad, dht=None, **recomputed, **chunks
    )
    return of_q, of_k, of_v, of_log_decay, of_beta


def _in_pieces(
    call: Callable[..., Sequence[Tensor]], tensors: Sequence[Tensor], documents: Documents
) -> Sequence[Tensor]:
    """Calls the library with the tensors as one row, which an ordinary pack's documents share."""
    spans, in_one_row = documents.spans(window=0), [each.contiguous().flatten(0, 1)[None] for each in tensors]
    if spans.documents <= MOST_DOCUMENTS:
        return call(in_one_row, chunking(spans))
    pieces = (cut(spans, first, first + MOST_DOCUMENTS) for first in range(0, spans.documents, MOST_DOCUMENTS))
    # Copies are aligned as whole tensors are, so Triton compiles no other kernel for them.
    results = [call([each[:, rows].clone() for each in in_one_row], chunking(own)) for rows, own in pieces]
    return [torch.cat(parts, dim=1) for parts in zip(*results, strict=True)]


def chunking(spans: Spans) -> dict[str, Any]:
    """Lists each chunk as its document and its number in that. The host counts them, so it need not wait for a GPU."""
    total = sum(-(-(end - start) // _CHUNK) for start, end in itertools.pairwise(spans.bounds))
    starts = spans.starts.long()
    counts = (starts.diff() + _CHUNK - 1) // _CHUNK
    firsts = counts.cumsum(0) - counts
    chunks = torch.arange(total, device=starts.device)
    owners = torch.searchsorted(firsts, chunks, right=True) - 1
    indices = torch.stack([owners, chunks - firsts[owners]], dim=1)
    return {"cu_seqlens": starts, "chunk_indices": indices, "chunk_size": _CHUNK}
