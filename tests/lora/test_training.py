from dataclasses import replace

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from megatron_pp import LoRAConfig, OptimConfig, PackedModel, ParallelConfig, apply_lora_to_model
from megatron_pp.kernels.moe import grouped_gemm
from megatron_pp.kernels.moe.routes import Groups
from megatron_pp.lora.modules import LoRA, ProjectionAdapters
from megatron_pp.model.modules.layers import GroupedLinear
from tests.helpers import OPTIM, error_of, random_batch, tiny_model, tiny_moe, wake_adapters, weights_of


def step(model, seed=0):
    return model.forward_backward([random_batch(seed), random_batch(seed + 1)]).loss, model.optimizer_step()


def trained_names(model):
    return {name for name, parameter in model.named_parameters() if parameter.requires_grad}


@pytest.mark.parametrize(
    ("targets", "expected"),
    [
        (["v_proj"], ["0.attention.qkv.lora.v_proj", "1.attention.qkv.lora.v_proj"]),
        (["layers.1.self_attn.o_proj", "mlp.up_proj"], ["0.mlp.gate_up.lora.up_proj", "1.attention.out.lora.o_proj"]),
        (["w2"], ["1.mlp.experts.down.lora.down_proj"]),
        (["down_proj"], [f"{mlp}.down.lora.down_proj" for mlp in ("0.mlp", "1.mlp.experts", "1.mlp.shared")]),
        (["experts"], [f"1.mlp.experts.{p}_proj" for p in ("gate_up.lora.gate", "gate_up.lora.up", "down.lora.down")]),
    ],
)
def test_targets_choose_the_modules(targets, expected):
    model = PackedModel(tiny_moe(LoRAConfig(target_modules=targets), num_dense_layers=1, num_shared_experts=1), OPTIM)
    assert trained_names(model) == {f"layers.{module}.lora_{side}.weight" for module in expected for side in "AB"}


def test_only_adapters_and_modules_to_save_change_or_get_optimizer_state():
    cfg = tiny_moe(LoRAConfig(rank=8, modules_to_save=["lm_head", "gate"]))
    cfg.params_dtype = "bfloat16"
    model = PackedModel(cfg, OPTIM)
    before = weights_of(model)
    step(model), step(model)
    changed = {name for name, weight in weights_of(model).items() if not torch.equal(weight, before[name])}
    saved = {"head.weight", "layers.0.mlp.router.weight", "layers.1.mlp.router.weight"}
    assert changed == trained_names(model) == saved | {name for name in before if ".lora_" in name}
    assert {
        name for name, parameter in model.named_parameters() if parameter in model._data_parallel.main_grads
    } == changed
    state = sum(tensor.numel() for bucket in model._optimizer.state for tensor in bucket.values())
    assert state == 3 * sum(before[name].numel() for name in changed)


def test_frozen_weights_cost_no_weight_gradient_matmul(monkeypatch):
    def matmuls(cfg):
        with FlopCounterMode(
            display=False, custom_mapping={torch.ops.aten.addmm_: lambda _, a, b, **__: 2 * a[0] * a[1] * b[1]}
        ) as counter:
            PackedModel(cfg, OPTIM).forward_backward([random_batch(0)])
        return counter.get_total_flops()

    one_adapter = LoRAConfig(rank=1, target_modules=["layers.0.self_attn.o_proj"])
    assert matmuls(tiny_model(lora=one_adapter)) == pytest.approx(matmuls(tiny_model()) * 2 / 3, rel=0.01)
    monkeypatch.setattr(grouped_gemm, "_weight_gradient", lambda *_: pytest.fail("the experts are frozen"))
    PackedModel(tiny_moe(one_adapter), OPTIM).forward_backward([random_batch(0)])


def test_a_starts_within_the_fan_in_of_its_last_dimension():
    a = weights_of(PackedModel(tiny_moe(LoRAConfig(moe_lora_mode="perft_e"))))[
        "layers.0.mlp.experts.bypass.lora_A.weight"
    ]
    assert a.shape == (4, 16, 32) and 0.99 < a.abs().max() * 32**0.5 <= 1 and not torch.equal(a[0], a[1])


@pytest.mark.parametrize("targets", [["q_proj"], ["experts"]])
def test_dropout_acts_on_adapters_in_training_only(targets):
    model = wake_adapters(PackedModel(tiny_moe(LoRAConfig(dropout=0.5, target_modules=targets)), OPTIM))
    undropped = wake_adapters(PackedModel(tiny_moe(LoRAConfig(target_modules=targets)), OPTIM))
    batch = [random_batch(0)]
    assert model.evaluate(batch) == undropped.forward_backward(batch) != model.forward_backward(batch)


ADAPTERS = {
    "code": (LoRAConfig(rank=4, dropout=0.1, moe_lora_mode="perft_e"), OPTIM),
    "verse": (LoRAConfig(rank=2, modules_to_save=["embed_tokens"]), OptimConfig(lr=0.02, warmup_iters=2)),
}


