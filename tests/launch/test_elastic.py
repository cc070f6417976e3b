"""Jobs that lose nodes, with stand-ins for SLURM. benchmarks/check_elastic.py runs them on a real one."""

import fcntl
import os
import signal
import threading

import pytest

from megatron_pp import Callback, ConfigError
from tests.helpers import read_metrics, run
from tests.jobs import quick_experiment, run_ranks, saved_steps
from tests.launch.mock_slurm import run_job, script_for

KILL_N3, CRASH_N2 = "touch dead.n3; crash n3", "crash n2"
ALL, KEEP_N2_OUT = "n1,n2,n3", ["requeue Incomplete 7", "update JobId=7 ExcNodeList=n2"]
ELASTIC = "--nodes=2:3", "--max-restarts=1", "parallel.auto=true"


def test_a_range_of_nodes_is_asked_for_without_a_count_of_tasks():
    script = script_for(*ELASTIC)
    assert "#SBATCH --nodes=2-3\n" in script and "#SBATCH --no-kill\n" in script and "#SBATCH --ntasks" not in script


@pytest.mark.parametrize(
    ("events", "starts", "requests", "status"),
    [
        ([KILL_N3, "exit 1"], [ALL, "n1,n2", "n1,n2"], [], 0),
        ([CRASH_N2, CRASH_N2, "leave requeue"], [ALL, ALL, "n1,n3"], KEEP_N2_OUT, 0),
        (["leave faulty.n2; exit 1", KILL_N3], [ALL, "n1,n3"], KEEP_N2_OUT, 1),
        (["exit 1", "exit 1"], [ALL, ALL], [], 1),
        (["fail_next squeue 3; fail_next scontrol 2; fail_next probe.n2 1; exit 1"], [ALL, ALL], [], 0),
        (["leave blamed.n2; exit 1"], [ALL, ALL], [], 0),
        (["leave faulty.n2; warn; exit 1"], [ALL], KEEP_N2_OUT, 1),
    ],
    ids=[
        "a-lost-node-spends-no-restart",
        "two-crashes-keep-it-out",
        "too-few-are-left",
        "no-node-is-to-blame",
        "failed-commands-cost-no-node",
        "a-blamed-node-that-answers-stays",
        "a-failure-after-the-warning",
    ],
)
def test_the_script_chooses_the_nodes_of_each_start(tmp_path, events, starts, requests, status):
    job = run_job(tmp_path, script_for(*ELASTIC), *events)
    assert (job.starts, job.requests, job.status) == (starts, requests, status), job.output


def test_nodes_that_cannot_be_probed_while_the_controller_is_down_are_not_left_out(tmp_path):
    job = run_job(tmp_path, script_for(*ELASTIC), "touch down-during-a-probe; exit 1")
    assert (job.starts, job.requests, job.status) == ([ALL, ALL], [], 0), job.output
    assert not (tmp_path / "down-during-a-probe").exists()


def test_the_nodes_are_probed_while_srun_still_waits_for_a_silent_one(tmp_path):
    lingers = "rm probed; touch dead.n3; leave blamed.n3; (crash n1); "
    lingers += "for _ in {1..200}; do [[ -e probed ]] && exit 1; sleep; done; touch late"
    job = run_job(tmp_path, script_for(*ELASTIC), lingers + "; exit 1")
    assert job.starts == [ALL, "n1,n2"] and not (tmp_path / "late").exists(), job.output


def test_a_job_with_gpus_finds_its_nodes_on_slurm_before_23_02_5(tmp_path):
    job = run_job(tmp_path, script_for(*ELASTIC), SLURM_GPUS_PER_NODE="8")
    assert (job.starts, job.status) == ([ALL], 0) and (tmp_path / "sentries").exists(), job.output


class Leaves(Callback):
    def on_step(self, run):
        if (run.step, run.rank) == (2, 1):
            os.kill(os.getpid(), signal.SIGTERM)


def test_ranks_save_and_fail_when_one_of_several_torchruns_leaves_so_that_the_others_go_on(tmp_path, dataset):
    def variables(rank):
        return {"RANK": str(rank), "WORLD_SIZE": "2", "GROUP_WORLD_SIZE": "2", "TORCHELASTIC_MAX_RESTARTS": "3"}

    exp = quick_experiment(dataset, tmp_path / "run", "parallel.auto=true", "parallel.pp=2")
    statuses, logs = run_ranks(exp, [Leaves()], variables=variables)
    assert statuses == [1, 1] and saved_steps(tmp_path / "run") == [2] and "nodes which are left go on" in logs[0]


def test_only_a_restart_waits_for_the_lock_of_a_lost_node(tmp_path, dataset, monkeypatch):
    exp = quick_experiment(dataset, tmp_path, "train_iters=1")
    with (tmp_path / ".lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        with pytest.raises(ConfigError, match="in use"):
            run(exp)
        monkeypatch.setenv("TORCHELASTIC_RESTART_COUNT", "1")
        threading.Timer(1, lock.close).start()
        run(exp)
    assert len(read_metrics(tmp_path)) == 1
