"""Only a permanent fault ends a chain of SLURM jobs. benchmarks/check_slurm.py tries it on a real SLURM."""

import errno
import fcntl
import socket

import pytest
import torch.distributed as dist

from megatron_pp import Callback, errors, lm_trainer
from megatron_pp.distributed import slurm
from megatron_pp.distributed.job_folder import VARIABLE
from megatron_pp.launch.error_reporting import reporting_errors
from tests.jobs import quick_experiment, run_ranks
from tests.launch.mock_slurm import run_job, running_job, script_for

REQUEUE = ["requeue Incomplete 7"]
UNTIL_REQUEUED = "for _ in {1..400}; do [[ -s requests ]] && exit 1; sleep; done; echo too late >>requests"
CHAINS = {
    "a busy controller at the requeue": (["fail_next squeue 2; fail_next scontrol 2; leave requeue"], 1, REQUEUE, 0),
    "a busy controller at a restart": (["fail_next squeue 2; exit 1"], 2, [], 0),
    "srun's own failures spend no restart": (["fail_next srun 4; exit 1"], 2, [], 0),
    "a failure after the warning": (["warn; exit 1"], 1, REQUEUE, 1),
    "a failure after the save": (["leave requeue; exit 1"], 1, REQUEUE, 0),
    "a step that overruns": ([f"warn; end_job TimeLimit; warn TERM; {UNTIL_REQUEUED}"], 1, ["requeue 7"], 1),
    "a save that ends after the limit": (["end_job TimeLimit; leave requeue"], 1, ["requeue 7"], 0),
    "a run that ends after the warning": (["warn"], 1, [], 0),
    "bad input after the warning": (["warn; leave no-restart; exit 1"], 1, [], 1),
    "scancel and a save": (["end_job None; warn TERM; fail_next squeue 2; leave requeue"], 1, [], 0),
    "scancel and a failure": (["end_job None; warn TERM; exit 1"], 1, [], 1),
    "scancel just before the requeue": (["touch cancel-before-the-requeue; leave requeue"], 1, [], 0),
    "a job that may not requeue": (["touch no-requeue; leave requeue"], 1, [], 1),
}


@pytest.mark.parametrize(("events", "starts", "requests", "status"), CHAINS.values(), ids=CHAINS)
def test_the_script_restarts_and_requeues_all_but_a_cancelled_job(tmp_path, events, starts, requests, status):
    job = run_job(tmp_path, script_for("--nodes=1", "--max-restarts=1"), *events)
    assert (len(job.starts), job.requests, job.status) == (starts, requests, status), job.output


def test_a_chain_that_never_saves_in_time_ends(tmp_path):
    late, saves = "warn; exit 1", "leave requeue"
    script = script_for("--nodes=1", "--max-restarts=1")
    jobs = [run_job(tmp_path, script, event) for event in (late, late, saves, late, late, late, late)]
    assert [job.requests for job in jobs] == [REQUEUE] * 6 + [[]] and "raise --warn-seconds" in jobs[-1].output


@pytest.fixture
def in_a_job(tmp_path, monkeypatch):
    for name, value in running_job(tmp_path).items():
        monkeypatch.setenv(name, value)
    (tmp_path / "failures.scontrol").write_text("1\n2\n")


@pytest.mark.parametrize(
    ("files", "requests"),
    [
        ({}, REQUEUE),
        ({"state": "COMPLETING", "reason": "TimeLimit"}, ["requeue 7"]),
        ({"state": "COMPLETING"}, []),
        ({"cancel-before-the-requeue": ""}, []),
    ],
    ids=["running", "timed-out", "cancelled", "cancelled-meanwhile"],
)
def test_a_task_of_plain_srun_requeues_past_a_busy_controller(tmp_path, in_a_job, files, requests):
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    slurm.requeue_job()
    assert (tmp_path / "requests").read_text().splitlines() == requests


def test_a_requeue_that_slurm_refuses_is_an_error(tmp_path, in_a_job):
    (tmp_path / "no-requeue").touch()
    with pytest.raises(errors.MegatronPPError, match=r"saved, but job 7 cannot be requeued .*presently disabled"):
        slurm.requeue_job()


def test_the_first_nodes_address_is_found_past_a_busy_controller(in_a_job, monkeypatch):
    monkeypatch.setenv("SLURM_STEP_NODELIST", "n[1-3]")
    assert slurm.first_node_address() == "127.0.0.2"


@pytest.mark.parametrize(
    ("error", "cause", "forbids"),
    [
        (errors.ConfigError("bad setting"), None, True),
        (errors.DataError("no such file"), OSError(errno.ENOENT, "absent"), True),
        (errors.TrainingError("diverged"), None, True),
        (errors.StoreRefusedError("expired credentials"), None, False),
        (errors.NotInStoreError("not there"), None, False),
        (errors.DataError("cannot read"), errors.StoreRefusedError("403"), False),
        (errors.OutOfMemoryError("fragmented"), None, False),
        (errors.ConfigError("no store"), dist.DistNetworkError("reset"), False),
        (errors.ConfigError("no heartbeats"), TimeoutError("timed out"), False),
        (errors.ConfigError("no name"), socket.gaierror(socket.EAI_AGAIN, "try again"), False),
    ],
)
def test_only_a_fault_that_no_restart_mends_forbids_one(tmp_path, monkeypatch, error, cause, forbids):
    monkeypatch.setenv(VARIABLE, str(tmp_path))
    with pytest.raises(SystemExit), reporting_errors():
        raise error from cause
    assert (tmp_path / "no-restart").exists() == forbids


def test_a_port_in_use_forbids_no_restart(tmp_path, dataset):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        rank = {"RANK": "0", "WORLD_SIZE": "2", "MASTER_PORT": str(taken.getsockname()[1]), VARIABLE: str(tmp_path)}
        statuses, _ = run_ranks(quick_experiment(dataset, tmp_path / "run"), [], 1, lambda _: rank)
    assert statuses == [1] and not (tmp_path / "no-restart").exists()


def test_a_lock_that_is_still_held_forbids_no_restart(tmp_path, dataset):
    def variables(rank):
        return {"RANK": str(rank), "WORLD_SIZE": "2", VARIABLE: str(tmp_path)}

    (tmp_path / "run").mkdir()
    with (tmp_path / "run/.lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        statuses, logs = run_ranks(quick_experiment(dataset, tmp_path / "run"), [], 2, variables)
    assert statuses == [1, 1] and "in use by another job" in logs[0] and not (tmp_path / "no-restart").exists()


class FailedUpload(Callback):
    def on_checkpoint(self, run, folder):
        raise RuntimeError("the service answered 502")


def test_a_callbacks_failed_upload_forbids_no_restart(tmp_path, dataset, monkeypatch):
    monkeypatch.setenv(VARIABLE, str(tmp_path))
    with pytest.raises(SystemExit):
        lm_trainer.main(quick_experiment(dataset, tmp_path / "run", "train_iters=1"), [], callbacks=[FailedUpload()])
    assert not (tmp_path / "no-restart").exists()
