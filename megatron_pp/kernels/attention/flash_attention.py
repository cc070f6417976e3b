"""Wraps FlashAttention 2, 3 and 4 over packed documents, each as a `Backend` with a bounded workspace.

Version 2 comes with PyTorch. Versions 3 and 4 are called directly: PyTorch's `activate_flash_attention_impl` would
switch every model in the process. The calls were checked against the source of Dao-AILab/flash-attention at commit
0251105a, and against flash-attn-4 4.0.0b43.
"""

import functools
import os
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from megatron_pp.kernels.attention.backend import Backend, Spans, common_widths, equal_widths, padded, plain_backend
from megatron_pp.kernels.attention.bounded_workspace import Workspace, bounded
from megatron_pp.kernels.cute_dsl import load_cute_dsl
from megatron_pp.utils import torch_internals

_TILE = 128  # the most rows by which a backward pads a document's queries, or its keys on one multiprocessor
_FLASH4_PREFILL_LENGTH = 512  # for shorter longest documents, FlashAttention 4 compiles kernels for decoding


def _masking(starts: Tensor, longest: int, window: int) -> dict[str, Any]:
    lengths = {"cu_seqlens_q": starts, "cu_seqlens_k": starts, "max_seqlen_q": longest, "max_seqlen_k": longest}
    return lengths | ({"window_size_left": window - 1, "window_size_right": 0} if window else {})


def _rounded_width(key_dim: int, value_dim: int) -> int:
    return -(-max(key_dim, value_dim) // 64) * 64


def flash2_workspace(heads: int, groups: int, key_dim: int, value_dim: int) -> Workspace:
    """Estimates the workspace of FlashAttention 2's backward.

    It sums the queries' gradient in fp32. With grouped-query attention, each head has its own bf16 gradients of k and
    v.
    """
    query_bytes = 4 * heads * (_rounded_width(key_dim, value_dim) + 1)
    return Workspace(query_bytes + (2 * heads * (key_dim + value_dim) if groups < heads else 0), _TILE * query_bytes)


FLASH2 = padded(
    bounded(plain_backend(torch_internals.cuda_flash_forward, torch_internals.cuda_flash_backward), flash2_workspace),
    equal_widths,
)


def _flash3_forward(
    q: Tensor, k: Tensor, v: Tensor, starts: Tensor, longest: int, window: int
) -> tuple[Tensor, Tensor]:
    out, lse, *_ = _flash3().fwd(q, k, v, is_causal=True, num_splits=1, **_masking(starts, longest, window))
    return out, lse


def _flash3_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, starts: Tensor, longest: int, window: int
) -> tuple[Tensor, Tensor, Tensor]:
    dq, dk, dv = (tensor.new_empty(tensor.shape) for tensor in (q, k, v))
    _flash3().bwd(grad, q, k, v, out, lse, dq, dk, dv, is_causal=True, **_masking(starts, longest, window))
    return dq, dk, dv


def _flash3() -> Any:
    import flash_attn_3._C  # noqa: F401  (it registers the operators)

    return torch.ops.flash_attn_3


def _flash3_widths(key_dim: int, value_dim: int) -> tuple[int, int]:
    """Returns the widths to pad to. DeepSeek's are the only unequal ones that both directions support."""
    return (key_dim, value_dim) if (key_dim, value_dim) == (192, 128) else equal_widths(key_dim, value_dim)


def flash3_workspace(heads: int, groups: int, key_dim: int, value_dim: int) -> Workspace:
    """Estimates the workspace of FlashAttention 3's backward.

    It sums the queries' gradient in fp32, and with grouped-query attention also the gradients of k and v.
    """
    width = _rounded_width(key_dim, value_dim)
    per_token = 4 * heads * (width + 2) + (8 * groups * width if groups < heads else 0)
    return Workspace(per_token, _TILE * per_token)


FLASH3 = padded(bounded(plain_backend(_flash3_forward, _flash3_backward), flash3_workspace), _flash3_widths)

