import random

import pytest
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, trainers

from megatron_pp.data.tokenize import tokenizer as module
from tests.helpers import error_of

# How GPT-2, Mistral and Llama 2 mark the start of a word.
STYLES = {
    "byte level": ("pre_tokenizer", pre_tokenizers.ByteLevel(add_prefix_space=False)),
    "metaspace": ("pre_tokenizer", pre_tokenizers.Metaspace(prepend_scheme="first")),
    "prepended": ("normalizer", normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])),
}


@pytest.mark.parametrize("style", STYLES)
def test_a_long_text_is_encoded_in_pieces_to_the_tokens_of_the_whole(tmp_path, monkeypatch, style):
    words = random.Random(0).choices(
        ["the ", "then ", "cat", "s ", ".\n", "\n\n", "  ", "12", "世界。", "it's "], k=5000
    )
    text, reference = "".join(words), Tokenizer(models.BPE())
    reference.pre_tokenizer = STYLES["byte level" if style == "byte level" else "metaspace"][1]
    reference.train_from_iterator(text.split("12"), trainers.BpeTrainer(vocab_size=90, special_tokens=["</s>"]))
    reference.pre_tokenizer = None
    setattr(reference, *STYLES[style])
    reference.save(str(tmp_path / "tokenizer.json"))
    monkeypatch.setattr(module, "_PIECE_CHARS", 200)
    monkeypatch.setattr(module, "_CALL_CHARS", 1000)
    ours = module.load_tokenizer(str(tmp_path))
    assert len(ours._pieces(text)) > 20
    texts = ["cat", text, ""]
    assert [ids.tolist() for ids in ours.encode(texts)] == [reference.encode(it).ids for it in texts]


def test_text_that_a_tokenizer_cannot_encode_is_an_error(tmp_path):
    Tokenizer(models.WordLevel({"a": 0, "</s>": 1}, unk_token="?")).save(str(tmp_path / "tokenizer.json"))
    assert "cannot encode the text" in error_of(module.load_tokenizer(str(tmp_path)).encode, ["b"])
