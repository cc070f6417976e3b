"""Which FP8 recipe a model takes, and that a run keeps it."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch

from megatron_pp import ConfigError, KernelsConfig, LoRAConfig, MoEConfig, PackedModel, apply_lora_to_model
from megatron_pp.autotune import fp8_recipe
from megatron_pp.autotune.choice import Choice
from megatron_pp.autotune.measure import try_kernel
from megatron_pp.autotune.shapes import shapes_of
from megatron_pp.checkpoint.search import peek_checkpoint
from megatron_pp.config.overrides.apply import apply_overrides
from megatron_pp.device import fp8_support
from megatron_pp.device.accelerator import HOST
from megatron_pp.distributed.mesh import Mesh
from megatron_pp.kernels.fp8 import linear
from megatron_pp.kernels.problem import Problem
from megatron_pp.outline import Outline
from megatron_pp.parallel.partition.pipeline_stages import Workload
from megatron_pp.train.state.resume import changed_settings
from tests.evaluation.runs import scores_of
from tests.helpers import OPTIM, random_batch, run, tiny_experiment, tiny_model, tiny_moe
from tests.kernels.test_fp8 import BLOCKS, in_fp8, model_of_blocks

ADA, HOPPER, B200, RTX_5090 = (8, 9), (9, 0), (10, 0), (12, 0)
EXPERTS = {"moe": MoEConfig(num_experts=4, top_k=2, ffn_hidden_size=128)}


@pytest.fixture
def recipe_on(monkeypatch):
    """Chooses for a pretend GPU, on which the kernels of the `broken` recipes fail their correctness check."""

    def choose(gpu, kept=None, cuda="13.0", broken=(), **changes):
        def choose_kernels(_cfg, _optim_cfg, problem, *_):
            if problem.shapes.fp8_recipe in broken:
                raise ConfigError("its output is off")
            return Choice({}, {})

        monkeypatch.setattr(fp8_support, "capability", lambda _: gpu)
        monkeypatch.setattr(torch.version, "cuda", cuda)
        monkeypatch.setattr(fp8_recipe, "choose_kernels", choose_kernels)
        cfg, mesh = tiny_model(**BLOCKS | {"params_dtype": "bfloat16", "fp8": True} | changes).resolved(), Mesh.alone()
        problem = Problem(shapes_of(cfg, None, mesh), torch.device("cuda"), None)
        return fp8_recipe.choose_recipe_and_kernels(cfg, None, problem, Outline(cfg).distinct_layers, mesh, None, kept)[
            0
        ]

    return choose


@pytest.mark.parametrize(
    ("gpu", "changes", "expected"),
    [
        (ADA, {}, "row"),
        (HOPPER, {}, "block"),
        (HOPPER, EXPERTS, "block"),
        (B200, EXPERTS, "mxfp8"),
        (RTX_5090, {}, "mxfp8"),
        (RTX_5090, EXPERTS, "row"),
        (HOPPER, {"cuda": "12.8"}, "row"),
        (HOPPER, {"ffn_hidden_size": 160}, "row"),
        (B200, {"ffn_hidden_size": 160}, "mxfp8"),
        (B200, {"ffn_hidden_size": 144}, "row"),
        (HOPPER, {"moe": MoEConfig(num_experts=4, ffn_hidden_size=64)}, "row"),
        (HOPPER, {"moe": MoEConfig(num_experts=4, ffn_hidden_size=20)}, "block"),  # they stay in bf16 under any
        (HOPPER, EXPERTS | {"kernels": KernelsConfig(fp8_grouped="torch")}, "row"),
        (HOPPER, {"kernels": KernelsConfig(fp8_linear="transformer_engine")}, None),
        (HOPPER, {"kernels": KernelsConfig(fp8_linear="transformer_engine"), "kept": "row"}, None),
        (HOPPER, {"kept": "row"}, "row"),
        (B200, {"kept": "block", "fp8_recipe": "mxfp8"}, "mxfp8"),
        (HOPPER, {"kept": "block", "fp8": False}, None),
    ],
)
def test_the_recipe_is_the_one_asked_for_or_the_runs_own_or_the_best_that_fits(recipe_on, gpu, changes, expected):
    assert recipe_on(gpu, **changes) == expected


def test_only_an_unset_recipe_gives_way_when_its_kernels_fail(recipe_on, caplog):
    assert recipe_on(HOPPER, broken=["block"]) == "row" and "block recipe does not work here" in caplog.text
    for asked in ({"kept": "block"}, {"fp8_recipe": "block"}):
        with pytest.raises(ConfigError, match="its output is off"):
            recipe_on(HOPPER, broken=["block"], **asked)


@pytest.mark.parametrize(
    ("gpu", "changes", "message"),
    [
        (HOPPER, {"fp8_recipe": "mxfp8"}, "=mxfp8 cannot be honoured: .* needs Blackwell.*fp8_recipe=block"),
        (B200, {"kept": "block"}, "was trained with model_cfg.fp8_recipe=block.* needs Hopper.*fp8_recipe=mxfp8"),
        (HOPPER, {"fp8_recipe": "block", "cuda": "12.8"}, "CUDA 12.9 or newer.*fp8_recipe=row"),
        (HOPPER, {"fp8_recipe": "block", "ffn_hidden_size": 192}, "multiples of 128, .*mlp.down has 192 inputs"),
        (HOPPER, {"fp8_recipe": "row", "moe": MoEConfig(ffn_hidden_size=20)}, "experts.gate_up has 40 outputs.*=bf16"),
        (
            HOPPER,
            {"fp8_recipe": "block", **EXPERTS, "kernels": KernelsConfig(fp8_grouped="torch")},
            "fp8_grouped=torch",
        ),
        (HOPPER, {"fp8_recipe": "row", "kernels": KernelsConfig(fp8_linear="transformer_engine")}, "has no effect"),
        (HOPPER, {"fp8_recipe": "row", "fp8": False}, "has no effect without model_cfg.fp8=true"),
    ],
)
def test_a_recipe_that_cannot_be_followed_is_refused_with_its_cause(recipe_on, gpu, changes, message):
    with pytest.raises(ConfigError, match=message):
        recipe_on(gpu, **changes)


def test_a_cpu_emulates_only_when_it_is_asked_to():
    with pytest.raises(ConfigError, match=r"model_cfg\.fp8_recipe"):
        PackedModel(tiny_model(params_dtype="bfloat16", fp8=True))
    assert PackedModel(in_fp8(tiny_model())).model_cfg.fp8_recipe == "row"


@pytest.mark.parametrize("operation", ["grouped", "grouped_weight_gradient"])
def test_a_pin_for_bf16_experts_is_refused_if_they_multiply_in_fp8(operation):
    cfg = model_of_blocks("moe")
    assert operation not in PackedModel(in_fp8(cfg, "row"), OPTIM).kernels
    with pytest.raises(ConfigError, match=f"kernels.{operation}=loop would have no effect, as the experts multiply"):
        PackedModel(in_fp8(cfg, "row", **{operation: "loop"}), OPTIM)
    with_adapters = replace(in_fp8(cfg, "row", **{operation: "loop"}), lora=LoRAConfig(rank=2))
    assert PackedModel(with_adapters, OPTIM).kernels[operation] == "loop"


def test_an_adapter_takes_the_recipe_of_a_base_whose_experts_stay_in_bf16():
    adapted = apply_lora_to_model(PackedModel(in_fp8(tiny_moe())), LoRAConfig(rank=2))
    assert adapted.model_cfg.fp8_recipe == "row" and adapted.kernels["fp8_grouped"] == "bf16"


def prefer(monkeypatch, recipe):
    monkeypatch.setattr(fp8_support, "preferred_recipes", lambda _: [recipe, "row"])


def experiment(dataset, folder, *overrides):
    exp = tiny_experiment(dataset, folder, "train_iters=3", "global_batch_size=2", *overrides)
    return replace(exp, model_cfg=in_fp8(model_of_blocks("dense")))


def newest(folder):
    return peek_checkpoint(Path(folder, "checkpoints"))


def as_an_earlier_release_saved_it(checkpoint):
    manifest = checkpoint.manifest
    del manifest.model_cfg["fp8_recipe"]
    manifest.extra.get("experiment", {}).get("model_cfg", {}).pop("fp8_recipe", None)
    manifest.write(checkpoint.folder)


@pytest.mark.parametrize("first", ["block", "row"])
def test_a_resumed_run_keeps_its_recipe_where_another_is_preferred(dataset, tmp_path, monkeypatch, first):
    prefer(monkeypatch, first)
    unbroken = run(experiment(dataset, tmp_path / "unbroken"))
    run(experiment(dataset, tmp_path / "run", "exit_at_iter=1"))
    if first == "row":
        as_an_earlier_release_saved_it(newest(tmp_path / "run"))
    prefer(monkeypatch, "mxfp8")
    resumed = run(experiment(dataset, tmp_path / "run"))
    assert newest(tmp_path / "run").manifest.model_cfg["fp8_recipe"] == first
    assert [line.get("loss") for line in resumed] == [line.get("loss") for line in unbroken]


@pytest.mark.parametrize("first", ["block", "row"])
def test_eval_keeps_the_runs_recipe_even_if_its_experts_stayed_in_bf16(dataset, tmp_path, monkeypatch, first):
    prefer(monkeypatch, first)
    exp = experiment(dataset, tmp_path / "run", "train_iters=1", "eval_iters=1")
    exp.model_cfg.moe = MoEConfig(num_experts=2, ffn_hidden_size=20)
    run(exp)
    if first == "row":
        as_an_earlier_release_saved_it(newest(tmp_path / "run"))
    prefer(monkeypatch, "mxfp8")
    in_bf16 = ["fp8=false"]
    other = ["fp8_recipe=mxfp8", "kernels.fp8_grouped=bf16"]
    used, real = set(), linear.cast_input
    monkeypatch.setattr(linear, "cast_input", lambda recipe, x: used.add(recipe) or real(recipe, x))
    for overrides, expected in ([], {first}), (in_bf16, set()), (other, {"mxfp8"}):
        used.clear()
        scores_of(tmp_path, tmp_path / "run", *overrides)
        assert used == expected


@pytest.mark.parametrize("operation", ["fp8_linear", "fp8_grouped"])
def test_the_start_up_check_finds_a_kernel_that_reads_another_blocks_scale(monkeypatch, operation):
    cfg = in_fp8(model_of_blocks("moe", hidden_size=256), "block").resolved()
    problem, real = Problem(shapes_of(cfg, Workload(64, 1), Mesh.alone()), HOST, None), linear.cast_weight
    assert try_kernel(operation, "torch", problem).fault is None

    def with_rows_of_scales_reversed(weight, scaling):
        return tuple(each.flip(-2) if each.dtype == torch.float32 else each for each in real(weight, scaling))

    monkeypatch.setattr(linear, "cast_weight", with_rows_of_scales_reversed)
    assert "is off by" in try_kernel(operation, "torch", problem).fault


def test_a_model_of_ones_own_loop_goes_on_with_its_checkpoints_recipe(tmp_path, monkeypatch):
    cfg, batches = in_fp8(model_of_blocks("moe")), [random_batch(0)]
    saved = PackedModel(cfg, OPTIM)
    saved.save_checkpoint(tmp_path / "saved")
    prefer(monkeypatch, "block")
    unset, asked = PackedModel(cfg, OPTIM), PackedModel(replace(cfg, fp8_recipe="block"), OPTIM)
    unset.load_checkpoint(tmp_path / "saved", weights_only=True)
    unset.evaluate(batches)
    assert unset.model_cfg.fp8_recipe == "block"
    for model, expected in ((unset, "row"), (asked, "block")):
        model.load_checkpoint(tmp_path / "saved")
        model.save_checkpoint(tmp_path / expected)
        assert peek_checkpoint(tmp_path / expected).manifest.fp8_recipe() == expected
        layer = model.stages[0].module.get_submodule("layers.0")
        assert {each.matmuls.convert.recipe for each in (layer.attention.out, layer.mlp.experts.down)} == {expected}
    assert unset.forward_backward(batches).loss == saved.forward_backward(batches).loss


def test_a_resume_reports_a_change_of_the_recipe_that_is_in_effect(dataset, tmp_path):
    exp = experiment(dataset, tmp_path / "run", "exit_at_iter=1")
    run(apply_overrides(exp, ["fp8_recipe=block"]))
    for overrides, expected in ([], []), (["fp8_recipe=mxfp8"], [("model_cfg.fp8_recipe", "block", "mxfp8")]):
        changes = changed_settings(newest(tmp_path / "run"), apply_overrides(exp, overrides))
        assert [change for change in changes if "fp8" in change[0]] == expected
