import collections

import pytest
import torch.distributed as dist

from megatron_pp.data.loader.datasets import find_path
from tests.data.test_corpus import open_corpus
from tests.data.test_readers import save, save_parquet
from tests.data.test_text import as_bytes, documents_in
from tests.helpers import error_of, write_dataset


@pytest.fixture
def download(tmp_path):
    (tmp_path / "data" / ".cache").mkdir(parents=True)
    for name in ("README.md", "dataset_info.json", "logo.png", "data/._a.jsonl", "data/.cache/x.txt"):
        (tmp_path / name).write_bytes(b"\0")
    save(tmp_path / "data" / "a.jsonl", b'{"text": "one"}', ".gz")
    save_parquet(tmp_path / "data" / "b.parquet", [{"text": "two"}])
    (tmp_path / "z [1].txt").write_text("three")
    (tmp_path / "data" / "up").symlink_to(tmp_path)
    return tmp_path


def test_a_folder_is_its_data_files_in_order(download, caplog):
    assert documents_in(download) == as_bytes("one", "two", "three")
    assert f"passed over 1 of another type ({download / 'logo.png'})" in caplog.text
    (download / "data" / "c.txt").write_text("new")
    (download / "data" / "failed.jsonl.gz").touch()
    assert documents_in(download) == as_bytes("one", "two", "new", "three")
    assert f"a file holds no text, such as {download / 'data' / 'failed.jsonl.gz'} (once)" in caplog.text


def test_a_note_may_name_a_file_whose_name_is_not_utf_8(download, caplog, latin_1_name):
    (download / "data" / latin_1_name).touch()
    assert documents_in(download) == as_bytes("one", "two", "three")
    assert rf"a file holds no text, such as {download}/data/caf\udce9.txt (once)" in caplog.text


def test_a_glob_is_what_it_matches_unless_a_file_has_that_name(download):
    assert documents_in(download / "*" / "[ab].*") == as_bytes("one", "two")
    assert documents_in(download / "z [1].txt") == as_bytes("three")
    assert "*.csv matches no file" in error_of(find_path, str(download / "*.csv"), "data_cfg.paths")


@pytest.mark.parametrize("name", ["", "*", "*.bin", "part_?"])
def test_shards_share_the_weight_of_their_path_by_size(tmp_path, name):
    (tmp_path / "shards").mkdir()
    for token, size in ((1, 81), (2, 161)):
        write_dataset(tmp_path / "shards" / f"part_{token}", [[token] * size])
    other = write_dataset(tmp_path / "other", [[3] * 1000])
    (batch,) = open_corpus(tmp_path / "shards" / name, other, weights=[3, 1]).train_batch(0, 40, 40)
    assert collections.Counter(batch["input_ids"][:, 0].tolist()) == {1: 10, 2: 20, 3: 10}


def test_a_folder_that_is_ambiguous_or_incomplete_is_refused(tmp_path):
    write_dataset(tmp_path / "a", [[1, 2, 3]])
    (tmp_path / "a.txt").write_text("abc")
    assert "both tokenized data" in error_of(open_corpus, tmp_path)
    (tmp_path / "a.idx").unlink()
    assert "a.idx: No such file" in error_of(open_corpus, tmp_path / "*.bin")
    (tmp_path / "b.txt").symlink_to("gone")
    assert "b.txt is a broken link" in error_of(open_corpus, tmp_path / "*.txt")


def open_own_folder(root):
    return error_of(open_corpus, root / str(dist.get_rank()))


def test_ranks_that_see_different_files_stop(tmp_path, ranks):
    for rank in range(2):
        (tmp_path / str(rank)).mkdir()
        for shard in range(rank + 1):
            write_dataset(tmp_path / str(rank) / f"part_{shard}", [[1] * 10])
    assert all("10 tokens on rank 0 and 20 on rank 1" in error for error in ranks.run(2, open_own_folder, tmp_path))
