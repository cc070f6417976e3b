"""Every way of saving the same documents gives the same documents, and every damage gives an error."""

import bz2
import contextlib
import gzip
import json
import lzma
import math
from unittest import mock

import pyarrow
import pyarrow.parquet
import pytest
from backports import zstd
from hypothesis import given, settings
from hypothesis import strategies as st

from megatron_pp import DataError
from megatron_pp.config.data import RecordKeys
from megatron_pp.data.formats import text_file
from megatron_pp.data.formats.notes import Notes
from megatron_pp.data.readers import documents, json_records
from tests.helpers import error_of

PACKERS = {
    "": bytes,
    ".gz": gzip.compress,
    ".zst": lambda content: zstd.compress(content, options={zstd.CompressionParameter.checksum_flag: 1}),
    ".bz2": bz2.compress,
    ".xz": lambda content: lzma.compress(content, preset=0),
}
ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-32"]
LAYOUTS = {
    "lines": lambda records, dump: "\n".join(map(dump, records)),
    "blank lines": lambda records, dump: "\n" + " \n\n".join(map(dump, records)) + "\n\n",
    "joined files": lambda records, dump: "\n\ufeff".join(map(dump, records)),
    "pretty": lambda records, dump: "\n".join(dump(record, indent=2) for record in records),
    "array": lambda records, dump: dump(records),
    "pretty array": lambda records, dump: dump(records, indent=2),
}
texts = st.lists(st.text(min_size=1), min_size=1, max_size=5)
newlines = st.sampled_from(["\n", "\r\n", "\r"])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("readers")


def read(path, notes=None, **keys):
    return list(documents.read_documents(path, lambda _: None, Notes() if notes is None else notes, RecordKeys(**keys)))


def texts_in(path, **keys):
    return [part.text for part in read(path, **keys)]


def save(path, content, packer=""):
    """In two members, as parallel compressors and `cat` make them."""
    path = path.with_name(path.name + packer)
    path.write_bytes(PACKERS[packer](content[:7]) + PACKERS[packer](content[7:]))
    return path


def save_parquet(path, records, **options):
    pyarrow.parquet.write_table(pyarrow.Table.from_struct_array(pyarrow.array(records)), path, **options)
    return path


@settings(max_examples=200)
@given(
    texts,
    st.sampled_from(list(LAYOUTS)),
    st.sampled_from(ENCODINGS),
    newlines,
    st.sampled_from(list(PACKERS)),
    st.sampled_from(["text", "Text", "TEXT "]),
    st.booleans(),
    st.integers(1, 64),
)
def test_json_gives_its_texts_however_it_is_saved(folder, texts, layout, encoding, newline, packer, key, escape, chunk):
    records = [{"id": -1.5e-7, "ok": False, key: text, "meta": {"tags": [None]}} for text in texts]
    content = LAYOUTS[layout](records, lambda value, **options: json.dumps(value, ensure_ascii=escape, **options))
    path = save(folder / "a.JSONL", content.replace("\n", newline).encode(encoding), packer)
    with mock.patch.object(json_records, "_READ_CHARS", chunk):  # so that a read ends at every kind of place
        assert texts_in(path) == texts


@given(
    st.lists(st.text(st.characters(codec="utf-8", exclude_characters="\0\r\ufeff")), min_size=2).map("\n".join),
    st.sampled_from(ENCODINGS),
    newlines,
    st.sampled_from(list(PACKERS)),
)
def test_a_text_is_one_document_however_it_is_saved(folder, text, encoding, newline, packer):
    with mock.patch.object(documents, "_PART_CHARS", 5):
        parts = read(save(folder / "a.txt", text.replace("\n", newline).encode(encoding), packer))
    assert "".join(part.text for part in parts) == text
    inner = [False] * (len(parts) - 1)
    assert [part.starts_document for part in parts] == [True, *inner]
    assert [part.ends_document for part in parts] == [*inner, True]


@given(
    texts,
    st.sampled_from(["none", "snappy", "zstd"]),
    st.integers(1, 4),
    st.sampled_from([pyarrow.string(), pyarrow.large_string(), pyarrow.binary(), "dictionary"]),
)
def test_parquet_gives_its_texts_however_it_is_saved(folder, texts, compression, group, kind):
    column = pyarrow.array(texts).dictionary_encode() if kind == "dictionary" else pyarrow.array(texts).cast(kind)
    table = pyarrow.table({"image": [b"\xff"] * len(texts), "Text": column})
    pyarrow.parquet.write_table(table, folder / "a.parquet", compression=compression, row_group_size=group)
    assert texts_in(folder / "a.parquet") == texts


