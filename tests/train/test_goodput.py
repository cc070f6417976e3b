import json
import os
import signal
import time
from unittest import mock

import pytest

from megatron_pp import Callback, cli, lm_trainer
from megatron_pp.distributed.mesh import Mesh
from megatron_pp.train.state.goodput import StartRecord, Stretch, goodput_of
from tests.helpers import PP2, run
from tests.jobs import quick_experiment, run_ranks, saved_steps


def starts_of(folder):
    return json.loads((folder / "starts.json").read_text())["starts"]


def report_of(folder, capsys):
    capsys.readouterr()
    cli.main(["report", str(folder)])
    return capsys.readouterr().out


class At(Callback):
    def __init__(self, step, action, rank=0):
        self.step, self.action, self.rank = step, action, rank

    def on_step(self, run):
        if (run.step, run.rank) == (self.step, self.rank):
            self.action()


def fail():
    raise KeyError("oops")


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def test_shares_of_a_run_with_a_kill_and_a_rollback():
    killed = StartRecord(0, 100, "", [], [Stretch(0, 10, 50)], {"compiling": 30, "starting": 15})
    rolled_back = StartRecord(160, 260, "", [], [Stretch(8, 14, 30), Stretch(4, 16, 60)], {"saving": 10})
    report = goodput_of([killed, rolled_back])
    assert (report.lost_steps, report.seconds_between_starts) == (6 + 6, 60)
    assert report.shares() == (
        "training 40.0%, compiling 15.0%, saving 5.0%, lost steps 30.0%, starting 7.5%, other 2.5%"
    )


def test_each_start_is_recorded_with_its_layout_and_its_end(tmp_path, dataset, ranks, capsys):
    def exp(*overrides):
        return quick_experiment(dataset, tmp_path, "checkpoint_cfg.interval=2", *overrides)

    with pytest.raises(KeyError):
        lm_trainer.train(exp(), callbacks=[At(1, fail)])
    with pytest.raises(KeyError):
        lm_trainer.train(exp(), callbacks=[At(4, fail)])
    run(exp(PP2, "trainer_cfg.exit_at_iter=6"), ranks, 2)
    lm_trainer.main(exp(), [])
    assert "time over 4 starts: training " in capsys.readouterr().out
    starts = starts_of(tmp_path)
    assert [it["ending"] for it in starts] == [
        *["KeyError('oops')"] * 2,
        "reached trainer_cfg.exit_at_iter",
        "finished",
    ]
    assert starts[2]["layout"].startswith("2 ranks: dp=1 pp=2") and starts[3]["layout"].startswith("1 rank: dp=1 pp=1")
    report = report_of(tmp_path, capsys)
    assert "from step 2 to 6" in report and "lost steps: 3;" in report


def test_a_step_that_compiles_counts_as_compiling(tmp_path, dataset):
    settings = "model_cfg.compile.backend=eager", "train_iters=3", "eval_interval=0", "num_layers=1"
    run(quick_experiment(dataset, tmp_path, *settings))
    (start,) = starts_of(tmp_path)
    assert start["seconds"]["compiling"] > 0 and start["seconds"]["saving"] > 0 and start["stretches"][0]["seconds"] > 0


@pytest.mark.parametrize("rank", [0, 1])
def test_the_rank_that_died_is_on_record_and_its_node_is_blamed(tmp_path, dataset, capsys, rank):
    def variables(rank):
        job = {"SLURMD_NODENAME": f"node{rank}", "MEGATRON_PP_JOB_DIR": str(tmp_path)}
        return job | {"RANK": str(rank), "WORLD_SIZE": "2"}

    run_ranks(
        quick_experiment(dataset, tmp_path / "run", "heartbeat_timeout=60"), [At(3, die, rank)], variables=variables
    )
    assert f"on node{rank}) died during " in report_of(tmp_path / "run", capsys)
    assert [file.name for file in tmp_path.glob("blamed.*")] == [f"blamed.node{rank}"]


def test_a_damaged_record_does_not_stop_the_run(tmp_path, dataset, capsys, caplog):
    run(quick_experiment(dataset, tmp_path, "trainer_cfg.exit_at_iter=1"))
    (tmp_path / "starts.json").write_text('{"version": 1, "starts": [')
    with pytest.raises(SystemExit):
        report_of(tmp_path, capsys)
    assert f"cannot read {tmp_path}/starts.json" in capsys.readouterr().err
    run(quick_experiment(dataset, tmp_path, "trainer_cfg.exit_at_iter=2"))
    assert len(starts_of(tmp_path)) == 1 and (tmp_path / "starts.json.damaged").exists()


def test_a_folder_without_a_record_is_named(tmp_path, capsys):
    with pytest.raises(SystemExit):
        report_of(tmp_path, capsys)
    assert f"{tmp_path} has no starts.json" in capsys.readouterr().err


def with_a_clock_that_jumps(exp):
    """On rank 1 alone, an hour passes in steps 3 and 7."""
    hours, real = [], time.monotonic

    class Clock:
        monotonic, sleep = staticmethod(lambda: real() + 3600 * len(hours)), staticmethod(time.sleep)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("megatron_pp.train.loop.saving.time", Clock)
        lm_trainer.train(exp, callbacks=[At(step, lambda: hours.append(1), rank=1) for step in (3, 7)])


def test_ranks_save_by_time_as_well_as_by_steps(tmp_path, dataset, ranks):
    settings = "checkpoint_cfg.interval_minutes=30", "checkpoint_cfg.interval=5", "checkpoint_cfg.keep=None"
    ranks.run(2, with_a_clock_that_jumps, quick_experiment(dataset, tmp_path, *settings, "num_layers=1"))
    assert saved_steps(tmp_path) == [3, 5, 7, 10]


def count_agreements(exp):
    with mock.patch.object(Mesh, "all_reduce_max", autospec=True, side_effect=Mesh.all_reduce_max) as highest:
        lm_trainer.train(exp)
    return highest.call_count


def test_saving_by_time_adds_no_collective_to_a_step(tmp_path, dataset):
    without, with_it = (
        count_agreements(quick_experiment(dataset, tmp_path / minutes, "train_iters=3", f"interval_minutes={minutes}"))
        for minutes in ("None", "30")
    )
    assert with_it == without > 0
