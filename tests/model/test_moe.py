"""The MoE layer and each LoRA mode, against formulas written a token at a time."""

import pytest
import torch
from torch.nn.functional import silu

from megatron_pp import CompileConfig, LoRAConfig, MultiLoRAPERFTE, PackedModel
from megatron_pp.kernels.linear import matmul
from megatron_pp.kernels.moe.grouped_linear import ExpertLinear, Matrices, grouped_linear
from megatron_pp.kernels.moe.routes import Groups
from megatron_pp.model.modules.layers import DirectGradient
from megatron_pp.model.modules.pack import Pack
from tests.helpers import OPTIM, gradients_of, logits_of, random_batch, tiny_moe, wake_adapters

MODES = ["per_projection", "perft_e", "perft_s"]


def moe_of(model, layer=1):
    return model.stages[0].module.layers[str(layer)].mlp


def one_token(x, w, cfg):
    """`w` maps the layer's own parameter names to tensors."""

    def delta(prefix, x, expert=...):
        if f"{prefix}.lora_A.weight" not in w:
            return 0
        return (
            cfg.lora.alpha
            / cfg.lora.rank
            * w[f"{prefix}.lora_B.weight"][expert]
            @ w[f"{prefix}.lora_A.weight"][expert]
            @ x
        )

    def ffn(name, expert=...):
        gate, up = (w[f"{name}.gate_up.weight"][expert] @ x).chunk(2)
        gate = gate + delta(f"{name}.gate_up.lora.gate_proj", x, expert)
        inner = silu(gate) * (up + delta(f"{name}.gate_up.lora.up_proj", x, expert))
        return w[f"{name}.down.weight"][expert] @ inner + delta(f"{name}.down.lora.down_proj", inner, expert)

    logits = w["router.weight"] @ x
    scores = logits.softmax(0) if cfg.moe.score_function == "softmax" else logits.sigmoid()
    chosen = (scores + w["router.selection_bias"]).argsort(descending=True)[: cfg.moe.top_k]
    total = scores[chosen].sum() if cfg.moe.normalize_top_k else 1
    y = sum(scores[e] / total * (ffn("experts", e) + delta("experts.bypass", x, e)) for e in chosen)
    return y + (ffn("shared") if cfg.moe.num_shared_experts else 0) + delta("bypass", x)


@pytest.mark.parametrize(
    "cfg",
    [
        tiny_moe(),
        tiny_moe(score_function="sigmoid", top_k=3, num_shared_experts=2),
        tiny_moe(normalize_top_k=False, top_k=1),
        *(tiny_moe(LoRAConfig(rank=3, alpha=7, moe_lora_mode=mode), num_shared_experts=1) for mode in MODES),
    ],
    ids=["softmax", "sigmoid-shared", "unnormalized", *MODES],
)
def test_outputs_and_gradients_match_the_formula(cfg):
    torch.manual_seed(0)
    moe = moe_of(wake_adapters(PackedModel(cfg, OPTIM)))
    moe.router.selection_bias.normal_(0, 0.1)
    w = {name: tensor.clone().requires_grad_() for name, tensor in moe.state_dict().items()}
    x, grad = torch.randn(1, 9, 32, requires_grad=True), torch.randn(1, 9, 32)
    expected = torch.stack([one_token(token, w, cfg) for token in x[0]])[None]
    trained = {name: parameter for name, parameter in moe.named_parameters() if parameter.requires_grad}
    expected_grads = torch.autograd.grad(expected, [x, *(w[name] for name in trained)], grad)

    for layer in (module for module in moe.modules() if isinstance(module, DirectGradient)):
        layer.main_grad = None  # plain autograd, outside a pass
    pack = Pack.of(torch.zeros(1, 9), x.device)
    found = moe.merge(moe.run_experts(moe.route(x, pack), pack))
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(
        torch.autograd.grad(found, [x, *trained.values()], grad), expected_grads, atol=1e-4, rtol=1e-4
    )
    if cfg.lora:
        assert isinstance(moe.experts.bypass, MultiLoRAPERFTE) == (cfg.lora.moe_lora_mode == "perft_e")
        assert (moe.experts.down.lora is not None) == (cfg.lora.moe_lora_mode == "per_projection")


@pytest.mark.parametrize("mode", MODES)
def test_every_lora_mode_equals_the_base_at_step_0(mode):
    adapted = logits_of(tiny_moe(LoRAConfig(moe_lora_mode=mode)), random_batch(0))
    assert torch.equal(adapted, logits_of(tiny_moe(), random_batch(0)))


