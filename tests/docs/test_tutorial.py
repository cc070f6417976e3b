"""Follows docs/tutorial.md in an empty folder: saves its files and runs its commands, with fewer training steps.

The ordinary case runs the commands in processes that have already imported torch, on a smaller batch. The long case
starts each one as the reader does.
"""

import math
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.docs.doc_commands import (
    as_invocation,
    output_of,
    output_of_script,
    save_python_files,
    shell_commands_in,
    words_of,
)
from tests.helpers import ROOT, read_metrics
from tests.jobs import outside_slurm
from tests.long import long_case

PAGE = (ROOT / "docs" / "tutorial.md").read_text()
SHORT = "trainer_cfg.train_iters=40 trainer_cfg.log_interval=1 trainer_cfg.eval_interval=20 trainer_cfg.eval_iters=1"
SMALL_BATCH = "trainer_cfg.global_batch_size=4", "trainer_cfg.micro_batch_size=2"
PROMPT = "The object "


def shortened(command):
    if "recipe.py" not in command:
        return command
    return f"{re.sub(r'exit_at_iter=[0-9]+', 'exit_at_iter=20', command)} {SHORT}"


def in_running_processes(words, folder, ranks):
    if "recipe.py" in words:
        return output_of(as_invocation([*words, *SMALL_BATCH]), folder, ranks)
    if words[0] == "python":
        (script,) = words[1:]
        return output_of_script(script, folder)
    return output_of(as_invocation(words), folder, ranks)


def in_new_processes(words, folder, _):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = outside_slurm() | {"PATH": path, "PYTHONPATH": str(ROOT), "HF_HUB_OFFLINE": "1"}
    done = subprocess.run(words, cwd=folder, env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, f"{words}\n{done.stdout}{done.stderr}"
    return done.stdout


@pytest.mark.parametrize("run", [in_running_processes, long_case(in_new_processes)])
def test_the_tutorial_leads_from_raw_text_to_a_model_that_transformers_loads(run, tmp_path, ranks, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    save_python_files(PAGE, tmp_path)
    outputs = [run(words_of(shortened(command)), tmp_path, ranks) for command in shell_commands_in(PAGE)]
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
