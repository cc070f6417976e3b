"""The newer families support every parallelism, compilation and generation, as Llama does."""

import itertools

import pytest
import torch

from megatron_pp import PackedModel
from megatron_pp.model.generation import Sampling, generate
from tests.families.models import MODELS, model_of
from tests.helpers import BF16, OPTIM, PP2, assert_same_curve, random_batch, run, tiny_experiment, tiny_model
from tests.long import long_except
from tests.references import BEYOND_LLAMA, save_reference

SHORT = "train_iters=4", "global_batch_size=4", "eval_interval=2", "model_cfg.num_layers=2"


@pytest.mark.parametrize("name", long_except(MODELS, "qwen3_5_moe", "gpt_oss", "deepseek_v3", "gemma3"))
def test_every_parallelism_matches_one_process_across_a_resume(tmp_path, dataset, ranks, name):
    """The first layout has tp above the query groups where there is one, and a stage for each sublayer."""
    model = [*MODELS[name], *SHORT, "optim_cfg.name=muon", "model_cfg.hidden_dropout=0.1", "model_cfg.mtp=true"]
    experts = ["model_cfg.parallel.ep=2"] * any("moe=" in setting for setting in model)
    sublayers = "model_cfg.parallel.schedule=zbv", "model_cfg.parallel.layer_split=[0.5,0.5,0.5,0.5]"
    first = PP2, "model_cfg.parallel.tp=2", *sublayers, "trainer_cfg.exit_at_iter=2"
    second = "model_cfg.parallel.cp=2", "model_cfg.recompute=full"
    expected = run(tiny_experiment(dataset, tmp_path / "alone", *model, "trainer_cfg.micro_batch_size=4"))
    run(tiny_experiment(dataset, tmp_path / "parallel", *model, *experts, *first), ranks, 4)
    found = run(tiny_experiment(dataset, tmp_path / "parallel", *model, *experts, *second), ranks, 4)
    assert_same_curve(found, expected)
    assert [line["mtp_loss"] for line in found] == pytest.approx([line["mtp_loss"] for line in expected], rel=1e-4)


@pytest.mark.parametrize(
    ("heads", "groups", "tp", "cp"), [(4, 1, 4, 1), (4, 2, 4, 1), (6, 3, 2, 2), (2, 1, 2, 2), (1, 1, 1, 4)]
)
def test_tp_above_the_groups_and_cp_above_the_heads_match_one_process(tmp_path, dataset, ranks, heads, groups, tp, cp):
    sizes = f"num_attention_heads={heads}", f"num_query_groups={groups}", "head_dim=8"
    model = [*MODELS["gpt_oss"], *SHORT, "train_iters=3", "eval_interval=3", *(f"model_cfg.{size}" for size in sizes)]
    if groups == 2:
        model.append("model_cfg.lora.rank=2")
    expected = run(tiny_experiment(dataset, tmp_path / "alone", *model, "trainer_cfg.micro_batch_size=4"))
    layout = f"model_cfg.parallel={{tp: {tp}, cp: {cp}}}", "trainer_cfg.micro_batch_size=4"
    assert_same_curve(run(tiny_experiment(dataset, tmp_path / "parallel", *model, *layout), ranks, 4), expected)


@pytest.mark.parametrize("name", long_except(MODELS, "qwen3_next", "gpt_oss", "deepseek_v3", "olmo3"))
def test_compiled_blocks_have_no_break_and_no_graph_after_warm_up_in_bf16(name):
    shape = "model_cfg.num_layers=2", BF16, "model_cfg.fp32_residual_connection=true", "model_cfg.mtp=true"
    eager = PackedModel(model_of(name, *shape), OPTIM)
    compiled = PackedModel(model_of(name, *shape, "model_cfg.compile={backend: aot_eager, fullgraph: true}"), OPTIM)
    graphs = []
    for step, model in itertools.product(range(3), (eager, compiled)):
        loss = model.forward_backward([random_batch(step, documents=1 + 3 * step)]).loss
        model.optimizer_step()
        if model is eager:
            expected = loss
        else:
            assert loss == pytest.approx(expected, rel=1e-2)
            graphs.append(model.compiled_graphs)
    assert graphs == graphs[:1] * 3 and graphs[0] > 0


@pytest.mark.parametrize("family", BEYOND_LLAMA)
def test_generation_from_the_cache_takes_the_likeliest_tokens_of_transformers(tmp_path, family):
    reference, prompt = save_reference(tmp_path, family), [3, 9, 27, 17, 51, 25, 11]
    decoder = PackedModel(tiny_model(pretrained=str(tmp_path))).stages[0].module
    ids = [*prompt, *itertools.islice(generate(decoder, prompt, Sampling(0, 0, 64, 0)), 8)]
    likeliest = reference(torch.tensor([ids]), use_cache=False).logits[0].argmax(-1)
    assert ids[len(prompt) :] == likeliest[len(prompt) - 1 : -1].tolist()
