import json
import math

import pytest
import torch
import transformers

from megatron_pp.data.tokenize.token_bytes import bytes_of_tokens
from megatron_pp.data.tokenize.tokenizer import load_tokenizer
from tests.data.test_tokenizer_folders import sentencepiece_folder, vocab_and_merges_folder
from tests.docs.doc_commands import output_in
from tests.helpers import PP2, error_of, run, tiny_experiment, train, write_dataset

TEXTS = {"short": ["Un caf\u00e9, s'il vous pla\u00eet.", "The end."], "long": ["import os\n" * 5]}


def saved(save, folder):
    folder.mkdir()
    (folder / "tokenizer_config.json").write_text(json.dumps(save(folder)))
    return folder


def scores_of(line):
    return {key: value for key, value in line.items() if "/" in key}


@pytest.fixture
def sets(tmp_path):
    for name, texts in (TEXTS | {"a": ["one two " * 300], "b": ["3 + 4 " * 300]}).items():
        (tmp_path / f"{name}.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    named = (f"validation.{name}={tmp_path}/{name}.jsonl" for name in TEXTS)
    return "vocab_size=None", "seq_len=64", "train_iters=2", "eval_interval=1", "num_layers=2", *named


def test_each_set_has_the_loss_and_the_bits_per_byte_of_transformers(sets, tmp_path):
    tokenizer_folder = saved(vocab_and_merges_folder, tmp_path / "tokenizer")
    line = run(tiny_experiment(tmp_path / "a.jsonl", tmp_path / "run", *sets, f"tokenizer={tokenizer_folder}"))[-1]
    output_in(tmp_path, ["export", "run", "exported"])
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "exported")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer_folder)
    for name, texts in TEXTS.items():
        documents = [torch.tensor([[*tokenizer.encode(text), tokenizer.eos_token_id]]) for text in texts]
        nats = sum(model(ids, labels=ids).loss.item() * (ids.numel() - 1) for ids in documents)
        size = sum(len(tokenizer.decode(ids[0, 1:-1]).encode()) for ids in documents)  # a first token is not predicted
        assert line[f"val_loss/{name}"] == pytest.approx(nats / sum(ids.numel() - 1 for ids in documents), rel=1e-5)
        assert line[f"val_bpb/{name}"] == pytest.approx(nats / math.log(2) / size, rel=1e-5)


def test_neither_the_blend_nor_the_phase_nor_the_layout_changes_a_set(sets, tmp_path, ranks):
    frozen = *sets, "lr=0"
    first = run(tiny_experiment(tmp_path / "a.jsonl", tmp_path / "first", *frozen))
    phases = f"phases=[{{start_step: 2, paths: [{tmp_path}/a.jsonl], seq_len: 8}}]"
    second = run(tiny_experiment(tmp_path / "b.jsonl", tmp_path / "second", *frozen, phases, PP2), ranks, 4)
    assert len(scores_of(first[0])) == 4 and second[0]["val_loss"] != second[1]["val_loss"]
    assert [scores_of(line) for line in second] == [pytest.approx(scores_of(first[0]), rel=1e-5)] * 2


def test_without_a_tokenizer_token_files_get_no_bits_and_text_is_refused(dataset, sets, tmp_path):
    other = write_dataset(tmp_path / "other", [[1, 2, 3]])
    line = run(tiny_experiment(dataset, tmp_path / "run", f"validation.other={other}", "train_iters=1"))[0]
    assert list(scores_of(line)) == ["val_loss/other"]
    assert "is also trained on" in error_of(
        train, tiny_experiment(dataset, tmp_path / "same", f"validation.a={dataset}")
    )
    exp = tiny_experiment(dataset, tmp_path / "text", f"validation.text={tmp_path}/a.jsonl")
    assert "is text, and the run names no tokenizer" in error_of(train, exp)


def test_sentencepiece_tokens_have_the_bytes_of_their_text_and_a_lossy_tokenizer_has_none(tmp_path):
    saved(sentencepiece_folder, tmp_path / "pieces")
    tokenizer, text = load_tokenizer(str(tmp_path / "pieces")), "na\u00efve  text \U0001f600"
    sizes = bytes_of_tokens(tokenizer, tokenizer.vocab_size)
    assert sizes[tokenizer.encode([text])[0].tolist()].sum() == len(f" {text}".encode()) and not sizes[tokenizer.end_id]

    vocab = {"[UNK]": 0, "[SEP]": 1, "[CLS]": 2, "[PAD]": 3, "[MASK]": 4, "the": 5, "##s": 6}
    transformers.BertTokenizer(vocab).save_pretrained(tmp_path / "words")
    assert bytes_of_tokens(load_tokenizer(str(tmp_path / "words")), 7) is None
