"""Token ids as other tools store them, and shards by the thousand."""

import os
import resource
import shutil
import struct

import numpy as np
import pytest

from megatron_pp.data.tokenize.tokenizer import ByteTokenizer
from tests.data.test_corpus import open_corpus, pairs_in
from tests.data.test_readers import save_parquet
from tests.data.test_text import documents_in, save_tokenizer
from tests.helpers import curve, error_of, run, tiny_experiment, write_dataset
from tests.sft.test_chat import save_jsonl, tokens_and_masks

DOCUMENTS = [[3, 4, 5, 1], [5, 4, 3, 1]]
TOKENS = [*DOCUMENTS[0], *DOCUMENTS[1]]


def save_ds(folder, dtype="<u2"):
    np.array(TOKENS, dtype).tofile(folder / "a.ds")
    np.array([4, 8], "<u8").tofile(folder / "a.ds.index")
    (folder / "a.ds.metadata").write_text("gpt2|2\n8\n8 T")
    return folder / "a.ds"


@pytest.mark.parametrize("dtype", ["<u2", "<u4"])
def test_datatroves_index_gives_the_documents_and_the_width(tmp_path, caplog, dtype):
    assert documents_in(save_ds(tmp_path, dtype)) == documents_in(tmp_path) == DOCUMENTS and not caplog.text
    (tmp_path / "a.ds.loss").write_bytes(bytes([0, 0, 1, 1, 0, 0, 0, 1]))
    assert pairs_in(open_corpus(tmp_path).train_batch(0, 1, 1)) == [(4, 5), (5, 1), (3, 1)]
    os.truncate(tmp_path / "a.ds", 14)
    assert "one of them is cut short" in error_of(open_corpus, tmp_path)


@pytest.mark.parametrize("dtype", ["u1", "<u2", ">i4", "<i8"])
def test_a_numpy_file_is_a_stream_or_a_row_for_each_document(tmp_path, dtype):
    for tokens, expected in ((TOKENS, [TOKENS]), (DOCUMENTS, DOCUMENTS)):
        np.save(tmp_path / "a.npy", np.array(tokens, dtype))
        assert documents_in(tmp_path / "a.npy") == expected
    os.truncate(tmp_path / "a.npy", (tmp_path / "a.npy").stat().st_size - 1)
    assert "where 8 tokens take" in error_of(open_corpus, tmp_path / "a.npy")


@pytest.mark.parametrize("array", [np.ones(4), np.array([[1], [2, 3]], object), np.ones((2, 3), int, order="F")])
def test_a_numpy_file_of_anything_else_is_refused(tmp_path, array):
    np.save(tmp_path / "a.npy", array)
    assert "not token ids" in error_of(open_corpus, tmp_path / "a.npy")


@pytest.mark.parametrize(("dtype", "wrong"), [("uint16", "uint32"), ("uint32", "uint16")])
def test_a_bare_bin_asks_for_its_type_alone(tmp_path, dtype, wrong):
    (tokens := np.arange(100, 200, dtype=dtype)).tofile(path := tmp_path / "train.bin")
    assert "set data_cfg.token_dtype to uint16" in error_of(open_corpus, path)
    assert documents_in(path, token_dtype=dtype) == [tokens.tolist()]
    assert "data_cfg.token_dtype" in error_of(lambda: open_corpus(path, token_dtype=wrong))


def test_a_file_without_an_index_is_split_at_the_end_token(tmp_path, caplog):
    (tmp_path / "a.bin").write_bytes(struct.pack("<iii1012x8H", 20240520, 1, 8, *TOKENS))  # as llm.c writes it
    corpus = open_corpus(tmp_path / "a.bin", tokenizer=save_tokenizer(tmp_path / "tokenizer"))
    assert (1, 5) not in pairs_in(corpus.train_batch(0, 1, 1)) and not caplog.text
    assert (1, 5) in pairs_in(open_corpus(tmp_path / "a.bin").train_batch(0, 1, 1))
    assert "has no index, so it is one document" in caplog.text


def test_a_file_without_an_index_is_split_alike_before_and_after_a_resume_beside_text(tmp_path, caplog):
    """The text is read as bytes, and the resumed job finds that tokenizer in the checkpoint."""
    end = ByteTokenizer().end_id
    np.save(tmp_path / "a.npy", np.array([[*b"abc", end, *b"de", end]] * 100, "<u2").flatten())
    (tmp_path / "b.txt").write_text("some words " * 20)
    settings = f"paths=[{tmp_path}/a.npy,{tmp_path}/b.txt]", "vocab_size=None", "num_layers=1", "train_iters=2"
    unbroken = run(tiny_experiment("", tmp_path / "unbroken", *settings))
    run(tiny_experiment("", tmp_path / "resumed", *settings, "exit_at_iter=1"))
    assert curve(run(tiny_experiment("", tmp_path / "resumed", *settings))) == curve(unbroken)
    assert "has no index" not in caplog.text


@pytest.mark.parametrize("save", [save_jsonl, save_parquet])
def test_input_ids_train_as_they_are_with_the_fields_beside_them(tmp_path, save):
    path = tmp_path / ("a.jsonl" if save is save_jsonl else "a.parquet")
    corpus = open_corpus(save(path, [{"input_ids": [70_000, 2]}]))
    assert (corpus.vocab_size, corpus.tokenizer, documents_in(path)) == (70_001, None, [[70_000, 2]])
    padded = {"input_ids": [3, 4, 5, 0], "attention_mask": [1.0, 1.0, 1.0, 0.0], "labels": [-100, -100, 5, -100]}
    assert tokens_and_masks(save(path, [padded])) == [([3, 4, 5], [False, False, True])]
    assert documents_in(save(path, [{"input_ids": TOKENS, "seq_lengths": [4, 4]}])) == DOCUMENTS
    assert "give labels unshifted" in error_of(open_corpus, save(path, [{"input_ids": [3, 4], "labels": [4, -100]}]))


def train_with_few_files(exp):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    with pytest.MonkeyPatch.context() as patch:
        resource.setrlimit(resource.RLIMIT_NOFILE, (1024, limits[1]))
        patch.setattr(resource, "setrlimit", lambda *_: None)  # as under a hard limit, which could not be raised again
        try:
            return run(exp)
        finally:
            patch.undo()
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_more_shards_than_open_files_train_under_a_limit_of_1024(tmp_path, caplog):
    """The two steps sample more shards than may be open at once."""
    (shards := tmp_path / "shards").mkdir()
    write_dataset(tmp_path / "like", [[0] * 5])
    for number in range(2_000):
        np.array([*np.unravel_index(number, (64, 64, 64)), 1, 2], np.uint16).tofile(shards / f"{number}.bin")
        shutil.copyfile(tmp_path / "like.idx", shards / f"{number}.idx")
    settings = "num_layers=1", "train_iters=2", "seq_len=4", "global_batch_size=600", "micro_batch_size=600"
    assert train_with_few_files(tiny_experiment(shards, tmp_path / "run", *settings))[-1]["tokens"] == 4800
    assert "same content" not in caplog.text
