"""Removes the nulls that tool calls pick up when a table is saved as JSON.

A table gives each object the fields of all others in its column, as nulls, and `Dataset.to_json` writes those out. A
call would then be trained with the arguments of every other call. Such a record is recognised by a user message whose
`tool_calls` is null.
"""

from collections.abc import Collection
from typing import Any

from megatron_pp.data.readers.fields import Fields


def without_filled_nulls(record: Fields, keys_of_messages: Collection[str], notes: list[str]) -> Fields:
    """Returns the record without null fields in its calls and tools, if a table filled them in.

    That is the form in which it would be read from Parquet.
    """
    lists = {key: value for key in keys_of_messages if isinstance(value := record.values[key], list)}
    if not any(_was_filled_by_table(message) for messages in lists.values() for message in messages):
        return record
    tools = {key: record.values[key] for key in map(record.find, ("tools", "functions")) if key}
    cleaned = {key: _without_nulls(value) for key, value in tools.items()}
    cleaned |= {key: [*map(_with_clean_calls, messages)] for key, messages in lists.items()}
    if cleaned != tools | lists:
        notes.append("null fields of tools and calls are left out, since a table seems to have filled them in")
    return Fields(record.values | cleaned, record.where)


def _was_filled_by_table(message: Any) -> bool:
    return isinstance(message, dict) and message.get("tool_calls", ()) is None and message.get("role") == "user"


def _with_clean_calls(message: Any) -> Any:
    has_calls = isinstance(message, dict) and message.get("tool_calls")
    return message | {"tool_calls": _without_nulls(message["tool_calls"])} if has_calls else message


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [*map(_without_nulls, value)] if isinstance(value, list) else value
