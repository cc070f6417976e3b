"""Nodes with too few GPUs. The GPUs are imitated, and no job gets as far as NCCL."""

import os
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

from megatron_pp import ConfigError
from megatron_pp.distributed import process_group
from megatron_pp.distributed.gpu_census import GpuReport, require_own_gpus
from megatron_pp.distributed.job_folder import VARIABLE
from megatron_pp.errors import FaultyRankError
from tests.jobs import quick_experiment, run_ranks


def imitate_gpus(_rank):
    """The node shows as many GPUs as the digit that ends its name."""

    def count():
        return int(os.environ["SLURMD_NODENAME"][-1])

    def properties(device):
        return types.SimpleNamespace(uuid=f"{os.environ['SLURMD_NODENAME']}/{device.index}")

    process_group.visible_gpus = count
    process_group.select_device = lambda index: torch.device("cuda", index)
    torch.cuda.get_device_properties = properties
    os.kill = lambda pid, number: print("told its torchrun to leave", flush=True)


@pytest.mark.parametrize(
    ("node", "message"), [("has1", "has1 shows 1 GPU for 2 ranks"), ("has0", "has0 shows 0 GPUs for 2 ranks")]
)
def test_a_node_with_too_few_gpus_is_named_on_every_rank_and_left_out(tmp_path, dataset, node, message):
    def variables(rank):
        place = {"RANK": rank, "WORLD_SIZE": 4, "LOCAL_RANK": rank % 2, "LOCAL_WORLD_SIZE": 2}
        elastic = {"GROUP_WORLD_SIZE": 2, "TORCHELASTIC_MAX_RESTARTS": 3, VARIABLE: tmp_path}
        names = {"SLURMD_NODENAME": node if rank > 1 else "has2"}
        return {name: str(value) for name, value in (place | elastic | names).items()}

    exp = quick_experiment(dataset, tmp_path / "run", "parallel.auto=true")
    statuses, logs = run_ranks(exp, [], 4, variables, imitate_gpus)
    assert statuses == [1] * 4 and all(f"error: {message};" in log for log in logs[::2]), logs
    assert [path.name for path in tmp_path.glob("faulty.*")] == [f"faulty.{node}"]
    assert not (tmp_path / "no-restart").exists()
    assert ["told its torchrun to leave" in log for log in logs] == [False, False, True, False]


@pytest.mark.parametrize(("gpus", "refused"), [("abc", 0), ("aba", 3)])
def test_two_ranks_on_one_gpu_are_refused_on_all_ranks(gpus, refused):
    store = dist.HashStore()
    with ThreadPoolExecutor(3) as pool:
        calls = [pool.submit(require_own_gpus, store, n, 3, GpuReport("n1", 3, 3, gpus[n], False)) for n in range(3)]
    messages = [str(call.exception()) for call in calls if call.exception()]
    assert len(messages) == refused and all(text.startswith("ranks 0 and 2 have the same GPU") for text in messages)


@pytest.mark.parametrize(
    ("is_built", "raised", "message"),
    [(True, FaultyRankError, "n1 shows 0 GPUs for 1 rank"), (False, ConfigError, "built for CPUs only")],
)
def test_a_job_that_asked_for_gpus_takes_the_cpu_only_if_told_to(tmp_path, monkeypatch, is_built, raised, message):
    job = {VARIABLE: str(tmp_path), "SLURM_GPUS_ON_NODE": "8", "SLURMD_NODENAME": "n1", "CUDA_VISIBLE_DEVICES": "0,1"}
    monkeypatch.setattr("os.environ", job)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: is_built)
    with pytest.raises(raised, match=message):
        process_group.join_job()
    job["CUDA_VISIBLE_DEVICES"] = ""
    assert process_group.join_job().type == "cpu"
