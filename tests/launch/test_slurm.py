"""Tests of the SLURM support that need no cluster. benchmarks/check_slurm.py runs jobs on a real one."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch.distributed as dist

from megatron_pp import cli
from megatron_pp.cli.slurm import limit_seconds
from megatron_pp.distributed.process import Place, current_place
from megatron_pp.distributed.slurm import first_node, step_port
from tests.forking import start_python
from tests.helpers import PP2, command, curve, read_metrics, run
from tests.jobs import quick_experiment, run_ranks, wait_until
from tests.launch.mock_slurm import install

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
STAND_INS = {
    "srun": 'while [[ $1 == -* ]]; do shift; done; SLURM_NODEID=0 exec "$@"',
    "squeue": "echo RUNNING",
    "apptainer": 'shift; while [[ $1 == -* ]]; do shift; done; shift; exec env -i PATH="$PATH" "$@"',
    "python3": 'echo "$SEEN|$WRAPPED|$MEGATRON_PP_JOB_DIR|$PWD"',
}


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
        (["--nodes=3:2"], "write the lower count first, as in 2:3"),
        (["--nodes=two"], "or a range such as 3:4"),
        (["--nodes=2:3"], "with 3 of --nodes=2:3; model_cfg.parallel.auto=true finds a layout"),
        (["--nodes=1:3", "parallel.auto=true", PP2], "takes at least 2"),
        (["--nodes=1:2", "--sbatch=--ntasks-per-node=1"], "a count of tasks fixes the count of nodes"),
        (["--nodes=1", "optim_cfg.lrr=1"], "did you mean optim_cfg.lr?"),
        (["--nodes=1", "--time=4h"], "--time=4h is not a time limit"),
        (["--nodes=1", "--time=5", "--warn-seconds=300"], "must be below --time"),
        (["--nodes=1", "--gpus-per-node=2", "--nproc-per-node=4"], "needs a GPU for each rank"),
        (["--nodes=1", "--sbatch=mem=0"], "is not an option for sbatch"),
        (["--nodes=1", "--account=a\nb"], "is not an option for sbatch"),
        (["--nodes=1", "--qos=high"], "unrecognized arguments: --qos=high"),
        (["--nodes=1", "--submit"], "cannot run sbatch"),
        (["--nodes=2", "--sbatch=--mem 0 -n16"], "set the ranks with --nproc-per-node"),
        (["--nodes=1", "--sbatch=--ntasks-per-node 8"], "set the ranks with --nproc-per-node"),
        (["--nodes=1", "--srun=--export=NONE"], "--srun=--export=NONE would break the job"),
        (["--nodes=1", "--srun=-c4"], "set --cpus-per-node"),
        (["--nodes=1", "--srun=--mpi pmix"], "join its name and value"),
        (["--nodes=1", "--wrapper=run 'it"], "has a quote that does not end"),
        (["--nodes=1", "--setup=if true; then"], "--setup 'if true; then' is not valid bash"),
        (["--nodes=1", "--setup=#SBATCH --mem=0"], "pass it as --sbatch=OPTION"),
        (["--nodes=1", "--setup-file=absent.sh"], "cannot read --setup-file absent.sh"),
        (["--nodes=1", "--mount=/data"], "--mount needs an image"),
        (["--nodes=1", "--container=a", "--mount=/a,/b"], "--mount /a,/b is not a mount"),
        (["--nodes=1", "--container=a", "--srun=--container-mounts=/a:/a"], "contradicts --container a"),
        (["--nodes=1", "--container=a", "trainer_cfg.output_dir=/a:b"], "cannot mount /a:b"),
    ],
)
def test_a_job_that_cannot_work_is_refused_before_it_queues(capsys, monkeypatch, tmp_path, arguments, message):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(SystemExit) as exit_info:
        script_of(capsys, "tiny", *arguments)
    printed = capsys.readouterr()
    assert exit_info.value.code and message in printed.err and not printed.out


def test_options_of_sbatch_that_do_no_harm_pass_and_one_that_replaces_a_flag_is_pointed_out(capsys):
    harmless = "--ntasks=2", "--ntasks-per-node=1", "--signal=B:USR1@600", "--gpus-per-node=h100:2", "-p big", "-t 20"
    passed = [f"--sbatch={option}" for option in harmless]
    cli.main(["slurm", "tiny", "--nodes=2", "--gpus-per-node=2", "--time=10", *passed])
    script, warnings = capsys.readouterr()
    assert all(f"#SBATCH {option}\n" in script for option in harmless)
    assert warnings == "warning: --sbatch=-t 20 replaces the time=10 that another flag asks for\n"


@pytest.fixture
def run_job(capsys, tmp_path, monkeypatch):
    """Runs a job's script, in which srun, apptainer and python3 are programs that note how they were called."""
    for name, body in STAND_INS.items():
        (program := tmp_path / "bin" / name).parent.mkdir(exist_ok=True)
        program.write_text(f'#!/bin/bash\necho {name} $* >>"{tmp_path}/calls"\n{body}\n')
        program.chmod(0o755)
    (tmp_path / "work").mkdir()
    (tmp_path / "calls").touch()
    monkeypatch.chdir(tmp_path / "work")

    def run_it(*options):
        script = script_of(capsys, "tiny", "--nodes=1", "--max-restarts=0", *options)
        job = {"SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "n1", "SLURMD_NODENAME": "n1", "SLURM_JOB_NUM_NODES": "1"}
        environment = job | {"PATH": f"{tmp_path}/bin:/usr/bin:/bin"}
        done = subprocess.run(["bash", "-c", script], env=environment, cwd="/", capture_output=True, text=True)
        return done, (tmp_path / "calls").read_text().splitlines()

    return run_it


def test_set_up_lines_run_in_order_and_their_environment_reaches_the_ranks(run_job):
    lines = (
        "set -eu",
        "",
        "# it's a comment",
        'activate() {\n  false; export SEEN="$SEEN $UNSET$1"\n}',
        "activate \\\n b",
    )
    Path("env.sh").write_text("\n".join([*lines, "read -r word <<END\nc\nEND", "python=other; cd /"]))
    options = "--setup=declare -x SEEN=a", "--setup-file=env.sh", '--setup=activate "$word"', "--python=python3"
    done, calls = run_job(*options, "--srun=--cpu-bind=none", "--wrapper=env 'WRAPPED=a b'")
    assert done.returncode == 0, done.stderr
    assert Path("slurm-logs/7/n1.log").read_text() == f"a b c|a b|{Path.cwd()}/slurm-logs/7|{Path.cwd()}\n"
    assert [call.split()[:2] for call in calls if call.startswith("srun")] == [["srun", "--cpu-bind=none"]]


@pytest.mark.parametrize("line", ["false && true", "exit 0", "echo ${UNSET:?}", "module load absent"])
def test_a_failing_set_up_line_is_named_and_nothing_starts(run_job, line):
    done, calls = run_job("--setup=true", f"--setup={line}", "--setup=python3", "--python=python3")
    assert done.returncode == 1 and done.stderr.endswith(f"fix it and submit again: {line}\n") and not calls


def test_a_python_that_cannot_start_ends_the_job_at_once(run_job):
    done, calls = run_job("--python=absent", "--max-restarts=3")
    assert done.returncode == 1 and "error: the job cannot start megatron_pp with absent" in done.stderr
    assert sum(call.startswith("srun") for call in calls) == 1


def test_a_python_whose_torch_cannot_load_ends_the_job_at_once(run_job, tmp_path):
    (tmp_path / "torch.py").write_text("raise ImportError('libcudnn.so.9 is missing')")
    search_path = f"{tmp_path}:{Path(cli.__file__).parents[2]}"
    # The ranks fail with no message of ours, and only the script's own check runs a real Python.
    install({"python3": f'[[ $1 == -c ]] && PYTHONPATH="{search_path}" exec "{sys.executable}" "$@"'}, tmp_path)
    done, calls = run_job("--python=python3", "--max-restarts=3")
    assert "libcudnn.so.9 is missing" in done.stderr and "the job cannot start megatron_pp" in done.stderr
    assert done.returncode == 1 and sum(call.startswith("srun") for call in calls) == 1


@pytest.mark.parametrize("image", ["nvcr.io#nvidia/pytorch:25.01-py3", "image.sif"])
def test_the_ranks_run_in_the_container_with_the_jobs_folders(run_job, tmp_path, image):
    output, work = tmp_path / "elsewhere" / "run", Path.cwd()
    options = f"--container={image}", "--mount=/a:/data:ro", "--gpus-per-node=1", "--srun=--mpi=none"
    done, calls = run_job(*options, f"trainer_cfg.output_dir={output}")
    assert done.returncode == 0 and output.is_dir(), done.stderr
    mounts = "/a:/data:ro", f"{output}:{output}", f"{work}:{work}"
    entering = f"srun --container-image={image} --container-mounts={','.join(mounts)} --container-workdir={work} "
    if image.endswith(".sif"):
        entering = f"apptainer exec --nv --bind={' --bind='.join(mounts)} --pwd={work} {image} "
    (launcher,) = (call for call in calls if call.startswith(entering))
    assert "python3 -m megatron_pp.launch.launcher " in launcher and " train tiny " in launcher
    assert Path("slurm-logs/7/n1.log").read_text() == f"||{work}/slurm-logs/7|{work}\n"


def test_the_rendezvous_server_listens_only_on_the_address_that_it_prints(tmp_path):
    log = tmp_path / "log"
    server = start_python(["-m", "megatron_pp.launch.rendezvous_server", "127.0.0.1"], log, os.environ)
    try:
        wait_until(lambda: log.read_text().endswith("\n"), log)
        host, port = log.read_text().split(":")
        assert dist.TCPStore(host, int(port)).add("count", 3) == 3
        assert [it.laddr for it in server.net_connections() if it.status == "LISTEN"] == [("127.0.0.1", int(port))]
    finally:
        server.kill()


SINFO = r"printf '%s\n' 'cpu (null)' 'quad* gpu:a100:4(S:0-1),shard:64' 'big gpu:8' 'big gpu:2g.10gb:2'"


@pytest.mark.parametrize(
    ("sinfo", "options", "asks"),
    [
        (SINFO, "--gpus-per-node=4", True),
        (SINFO, "--gpus-per-node=4 --partition=big", False),
        (SINFO, "--sbatch=--gres=gpu:h100:8 --sbatch=-pbig", True),
        (SINFO, "--sbatch=--exclusive", True),
        (SINFO, "--sbatch=--exclusive=user", False),
        (SINFO, "--gpus-per-node=4 --sbatch=--mem-per-gpu=80G", False),
        (SINFO, "--gpus-per-node=4 --default-memory", False),
        (SINFO, "--partition=cpu", False),
        ("echo 'sinfo: fatal: no configuration' >&2; exit 1", "--gpus-per-node=8", True),
        ("echo 'sinfo: fatal: no configuration' >&2; exit 1", "--gpus-per-node=4", False),
    ],
)
def test_a_job_that_fills_its_nodes_asks_for_all_their_memory(capsys, tmp_path, monkeypatch, sinfo, options, asks):
    monkeypatch.setenv("PATH", install({"sinfo": sinfo}, tmp_path))
    assert ("#SBATCH --mem=0\n" in script_of(capsys, "tiny", "--nodes=1", *options.split())) == asks


def test_only_a_fault_that_depends_on_the_size_of_the_job_names_that_size(capsys):
    with pytest.raises(SystemExit):
        script_of(capsys, "tiny", "--nodes=2:4", "parallel.zero_ranks=1")
    message = capsys.readouterr().err
    assert "needs zero=2 or 3" in message and "--nodes" not in message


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


def test_a_signal_that_the_script_would_not_get_is_passed_on_with_a_warning(capsys):
    cli.main(["slurm", "tiny", "--nodes=1", "--sbatch=--signal=USR1@60"])
    printed = capsys.readouterr()
    assert "#SBATCH --signal=USR1@60\n" in printed.out and "will not save before its time limit" in printed.err


def test_a_set_up_file_from_windows_reaches_the_script_in_an_ascii_locale(tmp_path):
    (tmp_path / "setup.sh").write_bytes("export NAME=Zo\u00eb\r\n".encode("utf-8-sig"))
    arguments = "-m", "megatron_pp", "slurm", "tiny", "--nodes=1", f"--setup-file={tmp_path}/setup.sh"
    done = command(*arguments, LC_ALL="C", PYTHONUTF8="0", PYTHONCOERCECLOCALE="0")
    assert "    'export NAME=Zo\u00eb'\n" in done.stdout, done.stderr
