"""Which rank transfers a checkpoint's files, how long a job waits for them, and what happens when a transfer stalls."""

import collections
import errno
import os
import shutil
import signal
import time
from pathlib import Path

import pytest
import torch.distributed as dist

from megatron_pp import CheckpointError
from megatron_pp.checkpoint.remote.upload import pinned
from megatron_pp.errors import StoreDownError, StoreError, TrainingStopped
from megatron_pp.storage.faults import is_transient
from megatron_pp.storage.store import Store
from megatron_pp.train.callbacks import mirroring
from tests.faulty_proxy import no_driver_retries, proxy  # noqa: F401
from tests.helpers import curve, read_metrics
from tests.mirror.mirrors import TWO_STAGES, After, complete_steps, job, mirrored, stop_at, tensors_at
from tests.mirror.shared_bucket import contents
from tests.mirror.test_mirror_owner import outage, steps_of  # noqa: F401
from tests.s3_server import s3  # noqa: F401

# ruff: noqa: F811

LAST_ONLY = "checkpoint_cfg.interval=0", "eval_interval=0"


def as_nodes_of_two(exp, failures=0, sees_another_disk=None):
    """Trains, and returns the shards that this rank uploaded and downloaded. Rank 2's first uploads may fail."""
    rank, moved, upload, download = dist.get_rank(), collections.defaultdict(set), Store.upload, Store.download
    failing = [None] * failures if rank == 2 else []

    def noting_upload(store, source, name):
        if failing:
            raise failing.pop() or StoreDownError("the store is down")
        upload(store, source, name)
        moved["up"].add(Path(name).name)

    def noting_download(store, name, target):
        if has_arrived := download(store, name, target):
            moved["down"].add(Path(name).name)
        return has_arrived

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LOCAL_RANK", str(rank % 2))
        patch.setattr(Store, "upload", noting_upload)
        patch.setattr(Store, "download", noting_download)
        if sees_another_disk and rank >= 2:
            patch.setattr(
                "megatron_pp.train.callbacks.mirroring.Store", lambda _, *rest: Store(sees_another_disk, *rest)
            )
            patch.setattr(
                "megatron_pp.train.startup.starting_points.Store", lambda _, *rest: Store(sees_another_disk, *rest)
            )
        job(exp)
    return {way: sorted(int(name[2]) for name in moved[way] if name.endswith(".distcp")) for way in ("up", "down")}


@pytest.mark.parametrize("reaches_it", [True, False])
def test_each_node_uploads_its_own_shards_and_each_rank_downloads_its_own(tmp_path, dataset, ranks, reaches_it):
    run, mirror, other_disk = tmp_path / "run", tmp_path / "mirror", None if reaches_it else str(tmp_path / "other")
    settings = *TWO_STAGES, *LAST_ONLY, "checkpoint_cfg.background=true"
    first = ranks.run(4, as_nodes_of_two, mirrored(dataset, run, mirror, *settings, stop_at(3)), 2, other_disk)
    assert [it["up"] for it in first] == ([[0, 1], [], [2, 3], []] if reaches_it else [[0, 1, 2, 3], [], [], []])
    saved = tensors_at(run, 3)
    assert tensors_at(mirror, 3) == saved and not (tmp_path / "other").exists()
    shutil.rmtree(run)
    second = ranks.run(4, as_nodes_of_two, mirrored(dataset, run, mirror, *settings, stop_at(4)), 0, other_disk)
    assert [it["down"] for it in second] == ([[0], [1], [2], [3]] if reaches_it else [[0, 2, 3], [1], [], []])
    assert tensors_at(run, 3) == saved and complete_steps(mirror) == [3, 4]


def test_an_upload_pins_a_checkpoints_own_files_whatever_a_user_has_put_beside_them(tmp_path, dataset):
    job(mirrored(dataset, tmp_path / "run", None, stop_at(2)))
    step = tmp_path / "run/checkpoints/step_2"
    ours = {path.relative_to(step): content for path, content in contents(step).items()}
    (step / "notes.txt").write_text("mine")
    (step / "export").symlink_to(tmp_path / "gone")
    with pinned(step) as links:
        shutil.rmtree(step)
        assert {path.relative_to(links): content for path, content in contents(links).items()} == ours
    assert not links.exists()


def test_the_requests_to_catch_up_grow_in_step_with_the_checkpoints(tmp_path, dataset, monkeypatch):
    def cost(count):
        settings = f"train_iters={count}", "checkpoint_cfg.interval=1", "keep_every=1", "eval_interval=0"
        job(mirrored(dataset, tmp_path / f"run{count}", None, *settings))
        calls, read_bytes, files_under = [], Path.read_bytes, Store.files_under

        def noting_listing(store, folder):
            calls.extend(found := files_under(store, folder))
            return found

        with monkeypatch.context() as patch:
            patch.setattr(Path, "read_bytes", lambda path: calls.append(path) or read_bytes(path))
            patch.setattr(Store, "files_under", noting_listing)
            job(mirrored(dataset, tmp_path / f"run{count}", tmp_path / f"mirror{count}", *settings))
        assert len(complete_steps(tmp_path / f"mirror{count}")) == count
        return len(calls)

    assert cost(24) < 5 * cost(6)


def test_a_mirror_that_is_down_at_the_end_fails_the_job_and_the_same_command_completes_it(tmp_path, dataset, outage):
    exp = mirrored(dataset, tmp_path / "run", tmp_path / "mirror", *LAST_ONLY, "mirror_wait_minutes=0.005")
    with pytest.raises(StoreDownError, match=r"step_10 did not arrive .* is down, and nothing has moved") as raised:
        job(exp, After({1: outage.set}))
    assert is_transient(raised.value) and complete_steps(tmp_path / "run") == [10]
    outage.clear()
    exp.checkpoint_cfg.mirror_wait_minutes = 10
    assert steps_of(exp) == [] and complete_steps(tmp_path / "mirror") == [10]


