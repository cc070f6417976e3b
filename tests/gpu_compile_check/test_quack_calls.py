"""Our calls to QuACK, with its own PyTorch references in the place of its kernels.

That checks what we pass: layouts, indices, groups and interleaving. `gpu_compile_check.candidate_builds` compiles
the kernels.
"""

import functools
from dataclasses import replace

import pytest
import torch

from megatron_pp.kernels.cute_dsl import load_cute_dsl
from megatron_pp.kernels.moe import grouped_gemm
from megatron_pp.kernels.moe.fused_experts import PLAIN, FusedKernel
from megatron_pp.kernels.moe.tilings import QUACK_TILES
from tests.kernels.expert_cases import SIDES, found_and_exact, fused_and_exact, random_choices


@pytest.fixture
def named(monkeypatch):
    """Looks up a function of quack_experts, with a tile bound."""
    load_cute_dsl()
    from quack import gemm_interface as quack

    from megatron_pp.kernels.moe import quack_experts

    def gemm(a, b, out, c=None, *, config, add_to_output=False, concat_layout=None, **groups):
        assert all(each.dtype == torch.int32 for each in groups.values() if each is not None)
        if concat_layout == ("out",) and out.stride(-1) != 1:  # the reference's own result is always row-major
            result = quack.gemm_ref(a, b, **groups)
            result = torch.cat([result[..., 0::2], result[..., 1::2]], dim=-1)
        else:
            result = quack.gemm_ref(a, b, concat_layout=concat_layout, **groups)
        out.copy_(result + (0 if c is None else c) + (out if add_to_output else 0))

    def gemm_act(*operands, tuned, config, **rest):
        return quack.gemm_act_ref(*operands, **rest)

    def gemm_dact(a, b, pre, activation, *, colvec_scale, colvec_reduce, tuned, config, dynamic_scheduler, **groups):
        with torch.enable_grad():
            of_pre, activated = quack.gemm_dact_ref(a, b.detach(), pre.detach(), activation, **groups)
        sums = (activated * quack.gemm_ref(a, b, **groups)).sum(1)
        return of_pre * colvec_scale[:, None], activated.detach() * colvec_scale[:, None], sums.detach()

    monkeypatch.setattr(quack_experts, "_gemm", gemm)
    monkeypatch.setattr(quack, "gemm_act", gemm_act)
    monkeypatch.setattr(quack, "gemm_dact", gemm_dact)
    torch.manual_seed(0)
    return lambda name: functools.partial(getattr(quack_experts, name), tile=QUACK_TILES[0])


def matmuls_of(named):
    return replace(
        grouped_gemm.gathering(named("multiply_groups")), add_weight_gradient=named("add_grouped_weight_gradient")
    )


@pytest.mark.parametrize("sides", SIDES)
def test_grouped_matmuls_and_their_gradients(named, sides):
    for found, exact in found_and_exact(matmuls_of(named), random_choices(50, 3, 3), 3, (24, 16), sides, torch.float32):
        torch.testing.assert_close(found, exact, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("rank", [0, 8])
def test_the_fused_experts(named, rank):
    kernel = FusedKernel(named("activate"), PLAIN.differentiate if rank else named("differentiate"))
    for name, (found, exact) in fused_and_exact(kernel, matmuls_of(named), torch.float32, 16, 24, rank).items():
        assert (found - exact).norm() < 1e-5 * exact.norm(), name
