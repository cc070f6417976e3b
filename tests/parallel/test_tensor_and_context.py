"""Tensor and context parallelism, alone and with every other kind of parallelism."""

from dataclasses import replace

import pytest
import torch

from megatron_pp import CompileConfig, ConfigError, LoRAConfig, PackedModel, ParallelConfig
from megatron_pp.model import initialize
from tests.helpers import (
    OPTIM,
    PP2,
    assert_same_curve,
    random_batch,
    run,
    tiny_experiment,
    tiny_model,
    tiny_moe,
    weights_of,
)
from tests.long import long_except

TP2, CP2, EP2 = (f"model_cfg.parallel.{key}=2" for key in ("tp", "cp", "ep"))
SHORT = "trainer_cfg.train_iters=3", "trainer_cfg.eval_interval=3"
TWO_MICRO_BATCHES = "trainer_cfg.micro_batch_size=4"  # enough without a pipeline, for one data-parallel rank
DENSE = ["model_cfg.vocab_size=67", "model_cfg.hidden_dropout=0.1", "model_cfg.qk_norm=true", "model_cfg.qkv_bias=true"]
MOE = [
    "model_cfg.num_layers=2",
    "model_cfg.moe={num_experts: 4, ffn_hidden_size: 20, num_shared_experts: 1, z_loss_coeff: 0.01}",
]
MODELS = {
    "dense": [*DENSE, "model_cfg.tie_embeddings=true", "model_cfg.parallel.grad_bucket_size=3000"],
    "windowed": [*DENSE, "model_cfg.num_layers=2", "model_cfg.sliding_window=5", "model_cfg.fused_loss=false"],
    "moe": [*MOE, "model_cfg.moe.aux_loss_coeff=0.5", "model_cfg.moe.bias_update_rate=0.01"],
    "lora": [*MOE, "model_cfg.lora={rank: 4, dropout: 0.2, modules_to_save: [lm_head, norm]}"],
    "bypass": [*MOE, "model_cfg.lora={rank: 4, dropout: 0.2, moe_lora_mode: perft_s}"],
}
LAYOUTS = {
    "tp": ("dense", 2, [TP2, TWO_MICRO_BATCHES]),
    "cp": ("dense", 2, [CP2]),
    "cp-above-the-query-groups": ("windowed", 4, ["model_cfg.parallel.cp=4"]),
    "tp-cp": ("windowed", 4, [TP2, CP2, TWO_MICRO_BATCHES]),
    "tp-pp": ("dense", 4, [TP2, PP2]),
    "cp-pp": ("dense", 4, [CP2, PP2, "model_cfg.parallel.schedule=1f1b"]),
    "tp-dp": ("dense", 4, [TP2]),
    "cp-dp": ("moe", 4, [CP2]),
    "tp-ep": ("moe", 2, [TP2, EP2, TWO_MICRO_BATCHES]),
    "cp-ep": ("moe", 2, [CP2, EP2, "model_cfg.recompute=full"]),
    "tp-cp-lora": ("lora", 4, [TP2, CP2, EP2, "model_cfg.recompute=selective"]),
    "tp-bypass": ("bypass", 2, [TP2]),
}


@pytest.fixture(scope="module")
def one_process(tmp_path_factory, dataset):
    return {
        name: run(tiny_experiment(dataset, tmp_path_factory.mktemp("one"), *SHORT, *model))
        for name, model in MODELS.items()
    }


@pytest.mark.parametrize(
    "layout", long_except(LAYOUTS, "tp", "cp", "tp-cp", "tp-pp", "cp-pp", "cp-dp", "tp-ep", "cp-ep")
)
def test_a_layout_trains_the_same_model_as_one_process(tmp_path, dataset, ranks, one_process, layout):
    model, world_size, overrides = LAYOUTS[layout]
    found = run(tiny_experiment(dataset, tmp_path, *SHORT, *MODELS[model], *overrides), ranks, world_size)
    assert_same_curve(found, one_process[model])
    for key in ("aux_loss", "z_loss", "expert_load_max"):
        assert [line.get(key, 0) for line in found] == pytest.approx(
            [line.get(key, 0) for line in one_process[model]], 1e-4
        )


