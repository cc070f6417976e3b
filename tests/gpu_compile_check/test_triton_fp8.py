"""The FP8 kernels in Triton's interpreter, against the plain casts and a plain implementation of each recipe."""

import itertools
import os

import numpy as np
import pytest
import torch
import triton.language as tl
from torch.nn.functional import ScalingType, SwizzleType
from triton.runtime import interpreter

from megatron_pp.device import fp8_support
from megatron_pp.kernels.fp8 import casts, experts, layout, triton_casts, triton_grouped_gemm
from megatron_pp.kernels.moe.routes import Routes
from tests.kernels.plain_fp8 import assert_within_bf16, expert_matmuls, extreme, found_matmuls, uneven

pytestmark = pytest.mark.skipif(not os.environ.get("TRITON_INTERPRET"), reason="needs TRITON_INTERPRET=1")

DTYPES = {
    tl.float32: (torch.float32, torch.int32),
    tl.float16: (torch.float16, torch.int16),
    tl.bfloat16: (torch.bfloat16, torch.int16),
    tl.float8e4nv: (torch.float8_e4m3fn, torch.uint8),
}
WIDTHS = {"row": (48, 208), "1x128": (128, 256), "128x128": (256, 640), "1x32": (96, 160)}


@pytest.fixture(autouse=True)
def rounding_as_a_gpu_does(monkeypatch):
    """The interpreter rounds ties and subnormal numbers in a way of its own."""

    def convert(data, source, target, _mode):
        values = torch.from_numpy(np.array(data).reshape(-1).view(np.uint8)).view(DTYPES[source.scalar][0])
        return values.float().to(DTYPES[target][0]).view(DTYPES[target][1]).numpy().reshape(data.shape)

    monkeypatch.setattr(interpreter, "_convert_float", convert)
    torch.manual_seed(0)


def assert_same_numbers(found, expected, scaling):
    assert [(each.shape, each.dtype) for each in found] == [(each.shape, each.dtype) for each in expected]
    assert torch.equal(found[0].view(torch.uint8), expected[0].view(torch.uint8))
    restored = [casts.restore(layout.Scaled(*each), scaling) for each in (found, expected)]
    assert torch.equal(*restored)
    assert found[1].isfinite().all() and (found[1] != 255).all()  # cuBLAS reads the padding too


@pytest.mark.parametrize("scaling", ["row", "1x128", "1x32"])
@pytest.mark.parametrize("tokens", [1, 130])
def test_activations_are_cast_to_the_bytes_of_the_plain_form(scaling, tokens):
    width = WIDTHS[scaling][1]
    x = extreme(2, tokens, width + 16)[..., :width]
    x[0, 0] = 0
    for rows in (x, x[1]):
        assert_same_numbers(triton_casts.cast_rows(rows, scaling), casts.cast_rows(rows, scaling), scaling)
    assert_same_numbers(triton_casts.cast_columns(x[1], scaling)[0], casts.cast_columns(x[1], scaling), scaling)


def test_a_row_longer_than_a_block_has_one_scale():
    x = extreme(3, 5008)
    assert_same_numbers(triton_casts.cast_rows(x, "row"), casts.cast_rows(x, "row"), "row")


@pytest.mark.parametrize("scaling", ["row", "128x128", "1x32"])
@pytest.mark.parametrize("stack", [(), (2,)])
def test_weights_are_cast_to_the_bytes_of_the_plain_form(scaling, stack):
    weight = extreme(*stack, *WIDTHS[scaling])
    found, expected = triton_casts.cast_weight(weight, scaling), casts.cast_weight(weight, scaling)
    assert_same_numbers(found[:2], expected[:2], scaling)
    assert_same_numbers(found[2:], expected[2:], scaling)


def test_tensors_are_packed_and_unpacked_as_by_the_plain_form():
    parts = extreme(2, 91, 48)
    packed = torch.stack([triton_casts.pack(part) for part in parts])
    assert torch.equal(packed, torch.stack([casts.pack(part) for part in parts]))
    found, expected = (module.unpack(packed, torch.empty_like(parts)) for module in (triton_casts, casts))
    assert torch.equal(found, expected)


