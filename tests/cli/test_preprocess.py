import contextlib
import json
import os
import resource
import signal
import struct
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import tokenizers
from filelock import FileLock

from megatron_pp import cli
from megatron_pp.data.readers import documents
from megatron_pp.data.tokenize import encoding_pool, tokenize_files
from tests.data.test_corpus import open_corpus
from tests.data.test_readers import save, save_parquet
from tests.data.test_text import as_bytes, documents_in
from tests.helpers import ROOT, error_of, megatron_indexed_dataset, write_dataset
from tests.sft.test_chat import PROMPT, TURN, each, save_jsonl, shown, tokenizer_with, turns

PAIR = {"prompt": "q", "response": "a"}


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(encoding_pool, "_BATCH_CHARS", 200)


def preprocess(*arguments, tokenizer="bytes"):
    cli.main(["preprocess", "--tokenizer", tokenizer, "--output", "out/data", "--workers=2", *map(str, arguments)])


def refusal(capsys, *arguments, **options):
    with pytest.raises(SystemExit, match=r"^1$"):
        preprocess(*arguments, **options)
    return capsys.readouterr().err


def outputs():
    return {path.name: path.is_file() and path.read_bytes() for path in Path("out").iterdir()}


def test_every_format_gives_the_files_that_megatron_core_writes(capsys, monkeypatch):
    monkeypatch.setattr(tokenize_files, "_LINE_SECONDS", 0)
    texts = [f"document {number} ü" * (1 + number % 7) for number in range(200)]
    records = [{"text": text} for text in texts]
    Path("shards").mkdir()
    for start, packer in ((0, ""), (50, ".gz"), (100, ".zst")):
        content = "\n".join(map(json.dumps, records[start : start + 50])).encode()
        save(Path(f"shards/{start:03}.jsonl"), content, packer)
    save_parquet("b.parquet", records[150:])
    Path("a.txt").write_text("last")
    preprocess("shards", "*.parquet", "a.txt")
    write_dataset("expected", as_bytes(*texts, "last"))
    for suffix in ("bin", "idx"):
        assert outputs()[f"data.{suffix}"] == Path(f"expected.{suffix}").read_bytes()
    printed = capsys.readouterr().out
    assert "100% | " in printed and "201 documents" in printed