@pytest.mark.parametrize("model", ["dense", "lora"])
def test_a_checkpoint_moves_in_and_out_of_tensor_parallelism(tmp_path, dataset, ranks, one_process, model):
    for last, world_size, overrides in [(1, 2, [TP2]), (2, 1, []), (3, 4, [TP2, CP2])]:
        overrides = [*overrides, TWO_MICRO_BATCHES]
        exp = tiny_experiment(dataset, tmp_path, *SHORT, *MODELS[model], *overrides, f"trainer_cfg.exit_at_iter={last}")
        found = run(exp, ranks, world_size)
    assert_same_curve(found, one_process[model])


def through_callbacks(cfg):
    """Computes logits, then a step on a caller's loss, for batches whose length neither tp nor cp divides."""
    model, batches = PackedModel(cfg, OPTIM), [random_batch(0, length=13), random_batch(1, rows=1, length=6)]
    logits = model.forward(batches)
    loss = model.forward_backward(batches, loss_fn=lambda logits, _: logits.cumsum(1).square().sum()).loss
    return logits, loss, model.optimizer_step().grad_norm


def test_callers_get_whole_logits_on_every_rank(ranks):
    cfg = tiny_model(vocab_size=67)
    expected = through_callbacks(cfg)
    for found in ranks.run(4, through_callbacks, replace(cfg, parallel=ParallelConfig(tp=2, cp=2))):
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


def compiled_steps(cfg):
    model, figures = PackedModel(cfg, OPTIM), []
    for documents in (1, 2, 9):
        figures += [model.forward_backward([random_batch(0, documents=documents)]).loss, model.optimizer_step()[1]]
    return figures, model.compiled_graphs


@pytest.mark.long
def test_inductor_compiles_both_splits_and_recompute_into_one_graph(ranks):
    cfg = tiny_model(num_layers=2, lora=LoRAConfig(rank=4, target_modules=["down_proj"]))
    split = replace(cfg, parallel=ParallelConfig(tp=2, cp=2), recompute="full", compile=CompileConfig(fullgraph=True))
    expected, _ = compiled_steps(cfg)
    assert ranks.run(4, compiled_steps, split) == [(pytest.approx(expected, rel=1e-4), 1)] * 4


def tiled_weights(cfg, largest_whole=100, tile=10):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(initialize, "_LARGEST_WHOLE", largest_whole)
        patch.setattr(initialize, "_TILE", tile)
        return weights_of(PackedModel(cfg))


def test_large_matrices_are_drawn_alike_under_any_split(ranks):
    cfg = tiny_model(num_layers=1, vocab_size=67)
    whole, parts = tiled_weights(cfg), ranks.run(2, tiled_weights, replace(cfg, parallel=ParallelConfig(tp=2)))
    for name, dim in (("embedding.weight", 0), ("layers.0.mlp.down.weight", 1)):
        assert torch.equal(torch.cat([part[name] for part in parts], dim), whole[name])
        assert len(whole[name].unique()) > 0.99 * whole[name].numel()


@pytest.mark.parametrize(
    ("cfg", "parallel", "message"),
    [
        (tiny_model(ffn_hidden_size=47), {"tp": 2}, "tp=2 does not divide ffn_hidden_size=47; use tp=1"),
        (tiny_moe(ffn_hidden_size=21, num_shared_experts=1), {"tp": 2}, "num_shared_experts=21; use tp=1"),
        (tiny_model(), {"tp": 2}, "tp=2 does not divide 1 process; use tp=1, or start a multiple of 2"),
    ],
)
def test_a_split_that_does_not_fit_lists_those_that_do(cfg, parallel, message):
    with pytest.raises(ConfigError, match=message):
        PackedModel(replace(cfg, parallel=ParallelConfig(**parallel)))
