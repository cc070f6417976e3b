"""The watchdog ends a job that has a dead, frozen or hung rank, and leaves a slow but healthy one alone."""

import contextlib
import ctypes
import io
import os
import re
import signal
import threading
import time
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist

from megatron_pp import Attention, Callback, lm_trainer
from megatron_pp.checkpoint import distributed_checkpoint
from megatron_pp.fault_tolerance.watchdog import heartbeat_process, heartbeat_sockets, watchdog
from megatron_pp.utils.liveness import note_progress
from tests.helpers import PP2, command, tiny_experiment
from tests.jobs import quick_experiment, run_ranks, saved_steps
from tests.long import long_case


@dataclass
class Fault(Callback):
    rank: int
    action: object

    def on_step(self, run):
        if (run.rank, run.step) == (self.rank, 2):
            self.action()


def deadlock():
    threading.Event().wait()


def leave_the_process_group_of_the_tests():
    """When the shell that started the tests ends, the kernel sends SIGHUP and SIGCONT if one of them is stopped."""
    os.setpgid(0, 0)


def freeze():
    leave_the_process_group_of_the_tests()
    time.sleep(1)  # for a heartbeat from here
    os.kill(os.getpid(), signal.SIGSTOP)


def die():
    time.sleep(1)
    os.kill(os.getpid(), signal.SIGKILL)


def divide_by_zero():
    return 1 / 0


