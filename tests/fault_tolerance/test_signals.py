import os
import signal
import subprocess
import time
from dataclasses import dataclass

import pytest
import torch

from megatron_pp import Callback, TrainingStopped, lm_trainer
from megatron_pp.distributed.job_folder import VARIABLE
from tests.helpers import PP2, curve, read_metrics, run
from tests.jobs import quick_experiment, run_ranks, saved_steps

SETTINGS = "trainer_cfg.train_iters=6", "model_cfg.hidden_dropout=0.1"


@pytest.fixture(autouse=True)
def outside_slurm(monkeypatch):
    monkeypatch.delenv("SLURM_JOB_ID", raising=False)


@pytest.fixture(autouse=True)
def outside_nohup():
    handler = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    yield
    signal.signal(signal.SIGHUP, handler)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, dataset):
    return curve(run(quick_experiment(dataset, tmp_path_factory.mktemp("unbroken"), *SETTINGS)))


@dataclass
class Send(Callback):
    number: int
    rank: int = 0
    times: int = 1

    def on_step(self, run):
        for count in range(self.times if (run.step, run.rank) == (3, self.rank) else 0):
            time.sleep(0.6 * count)
            signal.raise_signal(self.number)


@pytest.mark.parametrize(
    ("number", "raised"),
    [
        (signal.SIGTERM, TrainingStopped),
        (signal.SIGHUP, TrainingStopped),
        (signal.SIGUSR1, TrainingStopped),
        (signal.SIGINT, KeyboardInterrupt),
    ],
)
def test_a_signal_ends_in_a_checkpoint_that_continues_the_curve(tmp_path, dataset, unbroken, number, raised):
    exp, handler = quick_experiment(dataset, tmp_path, *SETTINGS), signal.getsignal(number)
    with pytest.raises(raised):
        lm_trainer.train(exp, callbacks=[Send(number)])
    assert saved_steps(tmp_path) == [3] and signal.getsignal(number) == handler
    assert curve(run(exp)) == unbroken


def test_an_ignored_sighup_stays_ignored(tmp_path, dataset):
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    lm_trainer.train(quick_experiment(dataset, tmp_path, *SETTINGS), callbacks=[Send(signal.SIGHUP)])
    assert saved_steps(tmp_path) == [6]


class LosesItsTerminal(Callback):
    """It gives the rank a terminal, closes that at step 3, and goes on printing."""

    def on_start(self, run):
        self.window, terminal = os.openpty()
        os.login_tty(terminal)

    def on_step(self, run):
        if run.step == 3:
            os.close(self.window)
            time.sleep(0.1)
        print("still here", flush=True)


def test_a_run_whose_terminal_is_closed_saves(tmp_path, dataset):
    statuses, logs = run_ranks(quick_experiment(dataset, tmp_path / "run", *SETTINGS), [LosesItsTerminal()], 1)
    assert statuses == [0] and saved_steps(tmp_path / "run") == [3], logs


def test_a_second_ctrl_c_quits_without_saving(tmp_path, dataset):
    with pytest.raises(SystemExit) as exit_info:
        lm_trainer.main(quick_experiment(dataset, tmp_path), [], callbacks=[Send(signal.SIGINT, times=2)])
    assert exit_info.value.code == 130 and saved_steps(tmp_path) == []


def test_a_spent_budget_still_makes_progress_and_the_last_job_is_not_requeued(tmp_path, dataset, unbroken, monkeypatch):
    monkeypatch.setenv(VARIABLE, str(tmp_path))
    exp, requeued = quick_experiment(dataset, tmp_path / "run", *SETTINGS), []
    for _ in range(6):
        (tmp_path / "requeue").unlink(missing_ok=True)
        lm_trainer.main(exp, ["trainer_cfg.exit_after_minutes=1e-6"])
        requeued.append((tmp_path / "requeue").exists())
    assert requeued == [True] * 5 + [False] and curve(read_metrics(tmp_path / "run")) == unbroken


@pytest.mark.parametrize(("number", "status", "requeued"), [(signal.SIGTERM, 0, True), (signal.SIGINT, 130, False)])
def test_a_signal_to_one_rank_stops_all_and_only_ctrl_c_is_not_requeued(tmp_path, dataset, number, status, requeued):
    def place(rank):
        return {"RANK": str(rank), "WORLD_SIZE": "2", VARIABLE: str(tmp_path)}

    statuses, logs = run_ranks(quick_experiment(dataset, tmp_path / "run", PP2), [Send(number, rank=1)], 2, place)
    assert statuses == [status] * 2 and saved_steps(tmp_path / "run") == [3], logs
    assert (tmp_path / "requeue").exists() == requeued


def test_the_batch_scripts_file_stops_the_run_and_bad_input_forbids_a_restart(tmp_path, dataset, monkeypatch):
    monkeypatch.setenv(VARIABLE, str(tmp_path))
    (tmp_path / "stop").touch()
    lm_trainer.main(quick_experiment(dataset, tmp_path / "run"), [])
    assert saved_steps(tmp_path / "run") == [1] and not (tmp_path / "no-restart").exists()
    with pytest.raises(SystemExit):
        lm_trainer.main(quick_experiment("absent", tmp_path / "other"), [])
    assert (tmp_path / "no-restart").exists()


def test_a_compiler_started_by_a_pass_outlives_a_signal_to_the_job(tmp_path, dataset):
    statuses = []

    def start_and_signal(module, *_):
        if type(module).__name__ == "Float16Module":
            with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as child:
                os.kill(child.pid, signal.SIGTERM)
            statuses.append(child.returncode)

    with torch.nn.modules.module.register_module_forward_hook(start_and_signal):
        run(quick_experiment(dataset, tmp_path, "trainer_cfg.train_iters=1"))
    assert statuses == [0] * 4  # two micro-batches of training, and two of evaluation
