"""Jobs that a test may signal, freeze or kill."""

import contextlib
import functools
import os
import socket
import sys
import time
from pathlib import Path

from megatron_pp import lm_trainer
from tests.forking import ForkedProcess, start_python
from tests.helpers import tiny_experiment
from tests.processes import is_alive, kill_with_descendants

PATIENCE_SECONDS = 300
TORCHRUN = sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"
ENDLESS = "trainer_cfg.train_iters=1000000", "checkpoint_cfg.interval=0"


def quick_experiment(dataset, output_dir, *overrides):
    quick = "model_cfg.num_layers=2", "trainer_cfg.global_batch_size=2", "trainer_cfg.micro_batch_size=1"
    return tiny_experiment(dataset, output_dir, *quick, "trainer_cfg.heartbeat_timeout=60", *overrides)


def outside_slurm():
    """Returns the environment without SLURM's variables. A test that runs in a SLURM job must not requeue it."""
    return {name: value for name, value in os.environ.items() if not name.startswith("SLURM")}


def saved_steps(folder):
    return sorted(int(path.parent.name[5:]) for path in Path(folder).glob("checkpoints/step_*[0-9]/manifest.json"))


def wait_until(condition, log):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        assert time.monotonic() < deadline, log.read_text()
        time.sleep(0.02)


class Torchrun:
    """A job of two ranks under plain torchrun."""

    def __init__(self, exp, *options):
        self.folder = Path(exp.trainer_cfg.output_dir)
        recipe, self.log = self.folder.with_suffix(".yaml"), self.folder.with_suffix(".log")
        recipe.write_text(exp.to_yaml())
        arguments = *TORCHRUN[1:], *options, "-m", "megatron_pp", "train", recipe
        self.process = start_python(arguments, self.log, outside_slurm() | {"OMP_NUM_THREADS": "1"})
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
        # torchrun starts its workers in the order of their ranks.
        self.workers = sorted(self.process.children(), key=lambda worker: (worker.create_time(), worker.pid))

    def finish(self):
        """Returns the log, once the workers have ended too."""
        wait_until(lambda: self.process.poll() is not None and not any(map(is_alive, self.workers)), self.log)
        return self.log.read_text()


def run_python(log, *arguments, processes=1):
    """Returns the exit status and the output of a forked `python ARGUMENTS`, under torchrun for several processes."""
    launcher = [*TORCHRUN[1:-1], f"--nproc-per-node={processes}"] if processes > 1 else []
    log.write_text("")
    process = start_python([*launcher, *arguments], log, outside_slurm())
    if process.wait(3 * PATIENCE_SECONDS) is None:
        kill_with_descendants(process)
    return process.wait(), log.read_text()


def run_ranks(exp, callbacks, world_size=2, variables=None, prepare=None):
    """Trains on forked ranks, with no launcher to end the others. Returns each rank's exit status and output.

    `variables(rank)` gives a rank's environment, and each rank first calls `prepare(rank)`.
    """
    logs = [Path(f"{exp.trainer_cfg.output_dir}.{rank}.log") for rank in range(world_size)]
    with contextlib.ExitStack() as closing:
        # This socket never listens. It keeps jobs that run at the same time from getting the same port.
        holder = closing.enter_context(socket.socket())
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(holder.getsockname()[1]), "OMP_NUM_THREADS": "1"}
        processes = []
        for rank, log in enumerate(logs):
            log.write_text("")
            place = variables(rank) if variables else {"RANK": str(rank), "WORLD_SIZE": str(world_size)}
            environment = outside_slurm() | shared | place
            prepare_rank = prepare and functools.partial(prepare, rank)
            processes.append(ForkedProcess(_run_rank, (exp, callbacks), log, environment, prepare_rank))
            closing.callback(processes[-1].kill)
        for process, log in zip(processes, logs, strict=True):
            assert process.wait(PATIENCE_SECONDS) is not None, log.read_text()
    return [process.returncode for process in processes], [log.read_text() for log in logs]


def _run_rank(exp, callbacks):
    lm_trainer.main(exp, [], callbacks=callbacks)
