"""Sinks and unequal widths, in the CPU's kernels and in cached decoding."""

import pytest
import torch

from megatron_pp.device.accelerator import HOST
from megatron_pp.kernels.attention.packed_attention import Documents, fused_attention
from megatron_pp.kernels.linear import matmul
from megatron_pp.kernels.native.library import why_unavailable
from megatron_pp.model.mixers.attention_core import AttentionCore, Heads
from megatron_pp.model.modules.pack import Pack
from tests.gpu.compare import ERRORS, FP32_ERROR, assert_near, with_gradients
from tests.kernels.attention_cases import attention_case, packed


@pytest.mark.parametrize("kernel", ["native", "tiled", "masked"])
@pytest.mark.parametrize(
    ("heads", "window", "has_sinks", "dtype"),
    [
        (Heads(4, 2, 16, 16), 7, True, torch.float32),
        (Heads(2, 2, 24, 16), None, False, torch.float32),
        (Heads(4, 1, 8, 40), 150, True, torch.float32),
        (Heads(4, 2, 24, 16), None, True, torch.bfloat16),
    ],
)
def test_a_kernel_with_sinks_or_unequal_widths_equals_a_plain_softmax(kernel, heads, window, has_sinks, dtype):
    if kernel == "native" and (reason := why_unavailable()):
        pytest.skip(reason)
    ids = packed([1, 170, 2, 27], [200])
    inputs, grad, expected = attention_case(ids, heads, window, has_sinks, dtype)

    def attend(q, k, v, *sinks):
        return fused_attention(kernel, q, k, v, Documents.find(ids, HOST), window, *sinks)

    for found, exact in zip(with_gradients(attend, inputs, grad, HOST), expected, strict=True):
        assert_near(found, exact, ERRORS[dtype])


@pytest.mark.parametrize(("window", "has_sinks"), [(None, False), (3, True)])
def test_cached_decoding_equals_a_plain_softmax(window, has_sinks):
    ids, core = packed([9], [9]), AttentionCore(Heads(4, 2, 12, 8), window)
    (q, k, v, *sinks), _, (exact, *_) = attention_case(ids, core.heads, window, has_sinks)
    pack = Pack.of(ids, HOST)._replace(cache={})
    steps = zip(*(tensor.split([5, 1, 3], dim=1) for tensor in (q, k, v)), strict=True)
    assert_near(torch.cat([core(*step, pack, *sinks) for step in steps], dim=1), exact, FP32_ERROR)


@pytest.mark.parametrize("has_amx", [True, False], ids=["amx", "other-bf16-instructions"])
@pytest.mark.parametrize(
    ("heads", "window"), [(Heads(6, 2, 64, 64), None), (Heads(4, 1, 64, 64), 200), (Heads(2, 2, 16, 16), None)]
)
def test_tiles_in_bf16_and_in_fp32_make_up_a_plain_softmax(monkeypatch, has_amx, heads, window):
    monkeypatch.setattr(matmul, "CPU_MULTIPLIES_BF16", True)
    monkeypatch.setattr(matmul, "CPU_HAS_AMX", has_amx)
    ids = packed([60, 3, 50, 600, 800]) if has_amx else packed([60, 3, 50, 1540])
    inputs, grad, expected = attention_case(ids, heads, window, False, torch.bfloat16)

    def attend(q, k, v):
        return fused_attention("tiled", q, k, v, Documents.find(ids, HOST), window)

    for found, exact in zip(with_gradients(attend, inputs, grad, HOST), expected, strict=True):
        assert_near(found, exact, ERRORS[torch.bfloat16])
