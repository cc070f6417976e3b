"""Real ranks over gloo, or NCCL. The processes are shared between tests; each job gets a fresh process group."""

import contextlib
import datetime
import faulthandler
import multiprocessing
import os
import pickle
import tempfile
import time
import traceback
from multiprocessing.connection import wait

import psutil
import torch
import torch.distributed as dist

from tests.process_setup import set_up_process
from tests.processes import kill_with_descendants

TIMEOUT_SECONDS = 400
PRELOADED = [
    "tests.helpers",
    "megatron_pp.cli.train",
    "torch._dynamo.repro.after_dynamo",
    "torch._inductor.compile_fx",
    "torch.distributed.pipelining",
    "transformers.modeling_utils",
    "transformers.models.auto.modeling_auto",
    "transformers.models.auto.tokenization_auto",
]
"""The fork server imports these once, so that no rank spends seconds on them."""


def fork_server():
    """Returns the multiprocessing context whose processes are forks of one server with `PRELOADED` imported."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(PRELOADED)
    return context


class Ranks:
    def __init__(self, backend="gloo", timeout=TIMEOUT_SECONDS):
        self._backend, self._timeout, self._workers = backend, timeout, []

    def run(self, world_size, function, *args):
        """Each rank's result of `function(*args)`."""
        context = fork_server() if self._backend == "gloo" else multiprocessing.get_context("spawn")  # CUDA cannot fork
        while len(self._workers) < world_size:
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(theirs, self._backend))
            process.start()
            theirs.close()
            # Unlike a bare id, psutil's handle never mistakes a later process for a rank that has died.
            self._workers.append((process, psutil.Process(process.pid), ours))
        pipes = [pipe for *_, pipe in self._workers[:world_size]]
        with tempfile.TemporaryDirectory() as folder:
            try:
                for rank, pipe in enumerate(pipes):
                    pipe.send_bytes(pickle.dumps((rank, world_size, f"{folder}/store", os.getcwd(), function, args)))
                return _collect(pipes, self._timeout)
            except BaseException:
                self.close()  # the others may be stuck in a collective
                raise

    def close(self):
        for process, handle, pipe in self._workers:
            kill_with_descendants(handle)
            pipe.close()
            process.join()
        self._workers = []


def _collect(pipes, timeout):
    results, deadline = {}, time.monotonic() + timeout
    while waiting := [pipe for pipe in pipes if pipe not in results]:
        ready = wait(waiting, deadline - time.monotonic())
        assert ready, f"ranks {[pipes.index(pipe) for pipe in waiting]} hang"
        for pipe in ready:
            try:
                failure, results[pipe] = pickle.loads(pipe.recv_bytes())
            except EOFError:
                failure = "its process died; a crash leaves its stacks in the captured stderr"
            assert failure is None, f"rank {pipes.index(pipe)} failed:\n{failure}"
    return [results[pipe] for pipe in pipes]


def _serve(pipe, backend):
    faulthandler.enable()
    set_up_process()
    if backend == "gloo":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    with contextlib.suppress(EOFError):
        while True:
            rank, world_size, store, current_folder, function, args = pickle.loads(pipe.recv_bytes())
            os.chdir(current_folder)
            os.environ.update(LOCAL_RANK=str(rank), LOCAL_WORLD_SIZE=str(world_size))
            timeout = datetime.timedelta(seconds=TIMEOUT_SECONDS)
            if backend == "nccl":
                torch.cuda.set_device(rank)
            dist.init_process_group(backend, f"file://{store}", timeout, world_size, rank)
            try:
                reply = pickle.dumps((None, function(*args)))
                dist.barrier()
                dist.destroy_process_group()
            except BaseException:
                reply = pickle.dumps((traceback.format_exc(), None))
            pipe.send_bytes(reply)