def trickling(seconds, fails=False):
    """Returns an upload that keeps bytes of a shard moving for that long."""
    upload = Store.upload

    def slow_upload(store, source, name):
        deadline = time.monotonic() + (seconds if name.endswith(".distcp") else 0)
        while time.monotonic() < deadline:
            store.read("mirror.json")
            time.sleep(0.02)
        if fails and name.endswith(".distcp"):
            raise StoreDownError("the store cut the upload")
        upload(store, source, name)

    return slow_upload


def test_the_wait_at_the_end_lasts_as_long_as_bytes_move(tmp_path, dataset, monkeypatch):
    monkeypatch.setattr(Store, "upload", trickling(1.8))
    job(mirrored(dataset, tmp_path / "run", tmp_path / "mirror", *LAST_ONLY, "mirror_wait_minutes=0.02"))
    assert complete_steps(tmp_path / "mirror") == [10]


def test_an_upload_that_always_breaks_is_not_waited_for_for_ever(tmp_path, dataset, monkeypatch):
    monkeypatch.setattr(Store, "upload", trickling(0.1, fails=True))
    with pytest.raises(StoreDownError, match="the store cut the upload, and nothing has moved"):
        job(mirrored(dataset, tmp_path / "run", tmp_path / "mirror", *LAST_ONLY, "mirror_wait_minutes=0.02"))


def test_a_warning_during_the_last_upload_requeues_and_the_next_job_sends_only_the_rest(tmp_path, dataset, monkeypatch):
    monkeypatch.setenv("MEGATRON_PP_JOB_DIR", str(tmp_path))
    monkeypatch.setattr(mirroring, "_SECONDS_IN_A_HURRY", 0.5)
    exp, upload, sent = mirrored(dataset, tmp_path / "run", tmp_path / "mirror", *LAST_ONLY), Store.upload, []
    endless = trickling(1000)

    def warned_upload(store, source, name):
        endless(store, source, name)
        os.kill(os.getpid(), signal.SIGUSR1)

    monkeypatch.setattr(Store, "upload", warned_upload)
    with pytest.raises(TrainingStopped):
        job(exp)
    assert complete_steps(tmp_path / "mirror") == []
    monkeypatch.setattr(Store, "upload", lambda *arguments: sent.append(arguments[2]) or upload(*arguments))
    job(exp)
    assert complete_steps(tmp_path / "mirror") == [10] and sent == ["checkpoints/step_10/__0_0.distcp"]


def test_a_warned_job_that_knows_its_time_limit_goes_on_with_the_upload_until_then(tmp_path, dataset, monkeypatch):
    monkeypatch.setenv("MEGATRON_PP_JOB_DIR", str(tmp_path))
    monkeypatch.setenv("SLURM_JOB_END_TIME", str(int(time.time()) + 600))
    monkeypatch.setattr(mirroring, "_SECONDS_IN_A_HURRY", 0.6)
    monkeypatch.setattr(Store, "upload", trickling(1))
    exp = mirrored(dataset, tmp_path / "run", tmp_path / "mirror", *LAST_ONLY)
    with pytest.raises(TrainingStopped):
        job(exp, After({3: (tmp_path / "stop").touch}))
    assert complete_steps(tmp_path / "mirror") == [3]


def test_a_full_disk_during_a_restore_is_a_local_error_and_changes_nothing(tmp_path, dataset, monkeypatch):
    run, mirror = tmp_path / "run", tmp_path / "mirror"
    job(mirrored(dataset, run, mirror, stop_at(2)))
    shutil.copytree(run, tmp_path / "stale")
    job(mirrored(dataset, run, mirror, stop_at(8)))
    before, open_path = contents(mirror), Path.open

    def full(path, mode="r", *arguments, **keywords):
        if path.suffix == ".distcp" and "w" in mode:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return open_path(path, mode, *arguments, **keywords)

    with (
        monkeypatch.context() as patch,
        pytest.raises(CheckpointError, match=r"cannot download to .*No space") as raised,
    ):
        patch.setattr(Path, "open", full)
        job(mirrored(dataset, tmp_path / "stale", mirror))
    assert not isinstance(raised.value, StoreError) and contents(mirror) == before
    assert steps_of(mirrored(dataset, tmp_path / "stale", mirror)) == [9, 10]


def test_an_outage_during_a_restore_never_falls_back_on_an_older_step(tmp_path, dataset, s3, proxy, no_driver_retries):
    run = tmp_path / "run"
    job(mirrored(dataset, run, s3.url("run"), stop_at(2)))
    shutil.copytree(run, tmp_path / "stale")
    job(mirrored(dataset, run, s3.url("run"), stop_at(8)))
    proxy.spoil(1, "503", persistent=True, only=lambda request: request.target.endswith("step_8/__0_0.distcp"))
    with pytest.raises(StoreDownError):
        job(mirrored(dataset, tmp_path / "stale", s3.url("run"), "checkpoint_cfg.retry_minutes=0"))
    assert complete_steps(s3.objects / "run") == [4, 6, 8] and len(read_metrics(tmp_path / "stale")) == 2
    lines = job(mirrored(dataset, tmp_path / "stale", s3.url("run")))
    assert lines[:8] == read_metrics(run) and curve(lines) == curve(job(mirrored(dataset, tmp_path / "whole", None)))
