"""Our Triton kernels in the interpreter, against plain PyTorch."""

import os
from dataclasses import replace

import pytest
import torch
from torch.nn.functional import cross_entropy

from megatron_pp import KernelsConfig
from megatron_pp.autotune.measure import try_candidate, try_kernel
from megatron_pp.autotune.shapes import shapes_of
from megatron_pp.autotune.table import TABLE
from megatron_pp.device.accelerator import HOST
from megatron_pp.distributed.collectives import Peers
from megatron_pp.distributed.mesh import Mesh
from megatron_pp.kernels.linear import matmul
from megatron_pp.kernels.loss import triton_softmax as kernels
from megatron_pp.kernels.loss.softmax import Softmax
from megatron_pp.kernels.moe import grouped_gemm, routes, triton_experts
from megatron_pp.kernels.moe.fused_experts import FusedKernel
from megatron_pp.kernels.problem import Problem
from megatron_pp.parallel.partition.pipeline_stages import Workload
from tests.helpers import tiny_moe
from tests.kernels.expert_cases import FUSED_FORMS, SIDES, found_and_exact, fused_and_exact, random_choices

pytestmark = pytest.mark.skipif(not os.environ.get("TRITON_INTERPRET"), reason="needs TRITON_INTERPRET=1")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture
def triton_matmuls(monkeypatch):
    monkeypatch.setattr(routes, "runs_triton", lambda _: True)
    monkeypatch.setattr(matmul, "CPU_MULTIPLIES_BF16", True)
    matmuls = grouped_gemm.gathering(triton_experts.multiply_groups)
    return replace(matmuls, add_weight_gradient=triton_experts.add_grouped_weight_gradient)


# Not bf16, which the interpreter's `tl.dot` gets wrong. fp16 has the same size.
@pytest.mark.parametrize("sides", SIDES)
@pytest.mark.parametrize(
    ("widths", "dtype"),
    [((256, 128), torch.float16), ((270, 20), torch.float32), ((4, 200), torch.float16)],
    ids=["whole-tiles", "ragged", "thin"],
)
def test_grouped_matmuls_gather_and_sum_their_rows(triton_matmuls, widths, dtype, sides):
    *rounded, (total, exact) = found_and_exact(triton_matmuls, random_choices(100, 3, 3), 3, widths, sides, dtype)
    assert all((found - exact).norm() < 1e-3 * exact.norm() for found, exact in rounded)
    torch.testing.assert_close(total, exact, atol=1e-4, rtol=1e-5)  # added without rounding


@pytest.mark.parametrize("form", FUSED_FORMS)
@pytest.mark.parametrize(
    ("widths", "dtype", "error"),
    [((64, 128), torch.float16, 2e-3), ((40, 150), torch.float32, 1e-5)],
    ids=["whole-tiles", "ragged"],
)
def test_the_fused_experts_equal_plain_ones(triton_matmuls, widths, dtype, error, form):
    if dtype == torch.float16 and "limit" in FUSED_FORMS[form]:
        error = 0.04  # it rounds some values across the limit, where the slope jumps
    kernel = FusedKernel(triton_experts.activate, triton_experts.differentiate)
    for name, (found, exact) in fused_and_exact(kernel, triton_matmuls, dtype, *widths, **FUSED_FORMS[form]).items():
        assert (found - exact).norm() < error * exact.norm(), name


@pytest.mark.parametrize("operation", ["fused_experts", "grouped", "grouped_weight_gradient"])
def test_every_tiling_passes_its_check_in_the_table(operation):
    cfg = replace(
        tiny_moe(num_experts=3, ffn_hidden_size=136), hidden_size=160, kernels=KernelsConfig(fused_experts="triton")
    )
    problem = Problem(shapes_of(cfg.resolved(), Workload(seq_len=100, micro_batches=1), Mesh.alone()), HOST, None)
    entry = TABLE[operation]
    for narrowed in entry.problems(problem):
        candidates = entry.candidates("triton", narrowed)
        assert len(candidates) >= 4
        assert [try_candidate(operation, each, narrowed).fault for each in candidates] == [None] * len(candidates)


@pytest.mark.parametrize(("vocab", "spread"), [(50, 1), (4096, 1), (9001, 1), (9001, 300)])
def test_the_softmax_equals_cross_entropy_and_leaves_spare_columns_alone(vocab, spread):
    padded = spread * torch.randn(5, vocab + 7)
    logits, spare = padded[:, :vocab], padded[:, vocab:].clone()
    targets, weights = torch.tensor([0, vocab - 1, 7, 7, vocab // 2]), torch.tensor([1, 0.5, 0, 2, 1])
    leaf = logits.clone().requires_grad_()
    expected = (cross_entropy(leaf, targets, reduction="none") * weights).sum()
    loss = Softmax(kernels.softmax_statistics, kernels.softmax_gradient).step(logits, targets, weights, Peers(), 0)
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(logits, torch.autograd.grad(expected, leaf)[0], atol=1e-4, rtol=1e-4)
    assert torch.equal(padded[:, vocab:], spare)


def test_a_target_on_another_rank_is_not_picked_here():
    logits, columns = torch.randn(3, 40).bfloat16(), torch.tensor([-1, 40, 39])
    lse, picked = kernels.softmax_statistics(logits, columns)
    torch.testing.assert_close(lse, logits.float().logsumexp(1))
    assert picked.tolist() == [0, 0, logits[2, 39].item()]


def test_the_loss_kernel_passes_its_check_in_the_table():
    shapes = shapes_of(
        replace(tiny_moe(), z_loss_coeff=1e-4).resolved(), Workload(seq_len=10, micro_batches=1), Mesh.alone()
    )
    assert try_kernel("loss", "triton", Problem(shapes, HOST, None)).fault is None
