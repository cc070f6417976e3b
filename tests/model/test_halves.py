"""A block that is cut between its mixer and its MLP."""

from dataclasses import replace

import pytest
import torch

from megatron_pp.model.initialize import initialize
from megatron_pp.model.pack import Pack
from megatron_pp.outline import Outline
from tests.helpers import tiny_model, tiny_moe


@pytest.mark.parametrize("cfg", [tiny_model(), tiny_moe()], ids=["dense", "moe"])
def test_the_halves_of_a_block_have_its_names_and_compute_the_same(cfg):
    cfg = replace(cfg, hidden_dropout=0.2).resolved()
    initialize(decoder := Outline(cfg).stage(), cfg, seed=0)
    whole = decoder.layers["0"]
    first, second = whole.halves(cfg)
    assert [*first.state_dict(), *second.state_dict()] == list(whole.state_dict())
    pack = Pack.of(torch.zeros(2, 8, dtype=torch.int64), torch.device("cpu"))
    pack = decoder.with_rotation(pack._replace(dropout_seeds=torch.tensor([3, 4])))
    x = torch.randn(2, 8, cfg.hidden_size)
    with torch.no_grad():
        assert torch.equal(second(first(x, pack), pack), whole(x, pack))
