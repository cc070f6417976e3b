"""A pipeline stage may end between a block's two sublayers, its mixer and its MLP."""

from dataclasses import dataclass, replace

import pytest
import torch
from torch import nn

from megatron_pp import (
    ConfigError,
    LoRAConfig,
    MixerPlugIn,
    PackedModel,
    ParallelConfig,
    apply_lora_to_model,
    load_recipe,
)
from megatron_pp.model.initialize import initialize
from megatron_pp.model.modules.pack import Pack
from megatron_pp.outline import Outline
from megatron_pp.parallel.partition.pipeline_stages import Workload, choose_layout
from tests.helpers import OPTIM, random_batch, tiny_model, tiny_moe


@pytest.mark.parametrize("cfg", [tiny_model(), tiny_moe()], ids=["dense", "moe"])
def test_the_sublayers_of_a_block_have_its_names_and_compute_the_same(cfg):
    cfg = replace(cfg, hidden_dropout=0.2).resolved()
    initialize(decoder := Outline(cfg).stage(), cfg, seed=0)
    whole = decoder.layers["0"]
    first, second = whole.sublayers(cfg)
    assert [*first.state_dict(), *second.state_dict()] == list(whole.state_dict())
    pack = Pack.of(torch.zeros(2, 8, dtype=torch.int64), torch.device("cpu"))
    pack = decoder.with_rotations(pack._replace(dropout_seeds=torch.tensor([3, 4])))[0]
    x = torch.randn(2, 8, cfg.hidden_size)
    with torch.no_grad():
        assert torch.equal(second(first(x, pack), pack), whole(x, pack))


class RunningMean(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.out, self.slopes = nn.Linear(width, width), nn.Buffer(torch.rand(width))

    def forward(self, x):
        return self.out(x.cumsum(1) * self.slopes)


@dataclass
class Mean(MixerPlugIn, tag="running_mean"):
    def build(self, cfg, layer):
        return RunningMean(cfg.hidden_size)


def losses_of_an_adapter(parallel, saved=None, loaded=None):
    base = PackedModel(tiny_model(num_layers=2, mixer=Mean(), parallel=parallel))
    model, losses = apply_lora_to_model(base, LoRAConfig(rank=4), OPTIM), []
    if loaded:
        model.load_adapter(loaded)
    for _ in range(2):
        losses.append(model.forward_backward([random_batch(0), random_batch(1)]).loss)
        model.optimizer_step()
    if saved:
        model.save_adapter(saved)
    return [*losses, model.evaluate([random_batch(0), random_batch(1)]).loss]


def test_sublayers_take_a_plugged_in_mixer_and_an_adapter_over_a_shared_base(ranks, tmp_path):
    found = ranks.run(2, losses_of_an_adapter, ParallelConfig(pp=2, layer_split=[0.5, 1.5]), tmp_path / "adapter")[0]
    assert found == pytest.approx(losses_of_an_adapter(ParallelConfig()), rel=1e-5)
    assert losses_of_an_adapter(ParallelConfig(), loaded=tmp_path / "adapter")[0] == pytest.approx(found[-1], rel=1e-3)


def test_no_stage_ends_inside_a_plugged_in_block():
    def counts(block, **parallel):
        parallel = ParallelConfig(pp=2, schedule="1f1b", **parallel)
        cfg = tiny_model(num_layers=3, hidden_size=1024, ffn_hidden_size=2048, block=block, parallel=parallel)
        return choose_layout(cfg.resolved(), Workload(512, 64)).layer_counts

    every_layer = replace(load_recipe("custom_block").model_cfg.block, every=1)
    assert counts(None) == [1.5, 1.5] and counts(every_layer) == [2, 1]
    with pytest.raises(ConfigError, match="cuts layer 1 in half, and it is one whole module"):
        counts(every_layer, layer_split=[1.5, 1.5])
