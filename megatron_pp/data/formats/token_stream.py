"""A dataset as one stream of tokens with document boundaries, whatever files hold it."""

import bisect
import hashlib
import itertools
from collections.abc import Callable

import numpy as np

from megatron_pp.data.formats.stored_file import StoredArray
from megatron_pp.data.formats.url_file import UrlFile
from megatron_pp.errors import DataError

FULL_SCAN_TOKENS = 1 << 28
"""Larger datasets are sampled for their highest id; each batch is still checked as it is read."""
_SCAN_BLOCK = 1 << 20
_SEARCH_BLOCK = 512
_BLOCKS_BETWEEN_LANDMARKS = 64
_ID_PLACES, _ID_TOKENS, _ID_DOCUMENTS = 16, 1024, 16
"""Checkpoints hold content ids, so these never change."""
BUDGET_OF_AN_ID = 8 * _ID_PLACES * _ID_TOKENS
"""With this budget, `highest_id` samples the tokens that `content_id` has read anyway."""


class TokenStream:
    """By itself it has no index. It is one document, which `split_at` may cut after each such token."""

    num_documents = 1
    read_mask: Callable[[int, int], np.ndarray] | None = None
    """Whether each token of a range is a target. None if all are."""
    has_chats = False
    """Whether a window must keep a document whole."""
    split_at: int | None = None
    known_highest_id: int | None = None

    def __init__(self, name: str, tokens: StoredArray) -> None:
        """`name` is what messages call the dataset."""
        self.name, self._tokens, self.num_tokens = name, tokens, tokens.length
        self.is_remote = isinstance(tokens.file, UrlFile)
        self.scan_limit = FULL_SCAN_TOKENS
        self._landmarks = [(0, 0)]
        """The first token and the number of some blocks of documents that searches have seen, sorted."""

    def read(self, start: int, stop: int) -> np.ndarray:
        return self._tokens.read(start, stop).astype(np.int64)

    def document_starts(self, first: int, stop: int) -> np.ndarray:
        """Of each document in a range, which may include the one after the last."""
        return np.arange(first, stop) * (self.num_tokens // self.num_documents)

    def document_start(self, document: int) -> int:
        return int(self.document_starts(document, document + 1)[0])

    def document_at(self, token: int) -> int:
        """It guesses a block of documents by interpolation, since a bisection would cost a store 20 requests."""
        landmarks = self._landmarks
        after = bisect.bisect_right(landmarks, token, lo=1, key=lambda landmark: landmark[0])
        end = self.num_tokens, -(-self.num_documents // _SEARCH_BLOCK)
        (low_token, low), (high_token, high) = around = (*landmarks[after - 1 : after + 1], end)[:2]
        for turn in itertools.count(1):
            # Every third turn halves, which bounds the search however uneven the documents are.
            share = (token - low_token) / max(1, high_token - low_token) if turn % 3 else 0.5
            block = min(max(low + int(share * (high - low)), low), high - 1)
            first = block * _SEARCH_BLOCK
            starts = self.document_starts(first, min(first + _SEARCH_BLOCK + 1, self.num_documents))
            if token < starts[0] and block > low:
                high_token, high = int(starts[0]), block
            elif token >= starts[-1] and block + 1 < high:
                low_token, low = int(starts[-1]), block + 1
            else:
                break
        if min(block - around[0][1], around[1][1] - block) >= _BLOCKS_BETWEEN_LANDMARKS:
            # A new list, since other threads may be searching this one.
            self._landmarks = sorted([*self._landmarks, (int(starts[0]), block)])
        return first + int(starts[:_SEARCH_BLOCK].searchsorted(token, side="right")) - 1

    def document_numbers(self, start: int, stop: int) -> np.ndarray:
        """For each token from `start`, its document, counted from 0."""
        is_first = np.zeros(stop - start, dtype=bool)
        is_first[self.document_starts(self.document_at(start) + 1, self.document_at(stop - 1) + 1) - start] = True
        if self.split_at is not None:
            is_first[1:] |= self._tokens.read(start, stop - 1) == self.split_at
        return is_first.cumsum()

    def content_id(self) -> str:
        """From its sizes and from samples of its tokens, boundaries and mask. So a huge shard takes no longer."""
        parts = [np.array([self.num_tokens, self.num_documents])]
        for start, stop in sampled_ranges(self.num_tokens, _ID_PLACES, _ID_TOKENS):
            parts += [self.read(start, stop), *([self.read_mask(start, stop)] if self.read_mask else [])]
        parts += [self.document_starts(*places) for places in sampled_ranges(self.num_documents, 4, _ID_DOCUMENTS)]
        return hashlib.sha256(np.concatenate(parts).astype("<i8").tobytes()).hexdigest()[:20]

    @property
    def can_scan_fully(self) -> bool:
        return self.known_highest_id is not None or self.num_tokens <= self.scan_limit

    def highest_id(self, budget: int = FULL_SCAN_TOKENS) -> int:
        """Of a sample, if there are more tokens than `budget`."""
        if self.known_highest_id is not None:
            return self.known_highest_id
        ranges = [(start, start + _SCAN_BLOCK) for start in range(0, min(budget, self.num_tokens), _SCAN_BLOCK)]
        if self.num_tokens > budget:
            ranges = sampled_ranges(self.num_tokens, _ID_PLACES, max(1, budget // (8 * _ID_PLACES)))
        return max(self.highest_of(self._tokens.read(*places)) for places in ranges)

    def highest_of(self, tokens: np.ndarray) -> int:
        if tokens.min() < 0:
            raise DataError(f"{self.name} holds the negative token id {tokens.min()}", advice="preprocess it again")
        return int(tokens.max())

    def require_within(self, vocab_size: int, highest_id: int) -> None:
        if highest_id >= vocab_size:
            raise DataError(
                f"{self.name} holds token id {highest_id}, but model_cfg.vocab_size is {vocab_size}",
                advice=f"raise vocab_size to at least {highest_id + 1} in a model from scratch, grow a pretrained one "
                "with transformers' resize_token_embeddings, or use the tokenizer that the model was made for",
            )


def sampled_ranges(size: int, places: int, length: int) -> list[tuple[int, int]]:
    """Evenly spread, from the very start to the very end. Or the whole, if that is no more."""
    if size <= places * length:
        return [(0, size)]
    return [(start, start + length) for start in ((size - length) * place // (places - 1) for place in range(places))]
