"""Each FP8 recipe on a GPU, against the plain implementation that the CPU's emulation is tested with."""

from functools import partial

import pytest
import torch

from megatron_pp.device import fp8_support
from megatron_pp.device.accelerator import HOST, capability
from megatron_pp.kernels.fp8 import casts as fp8_casts
from megatron_pp.kernels.fp8 import experts, linear
from megatron_pp.kernels.moe.routes import Routes
from tests.gpu.compare import COMPILED, assert_near, assert_similar_curve
from tests.helpers import BF16
from tests.kernels.plain_fp8 import RECIPES, expert_matmuls, extreme, matmuls, uneven

pytestmark = pytest.mark.gpu

# A bf16 result is off by 0.0017, and Hopper's accumulator adds to that. One more rounding to FP8 would be 0.027.
ERROR = 0.006
WIDTHS = {"row": (272, 400), "block": (384, 640), "mxfp8": (288, 416)}


@pytest.fixture(params=RECIPES)
def recipe(request, device):
    if reason := fp8_support.why_no_matmul(request.param, device):
        pytest.skip(reason)
    torch.manual_seed(0)
    return request.param


def three_matmuls(matmuls, device, x, weight, grad, *groups):
    x, weight, grad = (each.to(device) for each in (x, weight, grad))
    converted, total = matmuls.convert(weight), torch.ones(weight.shape, device=device)
    matmuls.add_weight_gradient(total, grad, x, *groups)
    backwards = (each.backwards() for each in groups)
    return (
        matmuls.project(x, weight, *groups, *converted),
        matmuls.input_gradient(grad, weight, *backwards, *converted),
        total - 1,
    )


@pytest.mark.parametrize("tokens", [1, 37, 777])
def test_a_linears_three_matmuls_match_the_plain_recipe(device, recipe, tokens):
    outputs, inputs = WIDTHS[recipe]
    x, weight, grad = uneven(tokens, inputs), uneven(outputs, inputs), uneven(tokens, outputs)
    weight[128:256, :128] *= 8  # or most blocks would have the same scale
    found = three_matmuls(linear.matmuls(recipe), device, x, weight, grad)
    for tensor, exact in zip(found, matmuls(recipe, x, weight, grad), strict=True):
        assert_near(tensor, exact, ERROR)


@pytest.mark.parametrize("side", ["from_tokens", "to_tokens"])
@pytest.mark.parametrize("kernel", ["torch", *fp8_support.TILINGS], ids=str)
def test_the_experts_three_matmuls_match_the_plain_recipe(device, recipe, kernel, side):
    """The experts have 0, 1, 128, 391 and 0 rows."""
    if kernel == "torch":
        if reason := fp8_support.why_no_grouped_matmul(recipe, device):
            pytest.skip(reason)
        matmuls = experts.matmuls(recipe, is_emulated=device == HOST)
    elif reason := "needs a GPU" if device == HOST else fp8_support.why_no_triton_matmul(recipe):
        pytest.skip(reason)
    else:
        from megatron_pp.kernels.fp8 import triton_grouped_gemm

        matmuls = triton_grouped_gemm.matmuls(recipe, kernel)
    chosen = torch.tensor([1] + [2] * 128 + [3] * 391)[torch.randperm(520)].view(260, 2)
    on_host, groups = (getattr(Routes.of(chosen.to(place), 5), side) for place in (HOST, device))
    outputs, inputs = WIDTHS[recipe]
    x, grad = uneven(260 if groups.takes_tokens else 520, inputs), uneven(260 if groups.gives_tokens else 520, outputs)
    operands = x, uneven(5, outputs, inputs), grad
    found = three_matmuls(matmuls, device, *operands, groups)
    for tensor, exact in zip(found, expert_matmuls(recipe, *operands, on_host), strict=True):
        assert_near(tensor, exact, ERROR)


@pytest.mark.parametrize("name", RECIPES)
def test_tritons_and_inductors_casts_give_the_cpus_numbers(gpu, name):
    """The casts need no tensor cores, so any GPU with FP8 checks those of every recipe."""
    if capability(gpu) < (8, 9):
        pytest.skip("needs Ada or newer")
    torch.manual_seed(0)
    (activations, weights, _), x = linear.RECIPES[name], extreme(*WIDTHS[name])
    rows = partial(fp8_casts.cast_rows, scaling=activations)
    casts = [
        (rows, rows, activations),
        (rows, torch.compile(rows, fullgraph=True, dynamic=False), activations),
        (*[partial(fp8_casts.cast_columns, scaling=activations)] * 2, activations),
        (*[lambda x: linear.copy_for(fp8_casts.cast_weight(x, weights), True)] * 2, weights),
        (*[lambda x: linear.copy_for(fp8_casts.cast_weight(x, weights), False)] * 2, weights),
    ]
    for on_cpu, on_gpu, scaling in casts:
        found = fp8_casts.restore(on_gpu(x.to(gpu)), scaling)
        assert torch.equal(found.cpu(), fp8_casts.restore(on_cpu(x), scaling))
    packed = fp8_casts.pack(x.to(gpu))
    assert torch.equal(packed.cpu(), fp8_casts.pack(x))
    unpacked = fp8_casts.unpack(packed, torch.empty_like(x, device=gpu))
    assert torch.equal(unpacked.cpu(), fp8_casts.unpack(packed.cpu(), torch.empty_like(x)))


@pytest.mark.parametrize("bad", [torch.inf, torch.nan])
def test_a_gradient_that_is_not_finite_stays_so(device, recipe, bad):
    """A GPU's cast saturates, and its maximum passes over NaN. Neither may hide a step that must be skipped."""
    x, weight, grad = uneven(5, 128), uneven(128, 128), uneven(5, 128)
    grad[2, 7] = bad
    _, grad_input, grad_weight = three_matmuls(linear.matmuls(recipe), device, x, weight, grad)
    assert (
        not grad_input[2].isfinite().any() and not grad_weight[7].isfinite().any() and grad_input[:2].isfinite().all()
    )


@pytest.mark.parametrize("layout", ["tp=2", "zero=3"])
def test_two_gpus_that_gather_in_fp8_follow_one(on_gpus, recipe, layout):
    wide = "hidden_size=256", "model_cfg.ffn_hidden_size=256", "num_query_groups=4", "num_layers=1", "init_std=0.03"
    settings = BF16, *wide, "fp8=true", f"fp8_recipe={recipe}", "tuning_seconds=0", "global_batch_size=2", "lr=1e-3"
    found = on_gpus(2, *settings, COMPILED, f"model_cfg.parallel.{layout}")
    assert_similar_curve(found, on_gpus(1, *settings, folder="alone"), 0.04)
