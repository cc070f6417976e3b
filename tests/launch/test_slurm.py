"""What needs no cluster. benchmarks/check_slurm.py runs jobs on a real one."""

import socket
import subprocess

import pytest

from megatron_pp import cli
from megatron_pp.cli.slurm import limit_seconds
from megatron_pp.distributed.process import Place, current_place
from megatron_pp.distributed.slurm import first_node, step_port
from tests.helpers import PP2, curve, read_metrics, run
from tests.jobs import quick_experiment, run_ranks

TASK = {
    "SLURM_JOB_ID": "7",
    "SLURM_STEP_ID": "0",
    "SLURM_STEP_NUM_TASKS": "11",
    "SLURM_STEP_TASKS_PER_NODE": "4(x2),3",
    "SLURM_PROCID": "9",
    "SLURM_NODEID": "2",
    "SLURM_LOCALID": "1",
}
ALONE = Place(0, 1, 0, 1)


def script_of(capsys, *arguments):
    cli.main(["slurm", *map(str, arguments)])
    return capsys.readouterr().out


def test_options_become_directives(capsys):
    options = "--gpus-per-node=4", "--time=10", "--partition=big", "--job-name=my run", "--sbatch=--mem=0"
    lines = script_of(capsys, "tiny", "--nodes", 2, *options).splitlines()
    directives = {line.removeprefix("#SBATCH ") for line in lines[1 : lines.index("")]}
    assert directives >= {*options[:3], "--job-name='my run'", "--mem=0", "--nodes=2", "--signal=B:USR1@150"}
    assert "processes_per_node=4" in lines


def test_awkward_overrides_on_either_side_of_an_option_survive_the_shell(capsys, tmp_path):
    overrides = ['trainer_cfg.output_dir=it\'s "a" $HOME `id` \\ é\n#', PP2, "data_cfg.text_key=*"]
    script = script_of(capsys, "tiny", overrides[0], "--nodes", 2, *overrides[1:])
    subprocess.run(["bash", "-n"], input=script, text=True, check=True)
    settings = script[: script.index("\nset -u")] + '\nprintf "%s\\0" "${arguments[@]:1}"'
    echoed = subprocess.run(["bash"], input=settings, text=True, capture_output=True, cwd=tmp_path).stdout
    assert echoed.split("\0")[:-1] == overrides


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--nodes=3", PP2], "does not divide 3 processes"),
        (["--nodes=1", PP2], "--nodes=1 times --nproc-per-node=1"),
        (["--nodes=0"], "--nodes=0 is out of range"),
        (["--nodes=1", "optim_cfg.lrr=1"], "did you mean optim_cfg.lr?"),
        (["--nodes=1", "--time=4h"], "--time=4h is not a time limit"),
        (["--nodes=1", "--time=5", "--warn-seconds=300"], "must be below --time"),
        (["--nodes=1", "--gpus-per-node=2", "--nproc-per-node=4"], "needs a GPU for each rank"),
        (["--nodes=1", "--sbatch=mem=0"], "is not an option for sbatch"),
        (["--nodes=1", "--account=a\nb"], "is not an option for sbatch"),
        (["--nodes=1", "--qos=high"], "unrecognized arguments: --qos=high"),
        (["--nodes=1", "--submit"], "cannot run sbatch"),
    ],
)
def test_a_job_that_cannot_work_is_refused_before_it_queues(capsys, monkeypatch, tmp_path, arguments, message):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(SystemExit) as exit_info:
        script_of(capsys, "tiny", *arguments)
    printed = capsys.readouterr()
    assert exit_info.value.code and message in printed.err and not printed.out


@pytest.mark.parametrize(
    ("time", "minutes"),
    [("90", 90), ("1:30", 2), ("2:00:00", 120), ("1-2", 1560), ("1-0:30", 1470), ("0-1:1:1", 62), ("unlimited", 0)],
)
def test_time_limits_are_read_as_sbatch_reads_them(time, minutes):
    assert limit_seconds(time) == 60 * minutes


@pytest.mark.parametrize(
    ("variables", "place"),
    [
        (TASK, Place(9, 11, 1, 3)),
        (TASK | {"RANK": "1", "WORLD_SIZE": "2"}, Place(1, 2, 1, 2)),
        (TASK | {"SLURM_PTY_PORT": "1"}, ALONE),
        ({"SLURM_JOB_ID": "7", "SLURM_NTASKS": "8", "SLURM_PROCID": "0"}, ALONE),
    ],
    ids=["srun", "torchrun-in-srun", "interactive-shell", "batch-script"],
)
def test_only_a_task_of_srun_takes_its_place_from_slurm(monkeypatch, variables, place):
    monkeypatch.setattr("os.environ", variables)
    assert current_place() == place


@pytest.mark.parametrize(
    ("nodes", "first"), [("a", "a"), ("a,b[1-2]", "a"), ("gpu[07-09,12],b", "gpu07"), ("r[1-2]n[3,5]-ib", "r1n3-ib")]
)
def test_the_first_node_is_found_in_a_compressed_list(nodes, first):
    assert first_node(nodes) == first


def test_nearby_jobs_and_their_steps_get_different_ports(monkeypatch):
    ports = set()
    for job in range(500):
        for step in range(16):
            monkeypatch.setattr("os.environ", {"SLURM_JOB_ID": str(10**6 + job), "SLURM_STEP_ID": str(step)})
            ports.add(step_port())
    assert len(ports) == 500 * 16


def as_task(rank):
    return TASK | {
        "SLURM_STEP_NUM_TASKS": "2",
        "SLURM_STEP_TASKS_PER_NODE": "1(x2)",
        "SLURM_PROCID": str(rank),
        "SLURM_NODEID": str(rank),
        "SLURM_LOCALID": "0",
    }


def test_tasks_train_together_from_slurms_variables(tmp_path, dataset, ranks):
    exp, other = (quick_experiment(dataset, tmp_path / name, PP2, "trainer_cfg.train_iters=2") for name in "ab")
    statuses, logs = run_ranks(exp, [], 2, as_task)
    assert statuses == [0, 0] and curve(read_metrics(tmp_path / "a")) == curve(run(other, ranks, 2)), logs


def test_a_port_in_use_is_explained(tmp_path, dataset):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        first_task = as_task(0) | {"MASTER_PORT": str(taken.getsockname()[1])}
        (status,), (log,) = run_ranks(quick_experiment(dataset, tmp_path / "run"), [], 1, lambda _: first_task)
    assert status == 1 and "set MASTER_PORT to a free port" in log and "Traceback" not in log
