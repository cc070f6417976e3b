"""Finds the fields beside a chat that its responses may depend on, but that none of its messages holds.

Most fields of a record, such as its source or its score, are no part of the chat. The others are known by their names.
"""

import functools
import re
from collections.abc import Collection
from typing import Any, NamedTuple

from megatron_pp.config.data import RecordKeys
from megatron_pp.data.readers.fields import Fields, folded, strings_in, words_of
from megatron_pp.data.readers.json_records import parsed_if_json

LONGEST_SWITCH = 8
"""The longest value that counts as a switch. Some datasets keep a word such as `off` or `medium` under `reasoning`."""


class _Kind(NamedTuple):
    """A kind of side field, with the words that an error or a warning uses for it."""

    names: str
    """A pattern for the words of a field's name, joined by underscores."""
    what: str
    fix: str


_MEDIA = _Kind(r"(image|audio|video)s?(_(url|path|file)s?)?", "is not text", "remove the record")
_REASONING = _Kind(
    r"(.*_)?(reasoning(_content)?|thinking|thoughts?|rationale|co_?t)",
    "looks like reasoning",
    "give it to the response as 'reasoning_content'",
)
_OF_THE_PROMPT = _Kind(
    "instruction|input|context|passage|history|choices|options", "looks like a part of the prompt", "put it there"
)
_RESPONSE = _Kind("response|completion|output", "looks like a response", "set {prompt} and {response} to train on it")
_ANSWER = _RESPONSE._replace(names="answer|solution")
"""A final answer. Beside a conversation that has its last response, it is only the reference for grading that."""


def is_side_field(key: str) -> bool:
    return _kind_of(key) is not None


def notes_on_side_fields(
    record: Fields, messages: list[dict[str, Any]], used: Collection[str], keys: RecordKeys, is_pair: bool
) -> list[str]:
    """Returns a note for each side field that would be dropped, or raises DataError unless that is allowed.

    `used` names the fields that `messages` were made of.
    """
    notes = []
    for key, value in record.values.items():
        if key in used or key in keys.variables or (kind := _kind_of(str(key))) is None:
            continue
        if keys.prompt and folded(key) == "instruction":  # the user has chosen another prompt in its place
            continue
        if kind in (_RESPONSE, _ANSWER):
            is_chosen = is_pair or keys.text not in (None, "text")
            if is_chosen or (kind is _ANSWER and messages[-1]["role"] == "assistant"):
                continue
        if _is_lost(kind, value, messages):
            fix = kind.fix.format(prompt=keys.setting("prompt"), response=keys.setting("response"))
            loss = f"{key!r} {kind.what}, and no message holds it"
            notes += keys.dropping.notes(record.where, {folded(key): loss}, fix)
    return notes


def _is_lost(kind: _Kind, value: Any, messages: list[dict[str, Any]]) -> bool:
    """Returns whether a field holds something that no message does.

    It tries the value both as it is and parsed, since a CSV cell holds a list as JSON, and so may a message.
    """
    parsed = parsed_if_json(value)
    if kind is _MEDIA:
        return isinstance(parsed, str | bytes | list | dict) and bool(parsed)
    held = "\n".join(strings_in(messages)).casefold()
    shortest = LONGEST_SWITCH + 1 if kind is _REASONING else 1
    return all(
        any(len(text.strip()) >= shortest and text.strip().casefold() not in held for text in strings_in(form))
        for form in (value, parsed)
    )


@functools.lru_cache(1024)
def _kind_of(key: str) -> _Kind | None:
    kinds = _MEDIA, _REASONING, _OF_THE_PROMPT, _RESPONSE, _ANSWER
    return next((kind for kind in kinds if re.fullmatch(kind.names, words_of(key))), None)
