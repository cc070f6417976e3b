"""Runs on data in a real S3 server, which is killed under them."""

# ruff: noqa: F811 (the fixtures are imported)

import contextlib
import json
import logging
import re
import threading
import time
from dataclasses import dataclass

import pytest
import torch.distributed as dist

from megatron_pp import Callback, TrainingStopped, cli, lm_trainer
from megatron_pp.config.overrides.apply import apply_overrides
from megatron_pp.errors import DataInStoreError, StoreDownError
from tests.data.test_urls import cache, uneven, write_pair  # noqa: F401
from tests.faulty_proxy import proxy  # noqa: F401
from tests.helpers import assert_same_curve, command, curve, error_of, read_metrics, run, tiny_experiment
from tests.long import long_case
from tests.s3_server import ACCESS_KEY, BUCKET, SECRET_KEY, s3  # noqa: F401
from tests.slow_link import SlowLink

SMALL = "num_layers=1", "train_iters=16", "global_batch_size=4", "log_interval=1"


@pytest.fixture
def experiment(s3, tmp_path):
    """Returns a maker of runs on the data under `root`, which is a URL or the server's own folder.

    Each sample is a fetch of its own.
    """
    for seed, name in enumerate(("web/0", "web/1", "code", "val")):
        write_pair(s3.objects / name, uneven(20_000, seed), seed)

    def make(root, name, *overrides):
        exp = tiny_experiment(f"{root}/web", tmp_path / name, *SMALL, "eval_interval=8")
        phases = f"phases=[{{start_step: 13, paths: ['{root}/code']}}]"
        return apply_overrides(exp, [phases, f"validation.other={root}/val", *overrides])

    return make


def scores(lines):
    return [(*line.values(), of_all.get("val_loss/other")) for line, of_all in zip(curve(lines), lines, strict=True)]


@dataclass
class After(Callback):
    step: int
    action: object

    def on_step(self, run):
        if run.step == self.step:
            self.action()


