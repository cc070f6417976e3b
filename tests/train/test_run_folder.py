"""A run keeps the user's files in its folder, and shares that folder with no other job."""

import errno
import fcntl
import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import pytest

from megatron_pp import Experiment, cli
from megatron_pp.distributed.mesh import Mesh
from megatron_pp.experiment import moved_run
from megatron_pp.experiment.moved_run import config_file_of
from megatron_pp.train.state import folder_lock
from megatron_pp.train.state.run_folder import RunFolder
from tests.helpers import error_of, read_metrics, tiny_experiment, train

QUICK = "train_iters=4", "num_layers=1", "global_batch_size=1", "micro_batch_size=1"
RUN = Path("run")
CONFIG = RUN / "config.yaml"


def recorded_stop():
    return Experiment.from_yaml(config_file_of(RUN)).trainer_cfg.exit_at_iter


@pytest.mark.parametrize("kind", ["the recipe", "a link to the recipe", "another program's"])
def test_the_users_config_stays_through_resumes(dataset, capsys, kind):
    RUN.mkdir()
    Path("recipe.yaml").write_text(tiny_experiment(dataset, RUN, *QUICK).to_yaml())
    if kind == "a link to the recipe":
        CONFIG.symlink_to("../recipe.yaml")
    else:
        CONFIG.write_text(Path("recipe.yaml").read_text() if kind == "the recipe" else "theirs: [")
    before = CONFIG.read_bytes(), CONFIG.lstat().st_ino
    assert not config_file_of(RUN).exists()
    for stop in (1, 2):
        cli.main(["train", "recipe.yaml" if kind == "another program's" else str(CONFIG), f"exit_at_iter={stop}"])
        assert (CONFIG.read_bytes(), CONFIG.lstat().st_ino) == before and recorded_stop() == stop
    cli.main(["data", "run", "--step=3"])
    assert "step 3: 1 sequence of 16 tokens" in capsys.readouterr().out


@pytest.mark.parametrize("is_of_an_earlier_release", [False, True])
def test_our_config_is_written_again_until_the_user_edits_it(dataset, is_of_an_earlier_release):
    train(tiny_experiment(dataset, RUN, *QUICK, "exit_at_iter=1"))
    if is_of_an_earlier_release:
        (RUN / ".resolved_config.yaml").unlink()
    cli.main(["train", str(CONFIG), "exit_at_iter=2"])
    assert config_file_of(RUN) == CONFIG and recorded_stop() == 2
    CONFIG.write_text(edited := CONFIG.read_text().replace("exit_at_iter: 2", "exit_at_iter: 3"))
    cli.main(["train", str(CONFIG)])
    assert len(read_metrics(RUN)) == 3
    cli.main(["train", str(CONFIG), "exit_at_iter=4"])
    assert CONFIG.read_text() == edited and recorded_stop() == 4


def test_our_config_stays_ours_wherever_its_writing_is_cut_short(monkeypatch):
    RUN.mkdir()
    moved_run.write_config(RUN, "first", "run", False)
    write = moved_run.write_atomically

    def dies(*_):
        raise KeyboardInterrupt

    for text, faulty in ("second", lambda *arguments: dies(write(*arguments))), ("third", dies):
        monkeypatch.setattr(moved_run, "write_atomically", faulty)
        with pytest.raises(KeyboardInterrupt):
            moved_run.write_config(RUN, text, "run", False)
        assert config_file_of(RUN) == CONFIG and CONFIG.read_text() == "second"


def test_scores_replace_only_scores(dataset, capsys):
    train(tiny_experiment(dataset, RUN, *QUICK))
    Path("data.jsonl").write_text('{"text": "mine"}')
    with pytest.raises(SystemExit):
        cli.main(["eval", "run", "--output=data.jsonl"])
    assert "holds no scores" in capsys.readouterr().err and Path("data.jsonl").read_text() == '{"text": "mine"}'
    for seq_len in ("seq_len=8", "seq_len=4"):
        cli.main(["eval", "run", seq_len, "--output=scores.json"])
        assert seq_len in Path("scores.json").read_text()


