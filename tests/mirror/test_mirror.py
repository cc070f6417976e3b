"""What a mirror holds, and what a job takes from it. The mirror is a folder; test_mirror_on_s3.py has the outages."""

import os
import shutil
import threading

import pytest

from megatron_pp import CheckpointError, ConfigError, cli
from megatron_pp.errors import StoreDownError
from megatron_pp.storage.store import Store
from megatron_pp.utils.urls import without_credentials
from tests.fault_tolerance.fault_injection import FaultyKernel, fault_found
from tests.helpers import curve, read_metrics
from tests.mirror.mirrors import After, complete_steps, eventually, flip_a_bit, job, mirrored, stop_at, warnings_in
from tests.train.test_rollback import ROLLING_BACK, SKIPPED, Crash, Watching, planted, skipped_steps


@pytest.fixture(scope="module")
def finished(tmp_path_factory, dataset):
    """Returns a folder that holds a finished `run` and its `mirror`."""
    folder = tmp_path_factory.mktemp("finished")
    job(mirrored(dataset, folder / "run", f"file://{folder}/mirror"))
    return folder


def test_a_damaged_copy_is_passed_over_and_all_damaged_is_no_fresh_start(tmp_path, dataset, finished, caplog):
    for name, steps in {"one": [10], "all": [6, 8, 10]}.items():
        shutil.copytree(finished / "mirror", tmp_path / name)
        for step in steps:
            flip_a_bit(tmp_path / name, step)
    assert curve(job(mirrored(dataset, tmp_path / "run", tmp_path / "one"))) == curve(read_metrics(finished / "run"))
    assert "step_10/__0_0.distcp does not match its checksum" in warnings_in(caplog)[0]
    assert complete_steps(tmp_path / "one") == [6, 8, 10]
    with pytest.raises(CheckpointError, match=r"no checkpoint in .* is usable"):
        job(mirrored(dataset, tmp_path / "other", tmp_path / "all"))


@pytest.mark.parametrize(
    ("mirror", "more", "message"),
    [
        ("{finished}/mirror", ["seed=5"], "is the mirror of another run"),
        ("{finished}/run", [], "is a run's own folder"),
        ("{own}/copy", [], "is in trainer_cfg.output_dir"),
        ("nosuch://bucket", [], "knows no protocol 'nosuch'"),
        ("{finished}/mirror", ["init_from={finished}/mirror"], "give the new run a mirror of its own"),
    ],
)
def test_a_place_that_cannot_be_the_mirror_is_refused(tmp_path, dataset, finished, mirror, more, message):
    mirror, *more = (text.format(finished=finished, own=tmp_path) for text in (mirror, *more))
    with pytest.raises((ConfigError, CheckpointError), match=message):
        job(mirrored(dataset, tmp_path, mirror, *more))
    assert not (tmp_path / "metrics.jsonl").exists()


def test_a_frozen_mirror_does_not_hold_up_training_and_fails_the_job(tmp_path, dataset, finished, monkeypatch):
    thawed, upload = threading.Event(), Store.upload
    with monkeypatch.context() as patch:
        patch.setattr(Store, "upload", lambda *args: thawed.wait() and upload(*args))
        exp = mirrored(dataset, tmp_path / "run", tmp_path / "mirror", "mirror_wait_minutes=0.001")
        with pytest.raises(StoreDownError, match=r"step_10 did not arrive .* nothing has moved for 0\.06 s"):
            job(exp)
        thawed.set()
    assert curve(read_metrics(tmp_path / "run")) == curve(read_metrics(finished / "run"))
    assert not complete_steps(tmp_path / "mirror")
    exp.checkpoint_cfg.mirror_wait_minutes = 10
    job(exp)
    assert complete_steps(tmp_path / "mirror") == [6, 8, 10]


