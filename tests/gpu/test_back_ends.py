"""FP8, the fused experts and Apex against the plain path."""

from functools import partial

import pytest
import torch

from megatron_pp.autotune.table import TABLE
from megatron_pp.device.accelerator import HOST
from megatron_pp.device.fp8_support import why_no_matmul
from megatron_pp.kernels import apex
from megatron_pp.kernels.fp8 import transformer_engine
from megatron_pp.kernels.fp8.linear import RECIPES
from tests.gpu.compare import (
    BF16_ERROR,
    COMPILED,
    ERRORS,
    MOE,
    assert_near,
    assert_similar_curve,
    random,
    with_gradients,
)
from tests.gpu.table_cases import problems_of
from tests.helpers import BF16, assert_same_curve

pytestmark = pytest.mark.gpu

# Rounding normal values costs 2.7% in E4M3 and 5.3% in E5M2, and a matmul has two such factors.
FP8_ERROR = 0.08
FUSED = TABLE["fused_experts"].kernels
# Block scales and QuACK need widths of 128. These tests are not about tuning, which would take a minute in each.
WIDE = "model_cfg.hidden_size=128", "model_cfg.ffn_hidden_size=128", "model_cfg.init_std=0.05", "tuning_seconds=0"
WIDE_MOE = *MOE, "model_cfg.moe.ffn_hidden_size=128"


@pytest.mark.parametrize("tokens", [256, 37, 0])
@pytest.mark.parametrize("size", [1e-6, 1e4], ids=["tiny", "huge"])  # both outside FP8's range, unless scaled
def test_fp8_matmuls_are_near_the_exact_ones(device, needs, tokens, size):
    needs(transformer_engine.require)
    x, weight, grad = random(tokens, 48) * size, random(80, 48), random(tokens, 80) * size
    before = random(80, 48, dtype=torch.float32) * size**2 * 10
    total = before.to(device, copy=True)
    transformer_engine.add_weight_gradient(total, grad.to(device), x.to(device))
    assert_near(total.cpu() - before, grad.double().T @ x.double(), FP8_ERROR)
    assert_near(transformer_engine.project(x.to(device), weight.to(device)), x.double() @ weight.double().T, FP8_ERROR)
    found = transformer_engine.input_gradient(grad.to(device), weight.to(device))
    assert_near(found, grad.double() @ weight.double(), FP8_ERROR)


@pytest.mark.parametrize(("operation", "width"), [("project", 48), ("input_gradient", 80)])
def test_fp8_ops_return_what_their_fakes_promise(device, needs, operation, width):
    needs(transformer_engine.require)
    inputs = random(37, width).to(device), random(80, 48).to(device)
    torch.library.opcheck(getattr(transformer_engine, operation), inputs, test_utils=("test_schema", "test_faketensor"))


@pytest.mark.parametrize("kind", [(), WIDE_MOE], ids=["dense", "moe"])
@pytest.mark.parametrize("recipe", [*RECIPES, "transformer_engine"])
def test_compiled_fp8_training_follows_bf16_and_resumes_without_it(device, needs, on_gpus, recipe, kind):
    choice = f"model_cfg.fp8_recipe={recipe}"
    if recipe == "transformer_engine":
        needs(transformer_engine.require)
        choice = f"kernels.fp8_linear={recipe}"
    elif reason := why_no_matmul(recipe, device):
        pytest.skip(reason)
    on_gpus = partial(on_gpus, 1, BF16, *WIDE, *kind)
    plain = on_gpus(folder="plain")
    stopped = on_gpus(COMPILED, "model_cfg.fp8=true", choice, "trainer_cfg.exit_at_iter=8")
    assert stopped[0]["loss"] != plain[0]["loss"]
    assert_similar_curve(on_gpus(), plain, 0.04)


@pytest.mark.parametrize("kind", [(), ("model_cfg.lora.rank=8",)], ids=["full", "lora"])
@pytest.mark.parametrize("kernel", FUSED)
def test_compiled_training_with_fused_experts_follows_a_loop_over_them(device, on_gpus, kernel, kind):
    model = "lora" if kind else "aligned"
    if reason := next(filter(None, map(FUSED[kernel].why_not, problems_of("fused_experts", model, device))), None):
        pytest.skip(reason)
    on_gpus = partial(on_gpus, 1, BF16, *WIDE, *WIDE_MOE, *kind)
    plain = on_gpus("kernels.grouped=loop", folder="plain")
    assert_similar_curve(on_gpus(COMPILED, f"kernels.fused_experts={kernel}"), plain)


@pytest.mark.parametrize("weight_dtype", ERRORS)
@pytest.mark.parametrize("x_dtype", ERRORS)
def test_apex_rms_norm_equals_the_plain_one(device, needs, x_dtype, weight_dtype):
    needs(apex.require_norm)
    inputs, grad = (random(2, 9, 96, dtype=x_dtype), random(48, dtype=weight_dtype)), random(2, 9, 48)

    def plain(x, weight):
        return torch.nn.functional.rms_norm(x[..., :48], (48,), weight, 0.1)

    found = with_gradients(lambda x, weight: apex.rms_norm(x[..., :48], weight, 0.1), inputs, grad, device)
    assert found[0].dtype == weight_dtype
    for tensor, exact in zip(found, with_gradients(plain, inputs, grad, HOST, torch.float64), strict=True):
        assert_near(tensor, exact, max(ERRORS[x_dtype], ERRORS[weight_dtype]))


@pytest.mark.parametrize("divisor", [None, 30.0])
def test_apex_adamw_equals_pytorchs(device, needs, divisor):
    needs(apex.require_adam)
    settings = {"lr": 0.1, "betas": (0.8, 0.9), "eps": 0.01, "weight_decay": 0.2}
    exact = [random(size, dtype=torch.float32) for size in (70_001, 3, 0)]
    masters = [weight.to(device, copy=True) for weight in exact]
    moments = [[torch.zeros_like(master) for master in masters] for _ in range(2)]
    optimizer = torch.optim.AdamW(exact, **settings)
    for update in (1, 2, 3):
        grads = [random(len(weight), dtype=torch.float32, seed=update) for weight in exact]
        for weight, grad in zip(exact, grads, strict=True):
            weight.grad = grad / (divisor or 1)
        optimizer.step()
        apex.adamw_step(masters, [g.to(device) for g in grads], *moments, update=update, divisor=divisor, **settings)
    torch.testing.assert_close([master.cpu() for master in masters], exact)


@pytest.mark.parametrize(
    ("require", "choice"),
    [(apex.require_norm, "model_cfg.kernels.norm=apex"), (apex.require_adam, "model_cfg.kernels.update=apex")],
    ids=["norm", "adam"],
)
def test_training_with_apex_is_the_same_and_resumes_without_it(needs, on_gpus, require, choice):
    needs(require)
    on_gpus(1, choice, "trainer_cfg.exit_at_iter=8")
    assert_same_curve(on_gpus(1), on_gpus(1, folder="plain"))


def test_apex_norms_compile_without_a_graph_break(needs, on_gpus):
    needs(apex.require_norm)
    found = on_gpus(1, BF16, COMPILED, "model_cfg.kernels.norm=apex")
    assert_similar_curve(found, on_gpus(1, BF16, folder="plain"), BF16_ERROR)
