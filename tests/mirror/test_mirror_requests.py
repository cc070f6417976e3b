"""Spoils each request of a run in turn, on the real S3 server. The run must still end with the unbroken curve."""

import itertools
import shutil

import pytest

from tests.faulty_proxy import no_driver_retries, proxy  # noqa: F401
from tests.helpers import curve, read_metrics
from tests.long import long_case
from tests.mirror.mirrors import After, complete_steps, eventually, job, mirrored, stop_at, tensors_at
from tests.s3_server import s3  # noqa: F401

# ruff: noqa: F811

SMALL = "train_iters=6", "checkpoint_cfg.keep=1", "eval_interval=0"
FAULTS = "drop_before", "drop_after", "cut", "503", "expired"


@pytest.mark.parametrize(
    ("faults", "stride"), [(FAULTS, 6), *(long_case([fault], 1) for fault in FAULTS)], ids=["sample", *FAULTS]
)
def test_a_run_that_restores_trains_uploads_and_prunes_outlives_any_one_spoilt_request(
    tmp_path, dataset, s3, proxy, no_driver_retries, faults, stride
):
    """The run has lost its folder after step 2, and reads its data from the store too."""
    for file in dataset.parent.glob(f"{dataset.name}.*"):
        shutil.copy(file, s3.objects)

    def experiment(name, *overrides):
        caches = f"data_cfg.cache_dir={tmp_path}/{name}_cache"
        return mirrored(s3.url(dataset.name), tmp_path / name, s3.url(name), *SMALL, caches, *overrides)

    unbroken = tmp_path / "unbroken"
    job(mirrored(dataset, unbroken, None, *SMALL))
    job(experiment("start", stop_at(2)))

    for number, fault in zip(itertools.count(1, stride), itertools.cycle(faults)):
        mirror = shutil.copytree(s3.objects / "start", s3.objects / (name := f"run{number}"))
        proxy.reset()
        proxy.spoil(number, fault, persistent=True)
        waits = {5: lambda mirror=mirror: eventually(lambda: 4 in complete_steps(mirror))}
        lines = job(experiment(name), After(waits))
        spoilt = f"{fault} for {proxy.spoiled[:1]}"
        assert lines[:2] == read_metrics(tmp_path / "start"), spoilt  # with their timings, so they did not run again
        assert curve(lines) == curve(read_metrics(unbroken)), spoilt
        assert tensors_at(mirror, 6) == tensors_at(unbroken, 6) and complete_steps(mirror) == [6], spoilt
        assert {path.parent.name for path in mirror.glob("checkpoints/*/*")} <= {"step_6"}, spoilt
        if not proxy.spoiled:
            break
    assert number > 50 and {request.method for request in proxy.requests} == {"GET", "HEAD", "PUT", "DELETE"}
