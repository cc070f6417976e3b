"""Jobs that a test may signal, freeze or kill."""

import functools
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil

from megatron_pp import lm_trainer
from tests.helpers import tiny_experiment
from tests.processes import is_alive, kill_with_descendants

PATIENCE_SECONDS = 300
TORCHRUN = sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"
ENDLESS = "trainer_cfg.train_iters=1000000", "checkpoint_cfg.interval=0"


def quick_experiment(dataset, output_dir, *overrides):
    quick = "model_cfg.num_layers=2", "trainer_cfg.global_batch_size=2", "trainer_cfg.micro_batch_size=1"
    return tiny_experiment(dataset, output_dir, *quick, "trainer_cfg.heartbeat_timeout=60", *overrides)


def outside_slurm():
    """A test that is itself run in a SLURM job must not requeue it."""
    return {name: value for name, value in os.environ.items() if not name.startswith("SLURM")}


def saved_steps(folder):
    return sorted(int(path.parent.name[5:]) for path in Path(folder).glob("checkpoints/step_*[0-9]/manifest.json"))


def wait_until(condition, log):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        assert time.monotonic() < deadline, log.read_text()
        time.sleep(0.02)


class Torchrun:
    """Two ranks under plain torchrun."""

    def __init__(self, exp, *options):
        self.folder = Path(exp.trainer_cfg.output_dir)
        recipe, self.log = self.folder.with_suffix(".yaml"), self.folder.with_suffix(".log")
        recipe.write_text(exp.to_yaml())
        with self.log.open("w") as log:
            self.process = psutil.Popen(
                [*TORCHRUN, *options, "-m", "megatron_pp", "train", recipe],
                env=outside_slurm() | {"OMP_NUM_THREADS": "1"},
                stdout=log,
                stderr=subprocess.STDOUT,
            )
        self.workers = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in [self.process, *self.workers]:  # the workers may have outlived torchrun
            kill_with_descendants(process)
        self.process.wait()

    def wait_for(self, text, times=1):
        wait_until(lambda: self.log.read_text().count(text) >= times or self.process.poll() is not None, self.log)
        assert self.process.poll() is None, self.log.read_text()
        self.workers = sorted(self.process.children(), key=lambda worker: worker.environ()["RANK"])

    def finish(self):
        """The log, once the workers have ended too."""
        wait_until(lambda: self.process.poll() is not None and not any(map(is_alive, self.workers)), self.log)
        return self.log.read_text()


def run_ranks(exp, callbacks, world_size=2, variables=None, prepare=None):
    """Each rank's exit status and output, with no launcher to end the others. They start fast, being forked.

    `variables(rank)` gives a rank's environment, and each rank first calls `prepare(rank)`.
    """
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["tests.helpers", "torch._dynamo"])
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(probe.getsockname()[1]), "OMP_NUM_THREADS": "1"}
    logs = [Path(f"{exp.trainer_cfg.output_dir}.{rank}.log") for rank in range(world_size)]
    processes = []
    for rank, log in enumerate(logs):
        log.touch()
        place = variables(rank) if variables else {"RANK": str(rank), "WORLD_SIZE": str(world_size)}
        arguments = outside_slurm() | shared | place, log, exp, callbacks, prepare and functools.partial(prepare, rank)
        processes.append(context.Process(target=_run_rank, args=arguments))
        processes[-1].start()
    try:
        for process, log in zip(processes, logs, strict=True):
            process.join(PATIENCE_SECONDS)
            assert process.exitcode is not None, log.read_text()
    finally:
        for process in processes:
            process.kill()
    return [process.exitcode for process in processes], [log.read_text() for log in logs]


def _run_rank(environment, log, exp, callbacks, prepare):
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # also if the tests run under nohup
    os.environ.clear()
    os.environ.update(environment)
    with log.open("w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    if prepare:
        prepare()
    lm_trainer.main(exp, [], callbacks=callbacks)