PACK_GQA = {"pack_gqa=off": 0, "pack_gqa=on": 1, "pack_gqa=2": 2}
"""FlashAttention 4's settings for whether query heads that share keys share a tile. With 2, two at a time do."""


def flash4(pack_gqa: int) -> Backend:
    """Returns FlashAttention 4 with one of the values of `PACK_GQA`.

    Left to itself, the library picks a kernel by each call's count of documents and longest length, and compiles it
    when a pack first asks for it. These calls leave it no such choice, so that nothing compiles after the first step.
    """

    def arguments(sinks: Tensor | None, spans: Spans) -> dict[str, Any]:
        longest = max(spans.capacity, _FLASH4_PREFILL_LENGTH)
        return {"causal": True, "learnable_sink": sinks, **_masking(spans.starts, longest, spans.window)}

    def forward(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, spans: Spans) -> tuple[Tensor, Tensor]:
        fixed = {"pack_gqa": bool(pack_gqa) and k.shape[1] < q.shape[1], "disable_scheduler_metadata": True}
        out, lse, *_ = load_flash4()._flash_attn_fwd(q, k, v, return_lse=True, **fixed, **arguments(sinks, spans))
        return out, lse

    def backward(
        grad: Tensor, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, out: Tensor, lse: Tensor, spans: Spans
    ) -> Sequence[Tensor]:
        library = load_flash4()
        sizes = q.shape[1], k.shape[1], q.shape[2], v.shape[2]
        config = _backward_config(library._get_device_arch(), *sizes, bool(spans.window), sinks is not None, pack_gqa)
        return library._flash_attn_bwd(q, k, v, out, grad, lse, config=config, **arguments(sinks, spans))

    return padded(bounded(Backend(forward, backward, differentiates_sinks=True), flash4_workspace), common_widths)


@functools.cache
def load_flash4() -> Any:
    """Imports FlashAttention 4, with its disk cache on unless the user has decided otherwise."""
    os.environ.setdefault("FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED", "1")  # the import reads it
    load_cute_dsl()
    warnings.filterwarnings("ignore", r"Argument aux_data \(position")  # it is about the library's own source
    from flash_attn.cute import interface

    return interface


@functools.cache
def _backward_config(
    arch: int, heads: int, groups: int, key_dim: int, value_dim: int, has_window: bool, has_sinks: bool, pack_gqa: int
) -> Any:
    """Returns a fixed backward config on Blackwell, or None on GPUs where no pack changes the library's choice."""
    if arch // 10 not in (10, 11):
        return None
    from flash_attn.cute.config import BwdHeuristicInputs, select_bwd_config

    inputs = BwdHeuristicInputs(
        device_arch=arch,
        head_dim=key_dim,
        head_dim_v=value_dim,
        num_heads=heads,
        num_heads_kv=groups,
        dtype=str(torch.bfloat16),
        has_cu_seqlens=True,
        causal=not has_window,
        local=has_window,
        has_learnable_sink=has_sinks,
        requested_pack_gqa=pack_gqa,
        # At this width a tile holds a pair of heads, and can loop over the group's other pairs.
        requested_head_loop=pack_gqa == 1 and key_dim == 256 and heads > 2 * groups,
    )
    return select_bwd_config(inputs)


def flash4_workspace(heads: int, groups: int, key_dim: int, value_dim: int) -> Workspace:
    """Estimates the workspace of FlashAttention 4's backward.

    It has the sums of FlashAttention 3, with two tiles of keys on Blackwell, and TMA descriptors for each tile.
    """
    query_bytes = 4 * heads * (key_dim + 2)
    key_bytes = 4 * groups * (key_dim + value_dim) if groups < heads else 0
    descriptors = 2 * 7 * 128 * heads
    return Workspace(
        query_bytes + key_bytes + descriptors // 64, _TILE * (query_bytes + 2 * key_bytes) + 2 * descriptors
    )
