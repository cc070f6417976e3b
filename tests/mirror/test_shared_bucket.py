"""Two runs in one bucket, through random kills, lost folders, spikes and store faults. See shared_bucket.py."""

import json
import subprocess
import sys

import pytest

from tests.helpers import ROOT
from tests.jobs import outside_slurm


@pytest.mark.parametrize(("first_seed", "count"), [(1, 10), pytest.param(11, 30, marks=pytest.mark.long)])
def test_neither_run_loses_a_healthy_checkpoint_or_a_milestone_or_touches_the_other(first_seed, count):
    command = [sys.executable, "-m", "tests.mirror.shared_bucket", str(first_seed), str(count)]
    done = subprocess.run(command, cwd=ROOT, env=outside_slurm(), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    counts = json.loads(done.stdout.splitlines()[-1])
    assert counts["sequences"] == count
    assert all(counts[what] for what in ("jobs that were killed", "jobs that ended transient", "rollbacks"))
