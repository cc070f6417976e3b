"""`megatron-pp plan`: what it prints, its schedules and its errors."""

import re

import pytest

from megatron_pp import PackedModel
from megatron_pp.cli import main
from megatron_pp.config.overrides.apply import apply_overrides
from megatron_pp.launch.recipes import load_recipe
from megatron_pp.plan import estimate
from megatron_pp.plan.estimate import Estimate
from megatron_pp.plan.weights import inventory_of
from tests.helpers import PP2, ROOT, command, tiny_experiment
from tests.plan.helpers import H100, PARAMETERS, PARAMETERS_OF_70B, plan, printed


@pytest.mark.parametrize(
    ("recipe", "parameters"),
    [
        ("llama3_8b", PARAMETERS),
        ("llama3_70b", PARAMETERS_OF_70B),
        ("llama3_405b", 405_853_388_800),
        ("qwen3_5_35b_a3b", 34_660_610_688),
        ("gpt_oss_120b", 116_829_156_672),
        ("deepseek_v3", 671_026_404_352),
        ("llama3_70b_32_gpus", PARAMETERS_OF_70B),
        ("llama3_70b_16_gpus", PARAMETERS_OF_70B),
        ("long_context", PARAMETERS + 2 * 4096 * (248_320 - 128_256)),
    ],
)
def test_the_large_recipes_have_the_published_sizes(recipe, parameters):
    """test_documented_commands.py runs the plan in each recipe's docstring, and checks that it fits."""
    exp = load_recipe(recipe)
    assert inventory_of(exp.resolved(exp.model_cfg.parallel.smallest_world_size)).total() == parameters


def test_a_plan_shows_layers_memory_bubble_and_schedule(capsys):
    layout = ["model_cfg.parallel={pp: 4, tp: 1, schedule: gpipe, layer_split: [8, 8, 8, 8]}"]
    even = [*layout, "model_cfg.vocab_size=8", "trainer_cfg.global_batch_size=9"]
    text = printed(capsys, "llama3_8b", *even, "--memory-gb", "40")
    assert "embedding+0-7" in text and "24-31+head" in text and "DOES NOT FIT" in text
    assert float(text.split("bubble: ")[1].split("%")[0]) == pytest.approx(100 * (4 - 1) / (9 + 4 - 1), abs=1)
    rows = [line[8:] for line in text.splitlines() if line.startswith("rank ") and line[5].isdigit()]
    assert [row.upper() for row in rows] == ["F" * 9 + "B" * 9] * 4 and rows[0].startswith("FfF")


def test_a_plan_adds_up_labels_its_figures_and_shows_no_schedule_without_a_pipeline(capsys):
    text = printed(capsys, "llama3_8b", "--gpus=8", "--tp=2", "--global-batch-size=64", "--micro-batch-size=2")
    lines = dict(line.split(": ", 1) for line in text.splitlines() if ": " in line)
    tensors, headroom, total, device, usable = map(float, re.findall(r"([\d.]+) GB", lines["memory"]))
    allocator, nccl, workspaces = map(float, re.findall(r"([\d.]+) GB", lines["headroom"]))
    assert tensors + headroom == pytest.approx(total) and allocator + nccl + workspaces == pytest.approx(headroom)
    assert allocator == pytest.approx(0.08 * tensors, abs=0.06)
    assert device == 80 == pytest.approx(1.08 * usable + nccl + workspaces, abs=0.11)
    assert lines["batch"].endswith("runs 8 micro-batches of 2 sequences") and "is an estimate" in lines["note"]
    assert "schedule" not in lines and "\nrank 0" not in text


def held_bytes(exp):
    model = PackedModel(exp.model_cfg, exp.optim_cfg)
    buckets = model._model.buckets
    state = [tensor for each in model._optimizer.state for tensor in each.values()]
    groups = [bucket.own_weights for bucket in buckets], [bucket.grads for bucket in buckets], state
    return model.mesh.pp_rank, [sum(tensor.untyped_storage().nbytes() for tensor in group) for group in groups]


