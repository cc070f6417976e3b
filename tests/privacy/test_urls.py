"""A URL is read rightly or refused, and one in place of a local path is refused."""

import base64
import json
import traceback
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatron_pp import ConfigError, Experiment, cli
from megatron_pp.config.overrides.apply import apply_overrides
from megatron_pp.config.schema.keys import checked
from megatron_pp.utils.urls import checked_url, redacted, split_login, without_credentials
from tests.helpers import error_of, tiny_experiment, train

QUICK = "train_iters=1", "num_layers=1", "global_batch_size=1", "micro_batch_size=1"


@pytest.mark.parametrize(
    ("given", "shown"),
    [
        ("s3://KEY:123/abc@bucket/run", "s3://bucket/run"),
        ("https://me:a b'c,#?x=[é]@host:8080/a", "https://host:8080/a"),
        ("https://me@corp.com:p@ss@host/a", "https://host/a"),
        ("https://host/a?sig=x y@z", "https://host/a"),
        ("https://host/part_?.bin?sig=x", "https://host/part_?.bin"),
        ("zip://a.bin::s3://k:s@bucket/a.zip", "zip://a.bin::s3://bucket/a.zip"),
    ],
)
def test_credentials_of_any_characters_are_found_in_a_value_and_in_a_message(given, shown):
    assert without_credentials(given) == shown
    assert redacted(f"cannot read '{checked_url(given, 'key')}'; ask me@work") == f"cannot read '{shown}'; ask me@work"


@pytest.mark.parametrize(
    "url",
    [
        "s3://bucket/my data/10:00/run[1]@2",
        "s3://bucket/a.bin?versionId=3",
        "s3://arn:aws:s3:us-east-1:123:accesspoint/name/a.bin",
        "hf://datasets/org/name@refs/convert/a.bin",
        "https://host/name@1.0/a.bin",
        "https://host:8080/a.bin",
        "http://127.0.0.1:80/a@b",
        "http://[::1]:80/a@b",
        "sftp://me@host:22/a@b",
        "file:///data/me@work/a",
    ],
)
def test_a_url_without_credentials_stays_as_it_is(url):
    assert checked_url(url, "key") == without_credentials(url) == url


@pytest.mark.parametrize("url", ["https://me:123/abc@host/a", "s3://KEY:a@b/c@bucket/a", "s3://KEY:cut-by-a-shell"])
def test_a_url_with_two_readings_is_refused_and_only_its_protocol_is_shown(url):
    message = error_of(checked_url, url, "data_cfg.paths")
    assert f"in data_cfg.paths ({url.partition(':')[0]}://***)" in message and "percent-encode" in message


@pytest.mark.parametrize("url", ["file://me:pw@/data", "gs://me:pw@bucket/a", "s3://bucket/run?signature=pw"])
def test_credentials_that_would_become_part_of_a_path_are_refused(url):
    assert "does not take" in (message := error_of(checked_url, url, "key")) and "pw" not in message


@given(st.text(st.characters(codec="utf-8", exclude_characters="%@"), min_size=1))
def test_an_s3_driver_gets_the_secret_key_that_was_typed(secret):
    assert split_login(checked_url(f"s3://KEY:{secret}@bucket/a", "key")) == ("s3://bucket/a", "KEY", secret)


def test_a_web_server_gets_a_password_of_odd_characters(server):
    password = "a/b?c=d#e f,'g'::[h]"
    train(tiny_experiment(f"http://me:{password}@{server.host}/a.npy", "run", *QUICK, "cache_dir=cache"))
    assert {login for _, login in server.requests} == {f"Basic {base64.b64encode(f'me:{password}'.encode()).decode()}"}


def test_scores_name_a_set_by_its_url_without_the_login(server, dataset):
    train(tiny_experiment(dataset, "run", *QUICK))
    cli.main(["eval", "run", f"--data=http://me:password@{server.host}/a.npy", "--output=scores.json"])
    assert list(json.loads(Path("scores.json").read_text())["losses"]) == [f"http://{server.host}/a.npy"]


def test_a_list_may_hold_urls_with_credentials_unless_a_comma_may_be_part_of_them():
    def paths(text):
        return apply_overrides(Experiment(), [f"paths={text}"]).data_cfg.paths

    urls = ["s3://k:s@bucket/a", "local", "https://host/a?sig=1", "https://host/b?sig=2"]
    assert paths(f"[{','.join(urls)}]") == urls
    assert paths("['https://host/a?sig=1', local]") == ["https://host/a?sig=1", "local"]
    assert "put it in quotes" in error_of(paths, "[https://host/a?sig=1,local]")
    assert "put it in quotes" in error_of(paths, "[https://me:12,34@host/a]")


@pytest.mark.parametrize("url", ["s3://KEY: hidden@bucket/a", "s3://KEY:a: hidden@b/a", "https://host/a?sig=a: hidden"])
def test_a_secret_that_yaml_cuts_at_a_colon_is_not_shown(url):
    Path("recipe.yaml").write_text(f"data_cfg:\n  paths:\n  - {url}\n")
    assert "put it in quotes" in (message := error_of(Experiment.from_yaml, "recipe.yaml")) and "hidden" not in message


@pytest.mark.parametrize(
    "override",
    [
        "batch_ramp=s3://KEY:a,hidden: @bucket/a",
        "paths=[s3://KEY:a,'hidden@bucket/a]",
        "seq_len=[a, s3://KEY:a hidden@bucket/a]",
        "schedule={dev: [https://host/a?sig=a hidden]}",
        "skip_steps={dev: [https://me:12/hidden,b@host/a]}",
    ],
)
def test_a_refused_override_shows_no_piece_of_a_secret(override):
    with pytest.raises(ConfigError) as caught:
        apply_overrides(Experiment(), [override])
    assert "hidden" not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize("key", ["output_dir", "cache_dir", "pretrained", "tokenizer", "lora.adapter"])
@pytest.mark.parametrize("url", ["s3://k:s@bucket/a", str(Path("s3://k:s@bucket/a"))])
def test_a_key_for_a_local_path_refuses_a_url(key, url):
    with pytest.raises(ConfigError, match=f"{key} takes no URL, and got s3://bucket/a;"):
        apply_overrides(Experiment(), [f"{key}={url}"])


def test_a_run_that_was_stored_in_a_folder_named_after_a_url_still_opens():
    stored = checked(Experiment, {"trainer_cfg": {"output_dir": "s3://bucket/run"}})
    assert checked(Experiment, apply_overrides(stored, ["output_dir=moved"])).trainer_cfg.output_dir == "moved"


def test_the_data_of_a_step_shows_the_urls_in_its_documents_whole(capsys):
    Path("text.txt").write_text("http://a/?b=c " * 200)
    train(tiny_experiment("text.txt", "run", *QUICK, "vocab_size=None", "seq_len=64"))
    cli.main(["data", "run", "--step=1"])
    assert "http://a/?b=c" in capsys.readouterr().out
