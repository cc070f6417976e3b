"""The mirror and URLs as parents, against a real S3 server that is killed."""

import logging
import os
import shutil

import psutil
import pytest
import torch

from megatron_pp import Experiment, lm_trainer
from megatron_pp.errors import ConfigError, StoreDownError
from megatron_pp.storage import s3 as s3_driver
from megatron_pp.storage.store import Store
from tests.helpers import curve, error_of, read_metrics, weights_of
from tests.mirror.mirrors import (
    NO_PATIENCE,
    TWO_STAGES,
    After,
    complete_steps,
    eventually,
    job,
    mirrored,
    stop_at,
    tensors_at,
    warnings_in,
)
from tests.s3_server import ACCESS_KEY, BUCKET, SECRET_KEY, s3  # noqa: F401
from tests.train.plug_ins import plugged_experiment
from tests.train.test_loss import reference_of

# ruff: noqa: F811


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory, dataset):
    folder = tmp_path_factory.mktemp("unbroken")
    job(mirrored(dataset, folder, None))
    return folder


def kill_during_the_upload_of(step, server, monkeypatch):
    """Kills the server once the step's shard has arrived, and before its other files have."""
    upload = Store.upload

    def killing(store, source, name):
        if f"step_{step}/" in name and name.endswith(".distcp"):
            upload(store, source, name)
            monkeypatch.setattr(Store, "upload", upload)
            return server.kill()
        if f"step_{step}/" in name:
            eventually(lambda: server.process is None)
        return upload(store, source, name)

    monkeypatch.setattr(Store, "upload", killing)


def test_training_outlives_the_server_and_a_lost_folder_resumes_from_the_last_complete_copy(
    tmp_path, dataset, unbroken, s3, monkeypatch, caplog
):
    caplog.set_level(logging.INFO)
    run, objects = tmp_path / "run", s3.objects / "run"
    kill_during_the_upload_of(4, s3, monkeypatch)
    waits = {
        3: lambda: eventually(lambda: complete_steps(objects) == [2]),
        5: lambda: eventually(lambda: s3.process is None),
    }
    with pytest.raises(StoreDownError, match=r"step_10 did not arrive .* newest checkpoint is step_2"):
        job(mirrored(dataset, run, s3.url("run"), "mirror_wait_minutes=0.01"), After(waits))
    (outage,) = warnings_in(caplog)
    assert "training goes on" in outage and curve(read_metrics(run)) == curve(read_metrics(unbroken))
    assert complete_steps(run) == [6, 8, 10] and len(os.listdir(run / "checkpoints")) == 3
    assert sorted(os.listdir(objects / "checkpoints/step_4")) == ["__0_0.distcp", "manifest.json.incomplete"]

    shutil.rmtree(run)
    with pytest.raises(StoreDownError, match="has no usable checkpoint, and the mirror may have one"):
        job(mirrored(dataset, run, s3.url("run"), NO_PATIENCE))

    s3.start()
    assert curve(job(mirrored(dataset, run, s3.url("run")))) == curve(read_metrics(unbroken))
    assert "step_2, after step 2" in caplog.text
    assert tensors_at(run, 10) == tensors_at(unbroken, 10) == tensors_at(objects, 10)
    assert complete_steps(objects) == [6, 8, 10] and not list(objects.glob("checkpoints/step_4/*"))


def test_the_mirror_catches_up_when_the_server_is_back(tmp_path, dataset, s3, caplog):
    def restart():
        eventually(lambda: warnings_in(caplog))
        s3.start()

    exp = mirrored(dataset, tmp_path, s3.url("run"), "checkpoint_cfg.keep=1", "checkpoint_cfg.keep_every=3")
    job(exp, After({1: s3.kill, 9: restart}))
    assert complete_steps(s3.objects / "run") == [3, 6, 9, 10] and len(warnings_in(caplog)) == 1
    assert (s3.objects / "run/metrics.jsonl").read_bytes() == (tmp_path / "metrics.jsonl").read_bytes()


def train_with(environment, exp):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in environment.items():
            patch.setenv(name, value)
        lm_trainer.train(exp)


def test_ranks_resume_bit_for_bit_after_their_folder_is_deleted(tmp_path, dataset, ranks, s3):
    def on_two_ranks(name, mirror, *overrides):
        exp = mirrored(dataset, tmp_path / name, mirror, *TWO_STAGES, "checkpoint_cfg.background=true", *overrides)
        ranks.run(2, train_with, s3.environment, exp)
        return read_metrics(tmp_path / name)

    before = on_two_ranks("run", s3.url("run"), stop_at(5))
    shutil.rmtree(tmp_path / "run")
    after = on_two_ranks("run", s3.url("run"))
    assert after[:5] == before  # with their timings, so these steps did not run again
    assert curve(after) == curve(on_two_ranks("unbroken", None))
    assert tensors_at(tmp_path / "run", 10) == tensors_at(tmp_path / "unbroken", 10)