@settings(max_examples=300)
@given(st.sampled_from([".gz", ".zst", ".bz2", ".xz", ".parquet"]), st.booleans(), st.data())
def test_a_cut_or_flipped_byte_is_an_error_or_changes_nothing(folder, suffix, is_cut, data):
    expected = [f"document {number}" for number in range(30)]
    records, path = [{"text": text} for text in expected], folder / f"damaged.jsonl{suffix}"
    if suffix == ".parquet":
        content = save_parquet(path, records, write_page_checksum=True).read_bytes()
    else:
        content = PACKERS[suffix]("\n".join(map(json.dumps, records)).encode())
    at = data.draw(st.integers(2, len(content) - 1))
    path.write_bytes(content[:at] if is_cut else content[:at] + bytes([content[at] ^ 0x10]) + content[at + 1 :])
    try:
        found = texts_in(path)
    except DataError as error:
        assert str(path) in str(error)
    else:
        assert not is_cut and found == expected


@given(st.integers(0, 20), st.sampled_from([b'{"text": "a"', b"oops", b'{"text": "\xe9"}', b'{"text": 1}']), newlines)
def test_a_bad_line_is_reported_by_its_number(folder, before, bad, newline):
    lines = [b'{"text": "a\\nb"}', b""] * before + [bad, b'{"text": "c"}']
    with mock.patch.object(json_records, "_READ_CHARS", 16):
        assert f"a.jsonl, line {2 * before + 1}:" in error_of(
            read, save(folder / "a.jsonl", newline.encode().join(lines))
        )


FIELDS = ["text", "messages", "role", "content", "prompt", "response", "input", "history", "tools", "tool_calls"]
values = st.recursive(
    st.sampled_from([None, True, 0, 1.5, "", "user", "assistant", "[{}]", "\ud800"]),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from([*FIELDS, "function", "name"]), inner),
    max_leaves=6,
)


