import importlib
import os
import re

import pytest

from megatron_pp import Experiment, lm_trainer
from megatron_pp.config.schema.keys import walk
from megatron_pp.distributed.process import Place, shared_threads
from tests.helpers import PP2, ROOT, command, read_metrics, tiny_experiment
from tests.jobs import run_python
from tests.references import save_reference

TINY = ROOT / "recipes" / "tiny.py"


def test_the_tiny_recipe_learns_python_on_two_compiled_bf16_stages(tmp_path):
    done = command(TINY, PP2, "trainer_cfg.train_iters=20", processes=2, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    (folder,) = (tmp_path / "runs").glob("tiny-*")
    metrics = read_metrics(folder)
    assert metrics[0]["loss"] > 5 and metrics[-1]["val_loss"] < 3.5 and metrics[-1]["compiled_graphs"] == 2
    assert "pp=2 dp=1, " in done.stdout and "precision: bfloat16" in done.stdout
    assert len(re.findall(r"step 19/20 \| loss [\d.]+ \| [\d,]+ tokens/s \| [\d:]+ left\n", done.stdout)) == 1
    assert "warning" not in done.stderr.lower()


@pytest.mark.parametrize(
    ("override", "message"),
    [("model_cfg.parallel.pp=3", "does not divide 2 processes"), ("data_cfg.paths=[absent]", "absent does not exist")],
)
def test_bad_input_under_torchrun_is_one_message_and_every_rank_fails(tmp_path, override, message):
    status, output = run_python(tmp_path / "log", TINY, override, processes=2)
    assert status != 0 and output.count(message) == 1
    assert "megatron_pp/" not in output  # torchrun prints a traceback of its own, but none of ours
    assert len(re.findall(r"exitcode +: (?:1|-15) ", output)) == 2


def test_bad_input_exits_with_one_line(capsys):
    with pytest.raises(SystemExit) as exit_info:
        lm_trainer.main(Experiment(), ["optim_cfg.lrr=1"])
    assert exit_info.value.code == 1
    assert re.fullmatch(r"error: unknown key optim_cfg\.lrr; did you mean optim_cfg\.lr\?.*\n", capsys.readouterr().err)


def test_help_lists_every_key_with_the_recipes_value(capsys):
    lm_trainer.main(tiny_experiment("data", "out"), ["--help"])
    text = capsys.readouterr().out
    assert re.search(r"model_cfg.hidden_size=32\n      .*[Ww]idth", text)
    assert all(key.name in text for key in walk(Experiment))


def test_a_dry_run_prints_a_loadable_config_and_writes_nothing(tmp_path, capsys):
    lm_trainer.main(tiny_experiment("absent", tmp_path / "out"), [PP2, "--dry-run", "model_cfg.num_layers=400"])
    text = capsys.readouterr().out
    assert sum(map(int, re.search(r"layers \[([\d, ]+)\]", text)[1].split(","))) == 400
    assert "# warning: data_cfg.paths: absent does not exist" in text
    assert not (tmp_path / "out").exists()
    (tmp_path / "printed.yaml").write_text(text)
    assert Experiment.from_yaml(tmp_path / "printed.yaml").model_cfg.parallel.pp == 2


def test_a_terminal_gets_a_progress_bar_instead_of_lines(tmp_path, dataset, capsys, monkeypatch):
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", "120")
    lm_trainer.main(tiny_experiment(dataset, tmp_path), ["trainer_cfg.train_iters=3"])
    text = capsys.readouterr().out
    assert "━" in text and "tokens/s" in text and "left" in text and "step 2/3 |" not in text


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({}, 4),
        ({"OMP_NUM_THREADS": "1", "TORCHELASTIC_RUN_ID": "x"}, 4),
        ({"OMP_NUM_THREADS": "3"}, 3),
        ({"SLURM_CPUS_PER_TASK": "8"}, 2),
        ({"SLURM_CPUS_PER_TASK": "8", "SLURM_STEP_NUM_TASKS": "8"}, 8),
    ],
)
def test_local_ranks_share_the_cores_unless_told_otherwise(monkeypatch, variables, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16), raising=False)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert shared_threads(Place(rank=0, world_size=8, local_rank=0, local_size=4)) == expected


@pytest.mark.parametrize(
    ("recipe", "expected"),
    [
        ("tiny_moe", "2 of 8 experts"),
        ("tiny_moe_lora", "lora: rank 8, per_projection"),
        ("qwen3_30b_a3b", "30,532,122,624 parameters"),  # the published count
        ("qwen3_30b_a3b_lora", "30,532,122,624 parameters"),
    ],
)
def test_recipes_pass_a_dry_run_without_the_hub(recipe, expected, monkeypatch, capsys):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.syspath_prepend(ROOT / "recipes")
    lm_trainer.main(importlib.import_module(recipe).experiment(), ["--dry-run"])
    assert expected in capsys.readouterr().out


def test_a_short_key_that_contradicts_pretrained_is_refused(tmp_path, capsys):
    save_reference(tmp_path)
    with pytest.raises(SystemExit):
        lm_trainer.main(Experiment(), [f"pretrained={tmp_path}", "num_layers=2", "--dry-run"])
    assert "model_cfg.num_layers=2 contradicts" in capsys.readouterr().err
