"""Two runs in one bucket, through random kills, lost folders, spikes and store faults. See shared_bucket.py."""

import os
from concurrent.futures import ProcessPoolExecutor

import pytest

from tests.jobs import outside_slurm
from tests.mirror import shared_bucket
from tests.ranks import fork_server


def run_sequences(environment, first_seed, count):
    os.environ.clear()
    os.environ.update(environment)
    return shared_bucket.main(first_seed, count)


@pytest.mark.parametrize(("first_seed", "count"), [(1, 10), pytest.param(11, 30, marks=pytest.mark.long)])
def test_neither_run_loses_a_healthy_checkpoint_or_a_milestone_or_touches_the_other(first_seed, count):
    # The sequences fork their jobs, which is not safe in this process, with the threads that other tests have left.
    with ProcessPoolExecutor(1, fork_server()) as pool:
        counts = pool.submit(run_sequences, outside_slurm(), first_seed, count).result()
    assert counts["sequences"] == count
    assert all(counts[what] for what in ("jobs that were killed", "jobs that ended transient", "rollbacks"))
