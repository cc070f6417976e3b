"""What the planner counts for FP8, against the tensors that the FP8 code makes."""

import pytest
import torch

from megatron_pp import ConfigError, PackedModel
from megatron_pp.config.overrides.apply import apply_overrides
from megatron_pp.kernels.fp8 import casts as fp8_casts
from megatron_pp.kernels.fp8 import linear
from megatron_pp.launch.dry_run import resolve_offline
from megatron_pp.launch.recipes import load_recipe
from megatron_pp.plan.auto_candidates import Candidates
from megatron_pp.plan.estimate import Estimate
from megatron_pp.plan.hardware import GPUS
from megatron_pp.plan.search import search
from megatron_pp.plan.weights import inventory_of
from megatron_pp.train.startup.starting_points import Findings
from megatron_pp.train.state.identity import RequestedExperiment
from tests.helpers import BF16, random_batch, tiny_experiment
from tests.kernels.plain_fp8 import RECIPES

NOTHING_FOUND = Findings()
WIDE = BF16, "hidden_size=256", "model_cfg.ffn_hidden_size=384", "model_cfg.num_layers=1"
EXPERTS = "model_cfg.moe={num_experts: 2, ffn_hidden_size: 128}"


def memory_of(exp, ranks=1):
    return Estimate(exp.resolved(ranks), ranks, GPUS["h100"])._memory


@pytest.mark.parametrize(
    "settings",
    [
        *([f"fp8_recipe={recipe}"] for recipe in RECIPES),
        ["fp8_recipe=block", EXPERTS],
        ["fp8_recipe=block", EXPERTS, "kernels.fp8_grouped=bf16"],
    ],
)
def test_the_planned_weights_have_the_fp8_copies_that_a_model_keeps(settings):
    exp = tiny_experiment("unread", "unwritten", *WIDE, "fp8=true", *settings)
    model = PackedModel(exp.model_cfg, exp.optim_cfg)
    model.evaluate([random_batch(0)])
    kept = sum(copy.nbytes for bucket in model._model.buckets for each in bucket._converted.values() for copy in each)
    in_bf16 = tiny_experiment("unread", "unwritten", *WIDE, *[EXPERTS] * (EXPERTS in settings))
    assert memory_of(exp).state[0].weights - memory_of(in_bf16).state[0].weights == pytest.approx(kept, rel=0.02)


@pytest.mark.parametrize("tp", [1, 4])
def test_a_planned_backward_has_room_for_the_largest_weight_gradients_casts_and_result(tp):
    exp = apply_overrides(load_recipe("llama3_8b"), [f"parallel.tp={tp}", "micro_batch_size=1"])
    plain, in_fp8 = (memory_of(apply_overrides(exp, [f"fp8={each}"]), 64).activations for each in ("false", "true"))
    grad, x = (torch.empty(8192, width, dtype=torch.bfloat16, device="meta") for width in (2 * 14336 // tp, 4096))
    casts = [fp8_casts.cast_columns(each, "1x128") for each in (grad, x)]
    made = linear._matmul(casts[0], "1x128", casts[1], "1x128", False).nbytes + sum(t.nbytes for c in casts for t in c)
    assert in_fp8.of(range(2)).backward - plain.of(range(2)).backward == pytest.approx(made, rel=0.03)


def test_auto_proposes_only_tensor_parallel_sizes_whose_widths_the_recipe_takes():
    def tp_sizes(*settings):
        exp = tiny_experiment("unread", "unwritten", *WIDE, "fp8=true", "parallel.auto=true", *settings).resolved(2)
        found = Candidates(exp, exp.batch_schedule(), inventory_of(exp).outline, 2, 2, may_idle=False)
        return {each.exp.model_cfg.parallel.tp for each in found}

    assert tp_sizes() == tp_sizes("fp8_recipe=mxfp8") == {1, 2}
    assert tp_sizes("fp8_recipe=block") == {1}  # half of 384 is no whole number of blocks
    with pytest.raises(
        ConfigError, match=r"fp8_recipe=block cannot.* 192 on each rank of parallel.tp=2.*fp8_recipe=row"
    ):
        tp_sizes("fp8_recipe=block", "parallel.tp=2")


def test_a_search_proposes_only_such_sizes_too():
    def tp_sizes(recipe):
        exp = tiny_experiment("unread", "unwritten", *WIDE, "fp8=true", f"fp8_recipe={recipe}").resolved(2)
        return {each.exp.model_cfg.parallel.tp for each in search(exp, 2, GPUS["h100"], count=5)}

    assert (tp_sizes("mxfp8"), tp_sizes("block")) == ({1, 2}, {1})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["fp8=true", "fp8_recipe=block", "hidden_size=96"], "layers.0.attention.qkv has 96 inputs"),
        (["fp8=true", "model_cfg.ffn_hidden_size=40"], "fp8=true cannot be honoured: .*mlp.down has 40 inputs"),
        (["fused_experts=plain"], "fused_experts=plain would have no effect"),
        (["fp8_linear=torch"], "fp8_linear=torch would have no effect"),
    ],
)
def test_a_dry_run_or_a_plan_refuses_the_widths_and_pins_that_a_run_would(settings, message):
    with pytest.raises(ConfigError, match=message):
        resolve_offline(RequestedExperiment(tiny_experiment("unread", "unwritten", *WIDE, *settings)), NOTHING_FOUND, 1)


def test_deepseek_v3_takes_block_scales():
    exp = apply_overrides(load_recipe("deepseek_v3"), ["fp8=true", "fp8_recipe=block"])
    resolved, _ = resolve_offline(RequestedExperiment(exp), NOTHING_FOUND, exp.model_cfg.parallel.smallest_world_size)
    assert resolved.model_cfg.fp8_recipe == "block"