def expert_operands(widths, side):
    """Five experts with 0, 1, 128, 131 and 0 rows."""
    chosen = torch.tensor([1] + [2] * 128 + [3] * 131)[torch.randperm(260)].view(130, 2)
    groups = getattr(Routes.of(chosen, 5), side)
    x, grad = (
        uneven(130 if groups.takes_tokens else 260, widths[1]),
        uneven(130 if groups.gives_tokens else 260, widths[0]),
    )
    return x, uneven(5, *widths), grad, groups


@pytest.mark.parametrize("side", ["from_tokens", "to_tokens"])
@pytest.mark.parametrize("tiling", fp8_support.TILINGS[:2], ids=str)
@pytest.mark.parametrize(("recipe", "widths"), [("row", (48, 208)), ("block", (128, 256))])
def test_our_grouped_matmuls_match_the_plain_recipe(recipe, widths, tiling, side):
    operands = expert_operands(widths, side)
    found = found_matmuls(triton_grouped_gemm.matmuls(recipe, tiling), *operands)
    expected = expert_matmuls(recipe, *operands)
    assert_within_bf16(found, expected)
    assert (found[2] - expected[2]).norm() < 1e-4 * expected[2].norm()  # added without rounding


def read_as_cutlass(a, b, scale_a, scale_recipe_a, swizzle_a, scale_b, scale_recipe_b, swizzle_b, offs, **_):
    """Stands in for `scaled_grouped_mm`, with the checks and the address arithmetic of PyTorch's CUDA kernels."""
    is_mx, cuts_the_sum = scale_recipe_a == ScalingType.BlockWise1x32, b.ndim == 2
    assert scale_recipe_a == scale_recipe_b and a.is_contiguous() and b.mT.is_contiguous() and offs.dtype == torch.int32
    assert a.shape[1] % 16 == b.shape[-1] % 16 == 0 and scale_a.is_contiguous() and scale_b.is_contiguous()
    if is_mx:
        assert swizzle_a == swizzle_b == SwizzleType.SWIZZLE_32_4_4 and scale_a.dtype == torch.float8_e8m0fnu
        assert scale_a.ndim == scale_b.ndim == 2 and len(scale_a) >= len(a)
        assert len(scale_b) >= b.shape[1] if cuts_the_sum else scale_b.shape == (len(b), scale_count(*b.mT.shape[1:]))
    else:
        lengths = len(offs) if cuts_the_sum else 1
        assert scale_a.shape == (lengths * len(a),)
        assert scale_b.shape == ((lengths * b.shape[1],) if cuts_the_sum else (len(b), b.shape[2]))

    def numbers(values, scales, start):
        """Returns them, and where the next group's scales start."""
        (height, width), scales = values.shape, scales.flatten()[start:].float()
        if not is_mx:
            return values.float() * scales[:height, None], start + height
        row, run = torch.arange(height)[:, None], torch.arange(width) // 32
        tile = row // 128 * -(-width // 128) + run // 4
        places = tile * 512 + row % 32 * 16 + row % 128 // 32 * 4 + run % 4
        return values.float() * scales[places], start + scale_count(height, width)

    results, at_a, at_b = [], 0, 0
    for group, (start, end) in enumerate(itertools.pairwise([0, *offs.tolist()])):
        assert not cuts_the_sum or (start < end <= a.shape[1] and (end - start) % 32 == 0)
        left, at_a = numbers(a[:, start:end] if cuts_the_sum else a[start:end], scale_a, at_a)
        right, at_b = numbers((b[start:end] if cuts_the_sum else b[group]).T, scale_b, at_b)
        results.append(left @ right.T)
    return (torch.stack if cuts_the_sum else torch.cat)(results).bfloat16()


def scale_count(height, width):
    return -(-height // 128) * -(-width // 128) * 512


@pytest.mark.parametrize("side", ["from_tokens", "to_tokens"])
@pytest.mark.parametrize(("recipe", "widths"), [("row", (48, 208)), ("mxfp8", (96, 160))])
def test_pytorchs_grouped_matmul_gets_the_layouts_that_its_kernels_read(monkeypatch, recipe, widths, side):
    monkeypatch.setattr(experts, "scaled_grouped_mm", read_as_cutlass)
    operands = expert_operands(widths, side)
    found = found_matmuls(experts.matmuls(recipe, is_emulated=False), *operands)
    assert_within_bf16(found, expert_matmuls(recipe, *operands))
