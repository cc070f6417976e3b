"""Text to token ids and back."""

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
"""The library needs over 100 bytes a character while it encodes a text, and gives each text one thread."""
_CALL_CHARS = 1 << 22
_BETWEEN_WORDS = re.compile(r"(?<=\w)[ \n](?=\w)|(?<=[.\u3002])\n")
_CONTEXT_CHARS = 64


class _AnyTokenizer:
    chat_template: ChatTemplate | None = None
    start_ids: list[int]
    added_tokens: dict[int, str]

    @property
    def start_text(self) -> str:
        """The tokens that it puts before each document, as text."""
        return "".join(self.added_tokens.get(number, "") for number in self.start_ids)

    def with_template_variables(self, keys: RecordKeys) -> RecordKeys:
        """Returns `keys`, so that they also read those fields of a record that the chat template asks for."""
        return keys._replace(variables=self.chat_template.variables) if self.chat_template else keys


class ByteTokenizer(_AnyTokenizer):
    """UTF-8 bytes. 255 never occurs in UTF-8, so it can end a document."""

    def __init__(self) -> None:
        self.vocab_size, self.source, self.fingerprint = 256, "bytes", "bytes"
        self.end_token, self.end_id = "<|endoftext|>", 255
        self.start_ids: list[int] = []
        self.added_tokens, self.special_ids = {self.end_id: self.end_token}, {self.end_id}

    def encode(self, texts: list[str]) -> list[np.ndarray]:
        return [np.frombuffer(text.encode(), dtype=np.uint8) for text in texts]

    def decode(self, ids: Sequence[int], keep_special: bool = False) -> str:
        end = self.end_token.encode() * keep_special
        return b"".join(bytes([token]) if token < self.end_id else end for token in ids).decode(errors="replace")

    @functools.cached_property
    def base_vocab(self) -> dict[str, int]:
        """As byte-level BPE spells bytes: printable ones as themselves, the others as characters from 256 up."""
        import tokenizers

        printable, stand_ins = set(tokenizers.pre_tokenizers.ByteLevel.alphabet()), map(chr, itertools.count(256))
        vocab = {chr(byte) if chr(byte) in printable else next(stand_ins): byte for byte in range(self.end_id)}
        return vocab | {self.end_token: self.end_id}

    def save(self, folder: Path) -> None:
        """In files that transformers' AutoTokenizer reads: byte-level BPE with no merges."""
        import tokenizers

        tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(self.base_vocab, []))
        tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        tokenizer.decoder = tokenizers.decoders.ByteLevel()
        tokenizer.add_special_tokens([self.end_token])
        (folder / "tokenizer.json").write_text(tokenizer.to_str(), encoding="utf-8")
        config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": self.end_token}
        (folder / "tokenizer_config.json").write_text(json.dumps(config, indent=2) + "\n")


class HuggingFaceTokenizer(_AnyTokenizer):
    """Whatever transformers loads. Text goes straight to the `tokenizers` library beneath it, where there is one."""

    def __init__(self, source: str, key: str = KEY, template_date: str | None = None) -> None:
        """`key` is the setting that named `source`. The chat template prints `template_date`, else today's."""
        self.source, self._key = source, key
        self._theirs = theirs = transformers_tokenizer(source, key)
        self._backend = getattr(theirs, "backend_tokenizer", None)
        if self._backend is not None:  # saved limits would silently cut documents short
            self._backend.no_truncation()
            self._backend.no_padding()
        vocab = theirs.get_vocab()
        self.vocab_size = max(vocab.values()) + 1
        theirs.eos_token = theirs.eos_token or next((token for token in _USUAL_END_TOKENS if token in vocab), None)
        if theirs.eos_token not in vocab:
            raise DataError(
                f"{key}={source} has no end-of-document token",
                advice="name one as eos_token in its tokenizer_config.json",
            )
        self.end_token, self.end_id = theirs.eos_token, vocab[theirs.eos_token]
        with self._reporting():
            probe = theirs("a", return_special_tokens_mask=True)
        self.start_ids: list[int] = probe["input_ids"][: [*probe["special_tokens_mask"], 0].index(0)]
        """What the tokenizer puts before each document."""
        added = getattr(theirs, "added_tokens_decoder", {})
        self.added_tokens: dict[int, str] = {number: token.content for number, token in added.items()}
        self.special_ids = {self.end_id, *(number for number, token in added.items() if token.special)}
        self.chat_template = ChatTemplate(theirs, template_day(template_date)) if theirs.chat_template else None

    @functools.cached_property
    def base_vocab(self) -> dict[str, int]:
        """Without the added tokens, which a tuned model's tokenizer often has more of."""
        if self._backend is not None:
            return self._backend.get_vocab(with_added_tokens=False)
        return {token: number for token, number in self._theirs.get_vocab().items() if number < self._theirs.vocab_size}

    @functools.cached_property
    def fingerprint(self) -> str:
        """Of all that decides the tokens of a text."""
        rules = self._backend.to_str() if self._backend is not None else repr(sorted(self._theirs.get_vocab().items()))
        return f"{hashlib.sha256(rules.encode()).hexdigest()}:{self.start_ids}:{self.end_id}"

    def save(self, folder: Path) -> None:
        self._theirs.save_pretrained(folder)

    def encode(self, texts: list[str]) -> list[np.ndarray]:
        with self._reporting():
            if self._backend is None:
                return [np.array(self._ids(text), dtype=np.int32) for text in texts]
            cut = [self._pieces(text) for text in texts]
            encoded = self._encode_pieces([piece for pieces in cut for piece in pieces])
            return [np.concatenate([next(encoded) for _ in pieces]) for pieces in cut]

    def encode_rendered(self, rendered: Rendered) -> tuple[np.ndarray, np.ndarray, set[int]]:
        """Returns the ids, which of them are targets, and the stops. A token that straddles a span's edge is in it."""
        text = rendered.text
        with self._reporting():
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
        """Cuts a long text only where the tokens on both sides stay what they were."""
        pieces, start = [], 0
        for target in range(_PIECE_CHARS, len(text) - _CONTEXT_CHARS, _PIECE_CHARS):
            if not (gap := _BETWEEN_WORDS.search(text, target, target + _PIECE_CHARS // 2)):
                continue
            low, high = max(start, gap.start() - _CONTEXT_CHARS), gap.end() + _CONTEXT_CHARS
            joined = self._ids(text[low:high])
            # The gap goes right, goes left, or is dropped, for tokenizers that put a space before every text.
            for stop, resume in ((gap.start(), gap.start()), (gap.end(), gap.end()), gap.span()):
                if self._ids(text[low:stop]) + self._ids(text[resume:high]) == joined:
                    pieces.append(text[start:stop])
                    start = resume
                    break
        return [*pieces, text[start:]]

    def _ids(self, text: str) -> list[int]:
        return self._theirs.encode(text, add_special_tokens=False, verbose=False)

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # the library raises the base class
            raise DataError(
                f"{self._key}={self.source} cannot encode the text ({error})", advice="use another"
            ) from error

    def decode(self, ids: Sequence[int], keep_special: bool = False) -> str:
        return self._theirs.decode(list(ids), skip_special_tokens=not keep_special)


Tokenizer = ByteTokenizer | HuggingFaceTokenizer


def load_tokenizer(name: str | None, key: str = KEY, template_date: str | None = None) -> Tokenizer:
    return ByteTokenizer() if name in (None, "bytes") else HuggingFaceTokenizer(str(name), key, template_date)