@pytest.mark.parametrize("score_function", ["softmax", "sigmoid"])
def test_router_losses_and_their_gradient_match_their_formulas(score_function):
    batch = random_batch(0, rows=3)
    batch["document_ids"][1, 5:] = batch["document_ids"][2] = -1  # padding counts nowhere
    models = [
        PackedModel(
            tiny_moe(score_function=score_function, num_dense_layers=1, aux_loss_coeff=aux, z_loss_coeff=z), OPTIM
        )
        for aux, z in ((0.7, 0.3), (0, 0))
    ]
    inputs = []
    models[0].stages[0].module.layers["1"].mlp_norm.register_forward_hook(
        lambda *args: inputs.append(args[-1].detach())
    )
    assert models[0].forward_backward([batch]) == models[1].forward_backward([batch])  # `loss` is the language model's

    weight = moe_of(models[0]).router.weight.detach().clone().requires_grad_()
    aux_loss, z_loss, load = 0, 0, 0
    for sequence in (inputs[0][0], inputs[0][1, :5]):
        logits = sequence @ weight.T
        scores = logits.softmax(1) if score_function == "softmax" else logits.sigmoid()
        counts = scores.topk(2).indices.flatten().bincount(minlength=4)
        mean_chance = (scores / scores.sum(1, keepdim=True)).mean(0)
        aux_loss += len(sequence) / 21 * 4 * (counts / counts.sum() * mean_chance).sum()
        z_loss += logits.logsumexp(1).square().sum() / 21
        load += counts
    with_losses, without = (gradients_of(model)["layers.1.mlp.router.weight"] for model in models)
    torch.testing.assert_close(with_losses - without, torch.autograd.grad(0.7 * aux_loss + 0.3 * z_loss, weight)[0])
    models[0].optimizer_step()
    assert models[0].router_stats[:2] == pytest.approx((aux_loss.item(), z_loss.item()))
    assert models[0].router_stats.load.tolist() == [load.tolist()]


def test_the_selection_bias_evens_the_load_with_no_loss():
    model, spreads = PackedModel(tiny_moe(aux_loss_coeff=0, bias_update_rate=0.02), OPTIM), []
    moe_of(model).router.selection_bias[0] = 0.4
    for step in range(25):
        model.forward_backward([random_batch(step, rows=8)])
        model.evaluate([random_batch(0)])
        model.optimizer_step()
        load = model.router_stats.load[1]
        assert load.sum() == 8 * 16 * 2
        spreads.append(int(load.max() - load.min()))
    assert max(spreads[-3:]) < spreads[0] / 2


def test_an_expert_without_tokens_gets_zero_gradients():
    model = PackedModel(tiny_moe(), OPTIM)
    moe_of(model).router.selection_bias[[0, 2]] = -10
    model.forward_backward([random_batch(0)])
    gradient = gradients_of(model)["layers.1.mlp.experts.gate_up.weight"]
    assert [bool(expert.any()) for expert in gradient] == [False, True, False, True]
    assert model.optimizer_step().success


def test_grouped_matmuls_never_read_uninitialised_memory():
    torch.use_deterministic_algorithms(True)  # fills every new tensor with NaN
    try:
        rows, weight = torch.randn(5, 3, requires_grad=True), torch.randn(4, 7, 3, requires_grad=True)
        found = grouped_linear(
            rows, ExpertLinear(Matrices(weight)), Groups(torch.tensor([0, 2, 2, 5], dtype=torch.int32))
        )
        expected = torch.cat([rows[:2] @ weight[1].T, rows[2:] @ weight[3].T])
        torch.testing.assert_close(
            *((y, torch.autograd.grad(y.square().sum(), [rows, weight])) for y in (found, expected))
        )
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("native", [True, False], ids=["bf16-instructions", "through-fp32"])
@pytest.mark.parametrize("lora", [None, LoRAConfig(rank=5)], ids=["full", "lora"])
def test_bf16_experts_are_close_to_fp32_on_either_kind_of_cpu(monkeypatch, native, lora):
    monkeypatch.setattr(matmul, "CPU_MULTIPLIES_BF16", native)
    results = []
    for dtype in ("bfloat16", "float32"):
        cfg = tiny_moe(lora, top_k=4)  # every expert, so that rounding cannot change the routing
        cfg.num_layers, cfg.params_dtype = 1, dtype
        if dtype == "bfloat16":
            cfg.compile = CompileConfig(backend="eager", fullgraph=True)
        model = PackedModel(cfg, OPTIM)
        results.append((model.forward_backward([random_batch(0)]).loss, model.optimizer_step().grad_norm))
    assert results[0] == pytest.approx(results[1], rel=0.02)
