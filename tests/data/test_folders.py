"""A folder that would train on a test split, or on the wrong one of its files, is refused."""

import pytest

from megatron_pp.data.readers.sources import find_source
from tests.data.test_corpus import open_corpus
from tests.helpers import error_of


def folder_of(root, names):
    for name in names.split():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f'{{"text": "the text of {name}"}}\n')
    return root


@pytest.mark.parametrize(
    ("names", "pattern"),
    [
        ("train.jsonl validation.jsonl test.jsonl", ""),
        ("train.jsonl test.jsonl", "*.jsonl"),
        ("data/train-00000-of-00001.parquet data/test-00000-of-00001.parquet", ""),
        ("train/data-00000-of-00001.arrow validation/data-00000-of-00001.arrow dataset_dict.json", ""),
        ("wiki.train.txt wiki.valid.txt", ""),
        ("train.bin val.bin meta.pkl", ""),
        ("corpus.jsonl Dev2.jsonl", ""),
        ("eval_set/train.csv eval_set/test.csv", ""),
    ],
)
def test_a_folder_of_splits_is_refused(tmp_path, names, pattern):
    path = folder_of(tmp_path, names) / pattern
    for error in (error_of(open_corpus, path), error_of(find_source, str(path))):
        assert "holds several splits" in error and "data_cfg.validation" in error


@pytest.mark.parametrize(
    ("names", "other"),
    [
        ("rows.csv notes.txt", "rows.csv"),
        ("rows.arrow config.json", "rows.arrow"),
        ("ids.npy notes.md", "ids.npy"),
        ("a.py b.py requirements.txt", "a.py"),
        ("a.jsonl shard-00002", "shard-00002"),
        ("a.jsonl more.zip", "more.zip"),
    ],
)
def test_a_folder_with_files_that_would_not_be_read_and_may_be_data_is_refused(tmp_path, names, other):
    error = error_of(open_corpus, folder_of(tmp_path, names))
    assert "files of different types" in error and str(tmp_path / other) in error and "glob" in error


@pytest.mark.parametrize(
    ("names", "pattern", "count"),
    [
        ("train-0.jsonl train-1.jsonl test.jsonl", "train*", 2),
        ("test/0.jsonl test/1.jsonl train/0.jsonl", "test", 2),
        ("latest.jsonl contest.jsonl values.jsonl train.jsonl", "", 4),
        ("train.py test_train.py model.py", "*.py", 3),
        ("dev-notes.md guide.md", "", 2),
        ("a.jsonl load.py logo.png SHA256SUMS README.md", "", 1),
    ],
)
def test_one_split_and_files_that_are_no_data_are_fine(tmp_path, names, pattern, count):
    assert len(find_source(str(folder_of(tmp_path, names) / pattern)).files) == count
