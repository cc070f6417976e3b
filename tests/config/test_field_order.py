"""Configs take their values by keyword, so the order of their fields means nothing."""

import dataclasses
from dataclasses import dataclass

import pytest

import megatron_pp
from megatron_pp import Experiment, OptimConfig, RampStage
from megatron_pp.config.overrides.apply import apply_overrides
from megatron_pp.config.schema.origins import Section, is_set
from megatron_pp.train.loop.loss_changes import optim_id
from megatron_pp.train.startup.default_folder import default_folder
from megatron_pp.train.state.identity import RequestedExperiment
from tests.helpers import error_of

SECTIONS = [getattr(megatron_pp, name) for name in megatron_pp.__all__]
SECTIONS = [it for it in SECTIONS if isinstance(it, type) and issubclass(it, Section)]


def test_only_the_batch_size_of_a_ramp_stage_may_be_given_without_its_key():
    positional = [(it, field.name) for it in SECTIONS for field in dataclasses.fields(it) if not field.kw_only]
    assert len(SECTIONS) > 15 and positional == [(RampStage, "batch_size")]
    assert RampStage(4, until_step=2) == RampStage(batch_size=4, until_step=2)


@pytest.mark.parametrize("section", SECTIONS, ids=lambda it: it.__name__)
def test_a_value_without_its_key_is_refused(section):
    assert f"{section.__name__} takes its settings by keyword; name each one" in error_of(section, 1, 2)


def test_a_users_subclass_may_add_a_positional_field_with_no_default():
    @dataclass
    class Mine(OptimConfig):
        width: int

    mine = Mine(3, lr=0.1)
    assert (mine.width, mine.lr) == (3, 0.1) and is_set(mine, "width") and not is_set(mine, "name")


def test_a_run_has_the_folder_and_the_hash_that_it_had_under_another_order_of_fields(tmp_path, monkeypatch):
    """The expected values come from the code before the fields were grouped by topic."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", ["recipe.py"])
    overrides = [
        *("num_layers=2", "family=qwen3_moe", "model_cfg.z_loss_coeff=1e-4", "moe.top_k=1", "moe.ffn_hidden_size=32"),
        *("rope_scaling.kind=yarn", "rope_scaling.original_length=64", "lora.rank=4", "lora.frozen_modules=[norm]"),
        *("lr=0.01", "weight_decay=0", "warmup_tokens=1k", "seq_len=16", "long_chats=drop", "val_fraction=0.1"),
        *("seed=1", "train_iters=9", "batch_ramp=[{batch_size: 2, until_step: 3}]"),
    ]
    exp = apply_overrides(Experiment(), overrides)
    assert (default_folder(RequestedExperiment(exp)).name, optim_id(exp)) == ("recipe-745732", 4625301277087012004)
