"""Whole models on one GPU, against the CPU."""

import warnings

import pytest
import torch

from megatron_pp import PackedModel
from megatron_pp.device.accelerator import HOST
from tests.gpu.compare import COMPILED, LORA, MOE, assert_similar_curve, cpu_curve
from tests.helpers import BF16, OPTIM, assert_same_curve, random_batch, tiny_model, weights_of

pytestmark = pytest.mark.gpu

MUON = ("optim_cfg.name=muon",)


def step(model, seed):
    loss = model.forward_backward([random_batch(seed)]).loss
    model.optimizer_step()
    return loss


@pytest.mark.parametrize("kind", [(), MOE, LORA], ids=["dense", "moe", "lora"])
def test_fp32_training_equals_the_cpus(on_gpus, ranks, dataset, tmp_path, kind):
    assert_same_curve(on_gpus(1, *kind), cpu_curve(ranks, dataset, tmp_path, *kind))


@pytest.mark.parametrize("recompute", ["selective", "full"])
def test_recompute_leaves_bf16_training_as_it_is(on_gpus, recompute):
    found = on_gpus(1, BF16, f"model_cfg.recompute={recompute}")
    assert_similar_curve(found, on_gpus(1, BF16, folder="plain"), 0.005)


@pytest.mark.parametrize("kind", [(), MOE, MUON], ids=["dense", "moe", "muon"])
def test_offloading_leaves_compiled_bf16_training_as_it_is(on_gpus, kind):
    found = on_gpus(1, BF16, COMPILED, *kind, "offload=optimizer,activations")
    assert_similar_curve(found, on_gpus(1, BF16, COMPILED, *kind, folder="plain"), 0.005)


def test_muon_follows_the_cpus(on_gpus, ranks, dataset, tmp_path):
    assert_similar_curve(on_gpus(1, *MUON), cpu_curve(ranks, dataset, tmp_path, *MUON))


@pytest.mark.parametrize("kind", [(), MOE], ids=["dense", "moe"])
def test_compiled_bf16_training_follows_the_cpus_and_adds_no_graph(on_gpus, ranks, dataset, tmp_path, kind):
    found = on_gpus(1, BF16, COMPILED, *kind)
    assert_similar_curve(found, cpu_curve(ranks, dataset, tmp_path, *kind))
    graphs = [line["compiled_graphs"] for line in found]  # the first evaluation is at step 5
    assert graphs[0] > 0
    assert graphs == [graphs[0]] * 4 + [graphs[4]] * 6


@pytest.mark.parametrize("kind", [(), MOE], ids=["dense", "moe"])
def test_the_sdc_checks_raise_no_alarm_and_add_no_graph(on_gpus, kind):
    found, plain = (on_gpus(1, BF16, COMPILED, *kind, f"replay_interval={n}", folder=str(n)) for n in (2, None))
    assert_similar_curve(found, plain, 0.005)
    assert found[-1]["compiled_graphs"] == plain[-1]["compiled_graphs"]


def test_the_host_does_not_wait_for_the_gpu_inside_a_micro_batch(gpu):
    model = PackedModel(tiny_model(params_dtype="bfloat16"), OPTIM)
    step(model, 0)
    whole = random_batch(0)
    masked = whole | {"targets": whole["input_ids"].where(torch.arange(16) > 11, -100)}

    def waits(micro_batches):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                model.forward_backward([whole, masked] * (micro_batches // 2))
            finally:
                torch.cuda.set_sync_debug_mode("default")
        return sum("called a synchronizing" in str(warning.message) for warning in caught)

    assert waits(6) == waits(2) > 0  # reading the loss is one


def test_offloading_frees_the_gpu_and_changes_nothing(device):
    cfg = tiny_model(hidden_size=256, ffn_hidden_size=512)
    resident, offloaded = PackedModel(cfg, OPTIM), PackedModel(cfg, OPTIM)
    assert step(offloaded, 0) == pytest.approx(step(resident, 0))
    before = torch.cuda.memory_allocated()
    offloaded.offload_model()
    offloaded.offload_state()
    assert all(parameter.is_cpu for _, parameter in offloaded.named_parameters())
    if device != HOST:  # fp32 weights, gradients and two moments
        assert before - torch.cuda.memory_allocated() >= 16 * sum(p.numel() for _, p in offloaded.named_parameters())
    for seed in (1, 2):
        with offloaded.on_gpu():
            assert step(offloaded, seed) == pytest.approx(step(resident, seed), rel=1e-4)


def test_a_background_save_holds_the_state_of_its_moment(tmp_path):
    cfg = tiny_model(params_dtype="bfloat16")
    model, loaded = PackedModel(cfg, OPTIM), PackedModel(cfg, OPTIM, init_weights=False)
    for name in ("first", "second"):  # the second reuses the pinned copies
        step(model, 0)
        saved = weights_of(model)
        model.save_checkpoint(tmp_path / name, background=True)
        later = [step(model, seed) for seed in (1, 2)]
        model.wait_for_save()
        loaded.load_checkpoint(tmp_path / name)
        torch.testing.assert_close(weights_of(loaded), saved, rtol=0, atol=0)
        assert [step(loaded, seed) for seed in (1, 2)] == pytest.approx(later, rel=2e-3)
