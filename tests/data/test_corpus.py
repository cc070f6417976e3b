import collections
import os
import struct

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from megatron_pp import DataConfig, DataError, ParallelConfig
from megatron_pp.data.formats.indexed_dataset import IndexedStream
from megatron_pp.data.loader.blended_dataset import Corpus, PlannedPhase
from megatron_pp.data.loader.sample_order import Blend, Unshuffle, shuffled
from megatron_pp.distributed.mesh import Mesh
from tests.helpers import error_of, megatron_indexed_dataset, shared_data, write_dataset


def open_corpus(*paths, vocab_size=None, seed=0, **settings):
    cfg = DataConfig(paths=[str(path) for path in paths], **{"seq_len": 8, "val_fraction": 0} | settings)
    return Corpus([PlannedPhase(0, cfg)], vocab_size, seed, Mesh(ParallelConfig()))


def numbered_documents(lengths):
    """Returns documents in which each token's id is its index in the stream."""
    return np.split(np.arange(sum(lengths)), np.cumsum(lengths)[:-1])


def pairs_in(micro_batches):
    ids, targets = (torch.cat([batch[key] for batch in micro_batches]) for key in ("input_ids", "targets"))
    return list(zip(ids[targets >= 0].tolist(), targets[targets >= 0].tolist(), strict=True))


@given(st.integers(1, 300), st.integers(0, 2**63))
def test_the_shuffle_is_a_permutation(size, seed):
    order = [shuffled(index, size, seed) for index in range(size)]
    assert sorted(order) == Unshuffle(size, seed)(np.array(order)).tolist() == list(range(size))


@given(st.lists(st.floats(0.01, 100), min_size=1, max_size=6), st.integers(0, 200))
def test_a_blend_follows_its_weights_and_is_the_same_from_any_start(weights, start):
    whole = Blend(weights).samples(0, 300)
    assert Blend(weights).samples(start, start + 20) == whole[start : start + 20]
    for dataset, weight in enumerate(weights):
        samples = [sample for source, sample in whole if source == dataset]
        assert samples == list(range(len(samples)))
        assert len(samples) == pytest.approx(300 * weight / sum(weights), abs=len(weights))


