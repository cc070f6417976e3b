"""Our C++ kernels against PyTorch in fp64."""

import contextlib
import functools
import os
import shutil
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from megatron_pp import CompileConfig, OptimConfig, PackedModel
from megatron_pp.device.accelerator import HOST
from megatron_pp.kernels.attention.packed_attention import Documents, fused_attention, masked_attention
from megatron_pp.kernels.native import gemm, library
from tests.helpers import ROOT, tiny_moe

pytestmark = pytest.mark.skipif(
    torch.backends.cpu.get_cpu_capability() not in ("AVX2", "AVX512"), reason="needs an x86 CPU"
)

BF16, FP32 = torch.bfloat16, torch.float32
DTYPES = st.sampled_from([BF16, FP32])
SIZES = st.integers(1, 70) | st.integers(1, 600)


@contextlib.contextmanager
def threads(count):
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(1)


def fenced(*shape, dtype):
    """Random values, with NaN after each row and after the last, which shows a read that goes too far."""
    whole = torch.full((*shape[:-2], shape[-2] + 1, shape[-1] + 3), torch.nan, dtype=dtype)
    return whole[..., :-1, :-3].normal_()


def assert_rounded(found, exact, scale=1.0):
    """Off by no more than sums in fp32 and one rounding of the result explain."""
    relative = 2**-8 if found.dtype == BF16 else 1e-6
    torch.testing.assert_close(found.double(), exact, rtol=relative, atol=1e-5 * scale)


def multiply_one_group(left, right, out, adds=False):
    return gemm.multiply_groups(left, right[None], torch.tensor([len(left)], dtype=torch.int32), out, adds)


@given(st.tuples(SIZES, SIZES, SIZES), st.tuples(DTYPES, DTYPES, DTYPES), st.tuples(*[st.booleans()] * 3))
@example((1201, 259, 1031), (BF16, BF16, FP32), (True, False, True))
@example((1201, 259, 1031), (BF16, BF16, BF16), (False, True, False))
def test_a_matmul_is_right_at_any_shape_and_the_same_on_any_number_of_threads(sizes, dtypes, flags):
    torch.manual_seed(0)
    (rows, columns, depth), (left_is_transposed, right_is_transposed, adds) = sizes, flags
    left = fenced(depth, rows, dtype=dtypes[0]).T if left_is_transposed else fenced(rows, depth, dtype=dtypes[0])
    right = (
        fenced(columns, depth, dtype=dtypes[1]).T if right_is_transposed else fenced(depth, columns, dtype=dtypes[1])
    )
    out = fenced(rows, columns, dtype=dtypes[2])
    exact = left.double() @ right.double() + adds * out.double()
    with threads(3):
        shared = multiply_one_group(left, right, out.clone(), adds)
    assert_rounded(multiply_one_group(left, right, out, adds), exact, scale=depth**0.5)
    assert torch.equal(shared, out) and out._base.isnan().sum() == out._base.numel() - out.numel()


@given(st.lists(st.integers(0, 3) | SIZES, min_size=1, max_size=5), SIZES, SIZES, DTYPES, st.sampled_from([1, 3]))
def test_groups_gather_multiply_and_scatter_as_a_loop_does(counts, outputs, inputs, dtype, thread_count):
    torch.manual_seed(0)
    tokens, weight = fenced(50, inputs, dtype=dtype), fenced(len(counts), outputs, inputs, dtype=BF16)
    index, ends = torch.randint(50, (sum(counts),)), torch.tensor(counts).cumsum(0, dtype=torch.int32)
    grad = fenced(sum(counts), outputs, dtype=dtype)
    rows, grads = tokens[index].double().split(counts), grad.double().split(counts)
    exact_y = torch.cat([part @ each.T for part, each in zip(rows, weight.double(), strict=True)])
    grad_rows = torch.cat([part @ each for part, each in zip(grads, weight.double(), strict=True)])
    with threads(thread_count):
        y = gemm.multiply_groups(tokens, weight.mT, ends, torch.empty(grad.shape, dtype=dtype), left_index=index)
        of_tokens = gemm.multiply_groups(grad, weight, ends, torch.zeros(tokens.shape), True, out_index=index)
    assert_rounded(y, exact_y, scale=30)
    assert_rounded(of_tokens, torch.zeros(tokens.shape).double().index_add(0, index, grad_rows), scale=100)


