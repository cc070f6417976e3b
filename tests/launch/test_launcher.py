"""The launcher that the SLURM script and scripts/torchrun.sh start, with real ranks."""

import contextlib
import os
import signal
import subprocess
import sys

import psutil
import pytest

from tests.helpers import PP2, ROOT
from tests.jobs import ENDLESS, PATIENCE_SECONDS, outside_slurm, quick_experiment, saved_steps, wait_until
from tests.processes import kill_with_descendants


@pytest.fixture
def start(tmp_path, dataset):
    """Starts a command that ends in an endless two-stage recipe. All write to one log."""
    settings = PP2, *ENDLESS, "checkpoint_cfg.interval=2", "checkpoint_cfg.background=false"
    (tmp_path / "a $recipe.yaml").write_text(quick_experiment(dataset, tmp_path / "run", *settings).to_yaml())
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    with contextlib.ExitStack() as closing:

        def start_one(*command, **variables):
            process = psutil.Popen(
                ["env", "--default-signal=HUP", *command, tmp_path / "a $recipe.yaml"],
                env=outside_slurm() | {"OMP_NUM_THREADS": "1", "PATH": path} | variables,
                stdout=closing.enter_context((tmp_path / "log").open("a")),
                stderr=subprocess.STDOUT,
            )
            closing.callback(kill_with_descendants, process)
            return process

        yield start_one


def wait_for(text, log):
    wait_until(lambda: text in log.read_text(), log)


def listening(*processes):
    return {it.laddr.ip for process in processes for it in process.net_connections() if it.status == "LISTEN"}


def test_one_node_listens_only_on_loopback_restarts_and_saves_at_sighup(start, tmp_path):
    log = tmp_path / "log"
    launcher = start(ROOT / "scripts/torchrun.sh", NPROC_PER_NODE="2")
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
    command = sys.executable, "-m", "megatron_pp.launch.launcher", "--nodes=2", "--nproc-per-node=1"
    second, first = (
        start(*command, f"--address-file={tmp_path}/address", f"--node-rank={rank}", "train") for rank in (1, 0)
    )
    wait_for("step 1/", log)
    assert not listening(first, second)
    second.kill()
    assert first.wait(PATIENCE_SECONDS) == 0, log.read_text()
    assert f"stopping after step {saved_steps(tmp_path / 'run')[-1]}: the launcher is gone" in log.read_text()