@pytest.mark.parametrize(
    "overrides",
    [
        [PP2, "model_cfg.parallel.schedule=zbv", "model_cfg.tie_embeddings=true", "model_cfg.params_dtype=bf16"],
        ["model_cfg.parallel={tp: 2, ep: 4}", "model_cfg.moe={num_shared_experts: 1}", "optim_cfg.name=muon"],
        ["model_cfg.parallel={tp: 2, pp: 2, schedule: 1f1b, layer_split: [1.5, 2.5]}", "model_cfg.lora.rank=32"],
        ["model_cfg.parallel={tp: 2, zero: 2}", "model_cfg.offload=optimizer"],
        ["model_cfg.parallel={ep: 2, zero: 3, zero_ranks: 2}", "model_cfg.moe.num_experts=4", "params_dtype=bf16"],
    ],
)
def test_planned_weights_gradients_and_optimizer_are_what_ranks_hold(ranks, overrides):
    exp = tiny_experiment("unread", "unwritten", "model_cfg.hidden_size=128", *overrides).resolved(4)
    planned = Estimate(exp, 4, H100)._memory.state
    for pp_rank, found in ranks.run(4, held_bytes, exp):
        assert found == pytest.approx(
            [planned[pp_rank].weights, planned[pp_rank].gradients, planned[pp_rank].optimizer], rel=0.03
        )


def test_a_long_step_is_simulated_in_part_with_the_same_result(monkeypatch):
    exp = apply_overrides(load_recipe("llama3_70b"), ["model_cfg.parallel.schedule=zbv"]).resolved(512)
    whole = Estimate(exp, 512, H100)
    figures = whole.speed.step, whole.peak_memory
    monkeypatch.setattr(estimate, "_MOST_ACTIONS", 0)
    part = Estimate(exp, 512, H100)
    assert len(part.speed.timeline[0]) < len(whole.speed.timeline[0])
    assert (part.speed.step, part.peak_memory) == pytest.approx(figures, rel=0.02)


def plan_of_70b(*overrides, hardware=H100):
    return plan("llama3_70b", 512, *overrides, hardware=hardware)


def test_the_70b_recipe_idles_under_4_percent_on_8_stages_within_the_memory_of_zbv():
    whole_layers = f"layer_split={[5, 6, *[5] * 13, 4]}"
    stock, found = plan_of_70b("pp=8", "model_cfg.parallel.schedule=zbv", whole_layers), plan_of_70b("pp=8")
    assert stock.speed.idle_share > 0.07
    assert found.schedule == "searched" and found.speed.idle_share < 0.04
    assert found.peak_memory <= stock.peak_memory


def test_auto_fits_the_gpu_or_the_limit_where_zbv_does_not():
    small, batch = H100._replace(memory=50e9), "global_batch_size=256"
    assert not plan_of_70b(batch, "model_cfg.parallel.schedule=zbv", hardware=small).fits
    assert plan_of_70b(batch, hardware=small).fits
    assert 40e9 < plan_of_70b(batch, "memory_limit_gb=45").peak_memory <= 45e9


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("llama3_8b --gpu tpu", "--gpu tpu is not known; use a100-40gb, a100"),
        ("llama3_8b memory_limit_gb=9", "memory_limit_gb=9 is less than the"),
        ("tiny pp=2 num_layers=4 layer_split=[1.25,2.75]", "use whole layers and halves"),
        ("llama3_8b --gpus 0", "--gpus 0 is out of range"),
        ("llama3_8b --gpus 3", "tp=2 does not divide 3 processes"),
        ("llama3_8b --host-memory-gb 0", "--host-memory-gb 0.0 is out of range"),
        ("llama3_70b --gpus 2 --search", "no layout on 2 x H100 both fits"),
        ("tiny_dpo", "needs model_cfg.vocab_size or data_cfg.tokenizer"),
        ("llama3_8b model_cfg.value_head=true", "set trainer_cfg.loss to a plug-in"),
        ("tiny family=qwen3 qk_norm=false", "model_cfg.family=qwen3 has qk_norm=True, not False"),
        ("custom_block every=0", "make kernel_size and every 1 or more"),
        ("llama3_8b model_cfg.vocab_size=none", "needs model_cfg.vocab_size or data_cfg.tokenizer"),
    ],
)
def test_bad_input_gets_one_message(capsys, arguments, message):
    with pytest.raises(SystemExit, match="1"):
        main(["plan", *arguments.split()])
    assert message in capsys.readouterr().err


@pytest.mark.long
def test_the_ends_of_a_16384_rank_job_set_up_without_memory():
    result = command(ROOT / "benchmarks/check_large_setup.py")
    assert result.returncode == 0, result.stderr
    assert "rank 0:" in result.stdout and "stages [0" in result.stdout and "rank 16383:" in result.stdout
