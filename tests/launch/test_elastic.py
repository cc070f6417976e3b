"""Jobs that lose nodes, with stand-ins for SLURM. benchmarks/check_elastic.py runs them on a real one."""

import fcntl
import os
import signal
import subprocess
import threading
from pathlib import Path

import pytest

from megatron_pp import Callback, ConfigError, cli
from tests.helpers import read_metrics, run
from tests.jobs import quick_experiment, run_ranks, saved_steps

# `starts` gets the nodes of each start. Line N of `script` is run in place of start N, and then they succeed.
STAND_INS = {
    "srun": """
        [[ $* =~ --nodelist=([^ ]*) ]] && nodes=${BASH_REMATCH[1]}
        [[ $* == *--job-name=sentry* ]] && exit
        [[ $* == *torch.distributed.run* ]] || { [[ ! -e dead.$nodes ]] && echo "$nodes"; exit; }
        crash() { echo "srun: error: $1: task 0: Killed" >&2; exit 1; }
        echo "$nodes" >>starts
        eval "$(sed -n "$(wc -l <starts)p" script)" """,
    "squeue": 'case $* in *%T) echo RUNNING ;; *%N) echo "n[1-3]" ;; esac',
    "scontrol": '[[ $1 == show ]] && printf "n1\\nn2\\nn3\\n" || echo "$*" >>requests',
    "sleep": "exec /bin/sleep 0.05",
    "python3": 'echo n1:1 >"$3"; while [[ -e $3 ]]; do sleep; done',
}
KILL_N3, CRASH_N2 = "touch dead.n3; crash n3", "crash n2"
ALL, KEEP_N2_OUT = "n1,n2,n3", ["requeue 7", "update JobId=7 ExcNodeList=n2"]


@pytest.fixture
def elastic_script(capsys):
    cli.main(["slurm", "tiny", "--nodes=2:3", "--max-restarts=1", "--python=python3", "parallel.auto=true"])
    return capsys.readouterr()


def test_a_range_of_nodes_is_asked_for_without_a_count_of_tasks(elastic_script):
    script, warnings = elastic_script
    assert "#SBATCH --nodes=2-3\n" in script and "#SBATCH --no-kill\n" in script and "#SBATCH --ntasks" not in script
    assert "checkpoint_cfg.interval_minutes bounds their time" in warnings


@pytest.mark.parametrize(
    ("events", "starts", "requests", "status"),
    [
        ([KILL_N3, "exit 1"], [ALL, "n1,n2", "n1,n2"], [], 0),
        ([CRASH_N2, CRASH_N2, 'touch "$MEGATRON_PP_JOB_DIR/requeue"'], [ALL, ALL, "n1,n3"], KEEP_N2_OUT, 0),
        (['touch "$MEGATRON_PP_JOB_DIR/faulty.n2"; exit 1', KILL_N3], [ALL, "n1,n3"], KEEP_N2_OUT, 1),
        (["exit 1", "exit 1"], [ALL, ALL], [], 1),
    ],
    ids=["a-lost-node-spends-no-restart", "two-crashes-keep-it-out", "too-few-are-left", "no-node-is-to-blame"],
)
def test_the_script_chooses_the_nodes_of_each_start(tmp_path, monkeypatch, request, events, starts, requests, status):
    monkeypatch.chdir(tmp_path)
    for name, body in STAND_INS.items():
        (tmp_path / name).write_text(f"#!/bin/bash\n{body}\n")
        (tmp_path / name).chmod(0o755)
    Path("script").write_text("\n".join(events))
    Path("requests").touch()
    job = {"SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "n[1-3]", "SLURMD_NODENAME": "n1", "SLURM_JOB_NUM_NODES": "3"}
    command = "bash", "-c", request.getfixturevalue("elastic_script").out
    done = subprocess.run(command, env=job | {"PATH": f"{tmp_path}:/usr/bin:/bin"}, capture_output=True, timeout=60)
    assert Path("starts").read_text().split() == starts, done
    assert Path("requests").read_text().splitlines() == requests and done.returncode == status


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
