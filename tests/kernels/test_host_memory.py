"""A job's memory limit, in the trees of cgroups that SLURM and containers make."""

import pytest

from megatron_pp import ConfigError
from megatron_pp.device import host_memory
from megatron_pp.optim.optimizer_offloading import require_host_room
from megatron_pp.plan.hardware_lookup import nominal_hardware

LIMIT, NO_LIMIT_IN_V1 = 64_000_000, 9223372036854771712
TREES = {
    "slurm-v2": (
        "0::/slurm/job_7/step_0/task_0",
        {"slurm/job_7/memory.max": LIMIT, "slurm/job_7/step_0/task_0/memory.max": "max", "slurm/job_8/memory.max": 1},
    ),
    "slurm-v1": (
        "5:cpu,cpuacct:/other\n4:memory:/slurm/job_7/step_0\n0::/",
        {
            "memory/memory.limit_in_bytes": NO_LIMIT_IN_V1,
            "memory/slurm/job_7/memory.limit_in_bytes": 2 * LIMIT,
            "memory/slurm/job_7/step_0/memory.limit_in_bytes": LIMIT,
            "memory/other/memory.limit_in_bytes": 1,
        },
    ),
    "container-v2": ("0::/", {"memory.max": LIMIT}),
    "container-v1": ("4:memory:/docker/abc", {"memory/memory.limit_in_bytes": LIMIT}),
}


@pytest.mark.parametrize(("groups", "limits"), TREES.values(), ids=TREES)
def test_checks_and_plans_count_the_lowest_limit_above_the_process(tmp_path, monkeypatch, groups, limits):
    files = {f"sys/fs/cgroup/{path}": limit for path, limit in limits.items()}
    for name, text in {"proc/self/cgroup": groups, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    read = host_memory.cgroup_memory_limits
    monkeypatch.setattr(host_memory, "cgroup_memory_limits", lambda _: read(tmp_path))
    assert nominal_hardware(host_memory.HOST, 1).host_memory == LIMIT
    require_host_room(LIMIT)
    with pytest.raises(ConfigError, match=r"which has 0\.064"):
        require_host_room(LIMIT + 1)


def test_a_system_without_cgroups_has_no_limit(tmp_path):
    assert not list(host_memory.cgroup_memory_limits(tmp_path))
