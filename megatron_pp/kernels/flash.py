"""The GPU libraries' attention over packed documents.

`attention_forms.Form` describes the arguments and the results.

FlashAttention 3 and 4 are called directly: PyTorch's `activate_flash_attention_impl` would switch every model in the
process. The calls were checked against the source of Dao-AILab/flash-attention at commit 0251105a.
"""

from typing import Any

import torch
from torch import Tensor

from megatron_pp import torch_internals

FLASH3_MODULE, FLASH4_MODULE = "flash_attn_3", "flash_attn.cute"

_CUDNN_LEAST_LENGTH = 256  # PyTorch keeps lengths of up to 128 away from this kernel


def takes_unequal(key_dim: int, value_dim: int) -> bool:
    """DeepSeek's are the unequal widths for which FlashAttention 3 and 4 have kernels on all their cards."""
    return (key_dim, value_dim) == (192, 128)


def _masking(starts: Tensor, longest: int, window: int) -> dict[str, Any]:
    lengths = {"cu_seqlens_q": starts, "cu_seqlens_k": starts, "max_seqlen_q": longest, "max_seqlen_k": longest}
    return lengths | ({"window_size_left": window - 1, "window_size_right": 0} if window else {})


def flash3_forward(q: Tensor, k: Tensor, v: Tensor, starts: Tensor, longest: int, window: int) -> tuple[Tensor, Tensor]:
    import flash_attn_3._C  # noqa: F401  (it registers the operators)

    out, lse, *_ = torch.ops.flash_attn_3.fwd(
        q, k, v, is_causal=True, num_splits=1, **_masking(starts, longest, window)
    )
    return out, lse


def flash3_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, starts: Tensor, longest: int, window: int
) -> tuple[Tensor, Tensor, Tensor]:
    dq, dk, dv = (tensor.new_empty(tensor.shape) for tensor in (q, k, v))
    torch.ops.flash_attn_3.bwd(grad, q, k, v, out, lse, dq, dk, dv, is_causal=True, **_masking(starts, longest, window))
    return dq, dk, dv


def flash4_forward(q: Tensor, k: Tensor, v: Tensor, starts: Tensor, longest: int, window: int) -> tuple[Tensor, Tensor]:
    from flash_attn.cute.interface import _flash_attn_fwd

    # FlashAttention 4 recompiles as the longest length changes, so it gets the token count, which does not.
    out, lse, *_ = _flash_attn_fwd(q, k, v, causal=True, return_lse=True, **_masking(starts, len(q), window))
    return out, lse


def flash4_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, starts: Tensor, longest: int, window: int
) -> tuple[Tensor, Tensor, Tensor]:
    from flash_attn.cute.interface import _flash_attn_bwd

    return _flash_attn_bwd(q, k, v, out, grad, lse, causal=True, **_masking(starts, len(q), window))


def _cudnn_lengths(starts: Tensor, longest: int, tokens: int) -> tuple[Tensor, int]:
    """cuDNN plans anew for each count of documents and longest length, so both are rounded up to a power of two."""
    count = len(starts) - 1
    empty_documents = (1 << (count - 1).bit_length()) - count
    padded = torch.nn.functional.pad(starts, (0, empty_documents), value=tokens)
    return padded, max(_CUDNN_LEAST_LENGTH, 1 << (longest - 1).bit_length())


def cudnn_forward(q: Tensor, k: Tensor, v: Tensor, starts: Tensor, longest: int, window: int) -> tuple[Tensor, Tensor]:
    out, statistics = torch_internals.cudnn_attention_forward(q, k, v, *_cudnn_lengths(starts, longest, len(q)))
    return out, statistics.reshape(q.shape[1], len(q))  # torch 2.14, the least that the table allows, has this order


def cudnn_backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, starts: Tensor, longest: int, window: int
) -> tuple[Tensor, Tensor, Tensor]:
    return torch_internals.cudnn_attention_backward(grad, q, k, v, out, lse, *_cudnn_lengths(starts, longest, len(q)))
