"""Turns a batch of documents into tokens."""

import json
from typing import NamedTuple

import numpy as np

from megatron_pp.data.chat import Chat, text_fields
from megatron_pp.data.documents import Document, Part
from megatron_pp.data.notes import Notes
from megatron_pp.data.token_records import Tokens
from megatron_pp.data.tokenizer import HuggingFaceTokenizer, Tokenizer
from megatron_pp.errors import DataError

_NO_TEMPLATE = (
    "the tokenizer has no chat template, so a prompt is joined to its response as it is, "
    "and a conversation gets 'User:' and 'Assistant:' lines"
)


class Encoded(NamedTuple):
    """Sequences, end to end. A sequence is a document, or one part of a long text."""

    tokens: np.ndarray
    lengths: np.ndarray
    ends_document: np.ndarray
    is_target: np.ndarray | None
    """For each token. None if all are."""
    stop_ids: set[int]
    """The tokens that end its texts and responses."""
    notes: Notes
    has_given_ids: bool


class _Sequence(NamedTuple):
    pieces: list[np.ndarray]
    ends_document: bool = True
    is_target: np.ndarray | None = None


def encode(tokenizer: Tokenizer, documents: list[Document]) -> Encoded:
    encoder = _Encoder(tokenizer)
    texts = [encoder.without_end(document) for document in documents if isinstance(document, Part)]
    bodies, sequences = iter(tokenizer.encode(texts)), []
    for document in documents:
        if isinstance(document, Part):
            sequences.append(encoder.text(document, next(bodies)))
        elif isinstance(document, Tokens):
            sequences.append(_Sequence([document.ids], is_target=document.is_target))
        else:
            sequences += encoder.chat(document)
    lengths = np.array([sum(map(len, sequence.pieces)) for sequence in sequences], dtype=np.int32)
    is_target = None
    if any(sequence.is_target is not None for sequence in sequences):
        masks = zip((sequence.is_target for sequence in sequences), lengths, strict=True)
        is_target = np.concatenate([np.ones(length, dtype=bool) if mask is None else mask for mask, length in masks])
    tokens = np.concatenate([piece for sequence in sequences for piece in sequence.pieces])
    ends = np.array([sequence.ends_document for sequence in sequences])
    has_given_ids = any(isinstance(document, Tokens) for document in documents)
    return Encoded(tokens, lengths, ends, is_target, encoder.stop_ids, encoder.notes, has_given_ids)


def usual_stop_ids(tokenizer: Tokenizer) -> set[int]:
    """For data that recorded none: the end token, and whatever the chat template ends a response with."""
    messages = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "a"}]
    try:
        return {tokenizer.end_id} | encode(tokenizer, [Chat(messages, [1], {}, "", [])]).stop_ids
    except DataError:
        return {tokenizer.end_id}


class _Encoder:
    """A text that was rendered beforehand has its start and end tokens already, and does not get them twice."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._start, self._end = np.array(tokenizer.start_ids, np.int32), np.array([tokenizer.end_id], np.int32)
        self.stop_ids: set[int] = set()
        self.notes = Notes()

    def without_end(self, part: Part) -> str:
        end = self._tokenizer.end_token
        is_ended = part.ends_document and end in part.text[-len(end) - 8 :] and part.text.rstrip().endswith(end)
        return part.text.rstrip().removesuffix(end) if is_ended and self._tokenizer.source != "bytes" else part.text

    def _start_for(self, ids: np.ndarray) -> np.ndarray:
        is_started = len(self._start) and ids[: len(self._start)].tolist() == self._tokenizer.start_ids
        return self._start[:0] if is_started else self._start

    def text(self, part: Part, body: np.ndarray) -> _Sequence:
        self.stop_ids.add(self._tokenizer.end_id)
        pieces = [self._start_for(body)] * part.starts_document + [body] + [self._end] * part.ends_document
        return _Sequence(pieces, part.ends_document)

    def chat(self, chat: Chat) -> list[_Sequence]:
        self.notes.update(chat.notes)
        tokenizer = self._tokenizer
        if not isinstance(tokenizer, HuggingFaceTokenizer):
            return [self._without_template(chat)]
        if tokenizer.chat_template is None:
            self.notes[_NO_TEMPLATE] += 1
            return [self._without_template(chat)]
        sequences = []
        for rendered in tokenizer.chat_template.render(self._without_marks(chat), self.notes):
            ids, spans = tokenizer.encode_rendered(rendered)
            is_target = np.zeros(len(ids), dtype=bool)
            for start, stop in spans:
                is_target[start:stop] = True
                # A template's own marks may take in the line break after a turn's end.
                ending = [it for it in ids[max(start, stop - 2) : stop].tolist() if it in tokenizer.special_ids]
                self.stop_ids.update(ending[-1:])
            sequences.append(_Sequence([ids], is_target=is_target))
        end = tokenizer.end_token
        if any(end in message["content"].rstrip().removesuffix(end) for message in chat.messages):
            self.notes[f"a message holds {end}, as if it had been through a template already"] += 1
        return sequences

    def _without_marks(self, chat: Chat) -> Chat:
        start = self._tokenizer.added_tokens.get(next(iter(self._tokenizer.start_ids), -1), "")
        contents = [self.without_end(Part(message["content"])).removeprefix(start) for message in chat.messages]
        pairs = zip(chat.messages, contents, strict=True)
        return chat._replace(messages=[message | {"content": content} for message, content in pairs])

    def _without_template(self, chat: Chat) -> _Sequence:
        """A pair is joined as it is. A conversation gets `User:` and `Assistant:` lines."""
        self.stop_ids.add(self._tokenizer.end_id)
        pieces = [(self._start, False)]
        pending = "".join(
            f"{name.capitalize()}:\n{_json(chat.variables[name])}\n\n"
            for name in ("tools", "documents")
            if name in chat.variables
        )
        for index, message in enumerate(self._without_marks(chat).messages):
            calls = [_json(call["function"]) for call in message.get("tool_calls", ())]
            content = "\n".join(filter(None, [message["content"], *calls]))
            for field in text_fields(message):
                if field != "content":
                    self.notes[f"the {field} of a message is left out, since there is no chat template"] += 1
            if not chat.is_pair:
                pending += f"{message['role'].capitalize()}:\n"
            if message["role"] == "assistant":
                # Apart, so that the prompt has the tokens that it will have when the response is yet to come.
                (prompt,), (response,) = self._tokenizer.encode([pending]), self._tokenizer.encode([content])
                pieces += [(prompt, False), (response, index in chat.responses), (self._end, index in chat.responses)]
                pending = ""
            else:
                pending += content if chat.is_pair else f"{content}\n\n"
        is_target = np.repeat([trained for _, trained in pieces], [len(ids) for ids, _ in pieces])
        return _Sequence([ids for ids, _ in pieces], is_target=is_target)


def _json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
