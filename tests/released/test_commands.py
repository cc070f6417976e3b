"""A command that started a run under commit 329a0ea means the same, and finds that run's folder again."""

import sys
from dataclasses import dataclass

import pytest

from megatron_pp import Experiment, MegatronPPModelConfig, MixerPlugIn
from megatron_pp.config.overrides import apply_overrides
from megatron_pp.train.run_folder import default_output_dir


@pytest.fixture
def folder_of(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["tiny.py"])
    return lambda *overrides: str(default_output_dir(apply_overrides(Experiment(), overrides).resolved(1)))


def test_keys_of_later_releases_change_no_folder_while_they_are_unset(folder_of):
    assert folder_of() == "runs/tiny-02c161"
    assert folder_of("moe.num_shared_experts=1", "moe.score_function=sigmoid") == "runs/tiny-45ec67"
    assert folder_of("rope_scaling.factor=4", "sliding_window=8") == "runs/tiny-90b2ea"


@pytest.mark.parametrize("override", ["rope_scaling.truncate=false", "moe.routing_scale=2", "mtp=true"])
def test_such_a_key_gives_another_folder_once_it_is_set(folder_of, override):
    start = "rope_scaling.kind=yarn", "moe=true"
    assert folder_of(*start, override) != folder_of(*start)


@dataclass
class ShortConvolution(MixerPlugIn, tag="short_convolution"):
    conv_width: int = 2


def test_a_later_key_takes_no_short_form_from_a_plug_in():
    cfg = apply_overrides(Experiment(MegatronPPModelConfig(mixer=ShortConvolution())), ["conv_width=5"]).model_cfg
    assert (cfg.mixer.conv_width, cfg.linear_attention) == (5, None)
    assert apply_overrides(Experiment(), ["conv_width=5"]).model_cfg.linear_attention.conv_width == 5
