import gzip
import json
import logging
import shutil
from unittest import mock

import pytest
import tokenizers

from megatron_pp.data.readers import documents, sources
from tests.data.test_corpus import open_corpus
from tests.helpers import error_of

TEXT = "Grüße, 世界\nsecond line\n"
JSONL = '{"text": "Grüße"}\n{"id": 1, "text": "two\\nlines"}\n'


def documents_in(path, **settings):
    (stream,) = open_corpus(path, **{"seq_len": 4096} | settings).streams
    return [stream.read(*map(stream.document_start, (i, i + 1))).tolist() for i in range(stream.num_documents)]


def as_bytes(*texts):
    return [[*text.encode(), 255] for text in texts]


def save_tokenizer(folder, eos="</s>"):
    vocab = {"<s>": 0, "</s>": 1, "?": 2, "a": 3, "b": 4, "c": 5}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocab, unk_token="?"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    tokenizer.enable_truncation(2)
    folder.mkdir(exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": eos}))
    return str(folder)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_encodings_and_line_endings_give_the_same_tokens(tmp_path, encoding, newline):
    (tmp_path / "a.txt").write_text(TEXT, encoding, newline=newline)
    (tmp_path / "a.jsonl").write_text(JSONL, encoding, newline=newline)
    assert documents_in(tmp_path / "a.txt") == as_bytes(TEXT)
    assert documents_in(tmp_path / "a.jsonl") == as_bytes("Grüße", "two\nlines")


def test_blank_lines_key_case_and_a_missing_final_newline_are_fine(tmp_path):
    (tmp_path / "a.jsonl").write_text(
        '\n{"Text": "one", "body": "uno"}\n  \n{"text": "", "body": ""}\n{"TEXT": "two", "body": "dos"}'
    )
    assert documents_in(tmp_path / "a.jsonl") == as_bytes("one", "two")
    assert documents_in(tmp_path / "a.jsonl", text_key="body") == as_bytes("uno", "dos")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"text": "a"}\n{"text": \n', "a.jsonl, line 2: not valid JSON"),
        ("a.jsonl", b'{"content": "a"}', "no field 'text' among ['content']; set data_cfg.text_key"),
        ("a.jsonl", b'{"text": null}', "is null, not a string"),
        ("a.jsonl", b'["a"]', "not a JSON object"),
        ("a.jsonl", b'{"text": "\\ud800"}', "surrogate"),
        ("a.jsonl", b'{"a":' * 100_000, "line 1: nested deeper than 100 levels"),
        ("a.txt", b"fine\ncaf\xe9\n", "a.txt, line 2: not UTF-8"),
        ("a.txt", "no mark".encode("utf-16-le"), "not UTF-8"),
        ("a.txt.gz", gzip.compress(b"text", mtime=0)[:-3], "a.txt.gz is damaged or cut short"),
        ("a.txt", "cut".encode("utf-16")[:-1], "starts as UTF-16, but is cut short"),
        ("a.json", b'[{"text": "a"},\n{"text": "b"},', "line 2: the file ends inside its array"),
        ("a.json", b'[{"text": "a"}, {"txt": "b"}]', "line 1, record 2: no field 'text'"),
        ("a.jsonl", b'{"Text": "a", "TEXT": "b"}', "'Text' and 'TEXT' could both be meant"),
        ("a.jsonl", b'{"n": ' + b"9" * 5000 + b"}", "line 1: a number has thousands of digits"),
        ("a.parquet", b"version https://git-lfs.github.com/spec/v1\n", "run git lfs pull"),
        ("a.parquet", b'{"text": "a"}', "is not what its suffix says"),
        ("a.txt", b"", "holds no text"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_a_malformed_file_is_named_with_its_line_and_leaves_no_cache(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    assert message in error_of(lambda: open_corpus(tmp_path / name, cache_dir=str(tmp_path / "cache")))
    assert not [path for path in (tmp_path / "cache").iterdir() if path.is_dir()]


def test_a_hugging_face_tokenizer_frames_each_document_and_sets_the_vocabulary(tmp_path, monkeypatch):
    monkeypatch.setattr(documents, "_PART_CHARS", 3)  # a long file is tokenized in parts, and stays one document
    (tmp_path / "a.txt").write_text("a b\nb a\na\n")
    tokenizer = save_tokenizer(tmp_path / "tokenizer")
    assert documents_in(tmp_path / "a.txt", tokenizer=tokenizer) == [[0, 3, 4, 4, 3, 3, 1]]
    assert open_corpus(tmp_path / "a.txt", tokenizer=f"{tokenizer}/tokenizer.json").vocab_size == 6
    assert documents_in(tmp_path / "a.txt", tokenizer=save_tokenizer(tmp_path / "tokenizer", eos="c"))[0][-1] == 5


def test_a_bad_tokenizer_is_named(tmp_path):
    (tmp_path / "a.txt").write_text("a")

    def error(tokenizer):
        return error_of(lambda: open_corpus(tmp_path / "a.txt", tokenizer=str(tokenizer)))

    assert "neither a folder nor a Hugging Face name" in error(tmp_path / "absent")
    assert "has no tokenizer.json" in error(tmp_path)
    assert "not a readable tokenizer" in error(tmp_path / "a.txt")
    tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0}, unk_token="a")).save(str(tmp_path / "tokenizer.json"))
    assert "no end-of-document token" in error(tmp_path)


def test_text_is_tokenized_again_only_when_it_or_the_cache_changes(tmp_path, caplog):
    path, cache = tmp_path / "a.txt", tmp_path / "cache"
    caplog.set_level(logging.INFO)

    def builds_after_reading(text):
        assert documents_in(path, cache_dir=str(cache)) == as_bytes(text)
        return caplog.text.count("tokenizing")

    path.write_text("old")
    assert [builds_after_reading("old"), builds_after_reading("old")] == [1, 1]
    next(cache.glob("*/tokens.bin")).write_bytes(b"xx")
    assert builds_after_reading("old") == 2
    path.write_text("newer")
    assert builds_after_reading("newer") == 3


def token_count(path, cache):
    return open_corpus(path, cache_dir=cache).train_tokens


def test_ranks_that_race_for_a_cache_share_one_complete_entry(tmp_path, ranks):
    (tmp_path / "a.jsonl").write_text('{"text": "abc"}\n' * 20_000)
    assert ranks.run(4, token_count, tmp_path / "a.jsonl", str(tmp_path / "cache")) == [80_000] * 4
    assert len([path for path in (tmp_path / "cache").iterdir() if path.is_dir()]) == 1


def test_cached_tokens_outlive_the_refusal_of_their_files_name(tmp_path):
    path, cache = tmp_path / "shard_01.gz", tmp_path / "cache"
    path.write_bytes(gzip.compress(JSONL.encode()))
    with mock.patch.object(sources, "JSON_SUFFIXES", ("",)):  # an earlier release went by the content
        documents_in(path, cache_dir=str(cache))
    assert documents_in(path, cache_dir=str(cache)) == as_bytes("Grüße", "two\nlines")
    shutil.rmtree(cache)
    assert "end its name in .jsonl.gz" in error_of(lambda: documents_in(path, cache_dir=str(cache)))
