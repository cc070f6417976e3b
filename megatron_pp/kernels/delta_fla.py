"""The gated delta rule in flash-linear-attention's Triton kernels, with the signatures of delta_chunks.py.

Its `chunk_gated_delta_rule` breaks a compiled graph, waits for the GPU, and keeps more than its inputs. So the steps
inside it are called directly. The calls were checked against the source of fla-core 0.6.2.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from megatron_pp.kernels.attention import Documents

_CHUNK = 64


def forward(inputs: Sequence[Tensor], documents: Documents) -> Tensor:
    from fla.ops.gated_delta_rule.chunk_fwd import chunk_gated_delta_rule_fwd

    found = chunk_gated_delta_rule_fwd(
        *_in_one_row(*inputs), scale=1.0, initial_state=None, output_final_state=False, **chunking(documents)
    )
    return found[1].view(inputs[2].shape)


def backward(grad: Tensor, inputs: Sequence[Tensor], documents: Documents) -> Sequence[Tensor]:
    from fla.ops.common.chunk_delta_h import chunk_gated_delta_rule_fwd_h
    from fla.ops.gated_delta_rule.chunk_bwd import chunk_gated_delta_rule_bwd
    from fla.ops.gated_delta_rule.chunk_fwd_intra import chunk_gated_delta_rule_fwd_intra
    from fla.ops.utils import chunk_local_cumsum

    (grad, q, k, v, log_decay, beta), chunks = _in_one_row(grad, *inputs), chunking(documents)
    sums = chunk_local_cumsum(g=log_decay, scale=1 / math.log(2), **chunks)  # its kernels take powers of two
    w, u, inverses = chunk_gated_delta_rule_fwd_intra(k=k, v=v, g=sums, beta=beta, **chunks)
    states, corrections, _ = chunk_gated_delta_rule_fwd_h(k=k, w=w, u=u, g=sums, **chunks)
    recomputed = {"g": sums, "A": inverses, "w": w, "v_new": corrections, "h": states}
    of_q, of_k, of_v, of_beta, of_log_decay, *_ = chunk_gated_delta_rule_bwd(
        q=q, k=k, v=v, beta=beta, scale=1.0, initial_state=None, do=grad, dht=None, **recomputed, **chunks
    )
    found = of_q, of_k, of_v, of_log_decay, of_beta
    return [each.view(like.shape).to(like.dtype) for each, like in zip(found, inputs, strict=True)]


def _in_one_row(*tensors: Tensor) -> list[Tensor]:
    return [tensor.contiguous().flatten(0, 1)[None] for tensor in tensors]


def chunking(documents: Documents) -> dict[str, Any]:
    """Lists each chunk as its document and its number in that.

    Only the GPU knows how many there are, so the list has the most that there can be. The spare ones lie past the end
    of the last document, where the kernels mask every token.
    """
    count, tokens = int(documents.extent[0]), len(documents.starts) - 1
    starts = documents.starts[: count + 1].long()
    counts = (starts.diff() + _CHUNK - 1) // _CHUNK
    firsts = counts.cumsum(0) - counts
    chunks = torch.arange((tokens + count * (_CHUNK - 1)) // _CHUNK, device=starts.device)
    owners = torch.searchsorted(firsts, chunks, right=True) - 1
    indices = torch.stack([owners, chunks - firsts[owners]], dim=1)
    return {"cu_seqlens": starts, "chunk_indices": indices, "chunk_size": _CHUNK}
