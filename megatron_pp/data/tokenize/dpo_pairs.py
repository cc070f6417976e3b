"""Reads and tokenizes preference pairs, as for DPO. Each answer with its prompt is handled like any other chat."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from megatron_pp.config.data import Dropping, RecordKeys
from megatron_pp.data.formats.notes import Notes, warn_of
from megatron_pp.data.readers.chat import Chat, prompt_and_response
from megatron_pp.data.readers.documents import records_in
from megatron_pp.data.readers.fields import Fields, Record
from megatron_pp.data.readers.json_records import parsed_if_json
from megatron_pp.data.readers.records import CONVERSATION_KEYS, PROMPT_KEYS
from megatron_pp.data.readers.sources import find_source
from megatron_pp.data.sft.response_spans import common_length
from megatron_pp.data.tokenize.encoding import ChatFormat, encode
from megatron_pp.data.tokenize.tokenizer import Tokenizer
from megatron_pp.errors import DataError
from megatron_pp.kernels.loss.cross_entropy import NO_TARGET

_SIDES = "chosen", "rejected"


class PreferencePair(NamedTuple):
    """A chosen and a rejected answer, each a list of documents with `input_ids` and `targets`.

    An answer has one document, unless it has several turns.
    """

    where: str
    chosen: list[dict[str, list[int]]]
    rejected: list[dict[str, list[int]]]


def read_preference_pairs(
    data: str | Sequence[dict[str, Any]], tokenizer: Tokenizer, allow_dropping: Sequence[str] | None = None
) -> tuple[list[PreferencePair], ChatFormat]:
    """Returns the tokenized pairs, and the chat format that a model trained on them must be served with.

    `data` is a file, folder or glob of records, or the records themselves. See docs/reference/sft_and_chat_data.md.
    """
    dropping = Dropping(tuple(allow_dropping or ()), "data_cfg.source.allow_dropping=[{}]")
    keys = tokenizer.with_template_variables(RecordKeys(None, *_SIDES, dropping=dropping))
    pairs = []
    chat_format = ChatFormat()
    notes = Notes()
    for where, values in _records(data, keys):
        sides = []
        for chat in _chats(Fields(values, where), keys):
            encoded = encode(tokenizer, [chat])
            assert encoded.is_target is not None
            if encoded.is_target[0]:
                raise DataError(f"{where}: the prompt is empty", advice="fix or remove the record")
            edges = encoded.lengths.cumsum()[:-1]
            sides.append([*map(_document, np.split(encoded.tokens, edges), np.split(encoded.is_target, edges))])
            chat_format = chat_format.joined(encoded.chat_format)
            notes += encoded.notes
        pairs.append(PreferencePair(where, *sides))
    warn_of(data if isinstance(data, str) else "the preference pairs", notes)
    return pairs, chat_format


def _records(data: str | Sequence[dict[str, Any]], keys: RecordKeys) -> Iterator[Record]:
    if not isinstance(data, str):
        yield from ((f"pair {number}", record) for number, record in enumerate(data, 1))
        return
    source = find_source(data, prefer_folder=True)
    advice = "name a JSON, CSV, Parquet or Arrow file of pairs"
    if source.token_files:
        raise DataError(f"{source.token_files[0]} is already tokenized", advice=advice)
    for file in source.files:
        if (records := records_in(file, lambda _: None, keys)) is None:
            raise DataError(f"{file} holds no records", advice=advice)
        yield from records


def _chats(record: Fields, keys: RecordKeys) -> Iterator[Chat]:
    """Yields the prompt with the chosen answer, and then with the rejected one."""
    answers = [record.get(side) for side in _SIDES]
    if None in answers:
        raise record.error("it is not a pair; give it 'chosen' and 'rejected', as texts or as messages")
    answers = [_messages_if_any(answer) for answer in answers]
    prompt = _messages_if_any(record.get(*PROMPT_KEYS) or record.get(*CONVERSATION_KEYS) or record.get("input"))
    if all(isinstance(answer, list) and len(answer) > 1 for answer in answers):
        # Whole conversations begin with their prompt, whether or not it is given again beside them.
        shared = common_length(answers[0][:-1], answers[1][:-1])
        if shared and (not isinstance(prompt, list) or prompt[:1] == answers[0][:1]):
            prompt = answers[0][:shared]
            answers = [answer[shared:] for answer in answers]
    if prompt is None:
        raise record.error("it has no prompt; give it one, or make both answers conversations that begin alike")
    others = {key: value for key, value in record.values.items() if value is not prompt}
    for side, answer in zip(_SIDES, answers, strict=True):
        yield prompt_and_response(Fields(others | {"prompt": prompt, side: answer}, record.where), "prompt", side, keys)


def _messages_if_any(value: Any) -> Any:
    """Returns a value as a list of messages if it holds any, and else as it is.

    A CSV cell holds messages as JSON, and ShareGPT's data holds an answer as a single message.
    """
    parsed = parsed_if_json(value)
    messages = parsed if isinstance(parsed, list) else [parsed]
    is_chat = messages and all(isinstance(item, dict) and Fields(item, "").find("role", "from") for item in messages)
    return messages if is_chat else value


def _document(ids: np.ndarray, is_target: np.ndarray) -> dict[str, list[int]]:
    targets = np.where(is_target, ids.astype(np.int64), NO_TARGET)
    return {"input_ids": ids[:-1].tolist(), "targets": targets[1:].tolist()}
