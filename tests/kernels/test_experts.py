import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from megatron_pp.kernels.linear import matmul
from megatron_pp.kernels.moe import grouped_gemm, native_experts
from megatron_pp.kernels.moe.fused_experts import PLAIN
from megatron_pp.kernels.moe.routes import Routes
from megatron_pp.kernels.native import library
from tests.kernels.expert_cases import FUSED_FORMS, SIDES, found_and_exact, fused_and_exact, random_choices


@pytest.mark.parametrize("matmuls", [grouped_gemm.GROUPED_MM, grouped_gemm.LOOP], ids=["grouped_mm", "loop"])
@given(st.integers(1, 60), st.integers(1, 3), st.sampled_from([3, 16, 20]), st.sampled_from(SIDES))
def test_padded_groups_give_each_choices_matmul_and_gradients(matmuls, tokens, top_k, width, sides):
    torch.manual_seed(tokens)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(matmul, "CPU_MULTIPLIES_BF16", True)
        pairs = found_and_exact(matmuls, random_choices(tokens, top_k, 4), 4, (width, 24), sides, torch.bfloat16)
    for found, exact in pairs:
        assert (found - exact).norm() <= 0.02 * exact.norm()


@given(st.integers(1, 300), st.integers(1, 3), st.sampled_from([3, 64, 300]), st.sampled_from(SIDES), st.booleans())
def test_the_native_matmuls_gather_and_sum_without_rounding(tokens, top_k, width, sides, has_bf16):
    if reason := library.why_unavailable():
        pytest.skip(reason)
    torch.manual_seed(tokens)
    choices = random_choices(tokens, top_k, 4)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(matmul, "CPU_MULTIPLIES_BF16", has_bf16)
        pairs = found_and_exact(native_experts.MATMULS, choices, 4, (width, 37), sides, torch.bfloat16)
    # The weight gradient is PyTorch's, which rounds it once if it multiplies in bf16.
    for (found, exact), error in zip(pairs, (0.005, 0.005, 0.005 if has_bf16 else 1e-6), strict=True):
        assert (found - exact).norm() <= error * exact.norm()


@pytest.mark.parametrize("sides", SIDES)
def test_a_cpu_adds_the_weight_gradients_of_large_experts_without_holding_them_all(sides, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(grouped_gemm, "_weight_gradient", lambda *_: pytest.fail("all experts' gradients were held"))
    pairs = found_and_exact(grouped_gemm.GROUPED_MM, random_choices(9, 2, 3), 3, (768, 512), sides, torch.float32)
    for found, exact in pairs:
        assert (found - exact).norm() <= 1e-6 * exact.norm()


@pytest.mark.parametrize("form", FUSED_FORMS)
@pytest.mark.parametrize("matmuls", [grouped_gemm.GROUPED_MM, grouped_gemm.LOOP], ids=["grouped_mm", "loop"])
def test_the_experts_as_one_operation_equal_plain_ones(matmuls, form):
    torch.manual_seed(0)
    for name, (found, exact) in fused_and_exact(PLAIN, matmuls, torch.float32, 24, 20, **FUSED_FORMS[form]).items():
        assert (found - exact).norm() < 1e-5 * exact.norm(), name


def test_routes_keep_the_tokens_order_and_padding_fills_whole_blocks():
    routes = Routes.of(torch.tensor([[2, 0], [3, 2], [0, 3]]), groups=3).first(4)
    assert (routes.tokens.tolist(), routes.ends.tolist()) == ([0, 2, 0, 1], [2, 2, 4])
    padded = routes.padded(16)
    assert padded.ends.tolist() == [16, 16, 128]
    assert padded.places.tolist() == [[16, 0], [128, 17], [1, 128]]
    assert padded.per_row(torch.ones(3, 2)).nonzero().flatten().tolist() == [0, 1, 16, 17]
