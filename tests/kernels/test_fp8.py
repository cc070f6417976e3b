"""FP8 through PyTorch, whose dense product a CPU emulates."""

from dataclasses import replace

import pytest
import torch

from megatron_pp import CompileConfig, KernelsConfig, LoRAConfig, PackedModel, apply_lora_to_model, torch_internals
from megatron_pp.kernels import fp8
from megatron_pp.kernels.matmul import compute_dtype
from megatron_pp.kernels.table import TABLE
from megatron_pp.parallel.stage_split import Workload
from tests.helpers import OPTIM, gradients_of, random_batch, tiny_model, tiny_moe

pytestmark = pytest.mark.skipif(torch.__version__ < "2.13", reason="a CPU takes scales for each row from torch 2.13")

SMALL = Workload(seq_len=32, micro_batches=1)
BATCHES = [random_batch(seed) for seed in range(3)]


def in_fp8(cfg, **pins):
    return replace(cfg, params_dtype="bfloat16", fp8=True, kernels=KernelsConfig(fp8_linear="torch", **pins))


@pytest.fixture
def grouped_on_a_cpu(monkeypatch):
    """PyTorch has no CPU form of the grouped product. Its meta function checks the operands for a GPU's."""

    def emulated(rows, right, row_scales, right_scales, ends, fast_sums):
        real(*(tensor.to("meta") for tensor in (rows, right, row_scales, right_scales, ends)), fast_sums)
        groups = (rows.float() * row_scales[:, None]).tensor_split(ends[:-1].tolist())
        matrices = right.float() * right_scales[:, None]
        product = torch.cat([group @ matrix for group, matrix in zip(groups, matrices, strict=True)]).bfloat16()
        return product.to(compute_dtype(product))

    real, kernels = torch_internals.scaled_grouped_mm, TABLE["fp8_grouped"].kernels
    monkeypatch.setattr(torch_internals, "scaled_grouped_mm", emulated)
    monkeypatch.setitem(kernels, "torch", kernels["torch"]._replace(needs=()))


@pytest.mark.parametrize("size", [1e-12, 1, 1e12])
def test_products_are_near_the_exact_ones_whatever_the_size_of_each_row(size):
    torch.manual_seed(0)
    rows = size * 10.0 ** torch.arange(-4, 4)[:, None]
    x, weight, grad = (
        t.bfloat16() for t in (rows * torch.randn(8, 48), torch.randn(80, 48), rows * torch.randn(8, 80))
    )
    x[3] = 0
    converted = fp8.convert(weight)
    for found, exact in (
        (fp8.project(x, weight, *converted), x.double() @ weight.double().T),
        (fp8.input_gradient(grad, weight, *converted), grad.double() @ weight.double()),
    ):
        assert ((found - exact).norm(dim=1) <= 0.06 * exact.norm(dim=1)).all()
    assert torch.equal(fp8.project(x[:2], weight, *converted), fp8.project(x, weight, *converted)[:2])


@pytest.mark.parametrize("backend", [None, "aot_eager"])
@pytest.mark.parametrize("cfg", [tiny_model(num_layers=2), tiny_moe(ffn_hidden_size=32, top_k=4)], ids=["dense", "moe"])
def test_training_follows_bf16(cfg, backend, grouped_on_a_cpu, tmp_path):
    plain = PackedModel(replace(cfg, params_dtype="bfloat16"), OPTIM)
    cfg = replace(in_fp8(cfg), compile=backend and CompileConfig(backend=backend, fullgraph=True))
    model = PackedModel(cfg, OPTIM, workload=SMALL, run_folder=tmp_path)
    assert model.kernels.get("fp8_grouped", "torch") == "torch"
    graphs = []
    for step in range(4):
        loss, exact = (each.forward_backward(BATCHES).loss for each in (model, plain))
        assert loss == pytest.approx(exact, rel=0.02) and loss != exact
        for name, gradient in gradients_of(plain).items() if step == 0 else ():
            assert (gradients_of(model)[name] - gradient).norm() < 0.3 * gradient.norm(), name
        model.optimizer_step()
        plain.optimizer_step()
        graphs.append(model.compiled_graphs)
    assert graphs == graphs[:1] * 4


def test_a_weight_is_converted_once_after_each_change(monkeypatch, grouped_on_a_cpu, tmp_path):
    model = PackedModel(in_fp8(tiny_moe(ffn_hidden_size=32)), OPTIM, workload=SMALL, run_folder=tmp_path)
    weights, real = {weight.data_ptr() for _, weight in model.named_parameters()}, fp8.quantize_rows
    calls = []
    monkeypatch.setattr(fp8, "quantize_rows", lambda x: calls.append(x.data_ptr() in weights) or real(x))

    def conversions():
        calls.clear()
        loss = model.evaluate(BATCHES).loss
        model.forward_backward(BATCHES)
        return sum(calls) // 2, loss  # one copy for each direction

    count, first_loss = conversions()
    assert count == 2 * 4  # layers; two linears of attention and two of the experts
    assert conversions() == (0, first_loss)
    model.save_checkpoint(tmp_path / "before")
    model.optimizer_step()
    count, loss = conversions()
    assert count == 8 and loss < first_loss
    model.load_checkpoint(tmp_path / "before")
    assert conversions() == (8, first_loss)


def test_adapters_stay_in_bf16_and_share_the_copies_of_their_base(monkeypatch):
    base = PackedModel(in_fp8(tiny_model(num_layers=1)))
    loss, adapted = base.evaluate(BATCHES).loss, apply_lora_to_model(base, LoRAConfig(rank=3))
    rows, real = [], fp8.quantize_rows
    monkeypatch.setattr(fp8, "quantize_rows", lambda x: rows.append(tuple(x.shape)) or real(x))
    assert adapted.evaluate(BATCHES).loss == loss
    assert rows == [(32, 32), (32, 32), (32, 32), (32, 48)] * 3  # only the inputs of the base's four linears


@pytest.mark.parametrize("pins", [{}, {"fp8_grouped": "bf16"}])
def test_experts_that_cannot_take_fp8_are_warned_of_unless_that_is_pinned(pins, caplog, tmp_path):
    model = PackedModel(in_fp8(tiny_moe(), **pins), OPTIM, workload=SMALL, run_folder=tmp_path)
    assert model.kernels["fp8_grouped"] == "bf16" and model.forward_backward(BATCHES).loss > 0
    assert ("routed experts stay in bf16" in caplog.text) == (not pins)
