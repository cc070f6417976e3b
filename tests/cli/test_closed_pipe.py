"""Commands end quietly when the reader of their output has closed the pipe, as `head` does."""

import os
import subprocess
import sys

import pytest

from megatron_pp import Callback
from tests.forking import start_python
from tests.helpers import read_metrics, run
from tests.jobs import PATIENCE_SECONDS, quick_experiment, run_ranks, saved_steps
from tests.launch.mock_slurm import install


@pytest.fixture
def closed_pipe():
    reader, writer = os.pipe()
    os.close(reader)
    yield writer
    os.close(writer)


@pytest.fixture(scope="module")
def run_dir(tmp_path_factory, dataset):
    folder = tmp_path_factory.mktemp("run")
    run(quick_experiment(dataset, folder, "train_iters=1"))
    return folder


def close_the_reader_of(*descriptors):
    reader, writer = os.pipe()
    os.close(reader)
    for descriptor in descriptors:
        os.dup2(writer, descriptor)


def close_stdout():
    close_the_reader_of(1)


@pytest.mark.parametrize("unbuffered", ["", "1"])
@pytest.mark.parametrize("arguments", ["--help", "report {run}"])
def test_python_reports_nothing_at_exit(arguments, unbuffered, run_dir, closed_pipe):
    command = sys.executable, "-m", "megatron_pp", *arguments.format(run=run_dir).split()
    environment = os.environ | {"PYTHONUNBUFFERED": unbuffered}
    done = subprocess.run(command, env=environment, stdout=closed_pipe, stderr=subprocess.PIPE, text=True)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize(
    "arguments",
    ["plan tiny", "slurm tiny --nodes=1", "slurm tiny --nodes=1 --submit", "data {run} --step=1", "train tiny --help"],
)
def test_a_command_ends_quietly(arguments, run_dir, tmp_path):
    log = tmp_path / "log"
    environment = os.environ | {"PATH": install({"sbatch": "cat >/dev/null; echo Submitted batch job 7"}, tmp_path)}
    process = start_python(
        ["-m", "megatron_pp", *arguments.format(run=run_dir).split()], log, environment, close_stdout
    )
    assert (process.wait(PATIENCE_SECONDS), log.read_text()) == (0, "")


def test_generation_stops_early(tmp_path, dataset):
    run(quick_experiment(dataset, tmp_path / "run", "train_iters=0"))  # with no tokenizer, no token ends the text
    arguments = "-m", "megatron_pp", "generate", tmp_path / "run", "--max-new-tokens=10000000"
    process = start_python(arguments, tmp_path / "log", os.environ, close_stdout)
    try:
        assert process.wait(PATIENCE_SECONDS) == 0 and "Error" not in (tmp_path / "log").read_text()
    finally:
        process.kill()


class PrintsAfterTheReaderLeaves(Callback):
    def on_step(self, run):
        if run.step == 2:
            close_the_reader_of(1, 2)
        print("to standard output", flush=True)
        print("to standard error", file=sys.stderr)


def write_to_a_pipe(_rank):
    _, writer = os.pipe()
    os.dup2(writer, 1)
    os.dup2(writer, 2)


def test_a_training_run_whose_callback_prints_loses_no_step(tmp_path, dataset):
    exp = quick_experiment(dataset, tmp_path / "run", "train_iters=4")
    statuses, _ = run_ranks(exp, [PrintsAfterTheReaderLeaves()], 1, prepare=write_to_a_pipe)
    assert statuses == [0] and saved_steps(tmp_path / "run") == [4]
    assert [line["step"] for line in read_metrics(tmp_path / "run")] == [1, 2, 3, 4]
