"""The launcher that the SLURM script and scripts/torchrun.sh start, with real ranks."""

import contextlib
import signal
import subprocess

import pytest

from tests.forking import start_python
from tests.helpers import PP2, ROOT
from tests.jobs import ENDLESS, PATIENCE_SECONDS, outside_slurm, quick_experiment, saved_steps, wait_until
from tests.launch.mock_slurm import install
from tests.processes import kill_with_descendants

RECIPE = "a $recipe.yaml"


@pytest.fixture
def start(tmp_path, dataset):
    """Writes an endless two-stage recipe, and gives a function that starts Python. All processes share one log."""
    settings = PP2, *ENDLESS, "checkpoint_cfg.interval=2", "checkpoint_cfg.background=false"
    (tmp_path / RECIPE).write_text(quick_experiment(dataset, tmp_path / "run", *settings).to_yaml())

    with contextlib.ExitStack() as closing:

        def start_one(*arguments):
            process = start_python(arguments, tmp_path / "log", outside_slurm() | {"OMP_NUM_THREADS": "1"})
            closing.callback(kill_with_descendants, process)
            return process

        yield start_one


def wait_for(text, log):
    wait_until(lambda: text in log.read_text(), log)


def listening(*processes):
    return {it.laddr.ip for process in processes for it in process.net_connections() if it.status == "LISTEN"}


def arguments_from_the_script(tmp_path):
    """Returns the arguments with which scripts/torchrun.sh replaces itself by Python."""
    variables = {"PATH": install({"python": 'printf "%s\\n" $$ "$@"'}, tmp_path), "NPROC_PER_NODE": "2"}
    command = ROOT / "scripts/torchrun.sh", tmp_path / RECIPE
    with subprocess.Popen(command, env=variables, stdout=subprocess.PIPE, text=True) as script:
        pid, *arguments = script.stdout.read().splitlines()
    assert int(pid) == script.pid  # so a signal to the script reaches the launcher
    return arguments


def test_one_node_listens_only_on_loopback_restarts_and_saves_at_sighup(start, tmp_path):
    log = tmp_path / "log"
    launcher = start(*arguments_from_the_script(tmp_path))
    wait_for("step 3/", log)
    assert not listening(launcher) and listening(*launcher.children()) == {"127.0.0.1"}
    launcher.children()[1].kill()
    wait_until(lambda: "\nstep " in log.read_text().partition("resuming from")[2], log)
    launcher.send_signal(signal.SIGHUP)
    assert launcher.wait(PATIENCE_SECONDS) == 0, log.read_text()
    assert f"stopping after step {saved_steps(tmp_path / 'run')[-1]}: got SIGHUP" in log.read_text()


def test_nodes_meet_through_a_file_and_their_ranks_save_when_a_launcher_dies(start, tmp_path):
    log = tmp_path / "log"
    (tmp_path / "address").touch()
    command = "-m", "megatron_pp.launch.launcher", "--nodes=2", "--nproc-per-node=1"
    second, first = (
        start(*command, f"--address-file={tmp_path}/address", f"--node-rank={rank}", "train", tmp_path / RECIPE)
        for rank in (1, 0)
    )
    wait_for("step 1/", log)
    assert not listening(first, second)
    second.kill()
    assert first.wait(PATIENCE_SECONDS) == 0, log.read_text()
    assert f"stopping after step {saved_steps(tmp_path / 'run')[-1]}: the launcher is gone" in log.read_text()
