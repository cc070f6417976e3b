"""Each FP8 recipe, as a CPU emulates it, against the plain implementation in plain_fp8.py."""

import functools
import itertools
from dataclasses import replace

import pytest
import torch
from torch.nn.functional import ScalingType

from megatron_pp import CompileConfig, KernelsConfig, LoRAConfig, PackedModel, apply_lora_to_model
from megatron_pp.kernels.fp8 import casts as fp8_casts
from megatron_pp.kernels.fp8 import experts, linear
from megatron_pp.kernels.moe.routes import Routes
from megatron_pp.parallel.partition.pipeline_stages import Workload
from tests.helpers import OPTIM, gradients_of, random_batch, tiny_model, tiny_moe
from tests.kernels import plain_fp8
from tests.kernels.plain_fp8 import RECIPES, assert_within_bf16, extreme, found_matmuls, uneven
from tests.long import long_except

SMALL = Workload(seq_len=32, micro_batches=1)
BATCHES = [random_batch(seed) for seed in range(3)]
WIDTHS = {"row": (48, 208), "block": (256, 640), "mxfp8": (96, 160)}
BLOCKS = {"hidden_size": 128, "ffn_hidden_size": 128, "num_query_groups": 4, "num_layers": 1, "init_std": 0.05}
"""The smallest sizes that every recipe takes."""


def in_fp8(cfg, recipe=None, **pins):
    kernels = KernelsConfig(**({} if recipe else {"fp8_linear": "torch"}) | pins)
    return replace(cfg, params_dtype="bfloat16", fp8=True, fp8_recipe=recipe, kernels=kernels)


def model_of_blocks(kind, **changes):
    """Every token goes to every expert, since rounding could tip a router's choice."""
    if kind == "dense":
        return tiny_model(**BLOCKS | changes)
    return replace(tiny_moe(ffn_hidden_size=128, top_k=4), **BLOCKS | changes)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize("tokens", [1, 37, 300])
@pytest.mark.parametrize("recipe", RECIPES)
def test_a_linears_three_matmuls_match_the_plain_recipe(recipe, tokens):
    outputs, inputs = WIDTHS[recipe]
    operands = uneven(tokens, inputs), uneven(outputs, inputs), uneven(tokens, outputs)
    assert_within_bf16(found_matmuls(linear.matmuls(recipe), *operands), plain_fp8.matmuls(recipe, *operands))


@pytest.mark.parametrize("recipe", ["block", "mxfp8"])
def test_a_linears_outputs_may_end_inside_a_block(recipe):
    operands = uneven(37, 256), uneven(208, 256), uneven(37, 208)
    assert_within_bf16(found_matmuls(linear.matmuls(recipe), *operands), plain_fp8.matmuls(recipe, *operands))


@pytest.mark.parametrize("side", ["from_tokens", "to_tokens"])
@pytest.mark.parametrize("recipe", RECIPES)
def test_the_experts_three_matmuls_match_the_plain_recipe(recipe, side):
    (outputs, inputs), chosen = WIDTHS[recipe], torch.tensor([1] + [2] * 128 + [3] * 131)
    groups = getattr(Routes.of(chosen[torch.randperm(260)].view(130, 2), 5), side)
    x, grad = uneven(130 if groups.takes_tokens else 260, inputs), uneven(260 if groups.takes_tokens else 130, outputs)
    operands = x, uneven(5, outputs, inputs), grad, groups
    found = found_matmuls(experts.matmuls(recipe, is_emulated=True), *operands)
    assert_within_bf16(found, plain_fp8.expert_matmuls(recipe, *operands))


@pytest.mark.parametrize("recipe", RECIPES)
def test_each_operand_is_scaled_in_the_recipes_own_tiles(recipe):
    """Scales are powers of two, so only values that are far smaller than their neighbours tell the recipes apart."""
    x, (activations, weights, _) = extreme(256, 384), linear.RECIPES[recipe]
    converted = linear.Convert(recipe)(x)
    sent = plain_fp8.rounded(x, (1, 16))
    casts = [
        (fp8_casts.cast_rows(x, activations), activations, x, plain_fp8.ACTIVATION_TILES),
        (fp8_casts.cast_columns(x, activations), activations, x.T, plain_fp8.ACTIVATION_TILES),
        (linear.copy_for(converted, True), weights, sent, plain_fp8.WEIGHT_TILES),
        (linear.copy_for(converted, False), weights, sent.T, plain_fp8.WEIGHT_TILES),
    ]
    for cast, scaling, matrix, tiles in casts:
        found = fp8_casts.restore(cast, scaling).double()
        assert [name for name in RECIPES if torch.equal(found, plain_fp8.rounded(matrix, tiles[name]))] == [recipe]


