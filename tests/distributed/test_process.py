"""Before its first collective, a rank picks its GPU, raises its limit on files, and sets up its allocator."""

import resource
import subprocess
import sys
from importlib.metadata import requires

import pytest
import torch
import torch.distributed as dist
from packaging.requirements import Requirement

from megatron_pp import ParallelConfig
from megatron_pp.device import accelerator
from megatron_pp.distributed import mesh, process_group
from megatron_pp.utils import torch_internals
from tests.jobs import run_python


@pytest.mark.parametrize(
    ("options", "variables", "visible", "gpus"),
    [
        ("--gpus-per-node=4", {}, 4, [0, 1, 2, 3]),
        ("--gpus-per-task=1", {"SLURM_GPUS_PER_TASK": "1"}, 1, [0, 0, 0, 0]),
        ("--gpus-per-task=1 --gpu-bind=none", {"SLURM_GPUS_PER_TASK": "1"}, 4, [0, 1, 2, 3]),
        ("--gpu-bind=single:1", {}, 1, [0, 0, 0, 0]),
        ("--gpu-bind=closest", {}, 2, [0, 1, 0, 1]),
    ],
)
def test_srun_tasks_take_their_gpu_from_those_that_they_see(options, variables, visible, gpus, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: visible)
    monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)
    monkeypatch.setattr(dist, "is_initialized", lambda: True)
    monkeypatch.setattr(dist, "get_backend", lambda: "nccl")
    monkeypatch.setattr(dist, "get_world_size", lambda: 4)
    monkeypatch.setattr(dist, "get_rank", lambda: 0)
    step = {"SLURM_STEP_NUM_TASKS": "4", "SLURM_STEP_TASKS_PER_NODE": "4", "SLURM_NODEID": "0"}
    for task, gpu in enumerate(gpus):
        for name, value in (step | variables | {"SLURM_LOCALID": str(task)}).items():
            monkeypatch.setenv(name, value)
        assert process_group.join_job() == torch.device("cuda", gpu), options


HOST_A_STORE = """
import os, resource, sys
from megatron_pp import ConfigError
from megatron_pp.distributed import process, process_group
from megatron_pp.distributed import rendezvous

resource.setrlimit(resource.RLIMIT_NOFILE, (1024, int(sys.argv[1])))
os.environ.update(RANK="0", MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
process_group.store_at = lambda host, port, *_: rendezvous.serve_store(rendezvous.listen(host, port))
try:
    store = process_group._store(process.Place(0, 1000, 0, 8))
except ConfigError as error:
    sys.exit(str(error))
others = [os.open(os.devnull, os.O_RDONLY) for _ in range(2 * 998)]  # as many files as their connections take
print(rendezvous.dist.TCPStore("127.0.0.1", store.port).add("arrived", len(others) // 2 + 1))
"""


@pytest.mark.skipif(resource.getrlimit(resource.RLIMIT_NOFILE)[1] < 8192, reason="the hard limit on files is low")
def test_a_store_takes_a_thousand_ranks_under_a_soft_limit_of_1024_files(tmp_path):
    assert run_python(tmp_path / "log", "-c", HOST_A_STORE, 8192) == (0, "999\n")
    _, output = run_python(tmp_path / "log", "-c", HOST_A_STORE, 1024)
    assert "its hard limit is 1,024; have `ulimit -Hn` raised" in output


@pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="only Linux sets another process's limits")
def test_torchruns_limit_is_raised_too():
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as launcher:
        resource.prlimit(launcher.pid, resource.RLIMIT_NOFILE, (64, 1024))
        process_group.make_room_for(8, must_fit=True, launcher=launcher.pid)
        assert resource.prlimit(launcher.pid, resource.RLIMIT_NOFILE) == (1024, 1024)
        launcher.communicate(b"\n")


@pytest.mark.parametrize("variable", ["PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"])
@pytest.mark.parametrize(
    ("chosen", "settings"),
    [
        ("", ["expandable_segments:True"]),
        ("garbage_collection_threshold:0.8", ["garbage_collection_threshold:0.8,expandable_segments:True"]),
        ("expandable_segments:False", []),
        ("backend:cudaMallocAsync", []),
    ],
)
def test_segments_expand_unless_the_user_chose_otherwise(variable, chosen, settings, monkeypatch):
    found = []
    monkeypatch.setattr(torch_internals, "set_allocator_settings", found.append)
    monkeypatch.setenv(variable, chosen)
    accelerator.use_expandable_segments(torch.device("cuda", 0))
    accelerator.use_expandable_segments(accelerator.HOST)
    assert found == settings


def asks_for_expandable_segments(ep):
    asked = []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(mesh, "use_expandable_segments", asked.append)
        mesh.Mesh(ParallelConfig(ep=ep))
    return bool(asked)


def test_expert_parallelism_asks_for_expandable_segments(ranks):
    assert [ranks.run(2, asks_for_expandable_segments, ep) for ep in (1, 2)] == [[False] * 2, [True] * 2]


def test_current_releases_of_megatron_core_are_accepted():
    (wanted,) = (each for each in map(Requirement, requires("megatron_pp")) if each.name == "megatron-core")
    assert all(release in wanted.specifier for release in ("0.16.1", "0.21.0"))
