"""The same weights give the same bits with and without gradients, so that RL's first ratio is exactly 1."""

from dataclasses import replace

import pytest
import torch

from megatron_pp import CompileConfig, LoRAConfig, PackedModel
from megatron_pp.kernels.linear import matmul
from tests.helpers import OPTIM, random_batch, tiny_model, wake_adapters
from tests.long import long_case
from tests.model.pretrained import save_two_layers, without_balancing
from tests.references import BEYOND_LLAMA, save_reference

BATCHES = [random_batch(0, rows=4, length=64)]
FAMILIES = ["qwen3", "qwen3-moe", *BEYOND_LLAMA]
SETTINGS = {
    "full": {},
    "lora": {"lora": LoRAConfig(rank=8)},
    "lora-on-the-last-layer": {"lora": LoRAConfig(rank=8, target_modules=["layers.1.self_attn"]), "fused_loss": False},
    "recompute": {"recompute": "full"},
    "lora-recompute": {"lora": LoRAConfig(rank=8), "recompute": "selective", "fp32_residual_connection": True},
}


def assert_same_with_and_without_gradients(folder, family, settings, **changes):
    save_two_layers(folder, family)
    cfg = without_balancing(folder, params_dtype="bfloat16")
    cfg = replace(cfg, **SETTINGS[settings], **changes)
    model, trained = wake_adapters(PackedModel(cfg, OPTIM)), []

    def keep(outputs, _):
        trained.append(outputs.detach())
        return outputs.sum()

    (logprobs,), (logits,), evaluated = model.logprobs(BATCHES), model.forward(BATCHES), model.evaluate(BATCHES)
    model.forward_backward(BATCHES, logprob_loss_fn=keep)
    model.forward_backward(BATCHES, loss_fn=keep)
    torch.testing.assert_close(trained, [logprobs, logits], atol=0, rtol=0)
    assert model.forward_backward(BATCHES).loss == pytest.approx(evaluated.loss, rel=1e-6)
    if cfg.fused_loss:  # otherwise the logits are rounded to bf16 as they leave the head
        assert evaluated.loss == pytest.approx(-logprobs.sum().item() / evaluated.num_targets, rel=1e-6)
    return cfg, logprobs


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        *((family, settings) for family in FAMILIES for settings in ("recompute", "lora-recompute")),
        ("qwen3-moe", "lora-on-the-last-layer"),
    ],
)
def test_uncompiled(tmp_path, family, settings):
    assert_same_with_and_without_gradients(tmp_path, family, settings)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        *(long_case(family, settings) for family in FAMILIES for settings in ("full", "lora")),
        *(long_case(family, settings) for family in FAMILIES[:2] for settings in list(SETTINGS)[2:]),
    ],
)
def test_compiled(tmp_path, family, settings):
    assert_same_with_and_without_gradients(tmp_path, family, settings, compile=CompileConfig())


@pytest.mark.parametrize("settings", ["full", long_case("lora")])
def test_compiled_with_visible_matmuls_and_beside_a_frozen_copy(tmp_path, monkeypatch, settings):
    """Where a CPU multiplies through fp32, the compiler sees the rounding of every matmul, and could drop it."""
    monkeypatch.setattr(matmul, "CPU_MULTIPLIES_BF16", False)
    kernels = replace(tiny_model().kernels, linear="torch")
    cfg, logprobs = assert_same_with_and_without_gradients(
        tmp_path, "qwen3", settings, compile=CompileConfig(), kernels=kernels
    )
    assert torch.equal(wake_adapters(PackedModel(cfg)).logprobs(BATCHES)[0], logprobs)


@pytest.mark.parametrize("recompute", ["none", long_case("full")])
def test_lora_on_the_delta_rule_compiles(tmp_path, recompute):
    """Tracing is enough to choose what the backward keeps, which is where this could fail."""
    save_reference(tmp_path, "qwen3.5", changes={"num_hidden_layers": 1, "layer_types": ["linear_attention"]})
    cfg, norms = tiny_model(pretrained=str(tmp_path), lora=LoRAConfig(rank=8), recompute=recompute), []
    for compile in (None, CompileConfig(backend="aot_eager")):
        model = wake_adapters(PackedModel(replace(cfg, compile=compile), OPTIM))
        model.forward_backward(BATCHES)
        norms.append(model.optimizer_step().grad_norm)
    assert norms[1] == pytest.approx(norms[0], rel=1e-4)
