"""Runs the gated delta rule and its convolution through flash-linear-attention's Triton kernels.

Its `chunk_gated_delta_rule` breaks a compiled graph, waits for the GPU, and keeps more than its inputs. So the steps
inside it are called directly. The calls were checked against the source of fla-core 0.6.2.

The inputs are q, k, v, the log decays and the write strengths. If the filters follow them, the library also does the
convolution. Otherwise q, k and v have been through `gated_delta_rule.convolve`.

The library keeps a state for each chunk, and every document starts a chunk. So that thousands of short documents do not
take gigabytes, one call gets at most `MOST_DOCUMENTS` of them.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from megatron_pp.kernels.attention.backend import Spans
from megatron_pp.kernels.attention.bounded_workspace import cut
from megatron_pp.kernels.attention.packed_attention import Documents
from megatron_pp.kernels.delta_rule.chunked import UNIT_LENGTH_EPS

MOST_DOCUMENTS = 128
_CHUNK = 64

Chunks = dict[str, Any]
"""The arguments that tell the library where documents and their chunks start."""


def forward(inputs: Sequence[Tensor], documents: Documents) -> Tensor:
    outputs = []
    for (q, k, v, log_decay, beta), chunks in _pieces(inputs[:5], documents):
        scale = 1.0
        if len(inputs) > 5:
            (q, k, v), scale = _Convolution((q, k, v), inputs[5], chunks).outputs, k.shape[-1] ** -0.5
        outputs.append(_rule_forward((q, k, v, log_decay, beta), scale, chunks))
    return _joined(outputs, like=inputs[2])


def backward(grad: Tensor, inputs: Sequence[Tensor], documents: Documents) -> Sequence[Tensor]:
    by_token, filter_grads = [], []
    for (own_grad, *qkv, log_decay, beta), chunks in _pieces([grad, *inputs[:5]], documents):
        if len(inputs) > 5:
            convolution, scale = _Convolution(qkv, inputs[5], chunks), qkv[1].shape[-1] ** -0.5
            grads = _rule_backward(own_grad, (*convolution.outputs, log_decay, beta), scale, chunks)
            *d_qkv, d_filters = convolution.backward(grads[:3])
            by_token.append([*d_qkv, *grads[3:]])
            filter_grads.append(d_filters)
        else:
            by_token.append(list(_rule_backward(own_grad, (*qkv, log_decay, beta), 1.0, chunks)))
    joined = [_joined(parts, like) for parts, like in zip(zip(*by_token, strict=True), inputs[:5], strict=True)]
    return [*joined, sum(filter_grads[1:], filter_grads[0]).to(inputs[5].dtype)] if filter_grads else joined


class _Convolution:
    """The causal convolution of q, k and v, read in place from their projection, with SiLU and q's and k's L2 norm."""

    def __init__(self, qkv: Sequence[Tensor], filters: Tensor, chunks: Chunks) -> None:
        from fla.modules.causal_conv1d import causal_conv1d_fwd
        from fla.modules.norm.l2norm import l2norm_fwd

        by_feature = [each.flatten(2) for each in qkv]
        filters_by_input = filters.float().contiguous().split([each.shape[2] for each in by_feature])
        self._calls = [
            {"x": x, "weight": weight, "bias": None, "residual": None, "activation": "silu", **chunks}
            for x, weight in zip(by_feature, filters_by_input, strict=True)
        ]
        q, k, v = (causal_conv1d_fwd(**call)[0].view(x.shape) for call, x in zip(self._calls, qkv, strict=True))
        self._normed = [l2norm_fwd(each, UNIT_LENGTH_EPS) for each in (q, k)]  # each with its inverse lengths
        self.outputs = self._normed[0][0], self._normed[1][0], v

    def backward(self, grads: Sequence[Tensor]) -> Sequence[Tensor]:
        """Returns the gradients of q, k and v, and that of the filters in fp32."""
        from fla.modules.causal_conv1d import causal_conv1d_bwd
        from fla.modules.norm.l2norm import l2norm_bwd

        d_q, d_k = (l2norm_bwd(*normed, grad) for normed, grad in zip(self._normed, grads[:2], strict=True))
        calls = zip(self._calls, (d_q, d_k, grads[2]), strict=True)
        found = [causal_conv1d_bwd(dy=grad.flatten(2), dht=None, **call) for call, grad in calls]
        return *(each[0] for each in found), torch.cat([each[1] for each in found])


def _rule_forward(tensors: Sequence[Tensor], scale: float, chunks: Chunks) -> Tensor:
    from fla.ops.gated_delta_rule.chunk_fwd import chunk_gated_delta_rule_fwd

    dense = (each.contiguous() for each in tensors)
    return chunk_gated_delta_rule_fwd(*dense, scale=scale, initial_state=None, output_final_state=False, **chunks)[1]


def _rule_backward(grad: Tensor, tensors: Sequence[Tensor], scale: float, chunks: Chunks) -> Sequence[Tensor]:
    from fla.ops.common.chunk_delta_h import chunk_gated_delta_rule_fwd_h
    from fla.ops.gated_delta_rule.chunk_bwd import chunk_gated_delta_rule_bwd
    from fla.ops.gated_delta_rule.chunk_fwd_intra import chunk_gated_delta_rule_fwd_intra
    from fla.ops.utils import chunk_local_cumsum

    grad, q, k, v, log_decay, beta = (each.contiguous() for each in (grad, *tensors))
    sums = chunk_local_cumsum(g=log_decay, scale=1 / math.log(2), **chunks)  # its kernels take powers of two
    w, u, inverses = chunk_gated_delta_rule_fwd_intra(k=k, v=v, g=sums, beta=beta, **chunks)
    states, corrections, _ = chunk_gated_delta_rule_fwd_h(k=k, w=w, u=u, g=sums, **chunks)
    recomputed = {"g": sums, "A": inverses, "w": w, "v_new": corrections, "h": states}
    d_q, d_k, d_v, d_beta, d_log_decay, *_ = chunk_gated_delta_rule_bwd(
        q=q, k=k, v=v, beta=beta, scale=scale, initial_state=None, do=grad, dht=None, **recomputed, **chunks
    )
    return d_q, d_k, d_v, d_log_decay, d_beta


def _pieces(tensors: Sequence[Tensor], documents: Documents) -> Iterator[tuple[list[Tensor], Chunks]]:
    """Yields the tensors of each call as one row. An ordinary pack is one call."""
    spans, in_one_row = documents.spans(window=0), [each.flatten(0, 1)[None] for each in tensors]
    if spans.documents <= MOST_DOCUMENTS:
        yield in_one_row, chunking(spans)
        return
    for first in range(0, spans.documents, MOST_DOCUMENTS):
        rows, own = cut(spans, first, first + MOST_DOCUMENTS)
        # Copies are aligned as whole tensors are, so Triton compiles no other kernel for them.
        yield [each[:, rows].clone() for each in in_one_row], chunking(own)


def _joined(parts: Sequence[Tensor], like: Tensor) -> Tensor:
    return (parts[0] if len(parts) == 1 else torch.cat(list(parts), dim=1)).view(like.shape).to(like.dtype)


def chunking(spans: Spans) -> Chunks:
    """Returns the chunk indices that the library needs: each chunk's document, and its number in that document.

    The host counts the chunks, so it need not wait for the GPU.
    """
    total = sum(-(-(end - start) // _CHUNK) for start, end in itertools.pairwise(spans.bounds))
    starts = spans.starts.long()
    counts = (starts.diff() + _CHUNK - 1) // _CHUNK
    firsts = counts.cumsum(0) - counts
    chunks = torch.arange(total, device=starts.device)
    owners = torch.searchsorted(firsts, chunks, right=True) - 1
    indices = torch.stack([owners, chunks - firsts[owners]], dim=1)
    return {"cu_seqlens": starts, "chunk_indices": indices, "chunk_size": _CHUNK}