@settings(max_examples=200)
@given(st.sampled_from([*FIELDS, "system", "weight"]), values, st.sampled_from(["chat", "pair", "message"]))
def test_any_value_in_any_field_is_read_or_refused_by_line(folder, key, value, place):
    turns = [{"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}]
    record = {"prompt": "q", "response": "a"} if place == "pair" else {"messages": turns}
    (turns[1] if place == "message" else record)[key] = value
    try:
        found = read(save(folder / "a.jsonl", json.dumps(record).encode()))
    except DataError as error:
        assert "a.jsonl, line 1" in str(error)
    else:
        assert len(found) == (record.get("text") != "")
        json.dumps(found, ensure_ascii=False).encode()  # all that reaches the tokenizer is Unicode


def test_the_limits_hold_exactly(tmp_path, monkeypatch):
    def nested(levels):
        return save(tmp_path / "a.jsonl", b'{"text": "a", "m": ' + b"[" * (levels - 1) + b"]" * (levels - 1) + b"}")

    assert texts_in(nested(100)) == ["a"]
    assert "line 1: nested deeper than 100 levels" in error_of(read, nested(101))
    monkeypatch.setattr(text_file, "MAX_LINE_CHARS", 20)
    for name, line in (("a.jsonl", b'{"text": "12345678"}'), ("a.txt", b"12345678 and 11 more")):
        assert "12345678" in texts_in(save(tmp_path / name, b"\n" + line + b"\n"))[0]
        longer = b"\n" + line.replace(b"8", b"89") + b"\n"
        assert "line 2: longer than 20" in error_of(read, save(tmp_path / name, longer))


@given(st.lists(st.text('{}[]"\\é😀\n', max_size=12), min_size=1, max_size=6), st.integers(1, 9))
def test_the_limit_is_of_a_record_and_not_of_the_line_that_holds_an_array(folder, texts, chunk):
    records = [json.dumps({"m": {text: [{}, -math.inf]}, "text": f"a{text}"}) for text in texts]
    # A parser that went past the limit would stop at the bare word, and say so.
    too_long = '{"m": [' + ", ".join([*records * 5, "oops"]) + "]}"
    with (
        mock.patch.object(json_records, "_READ_CHARS", chunk),
        mock.patch.object(text_file, "MAX_LINE_CHARS", 4 * sum(map(len, records))),
    ):
        path = save(folder / "a.json", f"[{','.join(records * 9)}]".encode())
        assert texts_in(path) == [f"a{text}" for text in texts] * 9
        path = save(folder / "a.json", f"[{','.join(records)},\n{too_long}]".encode())
        assert f"line 2, record {len(texts) + 1}: longer than" in error_of(read, path)


@pytest.mark.parametrize("first", [b'{"text": "a"}', b'{"text": "a" oops}'])
def test_a_record_or_its_fault_is_found_without_reading_the_rest(tmp_path, first):
    path = save(tmp_path / "a.json", b"[" + first + b', {"text": "b"}' * 200_000 + b"]")
    bytes_read = []
    with contextlib.suppress(DataError):
        next(documents.records_in(path, bytes_read.append, RecordKeys()))
    assert 0 < sum(bytes_read) < path.stat().st_size / 5


def test_parquet_errors_name_the_row_and_the_columns(tmp_path):
    path = save_parquet(tmp_path / "a.parquet", [{"id": 1, "body": "a"}] * 300 + [{"id": 2, "body": None}])
    assert "row 1: no field 'text' among ['id', 'body']" in error_of(read, path)
    assert "row 301: 'body' is null" in error_of(lambda: read(path, text="body"))


@pytest.mark.parametrize("name", ["a.txt", "a.md", "a.jl", "shard_01", "a.jsonl.1"])
@pytest.mark.parametrize(("packer", "encoding"), [("", "utf-8"), ("", "utf-16"), (".zst", "utf-8"), (".gz", "utf-8")])
def test_json_under_another_suffix_is_refused_with_the_name_that_reads_it(tmp_path, name, packer, encoding):
    for layout in LAYOUTS.values():
        path = save(tmp_path / name, layout([{"text": "a"}, {"text": "b"}], json.dumps).encode(encoding), packer)
        assert f"{path} starts like JSON" in error_of(read, path) and f"in .jsonl{packer} to" in error_of(read, path)
        assert texts_in(path.rename(tmp_path / f"a.jsonl{packer}")) == ["a", "b"]


def test_other_files_under_the_wrong_suffix_are_refused_with_the_right_one(tmp_path):
    assert "in .parquet" in error_of(read, save_parquet(tmp_path / "part-0", [{"text": "a"}]))
    assert "in .tsv" in error_of(read, save(tmp_path / "excel.txt", "Prompt\tResponse\r\nq\ta\r\n".encode("utf-16")))
    assert "a browser may unpack" in error_of(read, save(tmp_path / "a.jsonl.gz", b'{"text": "a"}'))


@pytest.mark.parametrize(
    ("name", "text"),
    [("a.ipynb", '{\n "cells": []\n}'), ("a.tex", '{\\bf "A"}: b'), ("a.md", "[a](b)"), ("a.txt", "text, and\tmore")],
)
def test_a_text_that_only_resembles_records_is_one_document(tmp_path, name, text):
    assert texts_in(save(tmp_path / name, text.encode())) == [text]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'```json\n{"text": "a"}\n```', "line 1: not a JSON object (it starts '```json')"),
        (b'// export\n{"text": "a"}', "line 1: not a JSON object (it starts '// export')"),
        (b'{"text": "a"},\n{"text": "b"}', "line 1: not a JSON object (it starts ',')"),
        (b'\n{\n"text": "a",\n}', "line 2: not valid JSON ("),
        (b"{'text': 'a'}", "double quotes"),
        (b'{"text": "a"}\n{"text": "b', "line 2: not valid JSON (the file ends inside the record)"),
        ('{"text": "a"}'.encode("utf-16-le"), "UTF-16 without a byte-order mark"),
    ],
)
def test_json_that_was_pasted_or_typed_wrongly_is_refused_with_the_cause(tmp_path, content, message):
    assert message in error_of(read, save(tmp_path / "a.json", content))


def test_zstd_with_the_longest_window_or_from_pzstd(tmp_path):
    compressor = zstd.ZstdCompressor(options={zstd.CompressionParameter.window_log: 31})  # as `zstd --long=31` writes
    frame = compressor.compress(b'{"text": "a"}') + compressor.flush()
    for content in (frame, b"\x50\x2a\x4d\x18\x04\0\0\0" + len(frame).to_bytes(4, "little") + frame):
        (tmp_path / "a.jsonl.zst").write_bytes(content)
        assert texts_in(tmp_path / "a.jsonl.zst") == ["a"]
