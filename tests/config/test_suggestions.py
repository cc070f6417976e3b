"""An error suggests a key only if it is really alike, and otherwise says what to do."""

import pytest

from megatron_pp import Experiment, MegatronPPModelConfig, OptimConfig
from megatron_pp.config.overrides.apply import apply_overrides
from megatron_pp.optim.lr_schedule import schedule_of
from tests.helpers import error_of


def refusal(overrides):
    return error_of(lambda: apply_overrides(Experiment(), overrides.split()).resolved(1))


@pytest.mark.parametrize(
    ("overrides", "advice"),
    [
        ("dp=2", "data parallelism takes the ranks that pp, tp and cp leave"),
        ("model_cfg.parallel.dp=2", "data parallelism takes the ranks"),
        ("data_parallel_size=2", "data parallelism takes the ranks"),
        ("recompute_num_layers=2", "model_cfg.recompute applies to every layer"),
        ("dataloader_num_workers=2", "drop it"),
        ("attention_dropout=0.1", "not supported"),
        ("packing=true", "always on"),
        ("assistant_only_loss=true", "always on"),
        ("mp=2", "no key is like it"),
        ("attention_softcap=30", "no key is like it"),
        ("--no-such-flag", "no key is like it"),
        ("--tp 2", "as in model_cfg.parallel.tp=VALUE"),
        ("--wandb-project x", "as in monitor_cfg.wandb_project=VALUE"),
        ("decay_style=linear", "use wsd and set optim_cfg.wsd_decay_iters"),
        ("vocab_size=256 lora.target_modules=all-linear", "leave it unset"),
    ],
)
def test_advice_takes_the_place_of_a_wrong_guess(overrides, advice):
    message = refusal(overrides)
    assert advice in message and "did you mean" not in message


@pytest.mark.parametrize(
    ("overrides", "keys"),
    [
        ("hiden_size=8", "model_cfg.hidden_size"),
        ("--micro-bach-size 2", "trainer_cfg.micro_batch_size"),
        ("batch_size=8", "trainer_cfg.global_batch_size or trainer_cfg.micro_batch_size"),
    ],
)
def test_a_key_that_is_alike_is_suggested(overrides, keys):
    assert f"did you mean {keys}?" in refusal(overrides)


def test_the_advice_for_a_linear_decay_gives_one():
    cfg = OptimConfig(lr=1, min_lr=0, warmup_iters=2, decay_style="wsd", decay_iters=6, wsd_decay_iters=6)
    lr_of_step = schedule_of(cfg.resolved())
    assert [lr_of_step(step) for step in range(2, 7)] == pytest.approx([1, 0.75, 0.5, 0.25, 0])


def test_a_mistake_in_python_gets_advice():
    assert "did you mean parallel.tp?" in error_of(lambda: MegatronPPModelConfig(tp=2))
    assert "optim_cfg.adam_beta1" in error_of(lambda: OptimConfig(betas=(0.9, 0.95)))
    assert "help(OptimConfig)" in error_of(lambda: OptimConfig(amsgrad=True))
    assert "None to turn it off" in error_of(Experiment(model_cfg=MegatronPPModelConfig(compile=False)).resolved, 1)