def test_a_run_moves_between_a_url_and_a_local_copy_and_keeps_no_credentials(s3, experiment, tmp_path, caplog, capsys):
    caplog.set_level(logging.INFO, "megatron_pp")
    expected = run(experiment(s3.objects, "local"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_SECRET_ACCESS_KEY", "the URL's keys must win")
        root = f"s3://{ACCESS_KEY}:{SECRET_KEY}@{BUCKET}"
        run(experiment(root, "run", "exit_at_iter=3"))
        run(experiment(s3.objects, "run", "exit_at_iter=6"))
        run(experiment(root, "run", "exit_at_iter=14"))
        for file in (s3.objects / "web").iterdir():  # that phase has ended, so it is not opened again
            file.unlink()
        assert scores(run(experiment(root, "run"))) == scores(expected)
    assert not [record.message for record in caplog.records if record.levelno >= logging.WARNING]
    kept = b"".join(path.read_bytes() for path in (tmp_path / "run").rglob("*") if path.is_file())
    for text in (kept, caplog.text.encode()):
        assert s3.url("code").encode() in text and ACCESS_KEY.encode() not in text and SECRET_KEY.encode() not in text

    def output_of(*arguments):
        capsys.readouterr()
        cli.main([str(argument) for argument in arguments])
        return capsys.readouterr().out

    found, local = (output_of("data", tmp_path / name, "--step", 15, "--json") for name in ("run", "local"))
    assert found == local.replace(str(s3.objects), f"s3://{BUCKET}") != local
    output_of("eval", tmp_path / "run", "url_cache_gb=1", "--output", tmp_path / "scores.json")
    losses = json.loads((tmp_path / "scores.json").read_text())["losses"]
    assert [losses[key]["loss"] for key in ("val_loss", "val_loss/other")] == pytest.approx(
        [expected[-1][key] for key in ("val_loss", "val_loss/other")], rel=1e-5
    )


def test_a_short_outage_costs_one_warning(s3, experiment, tmp_path, caplog):
    def restart_once_missed():
        deadline = time.monotonic() + 60
        while not caplog.records and time.monotonic() < deadline:
            time.sleep(0.02)
        s3.start()

    restart = threading.Thread(target=restart_once_missed)
    settings = "phases=None", "validation=None"
    outage = After(1, lambda: (s3.kill(), restart.start()))
    lm_trainer.train(experiment(f"s3://{BUCKET}", "run", *settings), callbacks=[outage])
    restart.join()
    (warning,) = (record.message for record in caplog.records if record.levelno >= logging.WARNING)
    assert re.match(r"data_cfg.paths=s3://bucket/web is not available .* data_cfg.url_retry_minutes=5$", warning)
    assert curve(read_metrics(tmp_path / "run")) == curve(run(experiment(s3.objects, "local", *settings)))


def test_a_long_outage_saves_and_stops_and_the_run_resumes_unbroken(s3, experiment, tmp_path, caplog):
    exp = experiment(f"s3://{BUCKET}", "run", "url_retry_minutes=0.01", "eval_interval=16")
    with pytest.raises(TrainingStopped):
        lm_trainer.train(exp, callbacks=[After(1, s3.kill)])
    last = read_metrics(tmp_path / "run")[-1]["step"]
    assert last < 16 and [path.name for path in (tmp_path / "run" / "checkpoints").glob("step_*")] == [f"step_{last}"]
    assert "no request has worked for data_cfg.url_retry_minutes=0.01" in caplog.text
    with pytest.raises(StoreDownError, match="check the store and the network"):
        lm_trainer.train(exp)
    s3.start()
    assert scores(run(exp)) == scores(run(experiment(s3.objects, "local", "eval_interval=16")))


def test_credentials_that_expire_and_a_cut_reply_leave_the_curve_unbroken(s3, proxy, experiment, tmp_path):
    def spoil():
        proxy.spoil(1, "expired", persistent=True)
        proxy.spoil(2, "cut", persistent=True)

    lm_trainer.train(experiment(f"s3://{BUCKET}", "run"), callbacks=[After(1, spoil)])
    assert len(proxy.spoiled) == 2
    assert scores(read_metrics(tmp_path / "run")) == scores(run(experiment(s3.objects, "local")))


def train_until_data_is_deleted(environment, exp, file):
    """Trains on one rank, and returns whether the error was known to be raised on all of them."""
    with pytest.MonkeyPatch.context() as patch:
        for name, value in environment.items():
            patch.setenv(name, value)
        with pytest.raises(DataInStoreError, match="was deleted while the run read it") as caught:
            lm_trainer.train(exp, callbacks=[After(1, lambda: file.unlink(missing_ok=True))])
    return caught.value.on_every_rank


def test_a_file_that_is_deleted_under_a_run_ends_it_on_all_ranks_with_its_steps_saved(s3, experiment, tmp_path, ranks):
    exp = experiment(f"s3://{BUCKET}", "run", "eval_interval=16", f"cache_dir={tmp_path}/cache")
    content = (file := s3.objects / "code.bin").read_bytes()  # the data of steps 13 and on
    assert ranks.run(2, train_until_data_is_deleted, s3.environment, exp, file) == [True] * 2
    last = read_metrics(tmp_path / "run")[-1]["step"]
    assert last >= 12 and [path.name for path in (tmp_path / "run" / "checkpoints").glob("step_*")] == [f"step_{last}"]
    file.write_bytes(content)
    assert_same_curve(run(exp), run(experiment(s3.objects, "local", "eval_interval=16")))


def once_reads_have_ended(action):
    earlier = set(threading.enumerate())

    def wait_and_act():
        for thread in set(threading.enumerate()) - earlier:
            if thread.name == "background" and thread.is_alive():
                thread.join(60)
        action()

    return wait_and_act


def test_the_next_steps_are_fetched_before_they_are_needed(s3, experiment, tmp_path):
    exp = experiment(f"s3://{BUCKET}", "run", "url_retry_minutes=0.001", "phases=None", "eval_interval=16")
    with pytest.raises(TrainingStopped):
        lm_trainer.train(exp, callbacks=[After(2, once_reads_have_ended(s3.kill))])
    assert read_metrics(tmp_path / "run")[-1]["step"] >= 2 + 8


def test_a_read_that_gave_up_is_tried_again_at_its_step(s3, experiment, tmp_path):
    exp = experiment(f"s3://{BUCKET}", "run", "url_retry_minutes=0.001", "phases=None", "eval_interval=16")
    lm_trainer.train(
        exp, callbacks=[After(1, once_reads_have_ended(s3.kill)), After(3, once_reads_have_ended(s3.start))]
    )
    assert read_metrics(tmp_path / "run")[-1]["step"] == 16


def test_retries_that_would_outlast_the_watchdog_are_refused(s3, experiment):
    error = error_of(run, experiment(f"s3://{BUCKET}", "run", "url_retry_minutes=9"))
    assert "data_cfg.url_retry_minutes=9" in error and "trainer_cfg.step_timeout=540" in error


def test_a_dry_run_checks_urls_and_does_not_wait_for_a_store(s3, experiment, cache, capsys):
    exp = experiment(f"s3://{ACCESS_KEY}:{SECRET_KEY}@{BUCKET}", "run", "phases=None")
    (s3.objects / "val.bin").unlink(), (s3.objects / "val.idx").unlink()
    lm_trainer.main(exp, ["--dry-run"])
    text = capsys.readouterr().out
    assert re.findall("# warning: (.*) does not exist", text) == [f"data_cfg.validation.other: {s3.url('val')}"]
    s3.kill()
    lm_trainer.main(exp, ["--dry-run", "validation=None"])
    text += capsys.readouterr().out
    assert f"# warning: data_cfg.paths={s3.url('web')} is not available" in text
    assert ACCESS_KEY not in text and SECRET_KEY not in text and not cache.exists()


def train_with(environment, exp, cut_off_rank=None):
    """Trains on one rank. `cut_off_rank` reads through a link of its own, which goes silent after the first step."""
    with pytest.MonkeyPatch.context() as patch, contextlib.ExitStack() as stack:
        callbacks = []
        if dist.get_rank() == cut_off_rank:
            own = stack.enter_context(contextlib.closing(SlowLink(int(environment["AWS_ENDPOINT_URL"].split(":")[-1]))))
            environment, callbacks = environment | own.environment, [After(1, lambda: setattr(own, "is_silent", True))]
            patch.setattr("megatron_pp.storage.store.SHORTEST_SILENCE_SECONDS", 5)
        for name, value in environment.items():
            patch.setenv(name, value)
        try:
            lm_trainer.train(exp, callbacks=callbacks)
        except TrainingStopped:
            return "stopped"
    return "finished"


@pytest.mark.parametrize(
    "layout", [long_case(["eval_interval=16"]), ["eval_interval=4", "val_fraction=0"]], ids=["step", "named set"]
)
def test_one_rank_that_loses_the_store_stops_all_with_a_checkpoint(s3, experiment, tmp_path, ranks, layout):
    exp = experiment(f"s3://{BUCKET}", "run", "url_retry_minutes=0.01", f"cache_dir={tmp_path}/cache", *layout)
    assert ranks.run(2, train_with, s3.environment, exp, 1) == ["stopped"] * 2
    assert ranks.run(2, train_with, s3.environment, exp) == ["finished"] * 2
    assert_same_curve(read_metrics(tmp_path / "run"), run(experiment(s3.objects, "local", *layout)))


SILENT_STORE = """
import os, sys
from megatron_pp import lm_trainer
from tests.helpers import tiny_experiment
from tests.slow_link import SlowLink
from tests.train.test_url_data import SMALL, After

link = SlowLink(int(sys.argv[1]))
os.environ.update(link.environment)
exp = tiny_experiment("s3://bucket/web", sys.argv[2], *SMALL, "eval_interval=16", "url_retry_minutes=0.01")
lm_trainer.main(exp, [], callbacks=[After(1, lambda: setattr(link, "is_silent", True))])
"""


@pytest.mark.long
def test_the_process_ends_cleanly_with_requests_still_unanswered(s3, experiment, tmp_path):
    done = command("-c", SILENT_STORE, s3.port, tmp_path / "run")
    assert done.returncode == 0 and "does not answer" in done.stderr + done.stdout, done.stderr
    assert "Traceback" not in done.stderr and list((tmp_path / "run" / "checkpoints").glob("step_*"))
