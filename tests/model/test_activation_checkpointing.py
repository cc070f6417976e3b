import functools
from dataclasses import replace

import pytest
import torch

from megatron_pp import CompileConfig, LoRAConfig, PackedModel, ParallelConfig, TrainingError
from megatron_pp.device.tensor_memory import tensor_memory
from megatron_pp.parallel.zero import buckets
from tests.helpers import OPTIM, gradients_of, random_batch, tiny_model, tiny_moe, wake_adapters

MODELS = {
    "dense": tiny_model(num_layers=2, hidden_dropout=0.1),
    "moe": tiny_moe(num_shared_experts=1),
    "lora": tiny_moe(LoRAConfig(rank=4, dropout=0.1), num_dense_layers=1),
}
TRACED = CompileConfig(backend="aot_eager", fullgraph=True)


def step(cfg, calls):
    """Returns the gradients and the routers' statistics of one step. Each of `calls` lists its batches' seeds."""
    model, graphs = wake_adapters(PackedModel(cfg, OPTIM)), set()
    for seeds in calls:
        model.forward_backward([random_batch(seed) for seed in seeds])
        graphs.add(model.compiled_graphs)
    assert len(graphs) == 1
    gradients = gradients_of(model)
    model.optimizer_step()
    return gradients, model.router_stats and tuple(model.router_stats)


@functools.cache
def step_without_recompute(name, num_layers, calls):
    return step(replace(MODELS[name], num_layers=num_layers), calls)


@pytest.mark.parametrize("recompute", ["selective", "full"])
@pytest.mark.parametrize(
    ("name", "compile_cfg"), [*((name, None) for name in MODELS), ("dense", TRACED), ("moe", TRACED)]
)
def test_recompute_changes_neither_gradients_nor_expert_counts(name, compile_cfg, recompute):
    calls = (0, 1), (2,)
    found = step(replace(MODELS[name], recompute=recompute, compile=compile_cfg), calls)
    torch.testing.assert_close(found, step_without_recompute(name, 2, calls))


@pytest.mark.parametrize("schedule", ["gpipe", "1f1b", "interleaved", "zero_bubble", "zbv", "dualpipe_v"])
def test_recompute_works_under_every_schedule(ranks, schedule):
    cfg = replace(MODELS["lora"], num_layers=4)
    split = replace(cfg, recompute="full", parallel=ParallelConfig(pp=2, schedule=schedule))
    calls = ((0, 1, 2, 3),)
    expected, expected_stats = step_without_recompute("lora", 4, calls)
    for gradients, stats in ranks.run(2, step, split, calls):
        torch.testing.assert_close((gradients, stats), ({name: expected[name] for name in gradients}, expected_stats))


def test_each_level_keeps_less():
    def peak(recompute):
        model = PackedModel(tiny_model(num_layers=8, ffn_hidden_size=128, recompute=recompute), OPTIM)
        with tensor_memory(model.mesh.device) as memory:
            model.forward_backward([random_batch(0, length=64)])
        return memory.peak

    assert peak("full") < 0.8 * peak("selective") < 0.64 * peak("none")


def test_running_out_of_memory_names_the_stage_and_what_would_help(monkeypatch):
    model = PackedModel(tiny_model(recompute="selective"), OPTIM)
    model.stages[0].module.layers["1"].register_forward_hook(lambda *_: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(TrainingError, match=r"rank 0 ran out of memory in stage 0; set model_cfg.recompute=full, or"):
        model.forward_backward([random_batch(0)])
    monkeypatch.setattr(buckets, "ALIGNMENT", 2**50)  # no size within the config's limits fails on every machine
    with pytest.raises(TrainingError, match=r"for the weights and optimizer of stage 0; raise model_cfg.parallel.pp"):
        PackedModel(tiny_model(), OPTIM)
