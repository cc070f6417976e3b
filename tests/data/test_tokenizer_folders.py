"""Whatever folder transformers loads gives its tokens."""

import base64
import importlib.util
import io
import json

import pytest
import sentencepiece
import tokenizers
import transformers

from megatron_pp.data.tokenize.tokenizer import load_tokenizer
from tests.data.test_text import documents_in
from tests.helpers import error_of

TEXT = "The cat sat on the mat.\nThen  12 cats sat, grüße!"


def sentencepiece_folder(folder):
    model = io.BytesIO()
    options = {"model_type": "bpe", "vocab_size": 290, "byte_fallback": True, "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter([TEXT] * 9), model_writer=model, **options)
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    return {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True}


def tiktoken_folder(folder):
    pieces = [*(bytes([byte]) for byte in range(256)), b"at", b"cat", b"he"]
    lines = (b"%s %d\n" % (base64.b64encode(piece), rank) for rank, piece in enumerate(pieces))
    (folder / "tokenizer.model").write_bytes(b"".join(lines))
    return {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<|end_of_text|>"}


def vocab_and_merges_folder(folder):
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator([TEXT] * 9, 280, special_tokens=["<|endoftext|>"], show_progress=False)
    tokenizer.save_model(str(folder))
    return {"tokenizer_class": "GPT2Tokenizer"}


@pytest.mark.parametrize("save", [sentencepiece_folder, tiktoken_folder, vocab_and_merges_folder])
def test_a_folder_without_tokenizer_json_gives_the_tokens_of_transformers_and_is_saved_with_all_its_files(
    tmp_path, save
):
    (folder := tmp_path / "tokenizer").mkdir()
    (folder / "tokenizer_config.json").write_text(json.dumps(save(folder)))
    (tmp_path / "a.txt").write_text(TEXT)
    reference = transformers.AutoTokenizer.from_pretrained(folder)
    expected = [*reference(TEXT).input_ids, reference.eos_token_id]
    assert len(expected) < len(TEXT.encode())
    load_tokenizer(str(folder)).save(tmp_path / "saved")
    for name in (folder, *folder.glob("*.model"), *folder.glob("vocab.json"), tmp_path / "saved"):
        assert documents_in(tmp_path / "a.txt", tokenizer=str(name)) == [expected], name


def test_a_sentencepiece_file_by_itself_gives_its_own_tokens(tmp_path):
    sentencepiece_folder(tmp_path)
    path = (tmp_path / "tokenizer.model").rename(tmp_path / "spm_290.model")
    text, theirs = "The cat sat on the mat. 世界", sentencepiece.SentencePieceProcessor(str(path))
    ours = load_tokenizer(str(path))
    assert (ours.encode([text])[0].tolist(), ours.end_id) == (theirs.encode(text), theirs.eos_id())


def test_a_missing_library_is_named(tmp_path, monkeypatch):
    (tmp_path / "tokenizer.model").write_bytes(b"\x0a\x0e only its own library could read this")
    real = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None if name == "sentencepiece" else real(name))
    assert "run `pip install sentencepiece`" in error_of(load_tokenizer, str(tmp_path / "tokenizer.model"))