def test_a_long_text_with_a_large_vocabulary_is_one_document_of_int32(monkeypatch):
    monkeypatch.setattr(documents, "_PART_CHARS", 3)
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({"</s>": 0, "a": 1, "b": 70_000}, unk_token="a"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.save("tokenizer.json")
    Path("a.txt").write_text("a b\nb\n")
    preprocess("a.txt", tokenizer="tokenizer.json")
    dataset = megatron_indexed_dataset().IndexedDataset("out/data")
    assert [sequence.tolist() for sequence in dataset[:]] == [[1, 70_000], [70_000, 0]]
    assert dataset.document_indices.tolist() == [0, 2]


def test_chats_among_texts_train_as_they_do_directly_and_megatron_core_reads_them(tmp_path):
    plain = [{"text": "plain"}] * 9
    path = save_jsonl(tmp_path / "a.jsonl", [*plain, PAIR, *plain, {"messages": turns(*"qarb")}, *plain])
    tokenizer = tokenizer_with(tmp_path / "tokenizer", each(TURN) + PROMPT)
    preprocess(path, tokenizer=tokenizer)
    assert shown("out/data") == shown("out") == shown(path, tokenizer=tokenizer)
    assert shown("out/data")[8:11] == ["«plain$»", "<user>q$\n<assistant>«a$»\n", "«plain$»"]
    dataset = megatron_indexed_dataset().IndexedDataset("out/data")
    assert [sequence.tolist() for sequence in dataset[:]] == documents_in(path, tokenizer=tokenizer)


def test_the_mask_has_its_documented_format_and_is_never_done_without():
    preprocess(save_jsonl(Path("a.jsonl"), [{"de": "q", "en": "a"}] * 3), "--prompt-key=de", "--response-key=en")
    mask = Path("out/data.mask")
    stored = b"MPPMASK\0" + struct.pack("<QQ", 1, 9) + bytes([0b10110110, 0b1])
    assert mask.read_bytes() == stored and outputs()["data.idx"].endswith(b"LOSSMASK")
    for content, message in (
        (stored[:-1], "is truncated"),
        (stored.replace(b"\x09", b"\x0a"), "does not belong with its 9 tokens"),
        (stored[:8] + b"\x02" + stored[9:], "format version 2"),
        (b"", "not a loss mask"),
    ):
        mask.write_bytes(content)
        assert message in error_of(open_corpus, "out/data")
    mask.unlink()
    assert "data.mask, which marks the responses: No such file" in error_of(open_corpus, "out/data")


def test_an_output_is_replaced_only_when_asked_and_only_by_a_complete_one(capsys):
    preprocess(save_jsonl(Path("a.jsonl"), [PAIR | {"text": "t"}]), "--text-key=None")
    before = outputs()
    assert set(before) == {"data.bin", "data.idx", "data.mask", "data.tokenizer"}
    texts = save_jsonl(Path("b.jsonl"), [{"text": "b"}] * 99 + [{"body": "c"}])
    assert "already exists" in refusal(capsys, texts)
    assert "b.jsonl, line 100: no field 'text' among ['body']; set --text-key" in refusal(capsys, texts, "--overwrite")
    assert outputs() == before
    preprocess(save_jsonl(texts, [{"text": "b"}]), "--overwrite", "--output=out/data.bin")
    assert set(outputs()) == {"data.bin", "data.idx", "data.tokenizer"} and documents_in("out/data") == as_bytes("b")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["a.txt", "absent.txt"], "absent.txt does not exist"),
        (["empty.txt"], "empty.txt holds no text"),
        (["old.bin"], "already tokenized"),
        (["/dev/null"], "is a pipe or a device"),
        (["a.txt", "--workers=0"], "--workers=0 is out of range"),
        (["a.txt", "--output=out/"], "is a folder; add a name"),
        (["a.txt", "--output=a.txt/data"], "cannot write a.txt/data.bin"),
        (["a.txt", "--tokenizer=./absent"], "--tokenizer=./absent is neither a folder"),
        (["a.txt", "--text-key=a", "--prompt-key=b"], "--text-key has no effect beside --prompt-key"),
    ],
)
def test_bad_arguments_are_named_and_leave_nothing(capsys, arguments, message):
    Path("a.txt").write_text("a")
    Path("empty.txt").touch()
    write_dataset("old", [np.arange(3)])
    assert message in refusal(capsys, *arguments)
    assert not list(Path().glob("out/*"))


def test_a_second_writer_and_a_failed_write_are_refused(capsys):
    Path("a.txt").write_text("a" * 100_000)
    Path("out/.data.partial").mkdir(parents=True)
    with FileLock("out/.data.partial/lock"):
        assert "another process is writing" in refusal(capsys, "a.txt")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))
    try:
        error = refusal(capsys, "a.txt")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "cannot write out/data.bin: File too large" in error and not outputs()


@pytest.mark.parametrize(("sent", "left"), [(signal.SIGKILL, [".data.partial"]), (signal.SIGTERM, [])])
def test_a_killed_run_leaves_no_output_and_no_worker_and_can_be_repeated(sent, left):
    save_jsonl(Path("a.jsonl"), [PAIR] * 10_000)
    arguments = ["preprocess", *["a.jsonl"] * 1000, "--tokenizer=bytes", "--output=out/data", "--workers=2"]
    process = subprocess.Popen(
        [sys.executable, "-m", "megatron_pp", *arguments],
        env=os.environ | {"PYTHONPATH": str(ROOT)},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        start_new_session=True,
    )
    try:
        while not Path("out/.data.partial/tokens.mask").exists():
            assert process.poll() is None
            time.sleep(0.05)
        process.send_signal(sent)
        printed, _ = process.communicate(timeout=120)  # the pipe closes once the workers have gone too
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
    assert process.returncode and b"Traceback" not in printed and list(outputs()) == left
    preprocess(save_jsonl(Path("a.jsonl"), [{"text": "b"}]))
    assert set(outputs()) == {"data.bin", "data.idx", "data.tokenizer"}