def test_a_folder_that_another_run_clears_is_refused(dataset):
    train(tiny_experiment(dataset, RUN, *QUICK))
    Path("link").symlink_to(RUN / "checkpoints")
    for inside in ("run/checkpoints", "run/checkpoints/step_4/new", "run/adapters/step_1", "link/step_9"):
        before = set(RUN.rglob("*"))
        assert "deletes what it no longer needs" in error_of(train, tiny_experiment(dataset, inside, *QUICK))
        assert set(RUN.rglob("*")) == before
    for outside in ("run/child", "checkpoints/first"):
        with RunFolder(outside, Mesh.alone()):
            assert Path(outside).is_dir()


HOLD_A_LEASE = """
import sys
from filelock import SoftFileLease
with SoftFileLease("run/.lease", lease_duration=1.0):
    print("held", flush=True)
    sys.stdin.read()
"""


@pytest.fixture
def no_flock(monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", flock)
    monkeypatch.setattr(folder_lock, "LEASE_SECONDS", 1.0)
    monkeypatch.setattr(folder_lock, "_POLL_SECONDS", 0.05)


def enter_the_folder():
    with RunFolder("run", Mesh.alone()):
        pass


def test_without_flock_a_first_job_trains_and_a_second_is_refused(dataset, no_flock, monkeypatch):
    train(tiny_experiment(dataset, RUN, *QUICK))
    monkeypatch.setattr(folder_lock, "LEASE_SECONDS", 1.5)
    with RunFolder("run", Mesh.alone()):
        assert f"in use by another job (process {os.getpid()} on" in error_of(enter_the_folder)
    enter_the_folder()


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "gone silent"])
def test_without_flock_a_dead_job_does_not_block_the_next(no_flock, fate):
    RUN.mkdir()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    # In a group of its own, it stays stopped even if the shell that started the tests ends.
    with subprocess.Popen([sys.executable, "-c", HOLD_A_LEASE], process_group=0, **pipes) as first:
        try:
            assert first.stdout.readline() == b"held\n"
            first.send_signal(fate)
            enter_the_folder()
        finally:
            first.kill()
    assert not (RUN / ".lease").exists()


def test_a_job_whose_lease_was_taken_over_stops(no_flock):
    with RunFolder("run", Mesh.alone()) as folder:
        (RUN / "theirs").write_text("")
        (RUN / "theirs").replace(RUN / ".lease")

        def keep_logging():
            for step in range(600):
                folder.log({"step": step})
                time.sleep(0.05)

        assert "in use by another job" in error_of(keep_logging)


@pytest.mark.parametrize(("options", "takes_a_lease"), [("rw,localflock", True), ("rw,flock", False)])
def test_a_lock_that_other_nodes_cannot_see_is_backed_by_a_lease(monkeypatch, options, takes_a_lease):
    device = Path.cwd().stat().st_dev
    Path("mounts").write_text(f"36 35 {os.major(device)}:{os.minor(device)} / /scratch rw - lustre mds:/fs {options}\n")
    monkeypatch.setattr(folder_lock, "_MOUNTS", Path("mounts"))
    with RunFolder("run", Mesh.alone()):
        assert (RUN / ".lease").exists() == takes_a_lease


def test_lines_that_a_full_disk_held_back_do_not_arrive_after_a_rollback(dataset):
    exp = tiny_experiment(dataset, "run", *QUICK)
    with RunFolder("run", Mesh.alone()) as folder:
        folder.begin(exp, None)
        folder.log({"step": 1})
        with mock.patch.object(Path, "open", side_effect=OSError(errno.ENOSPC, "full")):
            folder.log({"step": 2})
            folder.log({"step": 3})
        folder.begin(exp, 2)
        folder.log({"step": 3, "skipped": 1})
    assert read_metrics("run") == [{"step": 1}, {"step": 2}, {"step": 3, "skipped": 1}]


def test_a_layout_json_of_the_users_is_quarantined(dataset):
    Path("run").mkdir()
    Path("run/layout.json").write_text('{"mine": 1}')
    train(tiny_experiment(dataset, "run", *QUICK, "parallel.auto=true", "train_iters=1"))
    assert Path("run/layout.json.earlier").read_text() == '{"mine": 1}'
