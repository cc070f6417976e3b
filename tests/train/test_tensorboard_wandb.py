import importlib.machinery
import importlib.util
import json
import os
import shutil
import sys
import types

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.helpers import error_of, run, train
from tests.jobs import quick_experiment

SETTINGS = "trainer_cfg.train_iters=5", "checkpoint_cfg.interval=2", "monitor_cfg.tensorboard=true"


def test_tensorboard_shows_each_metric_once_after_a_resume_that_repeats_steps(tmp_path, dataset):
    run(quick_experiment(dataset, tmp_path, *SETTINGS))
    for step in (4, 5):
        shutil.rmtree(tmp_path / "checkpoints" / f"step_{step}")
    for file in (tmp_path / "tensorboard").iterdir():  # files of one second are ordered by a counter, as text
        file.rename(file.with_name("events.out.tfevents.0"))
    metrics = run(quick_experiment(dataset, tmp_path, *SETTINGS, "optim_cfg.lr=0.1"))
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert set(events.Tags()["scalars"]) == set(metrics[-1]) - {"step"}
    for key in ("loss", "lr", "val_loss"):
        expected = {line["step"]: pytest.approx(line[key]) for line in metrics if key in line}
        assert [(event.step, event.value) for event in events.Scalars(key)] == list(expected.items())


def test_tensorboard_can_be_turned_off(tmp_path, dataset):
    run(quick_experiment(dataset, tmp_path, "trainer_cfg.train_iters=1", "monitor_cfg.tensorboard=false"))
    assert not (tmp_path / "tensorboard").exists()


def test_training_outlives_a_fault_of_tensorboard(tmp_path, dataset, caplog):
    (tmp_path / "tensorboard").touch()
    assert len(run(quick_experiment(dataset, tmp_path, *SETTINGS))) == 5
    assert caplog.text.count("cannot write TensorBoard's curves") == 2  # it tries ever more seldom


def test_asking_for_wandb_without_it_is_an_error_before_the_first_step(tmp_path, dataset, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    assert "pip install wandb" in error_of(train, quick_experiment(dataset, tmp_path, "monitor_cfg.wandb_project=p"))
    assert not (tmp_path / "metrics.jsonl").exists()


def wandb_history(path):
    from wandb.proto.wandb_internal_pb2 import Record

    data, offset, rows = path.read_bytes(), 7, []  # LevelDB's log format, after a header
    assert len(data) < 32768, "records would span blocks"
    while offset < len(data):
        length = int.from_bytes(data[offset + 4 : offset + 6], "little")
        record = Record.FromString(data[offset + 7 : offset + 7 + length])
        if record.HasField("history"):
            rows.append({item.key or item.nested_key[0]: json.loads(item.value_json) for item in record.history.item})
        offset += 7 + length
    return rows


def test_wandb_gets_the_curve_as_one_run_across_a_resume(tmp_path, dataset, monkeypatch):
    pytest.importorskip("wandb")
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    found = {}
    for last in (2, 4):
        exp = quick_experiment(dataset, tmp_path, "monitor_cfg.wandb_project=p", f"trainer_cfg.exit_at_iter={last}")
        metrics = run(exp)
        (path,) = (tmp_path / "wandb" / "latest-run").glob("*.wandb")
        assert path.name == f"run-{(tmp_path / 'wandb_run_id').read_text()}.wandb"
        found.setdefault(path.name, []).extend((row["step"], row["loss"]) for row in wandb_history(path))
        (tmp_path / "wandb").rename(tmp_path / f"wandb-{last}")
    assert list(found.values()) == [[(line["step"], line["loss"]) for line in metrics]]


@pytest.fixture
def mock_wandb(monkeypatch):
    """Has wandb's names. `fault` is raised by an `init` that goes online, and `log` fails from step 4 on."""

    class CommError(Exception):
        pass

    def init(mode, **_):
        wandb.argv, wandb.finish_timeout = list(sys.argv), os.environ.get("WANDB_FINISH_TIMEOUT")
        if mode != "offline":
            failed_starts.append(mode)
            raise wandb.fault
        if failed_starts:
            raise RuntimeError("run ID is in use")
        return types.SimpleNamespace(define_metric=lambda *_, **__: None, log=log, finish=lambda exit_code: None)

    def log(metrics):
        if metrics["step"] >= 4:
            raise BrokenPipeError("its service process has died")
        wandb.steps.append(metrics["step"])

    wandb = importlib.util.module_from_spec(importlib.machinery.ModuleSpec("wandb", None))
    failed_starts = []
    wandb.init, wandb.teardown, wandb.steps = init, failed_starts.clear, []
    wandb.errors = types.SimpleNamespace(
        CommError=CommError,
        AuthenticationError=type("AuthenticationError", (CommError,), {}),
        UsageError=type("UsageError", (Exception,), {}),
    )
    monkeypatch.setitem(sys.modules, "wandb", wandb)
    return wandb


def test_a_run_logs_offline_after_a_timeout_of_wandb_and_outlives_its_death(tmp_path, dataset, mock_wandb, caplog):
    mock_wandb.fault = mock_wandb.errors.CommError("Run initialization has timed out")
    assert len(run(quick_experiment(dataset, tmp_path, "monitor_cfg.wandb_project=p", "train_iters=5"))) == 5
    assert mock_wandb.steps == [1, 2, 3] and "wandb sync" in caplog.text


def test_a_refused_login_to_wandb_stops_only_a_new_run(tmp_path, dataset, mock_wandb):
    mock_wandb.fault = mock_wandb.errors.AuthenticationError("401")
    logged = quick_experiment(dataset, tmp_path, "monitor_cfg.wandb_project=p", "train_iters=2")
    assert "run `wandb login`" in error_of(train, logged)
    run(quick_experiment(dataset, tmp_path, "train_iters=2", "exit_at_iter=1"))
    assert len(run(logged)) == 2 and mock_wandb.steps == [2]


def test_wandb_sees_no_credentials_in_the_command_line_and_cannot_hold_up_the_end(
    tmp_path, dataset, mock_wandb, monkeypatch
):
    mock_wandb.fault = mock_wandb.errors.CommError("timed out")
    monkeypatch.setattr(sys, "argv", typed := ["recipe.py", "mirror=s3://key:se/cret@bucket/run"])
    run(quick_experiment(dataset, tmp_path, "monitor_cfg.wandb_project=p", "train_iters=1"))
    assert mock_wandb.argv == ["recipe.py", "mirror=s3://bucket/run"] and sys.argv == typed
    assert mock_wandb.finish_timeout == "60"