@pytest.mark.parametrize("key", ["init_from", pytest.param("branch_from", marks=pytest.mark.long)])
def test_a_parent_at_a_url_gives_the_run_of_a_local_one(tmp_path, dataset, finished, key):
    parents = {"local": f"{finished}/run/checkpoints/step_8", "url": f"file://{finished}/mirror/checkpoints/step_8"}
    local, url = (job(mirrored(dataset, tmp_path / name, None, f"{key}={it}")) for name, it in parents.items())
    assert curve(url) == curve(local) and not (tmp_path / "url/.downloads").exists()


@pytest.mark.long
def test_an_adapter_comes_back_with_its_base(tmp_path, dataset):
    job(mirrored(dataset, tmp_path / "run", tmp_path / "mirror", "lora.rank=2", stop_at(4)))
    shutil.rmtree(tmp_path / "run")
    resumed = job(mirrored(dataset, tmp_path / "run", tmp_path / "mirror", "lora.rank=2"))
    assert curve(resumed) == curve(job(mirrored(dataset, tmp_path / "unbroken", None, "lora.rank=2")))


def test_what_was_saved_after_the_last_good_check_is_not_resumed_from(tmp_path, dataset, finished):
    exp, mirror = mirrored(dataset, tmp_path / "run", tmp_path / "mirror", "replay_interval=4"), tmp_path / "mirror"
    waiting = After({7: lambda: eventually(lambda: 6 in complete_steps(mirror))})
    assert fault_found(exp, FaultyKernel(0, "linear forward", since=4), waiting)[0].startswith("at step 8")
    assert max(complete_steps(mirror)) == 4
    shutil.rmtree(tmp_path / "run")
    assert curve(job(exp)) == curve(read_metrics(finished / "run"))
    assert any(name.startswith("step_6.abandoned") for name in os.listdir(mirror / "checkpoints"))


@pytest.mark.long
def test_a_rollback_is_restored_from_the_mirror(tmp_path):
    exp, mirror = planted(tmp_path / "run", *ROLLING_BACK, f"mirror={tmp_path}/mirror"), tmp_path / "mirror"
    waits = {28: lambda: eventually(lambda: 27 in complete_steps(mirror))}

    class AwaitsTheMirror(Watching):
        def on_rollback(self, run):
            waits[19] = lambda: eventually(lambda: (mirror / "rollbacks.json").exists())

    with pytest.raises(Crash):
        job(exp, After(waits), AwaitsTheMirror(crash_at_count=30))
    shutil.rmtree(tmp_path / "run")
    job(exp, watching := Watching())
    assert watching.steps == list(range(19, 35)) and skipped_steps(tmp_path / "run") == SKIPPED


@pytest.mark.parametrize("command", ["export {url} out", "train tiny {url}"])
def test_a_misplaced_url_is_named_without_its_credentials(capsys, command):
    with pytest.raises(SystemExit):
        cli.main(command.format(url="s3://key:secret@bucket/run").split())
    assert "s3://bucket/run" in (printed := capsys.readouterr().err) and "secret" not in printed


@pytest.mark.parametrize(
    ("given", "shown"),
    [
        ("s3://KEY:se/cr+et@bucket/run", "s3://bucket/run"),
        ("https://me:pw@host:8080/a.bin?X-Amz-Signature=abc&b=c", "https://host:8080/a.bin"),
        ("https://token@host/a", "https://host/a"),
        ("simplecache::s3://k:s@bucket/a", "simplecache::s3://bucket/a"),
        ("s3://bucket/part_?.bin", "s3://bucket/part_?.bin"),
        ("hf://datasets/org/name@main/a.bin", "hf://datasets/org/name@main/a.bin"),
        ("abfs://container@account.dfs.core.windows.net/a", "abfs://container@account.dfs.core.windows.net/a"),
        ("/data/me@work/a?b=c", "/data/me@work/a?b=c"),
    ],
)
def test_a_url_loses_its_credentials_and_nothing_else(given, shown):
    assert without_credentials({"paths": [given]}) == {"paths": [shown]}
