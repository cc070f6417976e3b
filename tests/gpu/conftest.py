"""These tests see the cards only in a session of their own: `pytest tests/gpu`, or scripts/gpu_check.sh."""

import pytest
import torch

from megatron_pp import ConfigError
from megatron_pp.device.accelerator import HOST, select_device
from tests.helpers import run, tiny_experiment
from tests.ranks import Ranks

HANG_SECONDS = 150


@pytest.fixture(scope="session")
def rehearsing(request):
    return request.config.getoption("--rehearse-gpu")


@pytest.fixture(scope="session", autouse=True)
def card(isolated_environment, hides_gpus, rehearsing):
    if rehearsing:
        return HOST
    if hides_gpus:
        pytest.skip("needs a GPU, which is hidden beside the ordinary tests; run scripts/gpu_check.sh")
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU, and PyTorch finds none")
    return select_device(0)


@pytest.fixture
def real_card(card):
    if card == HOST:
        pytest.skip("cannot be rehearsed on a CPU")
    return card


@pytest.fixture
def needs(card):
    """Skips with the message that a user would get from `require`."""

    def skip_unless(require):
        try:
            require(card)
        except ConfigError as error:
            pytest.skip(str(error).split(";")[0])

    return skip_unless


@pytest.fixture(scope="session")
def nccl_ranks(card):
    pool = Ranks() if card == HOST else Ranks("nccl", HANG_SECONDS)
    yield pool
    pool.close()


@pytest.fixture
def on_cards(nccl_ranks, card, dataset, tmp_path):
    """Trains the tiny experiment on that many cards, and returns its metrics."""

    def train(count, *overrides, folder="run"):
        if card != HOST and (found := torch.cuda.device_count()) < count:
            pytest.skip(f"needs {count} GPUs, and there are {found}")
        return run(tiny_experiment(dataset, tmp_path / folder, *overrides), nccl_ranks, count)

    return train
