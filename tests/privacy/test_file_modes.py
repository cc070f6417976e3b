"""A cache is no more open than the data in it, and no output is more open than the umask asks."""

import json
import os
import stat
import tempfile
from pathlib import Path

import pytest

from megatron_pp import DataConfig, cli
from megatron_pp.data.loader.datasets import tokenized
from megatron_pp.data.loader.text_groups import FilePart
from megatron_pp.data.tokenize.tokenizer import load_tokenizer
from tests.helpers import tiny_experiment, train

LINE = json.dumps({"text": "a private sentence"}) + "\n"


@pytest.fixture
def umask():
    before = os.umask(0o022)
    yield os.umask
    os.umask(before)


@pytest.fixture
def source(umask):
    """Everyone can read it, which is not so in pytest's own folders."""
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        Path(name).chmod(0o755)
        Path(name, "data.jsonl").write_text(LINE * 100)
        yield Path(name, "data.jsonl")


def fill_cache(source, cache_dir):
    """Half of the file is tokenized, so that its text is copied as well as its tokens."""
    half = FilePart(source, "id", 0, 50 * len(LINE))
    tokenized("data", [half], 0, DataConfig(cache_dir=cache_dir and str(cache_dir)), load_tokenizer("bytes"))


def modes_of_copies(cache):
    files = [*cache.glob("*/tokens.bin"), *cache.glob("parts/*/data.jsonl")]
    return [stat.S_IMODE(file.parent.stat().st_mode) for file in files]


@pytest.mark.parametrize("is_cached_already", [False, True])
@pytest.mark.parametrize(
    ("file_mode", "folder_mode", "expected"),
    [(0o644, 0o755, 0o755), (0o600, 0o755, 0o700), (0o644, 0o700, 0o700), (0o640, 0o755, 0o750), (0o644, 0o750, 0o750)],
)
def test_a_copy_in_a_shared_cache_has_the_readers_of_its_source(
    source, file_mode, folder_mode, expected, is_cached_already
):
    cache = source.with_name("cache")
    if is_cached_already:
        fill_cache(source, cache)
    source.chmod(file_mode)
    source.parent.chmod(folder_mode)
    fill_cache(source, cache)
    assert modes_of_copies(cache) == [expected, expected] and stat.S_IMODE(cache.stat().st_mode) == 0o755


@pytest.mark.skipif(os.getuid() != 0, reason="only root can give a file to any group")
def test_a_file_of_one_group_is_not_opened_to_the_group_of_the_cache(source):
    os.chown(source, -1, 12345)
    source.chmod(0o640)
    fill_cache(source, cache := source.with_name("cache"))
    assert modes_of_copies(cache) == [0o700, 0o700]


def test_a_default_cache_that_was_open_is_closed(source, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(source.parent))
    (cache := source.with_name("megatron_pp")).mkdir()
    fill_cache(source, None)
    assert stat.S_IMODE(cache.stat().st_mode) == 0o700


def test_a_user_who_cannot_read_an_entry_makes_one_of_their_own(source, monkeypatch):
    fill_cache(source, cache := source.with_name("cache"))
    closed = {*cache.glob("*/"), *cache.glob("parts/*/")}
    monkeypatch.setattr(os, "access", lambda path, _: path not in closed)
    fill_cache(source, cache)
    assert len(modes_of_copies(cache)) == 4


def test_no_output_is_more_open_than_the_umask(source, umask):
    umask(0o077)
    cli.main(["preprocess", str(source), "--tokenizer=bytes", "--output=out/tokens", "--workers=1"])
    quick = "train_iters=2", "checkpoint_cfg.interval=1", "num_layers=1", "global_batch_size=1", "vocab_size=None"
    train(tiny_experiment("out/tokens", "out/run", *quick, "micro_batch_size=1", "tensorboard=true", "lora.rank=2"))
    cli.main(["export", "out/run", "out/export"])
    cli.main(["average", "out/run/checkpoints/step_1", "out/run/checkpoints/step_2", "--output=out/average"])
    cli.main(["eval", "out/run", "--output=out/scores.json"])
    assert not [path for path in Path("out").rglob("*") if path.stat().st_mode & 0o077]
