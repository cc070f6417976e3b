"""Decides what a record holds: a text, a conversation, a prompt and its response, or token ids."""

from collections.abc import Iterable, Iterator

from megatron_pp.config.data import RecordKeys
from megatron_pp.data.formats.notes import Notes
from megatron_pp.data.readers.chat import SIDE_KEYS, Chat, conversation, prompt_and_response
from megatron_pp.data.readers.fields import Fields, Record, folded
from megatron_pp.data.readers.json_records import parsed_if_json
from megatron_pp.data.readers.loss_flags import KTO_LABEL_KEYS, looks_like_flag, marks_bad_example
from megatron_pp.data.readers.side_fields import is_side_field
from megatron_pp.data.readers.token_records import BESIDE_IDS_KEYS, IDS_KEY, Tokens, token_documents
from megatron_pp.errors import DataError

CONVERSATION_KEYS = ("messages", "conversations", "conversation")
PROMPT_KEYS = ("prompt", "instruction", "question", "query", "problem")
_RESPONSE_KEYS = ("response", "completion", "output", "answer", "solution")
_CONTENT_KEYS = (*CONVERSATION_KEYS, *PROMPT_KEYS, *_RESPONSE_KEYS, IDS_KEY)


def holds_content(keys: RecordKeys, field: str) -> bool:
    """Returns whether a field's name is one that a text, a chat or token ids are read from."""
    return folded(field) in {folded(name) for name in (keys.text, keys.prompt, keys.response, *_CONTENT_KEYS) if name}


def columns_to_read(keys: RecordKeys, names: list[str]) -> list[str]:
    """Returns the columns of a table that must be read. A column of images, say, matters only beside chats."""
    beside = {*SIDE_KEYS, *BESIDE_IDS_KEYS, *KTO_LABEL_KEYS, *map(folded, keys.variables)}
    has_chats = keys.named != RecordKeys().named or any(folded(name) in _CONTENT_KEYS for name in names)
    return [
        name
        for name in names
        if holds_content(keys, name)
        or folded(name) in beside
        or looks_like_flag(name, False)
        or (has_chats and is_side_field(name))
    ]


def read_records(records: Iterable[Record], keys: RecordKeys, notes: Notes) -> Iterator[str | Chat | Tokens]:
    """Yields the documents that the records hold, and counts in `notes` what is left out."""
    for where, values in records:
        record = Fields(values, where)
        document = _document(record, keys)
        if isinstance(document, list):
            yield from document
        elif isinstance(document, Chat) and marks_bad_example(record, keys.dropping, notes):
            notes["a response whose 'kto_tag' or 'label' is false, the mark of a bad one, is left out"] += 1
        elif document:
            if len(values) > 1:
                notes.update(_notes_on_unread_fields(record, document, keys))
            yield document


def _notes_on_unread_fields(record: Fields, document: str | Chat, keys: RecordKeys) -> list[str]:
    """Returns notes on a record's other content, which is not read. Leaving out responses must be allowed."""
    setting = keys.setting("text")
    if isinstance(document, str) and keys.text == "text" and (key := _key_of_responses(record)):
        loss = f"a record has both 'text' and {key!r}, and reading the first leaves the second out"
        return keys.dropping.notes(record.where, {key: loss}, f"set {setting} to none to train on the responses")
    if keys.text in (None, "text") and record.get(IDS_KEY):
        return [
            f"a record has {IDS_KEY!r} too, but its text is tokenized again; set {setting} to {IDS_KEY} to use those"
        ]
    return []


def _key_of_responses(record: Fields) -> str | None:
    """Returns the field that holds a conversation, or the response to a prompt, if there is one."""
    present = {folded(key) for key, value in record.values.items() if value}
    names = (*CONVERSATION_KEYS, *(_RESPONSE_KEYS if present & {*PROMPT_KEYS, "input"} else ()))
    return next((name for name in names if name in present), None)