def test_credentials_in_a_url_work_and_are_never_shown_or_stored(tmp_path, dataset, unbroken, s3, monkeypatch, capsys):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "not-the-servers-secret")
    shutil.copytree(unbroken, s3.objects / "parent")
    bucket, run = f"s3://{ACCESS_KEY}:{SECRET_KEY}@{BUCKET}", tmp_path / "run"
    exp = mirrored(dataset, run, f"{bucket}/run", stop_at(2))
    exp.checkpoint_cfg.init_from = f"{bucket}/parent"
    for arguments in (["--help"], ["--dry-run"], []):
        lm_trainer.main(exp, arguments)
    assert complete_steps(s3.objects / "run") == [2]

    denied = error_of(job, Experiment.from_yaml(run / "config.yaml"))
    assert f"checkpoint_cfg.mirror={s3.url('run')} denies access" in denied
    assert "config.yaml stores without them" in denied

    shown = "".join([*capsys.readouterr(), denied])
    stored = [path.read_bytes() for top in (run, s3.objects / "run") for path in top.rglob("*") if path.is_file()]
    assert s3.url("parent") in shown
    for secret in (ACCESS_KEY, SECRET_KEY.partition("/")[2], "not-the-servers-secret"):
        assert secret not in shown and not any(secret.encode() in content for content in stored)


def test_an_adapter_comes_back_with_its_base_and_its_reference_as_a_resume_and_as_a_branch(tmp_path, s3):
    def reference_in(name, *settings):
        return weights_of(reference_of(plugged_experiment(tmp_path / name, "lora.rank=2", "train_iters=3", *settings)))

    expected = reference_in("run", f"mirror={s3.url('run')}", stop_at(1))
    shutil.rmtree(tmp_path / "run")
    parents = {"run": f"mirror={s3.url('run')}", "branch": f"branch_from={s3.url('run/checkpoints/step_1')}"}
    for name, setting in parents.items():
        torch.testing.assert_close(reference_in(name, setting), expected, rtol=0, atol=0)
    assert curve(read_metrics(tmp_path / "branch")) == curve(read_metrics(tmp_path / "run"))[1:]


def test_a_mirror_among_the_checkpoints_of_another_is_refused(tmp_path, dataset, s3):
    job(mirrored(dataset, tmp_path / "a", s3.url("checkpoints/a"), stop_at(2)))
    inside = mirrored(dataset, tmp_path / "b", s3.url("checkpoints/a/checkpoints/step_4"))
    assert f"is among the checkpoints of the mirror {s3.url('checkpoints/a')};" in error_of(job, inside)


def test_a_misspelt_bucket_is_an_error_and_is_not_created(tmp_path, dataset, s3):
    with pytest.raises(ConfigError, match=r"checkpoint_cfg\.mirror=s3://bukcet/run was not found"):
        job(mirrored(dataset, tmp_path, "s3://bukcet/run"))
    assert os.listdir(s3.objects.parent) == [BUCKET]


def test_the_server_listens_on_loopback_alone(s3):
    listeners = [it.laddr for it in psutil.Process(s3.process.pid).net_connections() if it.status == "LISTEN"]
    assert listeners == [("127.0.0.1", s3.port)]


@pytest.mark.long
def test_a_kill_between_the_parts_of_a_large_file(tmp_path, dataset, s3, monkeypatch, caplog):
    """A shard of 150 MB goes in several parts."""
    after_a_reply, kills = s3_driver._after_a_reply, []

    def killing(model, **others):
        if model.name == "UploadPart" and not kills:
            kills.append(s3.kill())
        after_a_reply(model=model, **others)

    def restart():
        eventually(lambda: warnings_in(caplog))
        assert kills and complete_steps(s3.objects / "run") == []
        s3.start()

    monkeypatch.setattr(s3_driver, "_after_a_reply", killing)
    wide = "model_cfg.hidden_size=512", "model_cfg.ffn_hidden_size=3584", "model_cfg.num_layers=2", stop_at(3)
    exp = mirrored(dataset, tmp_path / "run", s3.url("run"), *wide)
    job(exp, After({3: restart}))
    saved = tensors_at(tmp_path / "run", 3)
    shutil.rmtree(tmp_path / "run")
    job(exp)
    assert tensors_at(tmp_path / "run", 3) == saved and complete_steps(s3.objects / "run") == [2, 3]
