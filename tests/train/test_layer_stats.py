"""`monitor_cfg.layer_stats_interval`."""

import math
from dataclasses import replace

import pytest
import torch

from megatron_pp import Callback, LoRAConfig, MTPConfig, OptimConfig, PackedModel, ParallelConfig, lm_trainer
from megatron_pp.device.accelerator import HOST
from megatron_pp.device.tensor_memory import tensor_memory
from megatron_pp.optim import layer_norms, optimizer_offloading
from megatron_pp.packed_model import optimizer_of
from megatron_pp.train.callbacks.layer_stats import finish_layer_norms, start_layer_norms
from tests.helpers import (
    BF16,
    OPTIM,
    curve,
    gradients_of,
    random_batch,
    read_metrics,
    run,
    tiny_experiment,
    tiny_model,
    tiny_moe,
    weights_of,
)
from tests.optim.test_plug_in_optimizer import Adamax, RowScaled

BATCHES = [random_batch(seed) for seed in range(2)]
CLIPPED = OptimConfig(lr=0.01, clip_grad=0.1, adam_eps=1e-4)
EXPERTS = replace(tiny_moe(num_dense_layers=1), vocab_size=67)


def plain_norms(kind, tensors):
    layers = {
        name: "layers." + name.split(".")[1] if name.startswith("layers.") else name.split(".")[0] for name in tensors
    }
    return {
        f"{kind}/{layer}": torch.cat([tensors[name].flatten() for name in tensors if layers[name] == layer])
        .double()
        .norm()
        .item()
        for layer in layers.values()
    }


def plain_step(cfg, optim_cfg):
    """Returns the norms of a second step, computed from unsharded tensors in one process."""
    model = PackedModel(cfg, optim_cfg)
    for _ in range(2):
        model.forward_backward(BATCHES)
        old, gradients = weights_of(model), gradients_of(model)
        model.optimizer_step()
    new = {name: weight for name, weight in weights_of(model).items() if name in gradients}
    changes = {name: weight - old[name] for name, weight in new.items()}
    return plain_norms("weight_norm", new) | plain_norms("grad_norm", gradients) | plain_norms("update_norm", changes)


def measured_step(cfg, optim_cfg):
    """Returns the measured norms of a second step, and checks that measuring changes no bit.

    The windows are small, so that a parameter spans several.
    """
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(optimizer_offloading, "WINDOW_ELEMENTS", 1280)
        patch.setattr(layer_norms, "WINDOW_ELEMENTS", 1000)
        unwatched, model = PackedModel(cfg, optim_cfg), PackedModel(cfg, optim_cfg)
        for step in range(2):
            if step == 1:
                start_layer_norms(model)
            for each in (unwatched, model):
                each.forward_backward(BATCHES[each.mesh.dp_rank :: each.mesh.dp])
                each.optimizer_step()
    torch.testing.assert_close(weights_of(model), weights_of(unwatched), atol=0, rtol=0)
    return finish_layer_norms(model)


CASES = {
    "adamw": ({"tie_embeddings": True}, {}, {"pp": 2, "tp": 2}),
    "muon": ({"mtp": MTPConfig()}, {"name": "muon"}, {"pp": 2, "ep": 2, "zero": 2}),
    "plug-in": ({}, {"optimizer": Adamax(), "adam_eps": 1e-8}, {"cp": 2, "zero": 3, "zero_ranks": 2}),
    "whole-matrices": ({}, {"optimizer": RowScaled(), "adam_eps": 1e-8}, {"tp": 2, "zero": 2, "zero_ranks": 2}),
    "lora": ({"lora": LoRAConfig(rank=4, modules_to_save=["lm_head"])}, {}, {"tp": 2, "zero": 3}),
}


@pytest.mark.parametrize("name", CASES)
def test_the_norms_are_those_of_whole_tensors_alone_offloaded_and_in_a_layout(name, ranks):
    model, optimizer, layout = CASES[name]
    cfg, optim_cfg = replace(EXPERTS, **model), replace(CLIPPED, **optimizer)
    expected = plain_step(cfg, optim_cfg)
    assert all(expected.values())
    for offload in (None, ["optimizer"]):
        assert measured_step(replace(cfg, offload=offload), optim_cfg) == pytest.approx(expected, rel=1e-5)
    first, *others = ranks.run(4, measured_step, replace(cfg, parallel=ParallelConfig(**layout)), optim_cfg)
    assert first == pytest.approx(expected, rel=1e-3) and others == [first] * 3


