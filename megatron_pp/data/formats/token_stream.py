"""A dataset as one stream of tokens with document boundaries, whatever files hold it."""

import bisect
import hashlib
import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from megatron_pp.data.formats.stored_file import StoredArray
from megatron_pp.data.formats.url_file import UrlFile
from megatron_pp.errors import DataError

FULL_SCAN_TOKENS = 1 << 28
"""The most tokens that are scanned for the highest id. More are sampled, and each batch is checked when it is read."""
_SCAN_BLOCK = 1 << 20
_SEARCH_BLOCK = 512
_BLOCKS_BETWEEN_LANDMARKS = 64
# Checkpoints hold content ids, so these three must never change.
_ID_PLACES = 16
_ID_TOKENS = 1024
_ID_DOCUMENTS = 16
BUDGET_OF_AN_ID = 8 * _ID_PLACES * _ID_TOKENS
"""The budget with which `highest_id` samples only the tokens that `content_id` has read anyway."""


class _Landmark(NamedTuple):
    """A block of documents whose first token is known."""

    token: int
    block: int


class TokenStream:
    """The tokens of a dataset, and where its documents start.

    This base class is for files with no index. They have one document, or `num_documents` of equal length.
    """

    num_documents = 1
    read_mask: Callable[[int, int], np.ndarray] | None = None
    """A function that returns whether each token of a range is a target. It is None if all tokens are."""
    has_chats = False
    """Whether the documents are chats, which a window must keep whole."""
    split_at: int | None = None
    """The id of a token after which `document_numbers` starts a new document, in a file with no index."""
    known_highest_id: int | None = None

    def __init__(self, name: str, tokens: StoredArray) -> None:
        """Takes the dataset's name in messages, and its tokens."""
        self.name = name
        self._tokens = tokens
        self.num_tokens = tokens.length
        self.is_remote = isinstance(tokens.file, UrlFile)
        self.scan_limit = FULL_SCAN_TOKENS
        self._landmarks = [_Landmark(0, 0)]
        """Some of the blocks that earlier searches have found, in order. They narrow later searches."""

    def read(self, start: int, stop: int) -> np.ndarray:
        return self._tokens.read(start, stop).astype(np.int64)

    def document_starts(self, first: int, stop: int) -> np.ndarray:
        """Returns the first token of documents `first` to `stop`. The range may include the one after the last."""
        return np.arange(first, stop) * (self.num_tokens // self.num_documents)

    def document_start(self, document: int) -> int:
        return int(self.document_starts(document, document + 1)[0])

    def document_at(self, token: int) -> int:
        """Returns the document that holds a token.

        It searches the blocks of the index by interpolation, since a bisection would cost 20 requests to a store.
        """
        landmarks = self._landmarks
        after = bisect.bisect_right(landmarks, token, lo=1, key=lambda landmark: landmark.token)
        end = _Landmark(self.num_tokens, -(-self.num_documents // _SEARCH_BLOCK))
        below = landmarks[after - 1]
        above = landmarks[after] if after < len(landmarks) else end
        low_token, low = below
        high_token, high = above
        for turn in itertools.count(1):
            # Every third guess bisects, which bounds the search however uneven the documents are.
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
        if min(block - below.block, above.block - block) >= _BLOCKS_BETWEEN_LANDMARKS:
            # The list is replaced and not changed, since other threads may be searching it.
            self._landmarks = sorted([*self._landmarks, _Landmark(int(starts[0]), block)])
        return first + int(starts[:_SEARCH_BLOCK].searchsorted(token, side="right")) - 1

    def document_numbers(self, start: int, stop: int) -> np.ndarray:
        """Returns the document of each of the tokens `start` to `stop`, counting the first token's as 0."""
        is_first = np.zeros(stop - start, dtype=bool)
        is_first[self.document_starts(self.document_at(start) + 1, self.document_at(stop - 1) + 1) - start] = True
        if self.split_at is not None:
            is_first[1:] |= self._tokens.read(start, stop - 1) == self.split_at
        return is_first.cumsum()

    def content_id(self) -> str:
        """Returns a digest of the sizes, and of samples of the tokens, boundaries and mask. It is quick at any size."""
        parts = [np.array([self.num_tokens, self.num_documents])]
        for start, stop in sampled_ranges(self.num_tokens, _ID_PLACES, _ID_TOKENS):
            parts.append(self.read(start, stop))
            if self.read_mask:
                parts.append(self.read_mask(start, stop))
        parts += [self.document_starts(*places) for places in sampled_ranges(self.num_documents, 4, _ID_DOCUMENTS)]
        return hashlib.sha256(np.concatenate(parts).astype("<i8").tobytes()).hexdigest()[:20]

    @property
    def can_scan_fully(self) -> bool:
        return self.known_highest_id is not None or self.num_tokens <= self.scan_limit

    def highest_id(self, budget: int = FULL_SCAN_TOKENS) -> int:
        """Returns the highest token id. If there are more tokens than `budget`, it looks only at a sample."""
        if self.known_highest_id is not None:
            return self.known_highest_id
        ranges = [(start, start + _SCAN_BLOCK) for start in range(0, min(budget, self.num_tokens), _SCAN_BLOCK)]
        if self.num_tokens > budget:
            ranges = sampled_ranges(self.num_tokens, _ID_PLACES, max(1, budget // (8 * _ID_PLACES)))
        return max(self.highest_of(self._tokens.read(*places)) for places in ranges)

    def highest_of(self, tokens: np.ndarray) -> int:
        """Returns the highest of some of the stream's tokens, and raises DataError if one is negative."""
        if tokens.min() < 0:
            raise DataError(f"{self.name} holds the negative token id {tokens.min()}", advice="preprocess it again")
        return int(tokens.max())

    def require_within(self, vocab_size: int, highest_id: int) -> None:
        """Raises DataError if `highest_id` is outside the model's vocabulary."""
        if highest_id >= vocab_size:
            raise DataError(
                f"{self.name} holds token id {highest_id}, but model_cfg.vocab_size is {vocab_size}",
                advice=f"raise vocab_size to at least {highest_id + 1} in a model from scratch, grow a pretrained one "
                "with transformers' resize_token_embeddings, or use the tokenizer that the model was made for",
            )


def sampled_ranges(size: int, places: int, length: int) -> list[tuple[int, int]]:
    """Returns `places` ranges of `length`, spread evenly from 0 to `size`, or one range of all if that is no longer."""
    if size <= places * length:
        return [(0, size)]
    starts = ((size - length) * place // (places - 1) for place in range(places))
    return [(start, start + length) for start in starts]
