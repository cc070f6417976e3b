"""Every way of saving the same documents gives the same documents, and every damage gives an error."""

import bz2
import gzip
import json
import lzma
from unittest import mock

import pyarrow
import pyarrow.parquet
import pytest
from backports import zstd
from hypothesis import given, settings
from hypothesis import strategies as st

from megatron_pp import DataError
from megatron_pp.config.data import RecordKeys
from megatron_pp.data import documents, json_records, text_file
from megatron_pp.data.notes import Notes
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
    st.sampled_from([*ENCODINGS, "utf-16-le", "utf-16-be"]),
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
    for name in ("a.jsonl", "a.txt"):
        assert "12345678" in texts_in(save(tmp_path / name, b'\n{"text": "12345678"}\n'))[0]
        assert "line 2: longer than 20" in error_of(read, save(tmp_path / name, b'\n{"text": "123456789"}\n'))


@given(st.lists(st.text('{}[]"\\é\n', max_size=12), min_size=1, max_size=6), st.integers(1, 9))
def test_a_long_record_in_an_array_is_refused_before_it_is_parsed(folder, texts, chunk):
    records = [json.dumps({"m": {text: [{}]}, "text": f"a{text}"}, ensure_ascii=False) for text in texts]
    # The parser would stop at the bare word, and say so.
    too_long = '{"m": [' + ", ".join([*records * 3, "oops", *records * 9]) + "]}"
    with (
        mock.patch.object(json_records, "_READ_CHARS", chunk),
        mock.patch.object(text_file, "MAX_LINE_CHARS", 4 * sum(map(len, records))),
    ):
        path = save(folder / "a.json", f"[{','.join(records * 9)}]".encode())
        assert texts_in(path) == [f"a{text}" for text in texts] * 9
        path = save(folder / "a.json", f"[{','.join(records)},\n{too_long}]".encode())
        assert f"line 2, record {len(texts) + 1}: longer than" in error_of(read, path)


def test_parquet_errors_name_the_row_and_the_columns(tmp_path):
    path = save_parquet(tmp_path / "a.parquet", [{"id": 1, "body": "a"}] * 300 + [{"id": 2, "body": None}])
    assert "row 1: no field 'text' among ['id', 'body']" in error_of(read, path)
    assert "row 301: 'body' is null" in error_of(lambda: read(path, text="body"))


def test_content_decides_where_the_name_does_not(tmp_path):
    notes = Notes()
    line = b'{"text": "a"}'
    (tmp_path / "unpacked.jsonl.gz").write_bytes(line)
    for path in (
        tmp_path / "unpacked.jsonl.gz",
        save(tmp_path / "shard_01", line, ".zst"),
        save_parquet(tmp_path / "part-0", [{"text": "a"}]),
    ):
        assert texts_in(path, notes=notes) == ["a"]
    assert not notes
    assert texts_in(save(tmp_path / "a.txt", line), notes=notes) == [line.decode()]
    assert "is read as one plain text" in str(notes)


def test_zstd_with_the_longest_window_or_from_pzstd(tmp_path):
    compressor = zstd.ZstdCompressor(options={zstd.CompressionParameter.window_log: 31})  # as `zstd --long=31` writes
    frame = compressor.compress(b'{"text": "a"}') + compressor.flush()
    for content in (frame, b"\x50\x2a\x4d\x18\x04\0\0\0" + len(frame).to_bytes(4, "little") + frame):
        (tmp_path / "a.jsonl.zst").write_bytes(content)
        assert texts_in(tmp_path / "a.jsonl.zst") == ["a"]