def test_an_update_too_small_for_bf16_is_measured_on_the_master_weights():
    model = PackedModel(tiny_model(num_layers=1, params_dtype="bfloat16"), OptimConfig(lr=1e-4))
    start_layer_norms(model)
    model.forward_backward(BATCHES)
    model.optimizer_step()
    assert weights_of(model)["final_norm.weight"].eq(1).all()
    # AdamW's first update moves each of the 32 weights by lr.
    assert finish_layer_norms(model)["update_norm/final_norm"] == pytest.approx(1e-4 * 32**0.5, rel=1e-2)


def test_measuring_takes_a_few_windows_of_the_devices_memory_however_large_a_bucket_is(monkeypatch):
    window = 20_000
    monkeypatch.setattr(layer_norms, "WINDOW_ELEMENTS", window)
    model, peaks = PackedModel(tiny_model(num_layers=1, vocab_size=6400), OPTIM), []  # 20 windows
    for is_measured in (False, True):
        model.forward_backward(BATCHES[:1])
        if is_measured:
            start_layer_norms(model)
        with tensor_memory(HOST) as memory:
            model.optimizer_step()
        peaks.append(memory.peak)
    assert peaks[1] - peaks[0] < 2.5 * 4 * window


def test_a_skipped_update_shows_the_layer_whose_gradient_is_not_finite_and_no_step_shows_only_weights():
    model = PackedModel(tiny_model(num_layers=2), OPTIM)
    start_layer_norms(model)
    assert finish_layer_norms(model) == pytest.approx(plain_norms("weight_norm", weights_of(model)))
    start_layer_norms(model)
    model.forward_backward(BATCHES)
    broken = next(weight for name, weight in model.named_parameters() if name.startswith("layers.1."))
    model._data_parallel.main_grads[broken].total.fill_(math.nan)
    assert not model.optimizer_step().success
    norms = finish_layer_norms(model)
    assert [key for key, norm in norms.items() if not math.isfinite(norm)] == ["grad_norm/layers.1"]
    assert {norm for key, norm in norms.items() if key.startswith("update_norm/")} == {0}


class Ratio(Callback):
    def on_log(self, run, metrics):
        if "update_norm/head" in metrics:
            metrics["ratio"] = metrics["update_norm/head"] / metrics["weight_norm/head"]


def test_a_run_logs_them_at_the_interval_across_a_resume_and_keeps_its_curve(dataset, tmp_path):
    settings = "num_layers=1", "train_iters=5", "global_batch_size=2", "log_interval=1", BF16
    for last in (3, 5):
        exp = tiny_experiment(dataset, tmp_path / "on", *settings, "layer_stats_interval=2", f"exit_at_iter={last}")
        model = lm_trainer.train(exp, callbacks=[Ratio()])
    lines = read_metrics(tmp_path / "on")
    assert curve(lines) == curve(run(tiny_experiment(dataset, tmp_path / "off", *settings)))
    assert [line["step"] for line in lines if "ratio" in line] == [2, 4] and optimizer_of(model).layer_norms is None
    for line in lines[1::2]:
        of_layers = [line[f"grad_norm/{layer}"] for layer in ("embedding", "layers.0", "final_norm", "head")]
        assert math.hypot(*of_layers) == pytest.approx(line["grad_norm"])


def test_they_get_a_line_of_their_own_and_a_step_that_is_passed_over_has_only_weights(dataset, tmp_path):
    settings = "num_layers=1", "train_iters=3", "eval_interval=0", "log_interval=100"
    lines = run(tiny_experiment(dataset, tmp_path, *settings, "layer_stats_interval=1", "skip_steps=2"))
    assert ["update_norm/head" in line for line in lines] == [True, False, True]
    assert lines[0]["weight_norm/head"] == lines[1]["weight_norm/head"] != lines[2]["weight_norm/head"]
