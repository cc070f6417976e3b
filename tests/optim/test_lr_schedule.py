import math
import warnings
from dataclasses import dataclass

import pytest
import torch

from megatron_pp import OptimConfig, PackedModel
from megatron_pp.config.optim import SchedulePlugIn
from megatron_pp.optim.lr_schedule import learning_rate
from tests.helpers import PP2, error_of, run, tiny_experiment, tiny_model


@pytest.mark.parametrize(
    ("ours", "style"),
    [
        ({"decay_style": "cosine", "decay_iters": 40, "min_lr": 0.002}, "cosine"),
        ({"decay_style": "wsd", "decay_iters": 40, "min_lr": 0.002, "wsd_decay_iters": 12}, "WSD"),
        ({"decay_style": "constant"}, "constant"),
    ],
)
def test_schedules_match_megatron_core(ours, style):
    with warnings.catch_warnings(action="ignore"):
        from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler

    optimizer = torch.optim.SGD([torch.zeros(1)])
    reference = OptimizerParamScheduler(
        optimizer, 0.0, 0.01, 0.002, 5, 40, style, 0.0, 0.0, 40, "constant", False, False, 12, "linear"
    )
    cfg = OptimConfig(lr=0.01, warmup_iters=5, **ours)
    for update in range(1, 50):
        reference.step(1)
        assert learning_rate(cfg, update) == pytest.approx(optimizer.param_groups[0]["lr"])


def test_unset_values_follow_the_peak_rate_and_the_length():
    cfg = OptimConfig(lr=1.0, decay_style="wsd", decay_iters=100)
    assert [learning_rate(cfg, update) for update in (1, 80, 90, 100)] == pytest.approx([1, 1, 0.55, 0.1])


@dataclass
class Falling(SchedulePlugIn, tag="falling"):
    power: float = 1.0
    reads = ("lr", "decay_iters")

    def build(self, cfg):
        return lambda update: cfg.lr * (1 - (update - 1) / cfg.decay_iters) ** self.power


def test_a_plug_in_sets_every_rate_across_a_resume_in_another_layout(tmp_path, dataset, ranks):
    settings = "optim_cfg.schedule=falling", "power=2", "warmup_iters=0", "lr=0.016", "train_iters=4"
    run(tiny_experiment(dataset, tmp_path, *settings, "exit_at_iter=2"))
    rates = [line["lr"] for line in run(tiny_experiment(dataset, tmp_path, *settings, PP2), ranks, 2)]
    assert rates == pytest.approx([0.016, 0.009, 0.004, 0.001])


@pytest.mark.parametrize("setting", [{"warmup_iters": 5}, {"min_lr": 0.0}, {"decay_style": "wsd"}])
def test_a_key_that_the_plug_in_does_not_read_is_refused(setting):
    ((key, value),) = setting.items()
    message = error_of(OptimConfig(schedule=Falling(), **setting).resolved)
    assert f"optim_cfg.{key}={value} has no effect with optim_cfg.schedule=falling" in message


@pytest.mark.parametrize(
    ("build", "keys", "message"),
    [
        (lambda cfg: 0.1, (), "built 0.1; return a function"),
        (lambda cfg: lambda update: -1, (), "gives -1 for update 1"),
        (lambda cfg: lambda update: math.nan, (), "gives nan for update 1"),
        (lambda cfg: lambda update: None, (), "gives None for update 1"),
        (lambda cfg: lambda update: 1 / (update - 1), (), "failed at update 1: ZeroDivisionError"),
        (lambda cfg: lambda update: 1 / cfg.decay_iters, (), "list that in its `reads`"),
        (lambda cfg: lambda update: 0.1, "lr", "Faulty.reads is 'lr'; make it a tuple"),
    ],
)
def test_a_faulty_schedule_is_explained(build, keys, message):
    faulty = type("Faulty", (SchedulePlugIn,), {"build": staticmethod(build), "reads": keys}, tag="faulty")
    assert message in error_of(lambda: PackedModel(tiny_model(num_layers=1), OptimConfig(schedule=faulty())).lr)
