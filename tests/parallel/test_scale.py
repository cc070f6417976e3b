"""One rank of a job of 16,384, on PyTorch's fake process group, does no more in a step than one of a small job."""

import contextlib
import sys
import tracemalloc
from collections import Counter
from typing import NamedTuple

import pytest
import torch
import torch.distributed as dist
from torch.testing._internal.distributed import fake_pg  # noqa: F401  (it registers the back end)

from megatron_pp import Callback, lm_trainer
from megatron_pp.checkpoint.saver import Saver
from megatron_pp.data.loader.prefetch import Prefetcher
from megatron_pp.device.accelerator import HOST
from megatron_pp.distributed import collectives, process_group, store_channel
from megatron_pp.fault_tolerance.watchdog import heartbeat_sockets
from megatron_pp.parallel.runtime.forward_backward import Passes
from tests.helpers import ROOT, tiny_experiment
from tests.parallel.nccl_replay import Recording

PACKAGE = str(ROOT / "megatron_pp")
SMALL, LARGE = 64, 16_384
STEPS = 12  # the first is left out, and the straggler check comes at the tenth
MODEL = "num_layers=2", "pp=2", "tp=2", "moe.num_experts=2", "hidden_dropout=0.1", "lora.rank=2"
RUN = f"train_iters={STEPS}", "eval_interval=0", "heartbeat_timeout=None", "tensorboard=false", "background=false"


class Work(NamedTuple):
    lines: int
    large_allocations: set
    """The lines of the package that allocated as much as a list with an entry for each data-parallel rank."""
    collectives: Counter
    """By kind and size, without those of the weights' own buckets."""
    object_collectives: list


class Measure(Callback):
    def __init__(self, recording, objects):
        self.recording, self.objects, self.lines = recording, objects, 0
        self.large_allocations, self.last_line, self.allocated = set(), ("", 0), 0

    def on_step(self, run):
        if run.step == 1:
            self.first_call = len(self.recording.calls)
            self.objects.clear()
            tracemalloc.start()
            sys.settrace(self.count)
        if run.step == STEPS:
            sys.settrace(None)
            tracemalloc.stop()
            parts = (part for call in self.recording.calls[self.first_call :] for part in call.parts)
            sizes = Counter(
                (part.kind, part.size)
                for part in parts
                if len(part.ranks) == 2 or part.kind in ("allreduce", "broadcast")
            )
            self.work = Work(self.lines, self.large_allocations, sizes, list(self.objects))

    def count(self, frame, *_):
        self.lines += 1
        allocated, peak = tracemalloc.get_traced_memory()
        if peak - self.allocated >= 8 * LARGE // 4 and self.last_line[0].startswith(PACKAGE):
            self.large_allocations.add(self.last_line)
        self.last_line, self.allocated = (frame.f_code.co_filename, frame.f_lineno), allocated
        tracemalloc.reset_peak()
        return self.count


@contextlib.contextmanager
def alone_in_a_job(rank, world_size, objects):
    """The other ranks agree with this one in everything."""

    def gather_objects(values, value):
        objects.append("all_gather_object")
        scanned_by_another_rank = {0: ("its content id", 0, None)}
        values[:] = [value or scanned_by_another_rank] * world_size

    def writing_ones(collective):  # some releases' fake group leaves a result as it was allocated
        return lambda result, *args, **kwargs: collective(result.fill_(1), *args, **kwargs)

    with pytest.MonkeyPatch.context() as patch:
        for name in ("_all_gather", "_reduce_scatter"):
            patch.setattr(collectives, name, writing_ones(getattr(collectives, name)))
        patch.setattr(process_group, "device_for", lambda *_: HOST)
        patch.setattr(dist, "all_gather_object", gather_objects)
        patch.setattr(dist, "gather_object", lambda *_: objects.append("gather_object"))
        patch.setattr(dist, "broadcast_object_list", lambda *_, **__: objects.append("broadcast"))
        patch.setattr(
            "megatron_pp.checkpoint.search.run_long_on_rank_0", lambda _, action: action()
        )  # no rank 0 answers
        patch.setattr(Passes, "_new_hidden_states", lambda self, new=Passes._new_hidden_states: new(self).fill_(1))
        # On this thread, so that reading a batch is counted, and its allocations fall on its own lines.
        patch.setattr(Prefetcher, "train_batch", Prefetcher._read)
        patch.setattr(store_channel.secrets, "token_hex", lambda _: "token")
        if rank == 0:  # whose gathering and indexing of a save do grow
            patch.setattr(Saver, "save", lambda *_, **__: None)
        dist.init_process_group("fake", rank=rank, world_size=world_size, store=dist.HashStore())
        for turn in range(20):
            dist.group.WORLD.get_group_store().set(f"megatron_pp/token/{turn}/answer", store_channel._packed(None))
        try:
            yield
        finally:
            sys.settrace(None)
            tracemalloc.stop()
            dist.destroy_process_group()


def work_of(rank, world_size, dataset, folder):
    sizes = f"global_batch_size={world_size // 2}", "micro_batch_size=1", "checkpoint_cfg.interval=6"
    exp, objects = tiny_experiment(dataset, folder / str(world_size), *MODEL, *RUN, *sizes), []
    with alone_in_a_job(rank, world_size, objects), Recording().listening() as recording:
        measure = Measure(recording, objects)
        lm_trainer.train(exp, callbacks=[measure])
    return measure.work


@pytest.mark.long
@pytest.mark.parametrize("place", ["first", "last"])
def test_steps_and_saves_do_not_grow_with_the_job(place, dataset, tmp_path):
    small, large = (work_of(0 if place == "first" else size - 1, size, dataset, tmp_path) for size in (SMALL, LARGE))
    most_lines = small.lines + LARGE / 4  # one loop over the data-parallel ranks alone, once, would be more
    grown = large.large_allocations - small.large_allocations
    if grown or large.lines >= most_lines:
        # One of Python's own tables may happen to grow on any line, or an earlier test's garbage be finalized there,
        # but only once. What grows with the job recurs.
        again = work_of(0 if place == "first" else LARGE - 1, LARGE, dataset, tmp_path / "again")
        assert grown & again.large_allocations == set() and min(large.lines, again.lines) < most_lines
    assert large.object_collectives == ["broadcast"]  # of whether the frozen base is saved yet
    # The one collective that grows has a number for each data-parallel rank, and only dropout needs it.
    assert large.collectives - small.collectives == {("allreduce", (LARGE // 4, torch.int64)): STEPS - 1}


def test_no_rank_hears_more_than_65_heartbeats():
    parents = [heartbeat_sockets.parent_of(rank) for rank in range(LARGE)]
    children = [heartbeat_sockets.children_of(rank, LARGE) for rank in range(LARGE)]
    assert max(map(len, children)) == 64
    assert sorted((child, rank) for rank in range(LARGE) for child in children[rank]) == list(enumerate(parents))[1:]
