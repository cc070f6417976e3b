"""These tests see the GPUs only in a session of their own: `pytest tests/gpu`, or scripts/gpu_check.sh."""

import pytest
import torch

from megatron_pp import ConfigError
from megatron_pp.device.accelerator import HOST, select_device
from tests.gpu.compare import gpu_experiment
from tests.helpers import run
from tests.ranks import Ranks

HANG_SECONDS = 150


@pytest.fixture(scope="session")
def is_dry_run(request):
    return request.config.getoption("--gpu-tests-on-cpu")


@pytest.fixture(scope="session", autouse=True)
def device(isolated_environment, hides_gpus, is_dry_run):
    """Returns the GPU to test on, or the CPU in a dry run of these tests."""
    if is_dry_run:
        return HOST
    if hides_gpus:
        pytest.skip("needs a GPU, which is hidden beside the ordinary tests; run scripts/gpu_check.sh")
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU, and PyTorch finds none")
    return select_device(0)


@pytest.fixture
def gpu(device):
    if device == HOST:
        pytest.skip("needs a GPU, and this is a dry run on the CPU")
    return device


@pytest.fixture
def needs(device):
    """Skips with the message that a user would get from `require`."""

    def skip_unless(require):
        try:
            require(device)
        except ConfigError as error:
            pytest.skip(str(error).split(";")[0])

    return skip_unless


@pytest.fixture(scope="session")
def nccl_ranks(device):
    pool = Ranks() if device == HOST else Ranks("nccl", HANG_SECONDS)
    yield pool
    pool.close()


@pytest.fixture
def on_gpus(nccl_ranks, device, dataset, tmp_path):
    """Trains the tiny experiment on that many GPUs, and returns its metrics."""

    def train(count, *overrides, folder="run"):
        if device != HOST and (found := torch.cuda.device_count()) < count:
            pytest.skip(f"needs {count} GPUs, and there are {found}")
        return run(gpu_experiment(dataset, tmp_path / folder, *overrides), nccl_ranks, count)

    return train
