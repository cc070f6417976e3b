"""`requires_grad` is honoured where a module is built, and refused where it is changed later."""

from dataclasses import dataclass, replace

import pytest
import torch
from torch import nn

from megatron_pp import (
    Linear,
    LoRAConfig,
    MLPPlugIn,
    OptimConfig,
    PackedModel,
    ParallelConfig,
    apply_lora_to_model,
)
from tests.helpers import OPTIM, error_of, random_batch, tiny_model, weights_of

BATCHES = [random_batch(0)]
WEIGHT = "layers.1.mlp.down.weight"


def refusal_and_loss_after_setting_it_back(cfg, way):
    """Only the last rank changes the flag."""
    model = PackedModel(cfg, OPTIM)

    def set_flag(value):
        weights = dict(model.named_parameters())
        if model.mesh.rank == model.mesh.world_size - 1:
            if way == "stages":
                model.stages[max(model.stages)].module.get_parameter(WEIGHT).requires_grad_(value)
            elif way == "attribute":
                weights[WEIGHT].requires_grad = value
            else:
                weights[WEIGHT].requires_grad_(value)

    set_flag(bool(cfg.lora))
    message = error_of(model.forward_backward, BATCHES)
    set_flag(not cfg.lora)
    return message, model.forward_backward(BATCHES).loss, model.optimizer_step().success


@pytest.mark.parametrize(
    ("way", "lora", "layout"),
    [
        ("method", None, {}),
        ("attribute", LoRAConfig(rank=2), {}),
        ("stages", None, {"pp": 2}),
        ("method", None, {"zero": 3}),
        ("attribute", LoRAConfig(rank=2), {"zero": 3}),
    ],
)
def test_a_changed_flag_is_refused_on_every_rank_until_it_is_set_back(ranks, way, lora, layout):
    cfg = tiny_model(num_layers=2, lora=lora)
    expected = PackedModel(cfg).evaluate(BATCHES).loss
    cfg = replace(cfg, parallel=ParallelConfig(**layout))
    for message, loss, success in ranks.run(2 if layout else 1, refusal_and_loss_after_setting_it_back, cfg, way):
        assert f"{WEIGHT} was given requires_grad={bool(lora)}" in message
        assert loss == pytest.approx(expected, rel=1e-5) and success


def test_an_adapter_refuses_a_thawed_weight_of_its_base():
    base = PackedModel(tiny_model(num_layers=2))
    dict(base.named_parameters())[WEIGHT].requires_grad_(True)
    assert WEIGHT in error_of(apply_lora_to_model(base, LoRAConfig(rank=2)).forward_backward, BATCHES)


class Scales(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.fixed, self.learnt = nn.Parameter(torch.ones(1, width), False), nn.Parameter(torch.ones(1, width))

    def forward(self, x):
        return x * self.fixed * self.learnt


@dataclass
class PartlyFrozen(MLPPlugIn, tag="test_partly_frozen"):
    def build(self, cfg, layer):
        width = cfg.hidden_size
        mlp = nn.Sequential()
        mlp.fixed_plain = nn.Linear(width, width).requires_grad_(False)
        mlp.fixed_ours = Linear(width, width).requires_grad_(False)
        mlp.scales, mlp.last = Scales(width), Linear(width, width)
        return mlp


def weights_before_and_after(cfg, optimizer, folder):
    optim_cfg = OptimConfig(name=optimizer, lr=0.01, weight_decay=0.5)
    model = PackedModel(cfg, optim_cfg)
    before = weights_of(model)
    for _ in range(2):
        model.forward_backward(BATCHES)
        model.optimizer_step()
    model.save_checkpoint(folder / "step")
    loaded = PackedModel(cfg, optim_cfg, init_weights=False)
    loaded.load_checkpoint(folder / "step")
    return before, weights_of(loaded)


@pytest.mark.parametrize(
    ("optimizer", "lora", "zero"),
    [("adamw", None, 1), ("muon", None, 3), ("adamw", LoRAConfig(rank=2, modules_to_save=["scales"]), 1)],
)
def test_a_weight_that_a_plug_in_freezes_neither_trains_nor_decays(tmp_path, ranks, optimizer, lora, zero):
    cfg = tiny_model(num_layers=1, mlp=PartlyFrozen(), lora=lora, parallel=ParallelConfig(zero=zero))
    before, after = ranks.run(1 if zero == 1 else 2, weights_before_and_after, cfg, optimizer, tmp_path)[0]
    fixed = [name for name in before if "fixed" in name and ".lora." not in name]
    assert len(fixed) == 4 and all(before[name].any() and torch.equal(before[name], after[name]) for name in fixed)
    assert not torch.equal(before["layers.0.mlp.scales.learnt"], after["layers.0.mlp.scales.learnt"])
