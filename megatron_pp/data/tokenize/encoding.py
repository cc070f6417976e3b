"""Tokenizes a batch of documents: texts, chats with their loss masks, and records that are token ids already."""

from typing import NamedTuple

import numpy as np

from megatron_pp.data.formats.notes import Notes
from megatron_pp.data.readers.chat import Chat, Message
from megatron_pp.data.readers.documents import Document, Part
from megatron_pp.data.readers.token_records import Tokens
from megatron_pp.data.sft import default_template, response_spans
from megatron_pp.data.sft.default_template import DefaultFormat, format_for_both
from megatron_pp.data.tokenize.tokenizer import HuggingFaceTokenizer, Tokenizer
from megatron_pp.errors import DataError

_NO_TEMPLATE = (
    "the tokenizer has no chat template, so a prompt is joined to its response as it is, "
    "and a conversation gets 'User:' and 'Assistant:' lines"
)


class ChatFormat(NamedTuple):
    """The stop tokens and the chat format that a model must be served with, after it has been trained on some data."""

    stop_ids: frozenset[int] = frozenset()
    """The tokens that end the data's texts and responses."""
    own_format: DefaultFormat | None = None
    """The default format that the data's chats were given, if the tokenizer has no chat template."""

    def joined(self, other: "ChatFormat") -> "ChatFormat":
        return ChatFormat(self.stop_ids | other.stop_ids, format_for_both(self.own_format, other.own_format))


class Encoded(NamedTuple):
    """A batch of tokenized sequences, laid end to end. A sequence is a document, or one part of a long text."""

    tokens: np.ndarray
    lengths: np.ndarray
    ends_document: np.ndarray
    is_target: np.ndarray | None
    """Whether each token is a target. It is None if all are."""
    chat_format: ChatFormat
    notes: Notes
    has_given_ids: bool
    """Whether any record was pre-tokenized."""


class _Sequence(NamedTuple):
    pieces: list[np.ndarray]
    ends_document: bool = True
    is_target: np.ndarray | None = None


def encode(tokenizer: Tokenizer, documents: list[Document]) -> Encoded:
    """Tokenizes the documents, and adds the start and end tokens that they need."""
    encoder = _Encoder(tokenizer)
    texts = [encoder.without_end(document) for document in documents if isinstance(document, Part)]
    bodies = iter(tokenizer.encode(texts))
    sequences = []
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
    chat_format = encoder.chat_format.joined(ChatFormat(frozenset(encoder.stop_ids)))
    return Encoded(tokens, lengths, ends, is_target, chat_format, encoder.notes, has_given_ids)


def usual_stop_ids(tokenizer: Tokenizer) -> set[int]:
    """Returns the stop tokens for data that recorded none: the end token, and the chat template's end of a response."""
    messages = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "a"}]
    try:
        return {tokenizer.end_id, *encode(tokenizer, [Chat(messages, [1], {}, "", [])]).chat_format.stop_ids}
    except DataError:
        return {tokenizer.end_id}


class _Encoder:
    """Turns documents into sequences, and collects their stop tokens and notes.

    A text that was rendered beforehand has its start and end tokens already, and does not get them twice.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._start = np.array(tokenizer.start_ids, np.int32)
        self._end = np.array([tokenizer.end_id], np.int32)
        self.stop_ids: set[int] = set()
        self.chat_format = ChatFormat()
        self.notes = Notes()

    def without_end(self, part: Part) -> str:
        """Returns a part's text without the end token that it may already have."""
        end = self._tokenizer.end_token
        is_ended = part.ends_document and end in part.text[-len(end) - 8 :] and part.text.rstrip().endswith(end)
        return part.text.rstrip().removesuffix(end) if is_ended and self._tokenizer.source != "bytes" else part.text

    def _start_for(self, ids: np.ndarray) -> np.ndarray:
        """Returns the start tokens to put before `ids`, which are none if it begins with them."""
        is_started = len(self._start) and ids[: len(self._start)].tolist() == self._tokenizer.start_ids
        return self._start[:0] if is_started else self._start

    def text(self, part: Part, body: np.ndarray) -> _Sequence:
        self.stop_ids.add(self._tokenizer.end_id)
        pieces = [self._start_for(body), body] if part.starts_document else [body]
        if part.ends_document:
            pieces.append(self._end)
        return _Sequence(pieces, part.ends_document)

    def chat(self, chat: Chat) -> list[_Sequence]:
        self.notes.update(chat.notes)
        tokenizer = self._tokenizer
        chat = chat._replace(messages=[self._without_start_and_end(message) for message in chat.messages])
        if not isinstance(tokenizer, HuggingFaceTokenizer):
            return [self._in_default_format(chat)]
        if tokenizer.chat_template is None:
            self.notes[_NO_TEMPLATE] += 1
            return [self._in_default_format(chat)]
        sequences = []
        for rendered in response_spans.render(tokenizer.chat_template, chat, self.notes):
            ids, is_target, stop_ids = tokenizer.encode_rendered(rendered)
            self.stop_ids |= stop_ids
            sequences.append(_Sequence([ids], is_target=is_target))
        return sequences

    def _without_start_and_end(self, message: Message) -> Message:
        if not isinstance(content := message.get("content"), str):
            return message
        return message | {"content": self.without_end(Part(content)).removeprefix(self._tokenizer.start_text)}

    def _in_default_format(self, chat: Chat) -> _Sequence:
        self.stop_ids.add(self._tokenizer.end_id)
        self.chat_format = self.chat_format.joined(ChatFormat(own_format=default_template.format_of(chat)))
        pieces = [(self._start, False)]
        for prompt_text, response_text, is_trained in default_template.exchanges(chat, self.notes):
            # They are encoded separately, so that the prompt has the same tokens as when the model is served.
            (prompt,) = self._tokenizer.encode([prompt_text])
            (response,) = self._tokenizer.encode([response_text])
            pieces += [(prompt, False), (response, is_trained), (self._end, is_trained)]
        is_target = np.repeat([trained for _, trained in pieces], [len(ids) for ids, _ in pieces])
        return _Sequence([ids for ids, _ in pieces], is_target=is_target)
