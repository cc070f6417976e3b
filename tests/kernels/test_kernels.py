import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

from megatron_pp import LoRAConfig, PackedModel
from megatron_pp.device.accelerator import HOST
from megatron_pp.distributed.collectives import Peers
from megatron_pp.kernels.attention import rope
from megatron_pp.kernels.attention.packed_attention import Documents, default_attention, masked_attention
from megatron_pp.kernels.dropout import dropout, mix
from megatron_pp.kernels.linear import matmul
from megatron_pp.kernels.loss.softmax import EAGER
from tests.helpers import OPTIM, gradients_of, random_batch, tiny_model, tiny_moe, wake_adapters


@given(st.lists(st.integers(1, 60) | st.integers(1, 300), min_size=1, max_size=5), st.sampled_from([None, 1, 7, 150]))
@example([5, 1600], None)
def test_fused_attention_equals_masked_attention(lengths, window):
    torch.manual_seed(0)
    ids = torch.repeat_interleave(torch.tensor(lengths))
    documents = Documents.find(torch.stack([ids, ids.flip(0)]), HOST)
    inputs = [torch.randn(2, len(ids), heads, 8, requires_grad=True) for heads in (4, 2, 2)]
    grad = torch.randn_like(inputs[0])
    fused, masked = (attend(*inputs, documents, window) for attend in (default_attention, masked_attention))
    torch.testing.assert_close(fused, masked)
    torch.testing.assert_close(
        *(torch.autograd.grad(out, inputs, grad) for out in (fused, masked)), atol=5e-5, rtol=1e-4
    )


@pytest.mark.parametrize("softmax", [EAGER, EAGER._replace(unsplit=None)], ids=["unsplit", "two-passes"])
@pytest.mark.parametrize("spread", [1, 300])
def test_softmax_steps_equal_cross_entropy(softmax, spread):
    torch.manual_seed(0)
    logits = (spread * torch.randn(40, 30_000)).requires_grad_()
    targets, weights = torch.randint(30_000, (40,)), torch.rand(40).round()
    expected = (torch.nn.functional.cross_entropy(logits, targets, reduction="none") * weights).sum()
    overwritten = logits.detach().clone()
    torch.testing.assert_close(softmax.step(overwritten, targets, weights, Peers(), 0), expected)
    torch.testing.assert_close(overwritten, torch.autograd.grad(expected, logits)[0], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("native", [True, False], ids=["bf16-instructions", "through-fp32"])
@pytest.mark.parametrize("loss", [{}, {"fused_loss": False}, {"fused_loss": False, "fp32_output": False}])
def test_bf16_gradients_are_close_to_fp32_on_either_kind_of_cpu(monkeypatch, native, loss):
    monkeypatch.setattr(matmul, "CPU_MULTIPLIES_BF16", native)
    gradients = []
    for dtype in ("bfloat16", "float32"):
        model = PackedModel(tiny_model(params_dtype=dtype, vocab_size=5000, **loss), OPTIM)  # a head of two slices
        model.forward_backward([random_batch(0)])
        gradients.append(gradients_of(model))
    for name, exact in gradients[1].items():
        assert 0 < (gradients[0][name] - exact).norm() < 0.05 * exact.norm(), name


@pytest.mark.parametrize("mode", ["per_projection", "perft_e"])
def test_expert_adapters_with_dropout_train_alike_on_either_kind_of_cpu(monkeypatch, mode):
    lora = LoRAConfig(rank=4, dropout=0.5, target_modules=["experts"], moe_lora_mode=mode)
    cfg, gradients = tiny_moe(lora), []
    cfg.num_layers, cfg.params_dtype = 1, "bfloat16"
    for native in (True, False):
        monkeypatch.setattr(matmul, "CPU_MULTIPLIES_BF16", native)
        model = wake_adapters(PackedModel(cfg, OPTIM))
        model.forward_backward([random_batch(0)])
        gradients.append(gradients_of(model))
    for name, through_fp32 in gradients[1].items():
        assert 0 < (gradients[0][name] - through_fp32).norm() < 0.05 * through_fp32.norm(), name


def test_dropout_masks_have_the_right_rate_and_are_independent():
    seeds = mix(torch.tensor(5), torch.arange(8))
    first, second = (dropout(torch.ones(8, 128, 128), 0.25, mix(seeds, site)) for site in (1, 2))
    assert first.mean() == pytest.approx(1, abs=0.01)
    dropped = first == 0
    assert dropped.float().mean() == pytest.approx(0.25, abs=0.005)
    for other in (second == 0, *(dropped.roll(1, dim) for dim in range(3)), dropped.transpose(1, 2)):
        assert (dropped & other).float().mean() == pytest.approx(0.25**2, abs=0.005)


@pytest.mark.parametrize("rotate", [rope.by_halves, rope.by_flipping])
def test_each_form_of_the_rotation_multiplies_by_a_complex_phase(rotate):
    torch.manual_seed(0)
    x, angles, grad = torch.randn(2, 5, 3, 8, requires_grad=True), torch.randn(2, 5, 1, 4), torch.randn(2, 5, 3, 8)
    rotated = torch.complex(*x.chunk(2, dim=-1)) * torch.polar(torch.ones_like(angles), angles)
    results = rotate(x, angles.cos(), angles.sin()), torch.cat([rotated.real, rotated.imag], dim=-1)
    torch.testing.assert_close(*((y, *torch.autograd.grad(y, x, grad)) for y in results))
