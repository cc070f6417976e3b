"""No test sees the checkout's or the user's folders, in its own process or in those that it starts."""

import os
import pwd
from pathlib import Path

import huggingface_hub.constants
import pytest

from megatron_pp.storage.files import user_cache_dir
from tests.helpers import ROOT


@pytest.mark.parametrize("turn", range(2))
def test_each_test_and_its_ranks_start_in_an_empty_folder_outside_the_checkout(ranks, turn):
    assert os.listdir() == [] and not Path.cwd().is_relative_to(ROOT)
    assert ranks.run(1, os.getcwd) == [os.getcwd()]
    Path("left_behind").touch()


def test_the_caches_are_in_a_home_that_is_not_the_users(ranks):
    assert Path.home() != Path(pwd.getpwuid(os.getuid()).pw_dir)
    for cache in (user_cache_dir(), *ranks.run(1, user_cache_dir), Path(huggingface_hub.constants.HF_HUB_CACHE)):
        assert cache.is_relative_to(Path.home())