def shared_and_alone(parallel):
    def config(lora):
        cfg = tiny_moe(lora)
        cfg.parallel, cfg.tie_embeddings, cfg.params_dtype = parallel, True, "bfloat16"
        return cfg

    base = PackedModel(config(None))
    before, base_loss = weights_of(base), base.evaluate([random_batch(0)])
    for name, (lora, optim_cfg) in ADAPTERS.items():
        apply_lora_to_model(base, lora, optim_cfg, name=name)
    shared = [[step(base.adapters[name], seed) for name in ADAPTERS] for seed in range(3)]
    models = [PackedModel(config(lora), optim_cfg) for lora, optim_cfg in ADAPTERS.values()]
    assert shared == [[step(model, seed) for model in models] for seed in range(3)]
    torch.testing.assert_close(weights_of(base), before, atol=0, rtol=0)
    assert base.evaluate([random_batch(0)]) == base_loss
    lent = {id(parameter) for _, parameter in base.named_parameters()}
    return all(
        (id(p) in lent) != p.requires_grad for model in base.adapters.values() for _, p in model.named_parameters()
    )


@pytest.mark.parametrize(("world_size", "parallel"), [(1, ParallelConfig()), (4, ParallelConfig(pp=2, ep=2))])
def test_named_adapters_share_one_base_and_each_trains_as_it_would_alone(ranks, world_size, parallel):
    assert all(ranks.run(world_size, shared_and_alone, parallel))


def test_a_shared_adapter_saves_and_resumes_over_its_own_base_only(tmp_path):
    lora, optim_cfg = ADAPTERS["verse"]
    first, second, stranger = (
        apply_lora_to_model(PackedModel(tiny_moe(), seed=seed), lora, optim_cfg) for seed in (1, 1, 2)
    )
    step(first)
    first.save_checkpoint(tmp_path / "one")
    alone = PackedModel(tiny_moe(lora), optim_cfg, init_weights=False)
    for model in (second, alone):
        model.load_checkpoint(tmp_path / "one")
    assert step(first) == step(second) == step(alone)
    assert "not of the base that this adapter shares" in error_of(stranger.load_checkpoint, tmp_path / "one")
    assert "model_cfg.lora.rank is 2 there and None here" in error_of(
        PackedModel(tiny_moe()).load_checkpoint, tmp_path / "one"
    )


def test_apply_lora_to_model_refuses_a_trained_base_and_a_taken_name():
    assert "needs a frozen base" in error_of(apply_lora_to_model, PackedModel(tiny_model(), OPTIM), LoRAConfig())
    base = PackedModel(tiny_model())
    apply_lora_to_model(base, LoRAConfig())
    assert "already has an adapter named 'default'" in error_of(apply_lora_to_model, base, LoRAConfig())
    assert "needs an adapter" in error_of(base.save_adapter, "anywhere")


def fingerprint_of(cfg):
    return PackedModel(cfg)._files._state.base_fingerprint()


@pytest.mark.parametrize(
    ("cfg", "stored"),
    [
        (tiny_moe(LoRAConfig(rank=4)), "be69f7f2ac35f74e"),
        (tiny_model(tie_embeddings=True, lora=LoRAConfig(rank=4)), "14f33063e9aedaa1"),
        (tiny_model(qkv_bias=True, lora=LoRAConfig(rank=4, modules_to_save=["lm_head"])), "eaf4d2d6f5ab3419"),
    ],
)
def test_a_base_has_the_fingerprint_that_version_1_adapters_stored(ranks, cfg, stored):
    assert ranks.run(4, fingerprint_of, replace(cfg, parallel=ParallelConfig(pp=2, tp=2))) == [stored] * 4


@pytest.mark.parametrize("adapted", [["gate", "up"], ["gate"], ["up"]])
def test_adapters_of_stacked_experts_add_to_their_own_columns(adapted):
    torch.manual_seed(0)
    cfg, widths, owners = LoRAConfig(rank=2), {"gate": 3, "up": 5}, [0, 0, 1, 1, 1]
    adapters = ProjectionAdapters({name: LoRA(cfg, 4, widths[name], experts=2) for name in adapted}, widths)
    linear = GroupedLinear(2, 4, (3, 5))
    linear.lora = adapters
    x, grad = torch.randn(5, 4, requires_grad=True), torch.randn(5, 8)
    leaves = [x, *map(torch.nn.init.normal_, linear.parameters())]

    def term(name):
        if name not in adapted:
            return torch.zeros(5, widths[name])
        a, b = adapters[name].lora_A.weight[owners], adapters[name].lora_B.weight[owners]
        return cfg.scale * (b @ a @ x[..., None])[..., 0]

    found = linear(x, Groups(torch.tensor([2, 5], dtype=torch.int32)))
    expected = (linear.weight[owners] @ x[..., None])[..., 0] + torch.cat([term(name) for name in widths], -1)
    torch.testing.assert_close(*([each, *torch.autograd.grad(each, leaves, grad)] for each in (found, expected)))