def test_mxfp8_scales_lie_where_cublas_reads_them():
    rows, runs = 200, 6
    exponents = torch.randint(-40, 40, (rows, runs))
    scales = fp8_casts.cast_rows(448 * 2.0 ** exponents.repeat_interleave(32, 1), "1x32").scales.flatten().tolist()
    assert len(scales) == 256 * 8
    for row, run in itertools.product(range(rows), range(runs)):
        tile = row // 128 * 2 + run // 4
        assert scales[tile * 512 + row % 32 * 16 + row % 128 // 32 * 4 + run % 4] == 127 + exponents[row, run]


@pytest.mark.parametrize("tokens", [1, 37, 256])
@pytest.mark.parametrize(("recipe", "widths"), [*WIDTHS.items(), ("block", (128, 128))])
def test_pytorchs_matmul_gets_the_layouts_and_scales_that_it_takes(monkeypatch, recipe, widths, tokens):
    """These are the checks of PyTorch's CUDA code. Its meta function, which then runs, repeats some of them."""
    real, calls = linear.scaled_mm, []

    def checked(a, b, **options):
        assert a.is_contiguous() and b.T.is_contiguous() and a.shape[1] % 16 == b.shape[1] % 16 == 0
        for side, rows in (("a", len(a)), ("b", b.shape[1])):
            scales, kind, steps = options[f"scale_{side}"], options[f"scale_recipe_{side}"], -(-a.shape[1] // 128)
            if kind == ScalingType.RowWise:
                assert scales.shape == ((rows, 1) if side == "a" else (1, rows)) and scales.stride(1) == 1
            elif kind == ScalingType.BlockWise1x128:
                assert (scales.shape, scales.stride()) == ((rows, steps), (1, rows)) and rows % 4 == 0
            elif kind == ScalingType.BlockWise128x128:
                assert (scales.shape, scales.stride()) == ((-(-steps // 4) * 4, rows // 128), (1, -(-steps // 4) * 4))
            else:
                assert scales.numel() == -(-rows // 128) * steps * 512 and scales.dtype == torch.float8_e8m0fnu
        calls.append(options["use_fast_accum"])
        return real(a, b, **options)

    monkeypatch.setattr(linear, "scaled_mm", checked)
    monkeypatch.setattr(fp8_casts, "runs_triton", lambda _: False)
    with torch.device("meta"):
        x, weight, grad = (
            torch.empty(shape).bfloat16() for shape in ((tokens, widths[1]), widths, (tokens, widths[0]))
        )
        found = found_matmuls(linear.matmuls(recipe), x, weight, grad)
    assert [each.shape for each in found] == [grad.shape, x.shape, weight.shape]
    assert calls == [False, recipe == "row", False]


@pytest.mark.parametrize("size", [1e-12, 1e12])
@pytest.mark.parametrize("recipe", RECIPES)
def test_a_tokens_result_depends_neither_on_its_size_nor_on_other_tokens(recipe, size):
    x, weight = (size * 10.0 ** torch.arange(-4, 4)[:, None] * torch.randn(8, 128)).bfloat16(), uneven(128, 128)
    x[3] = 0
    matmuls, exact = linear.matmuls(recipe), x.double() @ weight.double().T
    found = matmuls.project(x, weight, *matmuls.convert(weight))
    assert ((found - exact).norm(dim=1) <= 0.07 * exact.norm(dim=1)).all()
    assert torch.equal(matmuls.project(x[:2], weight, *matmuls.convert(weight)), found[:2])


@pytest.mark.parametrize("bad", [torch.inf, torch.nan])
@pytest.mark.parametrize("recipe", RECIPES)
def test_a_gradient_that_is_not_finite_stays_so(recipe, bad):
    x, weight, grad = uneven(5, 128), uneven(128, 128), uneven(5, 128)
    grad[2, 7] = bad
    _, grad_input, grad_weight = found_matmuls(linear.matmuls(recipe), x, weight, grad)
    assert (
        not grad_input[2].isfinite().any() and not grad_weight[7].isfinite().any() and grad_input[:2].isfinite().all()
    )
    assert not fp8_casts.unpack(fp8_casts.pack(grad), torch.empty_like(grad))[2, 7].isfinite()


VARIANTS = {
    "eager": {},
    "compiled": {"compile": CompileConfig(backend="aot_eager", fullgraph=True)},
    "inductor": {"compile": CompileConfig(fullgraph=True)},
    "recompute": {"recompute": "full"},
    "lora": {"lora": LoRAConfig(rank=3)},
    "all": {
        "lora": LoRAConfig(rank=3),
        "recompute": "full",
        "compile": CompileConfig(backend="aot_eager", fullgraph=True),
    },
}


@pytest.mark.parametrize(
    ("recipe", "kind", "variant"),
    long_except(
        itertools.product(RECIPES, ["dense", "moe"], VARIANTS),
        *itertools.product(RECIPES, ["dense", "moe"], ["eager"]),
        ("row", "moe", "lora"),
        ("block", "dense", "compiled"),
        ("block", "moe", "recompute"),
        ("mxfp8", "dense", "all"),
    ),
)
def test_training_follows_bf16(recipe, kind, variant):
    cfg = model_of_blocks(kind, params_dtype="bfloat16", **VARIANTS[variant])
    plain, model = (
        PackedModel(replace(cfg, compile=None), OPTIM),
        PackedModel(in_fp8(cfg, recipe), OPTIM, workload=SMALL),
    )
    assert model.kernels.get("fp8_grouped") == ("torch" if kind == "moe" else None)
    graphs = []
    for step in range(3):
        loss, exact = (each.forward_backward(BATCHES[:2]).loss for each in (model, plain))
        assert loss == pytest.approx(exact, rel=0.02) and loss != exact
        found = gradients_of(model)
        for name, gradient in gradients_of(plain).items() if step == 0 else ():
            assert (found[name] - gradient).norm() <= 0.3 * gradient.norm(), name
        model.optimizer_step()
        plain.optimizer_step()
        graphs.append(model.compiled_graphs)
    assert graphs == graphs[:1] * 3 and bool(graphs[0]) == bool(cfg.compile)


def counting(monkeypatch, name):
    """Returns a list that gets the shape of each tensor that this cast is given."""
    shapes, real = [], getattr(linear, name)
    monkeypatch.setattr(linear, name, lambda x, scaling: shapes.append(tuple(x.shape)) or real(x, scaling))
    return shapes


def test_every_weight_gradient_of_a_block_is_computed_in_fp8(monkeypatch):
    model, casts = PackedModel(in_fp8(model_of_blocks("moe"), "block"), OPTIM), counting(monkeypatch, "cast_columns")
    model.forward_backward(BATCHES[:1])
    assert len(casts) == 2 * (2 + 2 * 4)  # two operands; two linears of attention, and two of each expert


def test_a_weight_is_converted_once_after_each_change(monkeypatch, tmp_path):
    model = PackedModel(in_fp8(tiny_moe(ffn_hidden_size=32)), OPTIM, workload=SMALL, run_folder=tmp_path)
    casts = counting(monkeypatch, "cast_weight")

    def conversions():
        casts.clear()
        loss = model.evaluate(BATCHES).loss
        model.forward_backward(BATCHES)
        return len(casts), loss

    count, first_loss = conversions()
    assert count == 2 * 4  # layers; two linears of attention and two of the experts
    assert conversions() == (0, first_loss)
    model.save_checkpoint(tmp_path / "before")
    model.optimizer_step()
    count, loss = conversions()
    assert count == 8 and loss < first_loss
    model.load_checkpoint(tmp_path / "before")
    assert conversions() == (8, first_loss)


def test_adapters_stay_in_bf16_and_share_the_copies_of_their_base(monkeypatch):
    base = PackedModel(in_fp8(tiny_model(num_layers=1)))
    loss, adapted = base.evaluate(BATCHES).loss, apply_lora_to_model(base, LoRAConfig(rank=3))
    rows, weights = map(functools.partial(counting, monkeypatch), ("cast_rows", "cast_weight"))
    assert adapted.evaluate(BATCHES).loss == loss and not weights
    assert rows == [(32, 32), (32, 32), (32, 32), (32, 48)] * 3  # only the inputs of the base's four linears


@pytest.mark.parametrize("pins", [{}, {"fp8_grouped": "bf16"}])
def test_experts_that_cannot_take_fp8_are_warned_of_unless_that_is_pinned(pins, caplog, tmp_path):
    model = PackedModel(in_fp8(tiny_moe(), **pins), OPTIM, workload=SMALL, run_folder=tmp_path)
    assert model.kernels["fp8_grouped"] == "bf16" and model.forward_backward(BATCHES).loss > 0
    assert ("routed experts stay in bf16" in caplog.text) == (not pins)
