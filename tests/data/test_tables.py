"""CSV, TSV and Arrow files are records."""

import csv
import io
import json

import pyarrow
import pyarrow.feather
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from megatron_pp.data.formats.notes import Notes
from megatron_pp.data.readers import csv_records
from tests.data.test_readers import ENCODINGS, PACKERS, newlines, read, save, texts_in
from tests.data.test_text import as_bytes, documents_in
from tests.helpers import error_of
from tests.sft.test_chat import ONE_TURN, shown, turns

cells = st.text('ab ,;|\t\n"é世#', min_size=1).filter(str.strip)


@settings(max_examples=200)
@given(
    st.lists(cells, min_size=1, max_size=5),
    st.sampled_from([("a.csv", ","), ("a.csv", ";"), ("a.CSV", "\t"), ("a.tsv", "\t"), ("a.tsv", ",")]),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.sampled_from([["text", "id"], ["", " Text", "id"], ["id", "TEXT"]]),
    st.sampled_from(ENCODINGS),
    newlines,
    st.sampled_from(list(PACKERS)),
)
def test_a_csv_file_gives_its_texts_however_it_is_saved(
    tmp_path_factory, texts, form, quoting, header, encoding, newline, packer
):
    writer = csv.writer(content := io.StringIO(), delimiter=form[1], quoting=quoting, lineterminator="\n")
    writer.writerows([header, *([text if "ext" in name.lower() else 1 for name in header] for text in texts), []])
    path = tmp_path_factory.getbasetemp() / form[0]
    assert texts_in(save(path, content.getvalue().replace("\n", newline).encode(encoding), packer)) == texts


@pytest.mark.parametrize(
    "content",
    [
        b'id;text;;\n1;"a, b";;\n;;;\n2;c;;\n;;;\n',
        b'id, text\n1, "a, b"\n2, c\n',
        b'\n \nid,text\n1,"a, b"\n  \n2,c\n\x1a',
        b'\xef\xbb\xbf"id",text\n1,"a, b"\n\xef\xbb\xbf"id",text\n2,c',
        b'id,text\n-,\n1,"a, b"\n2,c\nTotal,\n',
    ],
    ids=["semicolons and empty cells", "typed", "blank lines", "joined files", "units and total"],
)
def test_what_spreadsheets_and_people_add_gives_the_clean_result(tmp_path, content):
    notes = Notes()
    assert texts_in(save(tmp_path / "a.csv", content), notes=notes) == ["a, b", "c"] and not notes


@pytest.mark.parametrize("above", [b"sep=,", b"My report,\n,", b"# Exported: 2024-01-31", b"```csv", b"Details,Values"])
def test_a_line_above_the_header_is_refused(tmp_path, above):
    message = error_of(read, save(tmp_path / "a.csv", above + b"\nid,text\n1,a\n"))
    assert "line 1: the first row must be the header" in message and "delete any title" in message


def test_a_row_is_any_kind_of_record(tmp_path):
    assert shown(save(tmp_path / "a.csv", b"prompt,response\nq,a\n")) == ["q«a$»"]
    assert shown(save(tmp_path / "a.tsv", f"messages\n{json.dumps(turns('q', 'a'))}\n".encode())) == [ONE_TURN]
    assert documents_in(save(tmp_path / "b.csv", b"id,body\n1,b\n"), text_key="body") == as_bytes("b")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'id,text\n1,"a\nb"\n2,"cut', "line 4: a quoted cell does not end properly"),
        (b"id,text\n1,a\n2,b,c\n", "line 3: 3 cells under a header of 2"),
        (b"text,id\na,1\ncut", "line 3: 1 cells under a header of 2"),
        (b"id,body\n1,a\n", "name the columns in data_cfg.text_key"),
        (b'text\tid\n"Hi," she said\t1\n', "line 2: a quoted cell does not end properly"),
        (b"Text,\nid,text\n1,a\n", "line 2: 2 cells under a header of 1"),
        (b"prompt,response\nq,a\nTotal,\n", "line 3: 'response' is null"),
        (b"text,text\na,b\n", "two columns of one name"),
        (b"text\ncaf\xe9\n", "line 2: not UTF-8"),
        (b'text\na\n"' + b"line\n" * 50, "line 3: longer than 100 characters"),
        (b"a," * 60 + b"text\n", "line 1: longer than 100 characters"),
        (b"text\n\xef\xbb\xbf" + b"a" * 150 + b"\n", "line 2: longer than 100 characters"),
    ],
)
def test_a_bad_csv_file_is_named_with_its_line(tmp_path, monkeypatch, content, message):
    monkeypatch.setattr(csv_records, "MAX_ROW_CHARS", 100)
    assert message in error_of(read, save(tmp_path / "a.csv", content))


def save_arrow(path, records, new=pyarrow.ipc.new_stream):
    table = pyarrow.Table.from_pylist(records)
    with new(str(path), table.schema) as writer:
        writer.write_table(table, max_chunksize=2)
    return path


@pytest.mark.parametrize("new", [pyarrow.ipc.new_stream, pyarrow.ipc.new_file])
def test_an_arrow_file_gives_its_rows_and_is_refused_wherever_it_is_cut(tmp_path, new):
    path = save_arrow(tmp_path / "a.arrow", [{"image": b"\xff", "text": text} for text in "abc"], new)
    assert texts_in(path) == ["a", "b", "c"]
    content = path.read_bytes()
    for size in range(1, len(content)):
        path.write_bytes(content[:size])
        assert str(path) in error_of(read, path)


def test_a_compressed_feather_file(tmp_path):
    pyarrow.feather.write_feather(pyarrow.table({"text": ["a"]}), tmp_path / "a.feather", compression="zstd")
    assert texts_in(tmp_path / "a.feather") == ["a"]


def test_a_folder_of_save_to_disk_is_its_shards_without_its_caches(tmp_path, caplog):
    for number, text in enumerate("ab"):
        save_arrow(tmp_path / f"data-0000{number}-of-00002.arrow", [{"text": text}])
    save_arrow(tmp_path / "cache-0123456789abcdef.arrow", [{"text": "mapped"}])
    for name in ("state.json", "dataset_info.json"):
        (tmp_path / name).write_text('{"_split": null}')
    assert documents_in(tmp_path) == as_bytes("a", "b") and not caplog.text
