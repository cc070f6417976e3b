"""A file gives the records that `datasets` loads from it, but for the nulls that a table fills in."""

import datetime
import decimal
import json
from unittest import mock

import datasets
import pyarrow
import pyarrow.parquet
import pytest
from datasets import Json, List, Value

from megatron_pp.config.data import RecordKeys
from megatron_pp.data.readers.documents import records_in
from tests.data.test_readers import read, save, save_parquet
from tests.data.test_tables import save_arrow
from tests.helpers import error_of


def chat(arguments, parameters):
    call = {"type": "function", "function": {"name": "tide", "arguments": arguments}}
    return {
        "messages": [{"role": "user", "content": "Tide?"}, {"role": "assistant", "content": "", "tool_calls": [call]}],
        "tools": [{"type": "function", "function": {"name": "tide", "parameters": parameters}}],
    }


WITH_NULLS = [
    chat({"port": "Köln", "day": None, "at": [1, None, 2.5]}, {"day": {"default": None}}),
    chat({"depth": {"min": 1}}, {"depth": {"enum": ["a", None]}}),
]
CALL = {"type": Value("string"), "function": {"name": Value("string"), "arguments": Json()}}
MESSAGE = {"role": Value("string"), "content": Value("string"), "tool_calls": List(CALL)}


def ours(path):
    return [values for _, values in records_in(path, lambda _: None, RecordKeys())]


def theirs(path, **options):
    builder = {".jsonl": "json", ".tsv": "csv"}.get(path.suffix, path.suffix[1:])
    with mock.patch("datasets.config.HF_HUB_OFFLINE", True):  # else it reports each load to a server
        cache = str(path.parent / "cache")
        return list(datasets.load_dataset(builder, data_files=str(path), split="train", cache_dir=cache, **options))


def save_dataset(path, records, features):
    dataset = datasets.Dataset.from_list(records, features=datasets.Features(features))
    if path.suffix == ".parquet":
        dataset.to_parquet(path)
        return path
    dataset.save_to_disk(path.with_suffix(""))
    return next(path.with_suffix("").glob("*.arrow"))


@pytest.mark.parametrize("suffix", [".parquet", ".arrow"])
@pytest.mark.parametrize("feature", [Json(), List(Json()), datasets.LargeList(Json())])
def test_json_columns_are_objects_with_their_nulls(tmp_path, suffix, feature):
    path = save_dataset(tmp_path / f"a{suffix}", WITH_NULLS, {"messages": feature, "tools": feature})
    assert ours(path) == theirs(path) == WITH_NULLS


@pytest.mark.parametrize("suffix", [".parquet", ".arrow"])
def test_json_deep_inside_structs_keeps_its_nulls_and_the_structs_get_none(tmp_path, suffix):
    path = save_dataset(tmp_path / f"a{suffix}", WITH_NULLS, {"messages": List(MESSAGE), "tools": List(Json())})
    assert ours(path) == WITH_NULLS
    assert [row["messages"][1] for row in ours(path)] == [row["messages"][1] for row in theirs(path)]
    assert read(path)[0].messages[1]["tool_calls"] == WITH_NULLS[0]["messages"][1]["tool_calls"]


def test_a_tool_call_does_not_get_the_arguments_of_other_rows(tmp_path):
    records = [chat({"port": "A"}, {"port": {"type": "string"}}), chat({"at": [1, None]}, {"at": {"type": "array"}})]
    assert ours(save_parquet(tmp_path / "a.parquet", records)) == records
    assert ours(save_arrow(tmp_path / "a.arrow", records)) == records


@pytest.mark.parametrize("name", ["a.jsonl", "lines.json", "array.json"])
def test_json_files_keep_their_nulls(tmp_path, name):
    content = json.dumps(WITH_NULLS, indent=1) if name == "array.json" else "\n".join(map(json.dumps, WITH_NULLS))
    path = save(tmp_path / name, content.encode())
    assert ours(path) == WITH_NULLS
    assert [row["messages"] for row in ours(path)] == [row["messages"] for row in theirs(path)]


def test_the_values_of_a_table_keep_their_types(tmp_path):
    values = {
        "when": datetime.datetime(2024, 1, 31, 12, tzinfo=datetime.UTC),
        "day": datetime.date(2024, 1, 31),
        "price": decimal.Decimal("1.50"),
        "image": b"\xff\xd8",
        "nested": {"flags": [True, None], "large": 2**62, "share": 0.1},
    }
    path = save_parquet(
        tmp_path / "a.parquet", [{"text": "a", "documents": [values]}, {"text": "b", "documents": None}]
    )
    assert ours(path) == theirs(path) and ours(path)[0]["documents"] == [values]


def test_a_map_is_an_object_and_keeps_its_nulls(tmp_path):
    column = pyarrow.array([[("a", 1), ("b", None)], []], pyarrow.map_(pyarrow.string(), pyarrow.int64()))
    pyarrow.parquet.write_table(pyarrow.table({"chat_template_kwargs": column}), tmp_path / "a.parquet")
    assert [row["chat_template_kwargs"] for row in ours(tmp_path / "a.parquet")] == [{"a": 1, "b": None}, {}]


@pytest.mark.parametrize("bad", ["{oops", "[" * 100 + "]" * 100, "[" * 100_000], ids=["typo", "deep", "endless"])
def test_a_bad_value_in_a_json_column_is_named_by_its_row(tmp_path, bad):
    pyarrow.parquet.write_table(
        pyarrow.table({"tools": pyarrow.array(["[]", bad], pyarrow.json_())}), tmp_path / "a.parquet"
    )
    assert "a.parquet, row 2: a JSON column cannot be read" in error_of(ours, tmp_path / "a.parquet")


@pytest.mark.parametrize(("name", "delimiter"), [("a.csv", ","), ("a.tsv", "\t")])
def test_csv_cells_are_numbers_flags_and_nulls(tmp_path, name, delimiter):
    rows = [
        "prompt,response,system,enable_thinking,budget,weight,effort",
        "q,a,,False,0,1.5e-3,none",
        'r,"b ""c""",s,TRUE,-12,,NA',
    ]
    path = save(tmp_path / name, "\n".join(rows).replace(",", delimiter).encode())
    assert repr(ours(path)) == repr(theirs(path, sep=delimiter))


def test_prose_in_a_csv_file_stays_as_it_is_written(tmp_path):
    path = save(tmp_path / "a.csv", b"instruction,input,output,system\n007,1.50,None,True\n")
    assert ours(path) == [{"instruction": "007", "input": "1.50", "output": "None", "system": "True"}]