def on_two_nodes(rank):
    return {"RANK": str(rank), "WORLD_SIZE": "3", "SLURMD_NODENAME": "ab"[rank // 2]}


@pytest.mark.mostly_waits
def test_a_hung_rank_is_told_from_those_that_wait_for_it(tmp_path, dataset):
    exp = quick_experiment(dataset, tmp_path / "run", PP2, "trainer_cfg.step_timeout=4")
    statuses, (log, other) = run_ranks(exp, [Fault(1, deadlock)])
    assert statuses == [1, 1] and "error" not in other
    stuck, waiting = re.search(
        r"step 2 has made no progress in 4 s.*?\n(rank 1 .*)\n(rank 0 .*)", log, re.DOTALL
    ).groups()
    assert "is stuck at:" in stuck and "in deadlock" in stuck and "is waiting at:" in waiting


def timeout_of_the_pipeline_group(exp):
    group = lm_trainer.train(exp).mesh.pp_group
    return group._get_backend(torch.device("cpu")).options._timeout.total_seconds()


@pytest.mark.parametrize(("step_timeout", "seconds"), [(2000, 22_000), (None, 7 * 24 * 3600)])
def test_pytorchs_own_limit_does_not_cut_a_long_step_short(tmp_path, dataset, ranks, step_timeout, seconds):
    exp = tiny_experiment(
        dataset, tmp_path, PP2, "train_iters=1", "heartbeat_timeout=60", f"step_timeout={step_timeout}"
    )
    assert ranks.run(2, timeout_of_the_pipeline_group, exp) == [seconds] * 2


@pytest.mark.mostly_waits
def test_one_process_that_hangs_ends_too(tmp_path, dataset):
    exp = quick_experiment(dataset, tmp_path / "run", "trainer_cfg.step_timeout=3")
    (status,), (log,) = run_ranks(exp, [Fault(0, deadlock)], world_size=1)
    assert status == 1 and "in deadlock" in log


@pytest.mark.mostly_waits
def test_a_frozen_rank_0_is_named_and_killed_by_its_neighbour(tmp_path, dataset):
    exp = quick_experiment(dataset, tmp_path / "run", PP2, "trainer_cfg.step_timeout=4")
    statuses, logs = run_ranks(exp, [Fault(0, freeze)])
    assert statuses == [-signal.SIGKILL, 1], logs
    assert re.search(r"error: rank 0 \(.*\) stopped answering during step 2", logs[1]) and "in freeze" in logs[1]


@pytest.mark.mostly_waits
def test_a_death_is_reported_once_on_each_node_instead_of_the_errors_it_causes(tmp_path, dataset):
    exp = quick_experiment(dataset, tmp_path / "run", "trainer_cfg.global_batch_size=3")
    statuses, logs = run_ranks(exp, [Fault(1, die)], 3, on_two_nodes)
    assert statuses == [1, -signal.SIGKILL, 1]
    for log in (logs[0], logs[2]):
        assert len(re.findall(r"error: rank 1 \(process \d+ on a\) died during step 2", log)) == 1
        assert "in die" in log and "Traceback" not in log


@pytest.mark.mostly_waits
def test_an_exception_on_one_rank_is_reported_once_on_each_node(tmp_path, dataset):
    exp = quick_experiment(dataset, tmp_path / "run", "trainer_cfg.global_batch_size=3")
    statuses, logs = run_ranks(exp, [Fault(1, divide_by_zero)], 3, on_two_nodes)
    assert statuses == [1, 1, 1] and [log.count("Traceback") for log in logs] == [0, 1, 1]
    assert "ZeroDivisionError: division by zero\nraised on rank 1 (" in logs[1]
    assert "error: rank 1 (" in logs[2] and "in divide_by_zero" in logs[2]


class SuspendTheJob(Callback):
    """Suspends all ranks for longer than either timeout, as Ctrl-Z or `scontrol suspend` would."""

    def on_step(self, run):
        if run.step == 2:
            leave_the_process_group_of_the_tests()
            pids = " ".join(map(str, run.model.mesh.gather(os.getpid())))
            if run.rank == 0:
                psutil.Popen(["sh", "-c", f"kill -STOP {pids}; sleep 5; kill -CONT {pids}"]).wait()


class SlowStart(Callback):
    def on_start(self, run):
        time.sleep(5 * run.rank)


@pytest.mark.parametrize("callback", [SuspendTheJob(), SlowStart()], ids=["suspended", "slow-start"])
@pytest.mark.mostly_waits
def test_a_healthy_job_is_left_alone(tmp_path, dataset, callback):
    timeouts = "trainer_cfg.step_timeout=4", "trainer_cfg.heartbeat_timeout=4"
    exp = quick_experiment(dataset, tmp_path / "run", PP2, "trainer_cfg.train_iters=3", *timeouts)
    statuses, logs = run_ranks(exp, [callback])
    assert statuses == [0, 0], logs


@dataclass
class HoldTheGil:
    seconds: int

    def __call__(self):
        ctypes.PyDLL(None).sleep(self.seconds)  # PyDLL keeps the GIL during the call


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.mostly_waits
def test_a_rank_that_holds_the_gil_for_twice_the_heartbeat_timeout_finishes_its_run(tmp_path, dataset, rank):
    exp = quick_experiment(dataset, tmp_path / "run", PP2, "train_iters=3", "heartbeat_timeout=3")
    statuses, logs = run_ranks(exp, [Fault(rank, HoldTheGil(6))])
    assert statuses == [0, 0] and saved_steps(tmp_path / "run") == [3], logs


@pytest.mark.mostly_waits
def test_a_stopped_rank_is_still_named_by_the_heartbeat_timeout(tmp_path, dataset):
    exp = quick_experiment(dataset, tmp_path / "run", PP2, "heartbeat_timeout=3")
    statuses, (log, _) = run_ranks(exp, [Fault(1, freeze)])
    assert statuses == [1, -signal.SIGKILL] and "in freeze" in log
    assert re.search(r"rank 1 \(.*\) stopped answering during step 2 \(trainer_cfg.heartbeat_timeout=3\)", log)


class WithSettings(Fault):
    """A rank unpickles its callbacks before it starts, so this one can change constants there."""

    def __setstate__(self, state):
        vars(self).update(state)
        heartbeat_process._GRACE_SECONDS, heartbeat_sockets._MAX_CHILDREN = 2, 1


@pytest.mark.mostly_waits
def test_a_rank_that_never_gives_the_gil_back_is_ended_by_the_step_timeout(tmp_path, dataset):
    exp = quick_experiment(dataset, tmp_path / "run", PP2, "step_timeout=3")
    statuses, (log, other) = run_ranks(exp, [WithSettings(0, HoldTheGil(1000))])
    assert statuses[0] == -signal.SIGKILL and statuses[1] != 0, other
    assert re.search(r"error: rank 0 \(.*\) has made no progress during step 2 in 3 s, and its Python threads", log)


@pytest.mark.parametrize(
    ("action", "words"),
    [
        (deadlock, r"rank 2 \(.*\) is stuck at"),
        (die, r"rank 2 \(.*\) died"),
        (freeze, r"rank 2 \(.*\) stopped answering"),
        (divide_by_zero, r"rank 2 \(.*\) failed"),
    ],
)
@pytest.mark.mostly_waits
def test_news_of_a_rank_two_hops_away_reaches_rank_0(tmp_path, dataset, action, words):
    exp = quick_experiment(dataset, tmp_path / "run", "global_batch_size=3", "step_timeout=6", "heartbeat_timeout=3")

    def rank_0_alone_on_its_node(rank):
        return {"RANK": str(rank), "WORLD_SIZE": "3", "SLURMD_NODENAME": "abb"[rank]}

    statuses, logs = run_ranks(exp, [WithSettings(2, action)], 3, rank_0_alone_on_its_node)
    assert 0 not in statuses and re.search(words, logs[0]) and f"in {action.__name__}" in logs[0]


class SlowLastRank(Callback):
    """Each of the last rank's micro-batches in step 2 takes a second, and PyTorch lets a collective wait for three."""

    def on_start(self, run):
        def pause(module, _):
            if isinstance(module, Attention) and run.step == 1 and run.rank == run.model.mesh.world_size - 1:
                time.sleep(1)

        torch.nn.modules.module.register_module_forward_pre_hook(pause)
        shorten_pytorchs_limits(run.model.mesh)


def connect_in_a_chain_with_no_grace(_rank):
    heartbeat_process._GRACE_SECONDS, heartbeat_sockets._MAX_CHILDREN = 0, 1


def shorten_pytorchs_limits(mesh):
    mesh.all_reduce_max(0)
    mesh.current_timeout = timedelta(seconds=3)
    for group in filter(None, (dist.group.WORLD, *mesh._groups)):
        group.set_timeout(mesh.current_timeout)


@pytest.mark.parametrize("world_size", [1, 3])
@pytest.mark.mostly_waits
def test_a_step_of_twice_the_step_timeout_goes_on_while_any_rank_makes_progress(tmp_path, dataset, world_size):
    sizes = "num_layers=1", "micro_batch_size=1", f"global_batch_size={6 * world_size}", "eval_interval=0"
    exp = quick_experiment(dataset, tmp_path / "run", *sizes, "train_iters=2", "step_timeout=3")
    statuses, logs = run_ranks(exp, [SlowLastRank()], world_size, prepare=connect_in_a_chain_with_no_grace)
    assert statuses == [0] * world_size and saved_steps(tmp_path / "run") == [2], logs


@dataclass
class SlowFiles(Callback):
    """Rank 1 takes a second for each of the first six chunks that it writes, or reads."""

    planner: type
    method: str

    def on_start(self, run):
        watchdog._SLOW_FACTOR = 1
        pauses, real = iter([run.rank] * 6), getattr(self.planner, self.method)
        setattr(self.planner, self.method, lambda *args: time.sleep(next(pauses, 0)) or real(*args))
        shorten_pytorchs_limits(run.model.mesh)
        if run.step:
            run.model.load_checkpoint(run.output_dir)


@pytest.mark.parametrize("background", [True, long_case(False)])
@pytest.mark.mostly_waits
def test_a_slow_save_goes_on_and_so_does_a_slow_load_during_start_up(tmp_path, dataset, background):
    settings = PP2, "step_timeout=3", "eval_interval=0", f"checkpoint_cfg.background={background}"
    writing = SlowFiles(distributed_checkpoint._SavePlanner, "resolve_data")
    reading = SlowFiles(distributed_checkpoint._LoadPlanner, "lookup_tensor")
    for step, callback in enumerate([writing, reading], start=1):
        exp = quick_experiment(dataset, tmp_path / "run", *settings, f"exit_at_iter={step}")
        statuses, logs = run_ranks(exp, [callback])
        assert statuses == [0, 0] and saved_steps(tmp_path / "run")[-1] == step, logs


class SlowDisk(io.BytesIO):
    def read(self, _size):
        """Gives a sixth of the file each second."""
        time.sleep(1)
        return super().read(len(self.getvalue()) // 6 + 1)


class SlowVerification(Callback):
    """Rank 1 reads the first of its files slowly."""

    def on_start(self, run):
        watchdog._SLOW_FACTOR, real_open, slow_files = 1, Path.open, iter(range(run.rank))

        def open_slowly(path, *args, **options):
            file = real_open(path, *args, **options)
            if path.suffix != ".distcp" or next(slow_files, None) is None:
                return file
            with file:
                return SlowDisk(file.read())

        Path.open = open_slowly
        shorten_pytorchs_limits(run.model.mesh)
        run.model.load_checkpoint(run.output_dir)


@pytest.mark.mostly_waits
def test_a_slow_verification_goes_on(tmp_path, dataset):
    for step, callbacks in enumerate([[], [SlowVerification()]], start=1):
        exp = quick_experiment(dataset, tmp_path / "run", PP2, "step_timeout=3", f"exit_at_iter={step}")
        statuses, logs = run_ranks(exp, callbacks)
        assert statuses == [0, 0], logs


def deadlock_beside_background_work():
    def work():
        while True:
            note_progress()
            time.sleep(0.01)

    threading.Thread(target=work, daemon=True).start()
    deadlock()


@pytest.mark.mostly_waits
def test_the_progress_of_another_thread_does_not_hide_a_hang(tmp_path, dataset):
    exp = quick_experiment(dataset, tmp_path / "run", "step_timeout=2")
    (status,), (log,) = run_ranks(exp, [Fault(0, deadlock_beside_background_work)], world_size=1)
    assert status == 1 and "step 2 has made no progress in 2 s" in log and "in deadlock" in log


@dataclass
class QueueGpuWork:
    """The host queues six pieces at once, and waits. The imitated GPU ends `done` of them, one each second."""

    done: int

    def __call__(self):
        finished = []

        class Event:
            device, queue = 0, []

            def record(self):
                self.queue.append(self)

            def query(self):
                return self in finished

        torch.cuda.Event, torch.cuda.device = Event, contextlib.nullcontext
        for _ in range(6):
            note_progress(torch.device("cuda", 0))
        for event in Event.queue[: self.done]:
            time.sleep(1)
            finished.append(event)
        if self.done < 6:
            deadlock()


@pytest.mark.parametrize(("done", "expected_status"), [(6, 0), (1, 1)])
@pytest.mark.mostly_waits
def test_a_gpu_that_works_through_its_queue_makes_progress(tmp_path, dataset, done, expected_status):
    exp = quick_experiment(dataset, tmp_path / "run", "train_iters=3", "step_timeout=3")
    (status,), (log,) = run_ranks(exp, [Fault(0, QueueGpuWork(done))], world_size=1)
    assert status == expected_status and ("error: step 2 has made no progress in 3 s" in log) == bool(status), log


READ_A_BUSY_STACK = """
import gc, itertools, threading, time
from megatron_pp.fault_tolerance.watchdog.abort_reasons import stack_of

class Garbage:
    def __init__(self):
        self.cycle = self

    def __del__(self):
        time.sleep(2e-4)  # lets the other thread run

def narrow(depth):
    return narrow(depth - 1) if depth else time.sleep(1e-5)

def wide(depth, a=2, b=2, c=2, d=2, e=2, f=2, g=2, h=2, i=2, j=2, k=2, l=2, m=2, n=2, o=2, p=2, q=2):
    return wide(depth - 1) if depth else time.sleep(1e-5)

def watch():
    for threshold in itertools.islice(itertools.cycle(range(1, 12)), 3000):
        gc.collect(0)
        gc.set_threshold(threshold)
        Garbage()
        stack_of(threading.main_thread().ident)
        time.sleep(1e-4)

watcher = threading.Thread(target=watch)
watcher.start()
for depth in itertools.takewhile(lambda _: watcher.is_alive(), itertools.cycle(range(9))):
    narrow(depth), wide(depth)
print(gc.isenabled())
"""


def test_reading_a_stack_while_garbage_is_collected_does_not_crash_the_rank():
    done = command("-c", READ_A_BUSY_STACK)
    assert (done.returncode, done.stdout) == (0, "True\n") and "Traceback" not in done.stderr
