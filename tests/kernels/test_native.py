"""Our C++ kernels against PyTorch in fp64."""

import contextlib

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from megatron_pp.kernels.native import products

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


@given(st.tuples(SIZES, SIZES, SIZES), st.tuples(DTYPES, DTYPES, DTYPES), st.tuples(*[st.booleans()] * 3))
@example((1201, 259, 1031), (BF16, BF16, FP32), (True, False, True))
@example((1201, 259, 1031), (BF16, BF16, BF16), (False, True, False))
@example((3, 5, 0), (BF16, BF16, BF16), (False, False, False))
def test_a_product_is_right_at_any_shape_and_the_same_on_any_number_of_threads(sizes, dtypes, flags):
    torch.manual_seed(0)
    (rows, columns, depth), (left_is_transposed, right_is_transposed, adds) = sizes, flags
    left = fenced(depth, rows, dtype=dtypes[0]).T if left_is_transposed else fenced(rows, depth, dtype=dtypes[0])
    right = (
        fenced(columns, depth, dtype=dtypes[1]).T if right_is_transposed else fenced(depth, columns, dtype=dtypes[1])
    )
    out = fenced(rows, columns, dtype=dtypes[2])
    exact = left.double() @ right.double() + adds * out.double()
    with threads(3):
        shared = products.multiply(left, right, out.clone(), adds)
    assert_rounded(products.multiply(left, right, out, adds), exact, scale=depth**0.5)
    assert torch.equal(shared, out) and out._base.isnan().sum() == out._base.numel() - out.numel()


@given(st.lists(st.integers(0, 3) | SIZES, min_size=1, max_size=5), SIZES, SIZES, DTYPES, st.sampled_from([1, 3]))
def test_groups_gather_multiply_and_scatter_as_a_loop_does(counts, outputs, inputs, dtype, thread_count):
    torch.manual_seed(0)
    tokens, weight = fenced(50, inputs, dtype=dtype), fenced(len(counts), outputs, inputs, dtype=BF16)
    index, ends = torch.randint(50, (sum(counts),)), torch.tensor(counts).cumsum(0, dtype=torch.int32)
    grad, total = fenced(sum(counts), outputs, dtype=dtype), torch.randn(weight.shape)
    rows, grads = tokens[index].double().split(counts), grad.double().split(counts)
    exact_y = torch.cat([part @ each.T for part, each in zip(rows, weight.double(), strict=True)])
    of_rows = torch.cat([part @ each for part, each in zip(grads, weight.double(), strict=True)])
    exact_total = total + torch.stack([left.T @ right for left, right in zip(grads, rows, strict=True)])
    with threads(thread_count):
        y = products.multiply_groups(tokens, weight.mT, ends, torch.empty(grad.shape, dtype=dtype), left_index=index)
        of_tokens = products.multiply_groups(grad, weight, ends, torch.zeros(tokens.shape), True, out_index=index)
        products.add_group_products(total, grad, tokens, ends, x_index=index)
    assert_rounded(y, exact_y, scale=30)
    assert_rounded(of_tokens, torch.zeros(tokens.shape).double().index_add(0, index, of_rows), scale=100)
    assert_rounded(total, exact_total, scale=30)


def test_operands_that_would_lead_outside_their_memory_are_refused():
    x, weight, out, ends = torch.ones(4, 3), torch.ones(2, 3, 5), torch.ones(4, 5), torch.tensor([1, 4]).int()
    with pytest.raises(ValueError, match="do not fit"):
        products.multiply(x, weight[0].T, out)
    with pytest.raises(ValueError, match=r"cannot take torch\.float16"):
        products.multiply(x.half(), weight[0], out)
    with pytest.raises(ValueError, match="not the ends of 2 groups within 4 rows"):
        products.multiply_groups(x, weight, ends + 1, out)
    with pytest.raises(IndexError):
        products.multiply_groups(x, weight, ends, out, left_index=torch.arange(1, 5))
