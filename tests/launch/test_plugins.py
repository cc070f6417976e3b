"""Plug-ins from a recipe's file, through the commands."""

import os
import subprocess
import sys

import pytest
import torch

from megatron_pp import cli
from megatron_pp.config.optim import SchedulePlugIn
from megatron_pp.launch.recipes import load_plug_ins, load_recipe
from tests.helpers import PP2, ROOT, error_of, read_metrics
from tests.jobs import outside_slurm, quick_experiment

PLUG_IN = '''
from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from megatron_pp import Experiment, lm_trainer
from megatron_pp.config.optim import SchedulePlugIn

UNIT = 1e-3


@dataclass
class Shape:
    style: Literal["up", "down"] = "up"


@dataclass
class Stairs(SchedulePlugIn, tag="stairs"):
    """Climbs for ever."""

    height: int = 1
    """Of a stair, in thousandths."""
    shape: Shape = field(default_factory=Shape)

    def build(self, cfg):
        return lambda update: UNIT * self.height * update
'''
RECIPE = """
def experiment():
    exp = Experiment.from_yaml("base.yaml")
    exp.optim_cfg.schedule = Stairs(height=2)
    return exp


if __name__ == "__main__":
    lm_trainer.main(experiment())
"""


@pytest.fixture
def folder(tmp_path, dataset, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(SchedulePlugIn, "registered", {})
    base = quick_experiment(dataset, tmp_path / "run", "warmup_iters=0", "train_iters=1")
    (tmp_path / "base.yaml").write_text(base.to_yaml())
    (tmp_path / "plug in.py").write_text(PLUG_IN)
    (tmp_path / "recipe.py").write_text(PLUG_IN + RECIPE)
    return tmp_path


def output_of(capsys, *arguments):
    """As in a new process, which has loaded no plug-in."""
    SchedulePlugIn.registered.clear()
    cli.main(arguments)
    return capsys.readouterr().out


def test_help_and_a_dry_run_show_the_recipes_plug_ins(folder, capsys):
    text = " ".join(output_of(capsys, "train", "recipe.py", "--help").split())
    assert "optim_cfg.schedule=stairs" in text and "stairs: Climbs for ever. Loaded tags: stairs." in text
    assert "optim_cfg.schedule.height=2 Of a stair, in thousandths." in text and "schedule.shape.style=up" in text
    assert ".tag" not in text
    text = output_of(capsys, "train", "recipe.py", "--dry-run", "height=3", "shape.style=down")
    assert "  schedule:\n    tag: stairs\n    height: 3\n    shape:\n      style: down\n" in text


def test_a_saved_config_needs_its_plug_ins_to_train_but_not_to_be_read(folder, capsys):
    output_of(capsys, "train", "recipe.py")
    for command in (["train"], ["plan"], ["slurm", "--nodes=1"]):
        with pytest.raises(SystemExit):
            output_of(capsys, *command, "run/config.yaml")
        error = capsys.readouterr().err
        assert "error: optim_cfg.schedule needs the SchedulePlugIn 'stairs'" in error and "--plugins FILE" in error
    output_of(capsys, "train", "run/config.yaml", "train_iters=2", "--plugins", "recipe.py")
    output_of(capsys, "train", "--plugins=plug in.py", "run/config.yaml", "train_iters=3", "height=1")
    assert [line["lr"] for line in read_metrics("run")] == pytest.approx([0.002, 0.004, 0.003])
    assert output_of(capsys, "plan", "run/config.yaml", "--plugins", "recipe.py")

    output_of(capsys, "train", "base.yaml", "output_dir=child", "init_from=run")
    output_of(capsys, "export", "run", "exported")
    assert len(read_metrics("child")) == 1 and (folder / "exported" / "config.json").exists()
    output_of(capsys, "generate", "run", "--max-new-tokens=1", "--plugins", "recipe.py")
    assert list(SchedulePlugIn.registered) == ["stairs"]


@pytest.mark.long
def test_the_job_that_slurm_writes_loads_the_plug_ins_on_every_rank(folder, capsys):
    """The script runs as it is, under an srun that starts its one task here."""
    settings = "optim_cfg.schedule=stairs", "height=5", "train_iters=2", PP2
    options = "--nodes=1", "--nproc-per-node=2", "--max-restarts=0", "--plugins", "plug in.py"
    script = output_of(capsys, "slurm", "base.yaml", *options, *settings)
    (srun := folder / "srun").write_text(
        '#!/bin/bash\nwhile [[ $1 == --* ]]; do shift; done\nSLURM_NODEID=0 exec "$@"\n'
    )
    srun.chmod(0o755)
    job = {"SLURM_JOB_ID": "7", "SLURM_JOB_NUM_NODES": "1", "SLURM_JOB_NODELIST": "here", "SLURMD_NODENAME": "here"}
    paths = {"PATH": f"{folder}{os.pathsep}{os.environ['PATH']}", "PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"}
    done = subprocess.run(["bash", "-c", script], env=outside_slurm() | job | paths, cwd="/", timeout=300)
    assert done.returncode == 0, (folder / "slurm-logs/7/here.log").read_text()
    assert [line["lr"] for line in read_metrics("run")] == pytest.approx([0.005, 0.01])


def test_a_recipes_functions_and_its_neighbours_compile_as_one_graph(folder, monkeypatch):
    (folder / "squarer.py").write_text("POWER = 2\ndef square(x): return x ** POWER")
    compute = "import squarer\nStairs.compute = staticmethod(lambda x: squarer.square(x) * UNIT)\n"
    (folder / "recipe.py").write_text(PLUG_IN + compute + RECIPE)
    compute = load_recipe("recipe.py").optim_cfg.schedule.compute
    load_recipe("tiny")
    compiled = torch.compile(lambda x: compute(x) + 1, backend="eager", fullgraph=True)
    assert compiled(torch.tensor(10.0)).item() == pytest.approx(1.1)
    del sys.modules["squarer"]


@pytest.mark.parametrize(
    ("name", "source", "message"),
    [
        ("base.yaml", None, "--plugins base.yaml is not a Python file"),
        ("absent.py", None, "--plugins absent.py is not a Python file"),
        ("bad.py", "\n1 / 0", "bad.py, line 2: ZeroDivisionError"),
        ("bad.py", "lm_trainer.main(None)", "trains on import"),
        ("twin.py", PLUG_IN, "twin.py both define a SchedulePlugIn with the tag 'stairs'"),
    ],
    ids=["yaml", "absent", "raises", "trains", "same-tag"],
)
def test_a_faulty_file_of_plug_ins_is_named(folder, name, source, message):
    if source:
        (folder / name).write_text(source)
    assert message in error_of(load_plug_ins, ["recipe.py", "recipe.py", name])
