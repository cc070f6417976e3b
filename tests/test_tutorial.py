"""Follows docs/tutorial.md in an empty folder: saves its files and runs its commands, with fewer training steps."""

import math
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.helpers import ROOT, read_metrics
from tests.jobs import outside_slurm

PAGE = (ROOT / "docs" / "tutorial.md").read_text()
SHORT = "trainer_cfg.train_iters=40 trainer_cfg.log_interval=1 trainer_cfg.eval_interval=20 trainer_cfg.eval_iters=1"
PROMPT = "The object "


def blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGE, re.MULTILINE | re.DOTALL)


def shortened(command):
    if "recipe.py" not in command:
        return command
    return f"{re.sub(r'exit_at_iter=[0-9]+', 'exit_at_iter=20', command)} {SHORT}"


def output_of(command, folder):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = outside_slurm() | {"PATH": path, "PYTHONPATH": str(ROOT), "HF_HUB_OFFLINE": "1"}
    done = subprocess.run(
        shlex.split(command), cwd=folder, env=environment, capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, f"{command}\n{done.stdout}{done.stderr}"
    return done.stdout


@pytest.mark.long
def test_the_tutorial_leads_from_raw_text_to_a_model_that_transformers_loads(tmp_path):
    for source in blocks("python"):
        (tmp_path / re.match(r"# (\w+\.py)\n", source)[1]).write_text(source)
    outputs = [output_of(shortened(command.strip()), tmp_path) for command in blocks("bash")]
    _, preprocessed, stopped, resumed, chart, sampled, likeliest, _, from_transformers = outputs

    pages = [file.read_bytes() for file in tmp_path.glob("text/*.txt")]
    assert f"{len(pages)} documents, {sum(len(page) + 1 for page in pages):,} tokens" in preprocessed

    assert "saved runs/manual/checkpoints/step_20\n" in stopped
    assert "resuming from runs/manual/checkpoints/step_20" in resumed and "layout: pp=2" in resumed
    metrics = read_metrics(tmp_path / "runs/manual")
    assert [line["step"] for line in metrics] == list(range(1, 41))
    first, before_stop, after_stop, last = (metrics[step - 1] for step in (1, 20, 21, 40))
    assert abs(first["loss"] - math.log(256)) < 0.2
    assert max(before_stop["loss"], after_stop["loss"]) < first["loss"] - 1.5
    assert last["val_loss"] < before_stop["val_loss"]

    assert [row.split()[1:3] for row in chart.splitlines()] == [
        [str(line["step"]), f"{line['val_loss']:.2f}"] for line in (before_stop, last)
    ]
    events = EventAccumulator(str(tmp_path / "runs/manual/tensorboard")).Reload()
    assert [event.step for event in events.Scalars("loss")] == list(range(1, 41))

    assert sampled.startswith(PROMPT) and re.search("[a-z]{2}", sampled.removeprefix(PROMPT))
    assert len(likeliest) > len(PROMPT) + 10 and from_transformers == likeliest
