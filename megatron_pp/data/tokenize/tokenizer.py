"""The tokenizers, which turn text into token ids and back: one for raw bytes, and one for Hugging Face's."""

import bisect
import contextlib
import functools
import hashlib
import itertools
import json
import operator
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from megatron_pp.config.data import RecordKeys, template_day
from megatron_pp.data.sft.chat_template import ChatTemplate
from megatron_pp.data.sft.response_patterns import Rendered
from megatron_pp.data.tokenize.tokenizer_loading import transformers_tokenizer
from megatron_pp.errors import DataError

KEY = "data_cfg.tokenizer"
_USUAL_END_TOKENS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[SEP]")
_PIECE_CHARS = 1 << 16
"""The size of the pieces that a long text is cut into. The `tokenizers` library needs over 100 bytes a character while
it encodes a text, and gives each text only one thread."""
_CALL_CHARS = 1 << 22
_BETWEEN_WORDS = re.compile(r"(?<=\w)[ \n](?=\w)|(?<=[.\u3002])\n")
_CONTEXT_CHARS = 64


class _AnyTokenizer:
    chat_template: ChatTemplate | None = None
    start_ids: list[int]
    added_tokens: dict[int, str]

    @property
    def start_text(self) -> str:
        """Returns the tokens that the tokenizer puts before each document, as text."""
        return "".join(self.added_tokens.get(number, "") for number in self.start_ids)

    def with_template_variables(self, keys: RecordKeys) -> RecordKeys:
        """Returns `keys`, extended to read those fields of a record that the chat template asks for."""
        return keys._replace(variables=self.chat_template.variables) if self.chat_template else keys


class ByteTokenizer(_AnyTokenizer):
    """A tokenizer whose tokens are UTF-8 bytes. The byte 255 never occurs in UTF-8, so it ends a document."""

    def __init__(self) -> None:
        self.vocab_size = 256
        self.source = "bytes"
        self.fingerprint = "bytes"
        self.end_token = "<|endoftext|>"
        self.end_id = 255
        self.start_ids: list[int] = []
        self.added_tokens = {self.end_id: self.end_token}
        self.special_ids = {self.end_id}

    def encode(self, texts: list[str]) -> list[np.ndarray]:
        return [np.frombuffer(text.encode(), dtype=np.uint8) for text in texts]

    def decode(self, ids: Sequence[int], keep_special: bool = False) -> str:
        end = self.end_token.encode() if keep_special else b""
        return b"".join(bytes([token]) if token < self.end_id else end for token in ids).decode(errors="replace")

    @functools.cached_property
    def base_vocab(self) -> dict[str, int]:
        """Returns the vocabulary as byte-level BPE spells it: printable bytes as themselves, others from U+0100 up."""
        import tokenizers

        printable = set(tokenizers.pre_tokenizers.ByteLevel.alphabet())
        stand_ins = map(chr, itertools.count(256))
        vocab = {chr(byte) if chr(byte) in printable else next(stand_ins): byte for byte in range(self.end_id)}
        return vocab | {self.end_token: self.end_id}

    def save(self, folder: Path) -> None:
        """Writes files that transformers' AutoTokenizer reads, as byte-level BPE with no merges."""
        import tokenizers

        tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(self.base_vocab, []))
        tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        tokenizer.decoder = tokenizers.decoders.ByteLevel()
        tokenizer.add_special_tokens([self.end_token])
        (folder / "tokenizer.json").write_text(tokenizer.to_str(), encoding="utf-8")
        config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": self.end_token}
        (folder / "tokenizer_config.json").write_text(json.dumps(config, indent=2) + "\n")


