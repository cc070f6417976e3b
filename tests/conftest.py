# ruff: noqa: E402 (the home folder moves before the libraries are imported)

from tests.isolation import in_an_empty_folder, move_to_an_empty_home

HOME = move_to_an_empty_home()

import logging
import os

import numpy as np
import pytest
from hypothesis import settings

from tests.helpers import VOCAB, write_dataset
from tests.process_setup import set_up_process
from tests.ranks import Ranks

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("quick")


def pytest_addoption(parser):
    parser.addoption("--gpu-tests-on-cpu", action="store_true", help="a dry run of the GPU tests on the CPU")


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a CUDA device, and skips without one")


@pytest.fixture(scope="session")
def hides_gpus(request):
    """Says whether to hide the GPUs, which is so unless only GPU tests run.

    The ordinary tests have the CPU's tolerances, and a process cannot hide a GPU once it has used it.
    """
    return request.config.getoption("--gpu-tests-on-cpu") or not all(
        test.get_closest_marker("gpu") for test in request.session.items
    )


@pytest.fixture(scope="session", autouse=True)
def isolated_environment(hides_gpus):
    set_up_process()
    if hides_gpus:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    with in_an_empty_folder(HOME):
        yield


@pytest.fixture(scope="module", autouse=True)
def empty_folder_for_the_modules_fixtures():
    with in_an_empty_folder(HOME):
        yield


@pytest.fixture(autouse=True)
def empty_folder_for_the_test():
    with in_an_empty_folder(HOME):
        yield


@pytest.fixture(scope="session")
def ranks(isolated_environment):
    pool = Ranks()
    yield pool
    pool.close()


@pytest.fixture(scope="session")
def dataset(tmp_path_factory):
    """Writes learnable documents of 1 to 300 tokens: each counts upwards with its own stride."""
    random = np.random.RandomState(0)
    lengths = np.exp(random.uniform(0, np.log(300), 150)).astype(int)
    documents = [(random.randint(VOCAB) + random.randint(1, 4) * np.arange(length)) % VOCAB for length in lengths]
    return write_dataset(tmp_path_factory.mktemp("data") / "counting", documents)


@pytest.fixture
def latin_1_name(monkeypatch):
    """Gives a file name that is not UTF-8. Logged notes escape it as stderr would, since xdist cannot send it."""

    def escape(record):
        record.msg, record.args = record.getMessage().encode(errors="backslashreplace").decode(), ()
        return True

    monkeypatch.setattr(logging.getLogger("megatron_pp.data.formats.notes"), "filters", [escape])
    return os.fsdecode(b"caf\xe9.txt")