def test_operands_that_would_lead_outside_their_memory_are_refused():
    x, weight, out, ends = torch.ones(4, 3), torch.ones(2, 3, 5), torch.ones(4, 5), torch.tensor([1, 4]).int()
    with pytest.raises(ValueError, match="do not fit"):
        gemm.multiply_groups(x, weight.mT, ends, out)
    with pytest.raises(ValueError, match=r"cannot take torch\.float16"):
        gemm.multiply_groups(x.half(), weight, ends, out)
    with pytest.raises(ValueError, match="not the ends of 2 groups within 4 rows"):
        gemm.multiply_groups(x, weight, ends + 1, out)
    with pytest.raises(IndexError):
        gemm.multiply_groups(x, weight, ends, out, left_index=torch.arange(1, 5))


@given(
    st.lists(st.integers(1, 60) | st.integers(1, 400), min_size=1, max_size=4),
    st.sampled_from([None, 1, 7, 150]),
    st.sampled_from([(1, 1, 64, 64), (4, 2, 6, 6), (3, 1, 41, 41), (2, 2, 80, 80), (4, 2, 70, 9), (2, 2, 7, 66)]),
    DTYPES,
)
@example([5, 801], 300, (2, 1, 192, 128), BF16)
def test_attention_equals_masked_attention_on_any_number_of_threads(lengths, window, sizes, dtype):
    torch.manual_seed(0)
    ids, (heads, groups, key_dim, value_dim) = torch.repeat_interleave(torch.tensor(lengths)), sizes
    documents = Documents.find(ids[None], HOST)
    inputs = [
        fenced(1, len(ids), count * width, dtype=dtype).unflatten(2, (-1, width))
        for count, width in ((heads, key_dim), (groups, key_dim), (groups, value_dim))
    ]
    grad = torch.randn(1, len(ids), heads, value_dim).to(dtype)

    def with_gradients(attend, dtype):
        leaves = [tensor.to(dtype).detach().requires_grad_() for tensor in inputs]
        out = attend(*leaves, documents, window)
        return out, *torch.autograd.grad(out, leaves, grad.to(dtype))

    ours = with_gradients(lambda *args: fused_attention("native", *args), dtype)
    with threads(3):
        assert all(map(torch.equal, ours, with_gradients(lambda *args: fused_attention("native", *args), dtype)))
    for found, exact in zip(ours, with_gradients(masked_attention, torch.float64), strict=True):
        tolerance = 0.03 if dtype == BF16 else 2e-5
        torch.testing.assert_close(found.double(), exact, atol=tolerance, rtol=tolerance)


def test_a_compiled_model_takes_them_and_gives_way_with_a_warning_if_they_cannot_be_built(monkeypatch, caplog):
    def chosen():
        kernels = PackedModel(replace(tiny_moe(), compile=CompileConfig()), OptimConfig()).kernels
        return [kernels[operation] for operation in ("attention", "grouped")]

    assert chosen() == ["native"] * 2  # in fp32, so on a CPU with AMX too
    monkeypatch.setattr(library, "_library", functools.cache(library._library.__wrapped__))
    monkeypatch.setattr(library, "_FLAGS", ("--no-such-flag",))
    assert chosen() == ["tiled", "grouped_mm"]
    assert caplog.text.count("cannot be built") == 1 and "--no-such-flag" in caplog.text


def test_a_cache_that_cannot_be_used_costs_a_warning_and_not_the_kernels(monkeypatch, tmp_path, caplog):
    (tmp_path / "megatron_pp").touch()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(library, "_library", functools.cache(library._library.__wrapped__))
    monkeypatch.setattr(library, "_FLAGS", (*library._FLAGS, "-O0"))
    others = shutil.ignore_patterns("attention.cpp", "delta_rule.cpp")
    sources = shutil.copytree(library._FOLDER, tmp_path / "sources", ignore=others)
    monkeypatch.setattr(library, "_FOLDER", sources)  # only the GEMM is built
    assert multiply_one_group(torch.ones(1, 3), torch.ones(3, 1), torch.empty(1, 1)).item() == 3
    assert "are built at each start" in caplog.text


@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() != "AVX512", reason="this process has the AVX2 build")
def test_the_build_for_avx2_passes_these_tests_too():
    command = [sys.executable, "-m", "pytest", "-qx", __file__, "-k", "not warning"]
    done = subprocess.run(command, env=os.environ | {"ATEN_CPU_CAPABILITY": "avx2"}, capture_output=True, cwd=ROOT)
    assert done.returncode == 0, done.stdout.decode()