class HuggingFaceTokenizer(_AnyTokenizer):
    """Any tokenizer that transformers loads. Text goes straight to its `tokenizers` backend, where it has one."""

    def __init__(self, source: str, key: str = KEY, template_date: str | None = None) -> None:
        """Loads `source`, which the setting `key` named. The chat template prints `template_date`, or else today."""
        self.source = source
        self._key = key
        self._wrapped = wrapped = transformers_tokenizer(source, key)
        self._backend = getattr(wrapped, "backend_tokenizer", None)
        if self._backend is not None:  # saved limits would silently cut documents short
            self._backend.no_truncation()
            self._backend.no_padding()
        vocab = wrapped.get_vocab()
        self.vocab_size = max(vocab.values()) + 1
        wrapped.eos_token = wrapped.eos_token or next((token for token in _USUAL_END_TOKENS if token in vocab), None)
        if wrapped.eos_token not in vocab:
            raise DataError(
                f"{key}={source} has no end-of-document token",
                advice="name one as eos_token in its tokenizer_config.json",
            )
        self.end_token = wrapped.eos_token
        self.end_id = vocab[wrapped.eos_token]
        with self._explaining_errors():
            probe = wrapped("a", return_special_tokens_mask=True)
        leading_special_tokens = [*probe["special_tokens_mask"], 0].index(0)
        self.start_ids: list[int] = probe["input_ids"][:leading_special_tokens]
        """The tokens that the tokenizer puts before each document."""
        added = getattr(wrapped, "added_tokens_decoder", {})
        self.added_tokens: dict[int, str] = {number: token.content for number, token in added.items()}
        self.special_ids = {self.end_id, *(number for number, token in added.items() if token.special)}
        self.chat_template = ChatTemplate(wrapped, template_day(template_date)) if wrapped.chat_template else None

    @functools.cached_property
    def base_vocab(self) -> dict[str, int]:
        """Returns the vocabulary without the added tokens, of which a fine-tuned model's tokenizer often has more."""
        if self._backend is not None:
            return self._backend.get_vocab(with_added_tokens=False)
        return {
            token: number for token, number in self._wrapped.get_vocab().items() if number < self._wrapped.vocab_size
        }

    @functools.cached_property
    def fingerprint(self) -> str:
        """Returns a digest of everything that decides the tokens of a text."""
        rules = self._backend.to_str() if self._backend is not None else repr(sorted(self._wrapped.get_vocab().items()))
        return f"{hashlib.sha256(rules.encode()).hexdigest()}:{self.start_ids}:{self.end_id}"

    def save(self, folder: Path) -> None:
        self._wrapped.save_pretrained(folder)

    def encode(self, texts: list[str]) -> list[np.ndarray]:
        with self._explaining_errors():
            if self._backend is None:
                return [np.array(self._ids(text), dtype=np.int32) for text in texts]
            cut = [self._pieces(text) for text in texts]
            encoded = self._encode_pieces([piece for pieces in cut for piece in pieces])
            return [np.concatenate([next(encoded) for _ in pieces]) for pieces in cut]

    def encode_rendered(self, rendered: Rendered) -> tuple[np.ndarray, np.ndarray, set[int]]:
        """Returns a rendered chat's ids, whether each is a target, and the ids of its stop tokens.

        A token that straddles the edge of a span counts as inside it.
        """
        text = rendered.text
        with self._explaining_errors():
            if self._backend is None:
                ids = self._ids(text)
                ended_by = started_before = lambda at: len(self._ids(text[:at]))
            else:
                (encoding,) = self._backend.encode_batch([text], add_special_tokens=False)
                ids, offsets = encoding.ids, encoding.offsets
                ended_by = functools.partial(bisect.bisect_right, offsets, key=operator.itemgetter(1))
                started_before = functools.partial(bisect.bisect_left, offsets, key=operator.itemgetter(0))
        is_target = np.zeros(len(ids), dtype=bool)
        for start, stop in rendered.spans:
            is_target[ended_by(start) : started_before(stop)] = True
        return np.array(ids, dtype=np.int32), is_target, {ids[started_before(at) - 1] for at in rendered.stops}

    def _encode_pieces(self, pieces: list[str]) -> Iterator[np.ndarray]:
        assert self._backend is not None
        ends = itertools.accumulate(map(len, pieces))
        for _, group in itertools.groupby(zip(pieces, ends, strict=True), lambda pair: pair[1] // _CALL_CHARS):
            for encoding in self._backend.encode_batch_fast([piece for piece, _ in group], add_special_tokens=False):
                yield np.array(encoding.ids, dtype=np.int32)

    def _pieces(self, text: str) -> list[str]:
        """Cuts a long text into pieces, only at places where the tokens on both sides stay the same."""
        pieces = []
        start = 0
        for target in range(_PIECE_CHARS, len(text) - _CONTEXT_CHARS, _PIECE_CHARS):
            if not (gap := _BETWEEN_WORDS.search(text, target, target + _PIECE_CHARS // 2)):
                continue
            low = max(start, gap.start() - _CONTEXT_CHARS)
            high = gap.end() + _CONTEXT_CHARS
            joined = self._ids(text[low:high])
            # The gap goes to the right piece or to the left, or is dropped if the tokenizer puts a space before any
            # text.
            for stop, resume in ((gap.start(), gap.start()), (gap.end(), gap.end()), gap.span()):
                if self._ids(text[low:stop]) + self._ids(text[resume:high]) == joined:
                    pieces.append(text[start:stop])
                    start = resume
                    break
        return [*pieces, text[start:]]

    def _ids(self, text: str) -> list[int]:
        return self._wrapped.encode(text, add_special_tokens=False, verbose=False)

    @contextlib.contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # the library raises the base class
            raise DataError(
                f"{self._key}={self.source} cannot encode the text ({error})", advice="use another"
            ) from error

    def decode(self, ids: Sequence[int], keep_special: bool = False) -> str:
        return self._wrapped.decode(list(ids), skip_special_tokens=not keep_special)


Tokenizer = ByteTokenizer | HuggingFaceTokenizer


def load_tokenizer(name: str | None, key: str = KEY, template_date: str | None = None) -> Tokenizer:
    """Returns the tokenizer of a hub name, a folder or a file. No name, or "bytes", gives the byte tokenizer."""
    return ByteTokenizer() if name in (None, "bytes") else HuggingFaceTokenizer(str(name), key, template_date)