def _document(record: Fields, keys: RecordKeys) -> str | Chat | list[Tokens]:
    """Returns what a record holds. It tries a text, a conversation, a prompt with its response, and then token ids."""
    if not (keys.prompt or keys.response):
        key = keys.text and record.find(keys.text)
        if key and not (record.values[key] == "" and keys.text == "text" and _key_of_responses(record)):
            return _named_field(record, key, keys)
        if keys.text not in (None, "text"):  # a field that the user named is never replaced by a guess
            raise _no_content_error(record, keys)
        if key := record.find(*CONVERSATION_KEYS, fix=f"set {keys.setting('text')} to the right one"):
            return conversation(record, key, keys)

    def find_side(side: str, named: str | None, usual: tuple[str, ...]) -> str | None:
        return record.find(*([named] if named else usual), fix=f"set {keys.setting(side)} to the right one")

    prompt = find_side("prompt", keys.prompt, PROMPT_KEYS)
    response = find_side("response", keys.response, _RESPONSE_KEYS)
    if not keys.prompt:
        prompt = prompt or record.find("input")
    if prompt is None or response is None:
        if not (keys.prompt or keys.response) and (key := record.find(IDS_KEY)):
            return token_documents(record, key)
        raise _no_content_error(record, keys)
    if prompt == response:
        raise record.error(f"{prompt!r} would be both prompt and response; name both fields, and different ones")
    return prompt_and_response(record, prompt, response, keys)


def _named_field(record: Fields, key: str, keys: RecordKeys) -> str | Chat | list[Tokens]:
    """Returns the token ids, the conversation or the text in one field, going by its name and its value."""
    value = record.values[key]
    items = value if isinstance(value, list) else []
    if folded(key) == IDS_KEY or (items and type(items[0]) is int):
        return token_documents(record, key)
    if any(isinstance(item, dict) for item in items) or (
        folded(key) in CONVERSATION_KEYS and parsed_if_json(value) is not value
    ):
        return conversation(record, key, keys)
    return record.text(key)


def _no_content_error(record: Fields, keys: RecordKeys) -> DataError:
    """Returns the error for a record with nothing to train on, which names the likeliest cause."""
    names = list(record.values)[:20]
    pair = f"{keys.setting('prompt')} and {keys.setting('response')}"
    if keys.prompt or keys.response or not keys.text:
        wanted = f"{keys.prompt or 'prompt'!r} and {keys.response or 'response'!r}"
        return record.error(f"no values for both {wanted} among {names}; fix the record, or set {pair}")
    if record.find("chosen") and record.find("rejected"):
        return record.error(
            f"is a preference pair, for DPO; to train on the chosen answers alone, set {keys.setting('response')} to "
            "chosen"
        )
    for key in record.values:
        if folded(key) == folded(keys.text) or (folded(key) in _CONTENT_KEYS and record.values[key] is None):
            return record.error(f"{key!r} is null, not a string; fix or remove the record")
    if keys.text == "text" and any(folded(key) in (*PROMPT_KEYS, *_RESPONSE_KEYS) for key in record.values):
        return record.error(
            f"has only one of a prompt and a response among {names}; fix the record, or set {keys.setting('text')}, "
            f"or {pair}"
        )
    for key, value in record.values.items():
        if isinstance(value, list) and value and isinstance(value[0], dict) and _has_content(value[0], keys):
            return record.error(f"{key!r} seems to hold the records; save that list alone, or one record on each line")
    return record.error(
        f"no field {keys.text!r} among {names}; set {keys.setting('text')} to the one with the text or the messages, "
        f"or set {pair}"
    )


def _has_content(values: dict[str, object], keys: RecordKeys) -> bool:
    """Returns whether an object looks like a record. A message may have a `text` too, but it also has a speaker."""
    return any(holds_content(keys, key) for key in values) and not values.keys() & {"role", "from"}
