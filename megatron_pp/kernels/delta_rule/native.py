"""Calls the C++ kernel for CPUs, native/delta_rule.cpp, which fuses the gated delta rule with its convolution.

The inputs are q, k, v, log_decay, beta and the filters, as gated_delta_rule.py describes them.
"""

import ctypes
from collections.abc import Sequence

import torch
from torch import Tensor

from megatron_pp.device.strides import with_dense_rows
from megatron_pp.kernels.attention.packed_attention import Documents
from megatron_pp.kernels.delta_rule.chunked import UNIT_LENGTH_EPS
from megatron_pp.kernels.native.library import Matrix, address_of, call, matrix_of

_SPAN = 128  # the documents that start within this many tokens share a thread, and a sum of the filters' gradient


class _DeltaRule(ctypes.Structure):
    """The kernel's arguments, with the same fields as `DeltaRule` in delta_rule.cpp."""

    _fields_ = (
        *((name, Matrix * 3) for name in ("inputs", "d_inputs")),
        ("out", Matrix),
        *((name, ctypes.c_void_p) for name in ("log_decays", "betas", "filters")),
        *((name, ctypes.c_void_p) for name in ("d_log_decays", "d_betas", "d_filters", "starts")),
        *((name, ctypes.c_int64) for name in ("documents", "span", "key_heads", "value_heads")),
        *((name, ctypes.c_int64) for name in ("key_dim", "value_dim", "conv_width")),
        ("unit_length_eps", ctypes.c_float),
    )


def forward(inputs: Sequence[Tensor], documents: Documents) -> Tensor:
    out = inputs[2].new_empty(inputs[2].shape)
    _run("delta_rule", inputs, out, documents)
    return out


def backward(grad: Tensor, inputs: Sequence[Tensor], documents: Documents) -> Sequence[Tensor]:
    *by_token, filters = inputs
    grads = [each.new_empty(each.shape) for each in by_token]
    by_span = filters.new_zeros(-(-grad.shape[:2].numel() // _SPAN), *filters.T.shape, dtype=torch.float32)
    _run("delta_rule_backward", inputs, grad, documents, [*grads, by_span])
    return [*grads, by_span.sum(0).T.to(filters.dtype)]


def _run(name: str, inputs: Sequence[Tensor], out: Tensor, documents: Documents, grads: Sequence[Tensor] = ()) -> None:
    q, k, v, log_decay, beta, filters = inputs
    key_heads, key_dim = k.shape[2:]
    value_heads, value_dim = v.shape[2:]
    count = int(documents.extent[0])
    tokens = v.shape[:2].numel()
    fits = q.shape == k.shape and k.shape[:2] == v.shape[:2] and log_decay.shape == beta.shape == v.shape[:3]
    fits &= len(filters) == 2 * key_heads * key_dim + value_heads * value_dim and value_heads % key_heads == 0
    if not fits or int(documents.starts[count]) != tokens:
        found = [list(tensor.shape) for tensor in inputs]
        raise ValueError(f"the delta rule over {int(documents.starts[count])} tokens cannot take {found}")
    flat = [with_dense_rows(tensor.reshape(tokens, -1)) for tensor in (out, q, k, v, *grads[:3])]
    in_fp32 = [log_decay.contiguous(), beta.contiguous(), filters.T.float().contiguous(), *grads[3:]]
    arguments = _DeltaRule(
        *(tuple(map(matrix_of, three)) for three in (flat[1:4], flat[4:])),
        matrix_of(flat[0]),
        *(address_of(tensor, torch.float32) for tensor in in_fp32),
        *[None] * (6 - len(in_fp32)),
        address_of(documents.starts, torch.int32),
        *(count, _SPAN, key_heads, value_heads, key_dim, value_dim, filters.shape[1], UNIT_LENGTH_EPS),
    )
    call(name, arguments)