@given(st.lists(st.integers(0, 40), min_size=1, max_size=12).filter(lambda sizes: sum(sizes) > 1), st.integers(1, 20))
def test_an_epoch_holds_every_pair_within_a_document_once(tmp_path_factory, lengths, seq_len):
    documents = numbered_documents(lengths)
    corpus = open_corpus(write_dataset(tmp_path_factory.mktemp("epoch") / "data", documents), seq_len=seq_len)
    epoch = -(-(sum(lengths) - 1) // seq_len)
    for consumed in (0, epoch):
        batches = corpus.train_batch(consumed, epoch, 1)
        assert {batch["input_ids"].shape for batch in batches} == {(1, seq_len)}
        assert sorted(pairs_in(batches)) == [(token, token + 1) for document in documents for token in document[:-1]]


def test_the_order_changes_with_the_epoch_and_the_seed(tmp_path):
    data = write_dataset(tmp_path / "data", numbered_documents([161]))
    orders = [pairs_in(open_corpus(data, seed=seed).train_batch(at, 20, 4)) for seed, at in ((0, 0), (0, 20), (1, 0))]
    assert len({tuple(order) for order in [*orders, sorted(orders[0])]}) == 4


@pytest.mark.parametrize(("lengths", "first_held_out"), [([85, 15], 85), ([100], 90), ([50, 50], 90)])
def test_validation_is_held_out_from_the_end(tmp_path, lengths, first_held_out):
    corpus = open_corpus(write_dataset(tmp_path / "data", numbered_documents(lengths)), val_fraction=0.1)
    held_out = pairs_in([batch for batches in corpus.validation_batches(9, 4, 2) for batch in batches])
    assert sorted(held_out) == [(token, token + 1) for token in range(first_held_out, 99)]
    assert max(target for _, target in pairs_in(corpus.train_batch(0, 40, 4))) == first_held_out - 1


@pytest.mark.parametrize(("weights", "expected"), [([3, 1], {1: 30, 2: 10}), (None, {1: 8, 2: 32})])
def test_datasets_are_blended_by_weight_or_by_size(tmp_path, weights, expected):
    paths = write_dataset(tmp_path / "a", [[1] * 81]), write_dataset(tmp_path / "b", [[2] * 321], np.int32)
    (batch,) = open_corpus(*paths, weights=weights).train_batch(0, 40, 40)
    assert collections.Counter(batch["input_ids"][:, 0].tolist()) == expected


def test_sentences_of_one_document_stay_together(tmp_path):
    builder = megatron_indexed_dataset().IndexedDatasetBuilder(str(tmp_path / "data.bin"), np.uint16)
    builder.add_document(np.arange(5), [2, 3])
    builder.add_document(np.arange(3), [1, 2])
    builder.finalize(str(tmp_path / "data.idx"))
    assert IndexedStream(tmp_path / "data", "").document_numbers(1, 8).tolist() == [0, 0, 0, 0, 1, 1, 1]


def test_a_dataset_written_by_megatrons_own_tool():
    corpus = open_corpus(shared_data("openwebtext_text_document"))
    (stream,) = corpus.streams
    assert (corpus.vocab_size, stream.num_tokens, stream.num_documents) == (5000, 1_361_845, 1000)
    assert (stream.read(0, 4).tolist(), stream.document_start(1)) == ([32, 2153, 4994, 802], 1411)


def test_a_bin_over_4_gib_is_right_at_its_far_end(tmp_path):
    lengths = np.array([2**30] * 3 + [4], dtype=np.int32)
    header = struct.pack("<9sQBQQ", b"MMIDIDX\0\0", 1, 8, 4, 5)
    (tmp_path / "big.idx").write_bytes(
        header + lengths.tobytes() + (np.arange(4) * 2**31).tobytes() + np.arange(5).tobytes()
    )
    with (tmp_path / "big.bin").open("wb") as file:
        file.seek(3 * 2**31)
        file.write(np.array([5, 6, 7, 8], dtype=np.uint16).tobytes())
    (stream,) = open_corpus(tmp_path / "big", vocab_size=9).streams
    assert stream.read(3 * 2**30 - 1, stream.num_tokens).tolist() == [0, 5, 6, 7, 8]
    assert stream.document_numbers(3 * 2**30 - 1, stream.num_tokens).tolist() == [0, 1, 1, 1, 1]
    assert "too large to scan" in error_of(open_corpus, tmp_path / "big")


@pytest.mark.parametrize("name", ["v1.2", "v1.2.bin", "v1.2.idx"])
def test_a_dataset_is_named_with_or_without_its_suffix(tmp_path, name):
    write_dataset(tmp_path / "v1.2", [[1, 2, 3]])
    assert open_corpus(tmp_path / name).train_tokens == 3


@pytest.mark.parametrize(
    ("suffix", "size", "message"),
    [
        ("bin", None, "data.bin: No such file"),
        ("idx", None, "data.idx: No such file"),
        ("bin", 10, "data.bin is truncated: it has 10 bytes, and data.idx describes 40"),
        ("bin", 0, "data.bin is empty"),
        ("bin", 44, "does not belong with its index"),
        ("idx", 50, "data.idx is truncated"),
        ("idx", 5, "data.idx is truncated"),
    ],
)
def test_a_missing_or_cut_file_is_named(tmp_path, suffix, size, message):
    write_dataset(tmp_path / "data", numbered_documents([10, 10]))
    if size is None:
        os.remove(tmp_path / f"data.{suffix}")
    else:
        os.truncate(tmp_path / f"data.{suffix}", size)
    assert message in error_of(open_corpus, tmp_path / "data")


def test_other_bad_datasets_are_named(tmp_path):
    assert "nowhere does not exist" in error_of(open_corpus, tmp_path / "nowhere")
    assert "holds no .bin/.idx, .jsonl" in error_of(open_corpus, tmp_path)
    assert "too few tokens" in error_of(open_corpus, write_dataset(tmp_path / "short", [[1]]))
    assert "negative token id -3" in error_of(open_corpus, write_dataset(tmp_path / "negative", [[1, -3]], np.int32))
    (tmp_path / "short.idx").write_bytes(b"not an index" * 10)
    assert "not a Megatron index" in error_of(open_corpus, tmp_path / "short")


def test_an_id_beyond_the_vocabulary_names_the_file_the_id_and_the_limit(tmp_path, monkeypatch):
    data = write_dataset(tmp_path / "data", [[1] * 50, [1, 77, 1]])
    message = r"data\.bin holds token id 77, but model_cfg\.vocab_size is 77"
    with pytest.raises(DataError, match=message):
        open_corpus(data, vocab_size=77)
    monkeypatch.setattr(IndexedStream, "highest_id", lambda *_: 1)  # as when sampling a huge file misses it
    corpus = open_corpus(data, vocab_size=77)
    with pytest.raises(DataError, match=message):
        corpus.train_batch(0, 8, 1)
