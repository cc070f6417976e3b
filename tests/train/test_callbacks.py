from dataclasses import dataclass

import pytest
import torch

from megatron_pp import Callback, CallbackPlugIn, lm_trainer
from tests.helpers import PP2, error_of, read_metrics
from tests.jobs import quick_experiment, saved_steps
from tests.train.plug_ins import AddMetric, Metric


class EventLog(Callback):
    def __init__(self):
        self.entries, self.losses = [], []

    def on_start(self, run):
        self.entries.append(f"start {run.step}")

    def on_step(self, run):
        self.entries.append(f"step {run.step}")
        self.losses.append(run.loss)

    def on_log(self, run, metrics):
        self.entries.append(f"log {metrics['step']}")
        metrics["twice"] = 2 * run.step

    def on_checkpoint(self, run, folder):
        self.entries.append(f"saved {folder.name}" if (folder / "manifest.json").exists() else "too early")

    def on_end(self, run):
        self.entries.append(f"end {run.step}")


def train_with(exp, *callbacks):
    lm_trainer.train(exp, callbacks=callbacks)
    return callbacks


def test_callbacks_follow_the_run_across_a_resume_and_may_add_metrics(tmp_path, dataset):
    settings = "trainer_cfg.log_interval=2", "checkpoint_cfg.interval=2", "checkpoint_cfg.background=false"
    event_log = EventLog()
    for last in (3, 4):
        train_with(quick_experiment(dataset, tmp_path, *settings, f"trainer_cfg.exit_at_iter={last}"), event_log)
    assert ", ".join(event_log.entries) == (
        "start 0, step 1, log 2, step 2, saved step_2, log 3, step 3, saved step_3, end 3, "
        "start 3, log 4, step 4, saved step_4, end 4"
    )
    assert [(line["twice"], line["loss"]) for line in read_metrics(tmp_path)] == list(
        zip([4, 6, 8], event_log.losses[1:], strict=True)
    )


class StopFromRank1(Callback):
    def on_step(self, run):
        if (run.rank, run.step) == (1, 2):
            run.stop()


def test_a_callback_on_one_rank_stops_all_with_a_checkpoint(tmp_path, dataset, ranks):
    results = ranks.run(2, train_with, quick_experiment(dataset, tmp_path, PP2), StopFromRank1(), EventLog())
    assert [event_log.entries[-2:] for _, event_log in results] == [["saved step_2", "end 2"], ["step 2", "end 2"]]
    assert saved_steps(tmp_path) == [2]


class FailedUpload(Callback):
    def on_checkpoint(self, run, folder):
        raise TimeoutError("no answer")


def test_a_fault_on_the_saving_thread_reaches_every_rank(tmp_path, dataset, ranks):
    exp = quick_experiment(dataset, tmp_path, PP2, "trainer_cfg.train_iters=1")
    for message in ranks.run(2, error_of, train_with, exp, FailedUpload()):
        assert "FailedUpload.on_checkpoint raised TimeoutError('no answer')" in message
    assert saved_steps(tmp_path) == [1]


class LogsATensor(Callback):
    def on_log(self, run, metrics):
        metrics["norm"] = torch.ones(())


@pytest.mark.parametrize(
    ("callback", "message"),
    [(EventLog, "must be a list of instances"), (LogsATensor(), "LogsATensor.on_log set metrics['norm'] to a Tensor")],
)
def test_a_misused_callback_is_explained(tmp_path, dataset, callback, message):
    assert message in error_of(train_with, quick_experiment(dataset, tmp_path), callback)


def test_plug_ins_are_called_in_order_before_the_given_callbacks_and_may_be_dropped_on_a_resume(tmp_path, dataset):
    exp = quick_experiment(dataset, tmp_path, "trainer_cfg.train_iters=1")
    exp.trainer_cfg.callbacks = [Metric("first"), Metric("second")]
    train_with(exp, AddMetric("third"))
    train_with(quick_experiment(dataset, tmp_path, "trainer_cfg.train_iters=2"))
    assert [list(line)[-3:] == ["first", "second", "third"] for line in read_metrics(tmp_path)] == [True, False]


@dataclass
class BuildsAClass(CallbackPlugIn, tag="test_builds_a_class"):
    def build(self):
        return EventLog


def test_a_plug_in_that_builds_no_callback_is_explained(tmp_path, dataset):
    exp = quick_experiment(dataset, tmp_path)
    exp.trainer_cfg.callbacks = [Metric(), BuildsAClass()]
    assert "build() of trainer_cfg.callbacks[1] (test_builds_a_class) returned <class" in error_of(train_with, exp)
