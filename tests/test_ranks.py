"""The shared ranks that the other tests run on."""

import os
import subprocess

import psutil

from tests.processes import is_alive
from tests.ranks import Ranks


def start_a_child():
    return subprocess.Popen(["sleep", "60"]).pid


def test_closing_ends_the_ranks_and_what_they_started():
    ranks = Ranks()
    processes = [psutil.Process(pid) for job in (os.getpid, start_a_child) for pid in ranks.run(1, job)]
    ranks.close()
    _, alive = psutil.wait_procs(processes, timeout=10)
    assert [process for process in alive if is_alive(process)] == []
