"""The log says what is turned on, what a resume changes, and why a job ends early."""

import logging

import pytest

from megatron_pp import lm_trainer
from megatron_pp.train.startup.describe import describe_random_base
from megatron_pp.train.startup.start import new_start
from tests.helpers import run, tiny_experiment


@pytest.mark.parametrize(
    ("interval", "expected"), [(None, []), (1, ["every step"]), (200, ["every 200 steps, and after the job's last"])]
)
def test_one_line_says_how_often_sdc_checks_run(tmp_path, dataset, capsys, interval, expected):
    lm_trainer.main(tiny_experiment(dataset, tmp_path / "run"), [f"replay_interval={interval}", "--dry-run"])
    lines = capsys.readouterr().out.splitlines()
    assert [line.partition(": ")[2] for line in lines if "(SDC) checks" in line] == expected


def test_a_lora_run_says_that_its_base_is_random(tmp_path, dataset, caplog):
    caplog.set_level(logging.INFO, "megatron_pp")
    run(tiny_experiment(dataset, tmp_path / "run", "num_layers=1", "train_iters=1", "lora.rank=2"))
    (line,) = [line for line in caplog.messages if line.startswith("base model: random weights")]
    assert "model_cfg.pretrained" in line and "checkpoint_cfg.init_from" in line


def test_a_dry_run_says_so_too(tmp_path, dataset, capsys):
    lm_trainer.main(tiny_experiment(dataset, tmp_path / "run"), ["lora.rank=2", "--dry-run"])
    assert "\n# base model: random weights" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("new", []),
        ("new", ["lora.rank=2", "model_cfg.pretrained=base"]),
        ("new", ["lora.rank=2", "checkpoint_cfg.init_from=base"]),
        ("resume", ["lora.rank=2"]),
        ("branch", ["lora.rank=2"]),
    ],
)
def test_no_base_is_called_random_without_lora_or_when_weights_are_loaded(tmp_path, dataset, kind, settings):
    exp = tiny_experiment(dataset, tmp_path / "run", *settings)
    assert describe_random_base(exp, new_start(exp)._replace(kind=kind)) == []


def test_the_log_names_exit_at_iter_only_if_that_ends_the_job_early(tmp_path, dataset, caplog):
    caplog.set_level(logging.INFO, "megatron_pp")
    for last in (1, 2):
        run(tiny_experiment(dataset, tmp_path / "run", "num_layers=1", "train_iters=2", f"exit_at_iter={last}"))
    stops = [line for line in caplog.messages if line.startswith("stopping")]
    assert stops == ["stopping after step 1: reached trainer_cfg.exit_at_iter"]


def test_a_section_that_a_resume_turns_on_or_off_is_one_change(tmp_path, dataset, caplog):
    caplog.set_level(logging.INFO, "megatron_pp")
    for steps, setting in enumerate(["compile=None", "compile.backend=eager", "compile=None"], start=1):
        run(tiny_experiment(dataset, tmp_path / "run", "num_layers=1", f"train_iters={steps}", setting))
    changes = [line for line in caplog.messages if line.startswith("changed: model_cfg")]
    assert changes == ["changed: model_cfg.compile off -> on", "changed: model_cfg.compile on -> off"]
    assert "changed: trainer_cfg.train_iters 1 -> 2" in caplog.messages
    assert "plan: 1 step, " in caplog.text and "plan: 2 steps, " in caplog.text and "model: 1 layer of" in caplog.text
