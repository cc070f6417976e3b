"""Cuts a stream of documents into sequences of one length, or what an epoch has left of it into those of another.

A slot is a token together with its successor, the target. Windows are ranges of slots, so neighbours share a token.
"""

import array
import bisect
import functools
from collections.abc import Iterator

import numpy as np

from megatron_pp.data.formats.token_stream import TokenStream
from megatron_pp.data.loader.sample_order import Unshuffle, shuffled

Span = tuple[int, int]
"""The first slot, and the one after the last."""
_BLOCK_WINDOWS = 1024
CUT_CHATS = "cut"
"""In place of a value of `data_cfg.long_chats`: a chat is cut as a text is. Only runs of earlier releases do that."""


class Slots:
    """Some of a stream's slots, numbered again from 0 in the order of the file. This class is all of them."""

    def count_below(self, slot: int) -> int:
        return slot

    def spans(self, start: int, stop: int) -> list[Span]:
        """Where a range of these numbers is in the stream."""
        return [(start, stop)]


class Windows:
    """One epoch's windows over tokens `start` to `stop`, in the order that `seed` gives them."""

    def __init__(self, start: int, stop: int, seq_len: int, slots: Slots | None = None) -> None:
        self.slots, self.seq_len, self._start = slots or Slots(), seq_len, start
        self.end = max(start, self.slots.count_below(stop - 1))
        self.count = -(-(self.end - start) // seq_len)

    def spans(self, sample: int, seed: int) -> list[Span]:
        start = self._start + shuffled(sample, self.count, seed) * self.seq_len
        return self.slots.spans(start, min(start + self.seq_len, self.end))

    def rest(self, taken: int, seed: int, stop: int, seq_len: int, long_chats: str) -> "Windows":
        """New windows over all that the first `taken` samples have not trained on. `stop` may have moved too."""
        return Windows(0, stop, seq_len, _Unseen(self, taken, seed))


class _Unseen(Slots):
    """It keeps a count for each block of windows, not a list, and works those out only when it is first read."""

    def __init__(self, windows: Windows, taken: int, seed: int) -> None:
        self._windows, self._taken, self._seed = windows, taken, seed

    @functools.cached_property
    def _unshuffle(self) -> Unshuffle:
        return Unshuffle(self._windows.count, self._seed)

    def _sizes(self, block: int) -> np.ndarray:
        """The unseen slots of each window in a block."""
        old = self._windows
        numbers = np.arange(block * _BLOCK_WINDOWS, min((block + 1) * _BLOCK_WINDOWS, old.count))
        return np.minimum(old.seq_len, old.end - numbers * old.seq_len) * (self._unshuffle(numbers) >= self._taken)

    @functools.cached_property
    def _before_block(self) -> np.ndarray:
        return np.cumsum([0, *(self._sizes(block).sum() for block in range(-(-self._windows.count // _BLOCK_WINDOWS)))])

    @functools.cached_property
    def _seen(self) -> int:
        old = self._windows
        has_last = self._unshuffle(np.array([old.count - 1]))[0] < self._taken
        return self._taken * old.seq_len - int(has_last) * (old.count * old.seq_len - old.end)

    def count_below(self, slot: int) -> int:
        old = self._windows
        if (number := old.slots.count_below(slot)) >= old.end:
            return number - self._seen
        window, within = divmod(number, old.seq_len)
        block, index = divmod(window, _BLOCK_WINDOWS)
        sizes = self._sizes(block)
        return int(self._before_block[block] + sizes[:index].sum() + min(within, sizes[index]))

    def spans(self, start: int, stop: int) -> list[Span]:
        spans: list[Span] = []
        for low, high in (span for old in self._old_ranges(start, stop) for span in self._windows.slots.spans(*old)):
            spans.append((spans.pop()[0] if spans and spans[-1][1] == low else low, high))
        return spans

    def _old_ranges(self, start: int, stop: int) -> Iterator[Span]:
        before = self._before_block
        while start < min(stop, before[-1]):
            block = int(before.searchsorted(start, side="right")) - 1
            sizes = self._sizes(block)
            ends = before[block] + sizes.cumsum()
            while start < min(stop, ends[-1]):
                index = int(ends.searchsorted(start, side="right"))
                low = (block * _BLOCK_WINDOWS + index) * self._windows.seq_len + int(start - ends[index] + sizes[index])
                length = min(stop, int(ends[index])) - start
                yield low, low + length
                start += length
        if start < stop:  # these were held out then
            yield start + self._seen, stop + self._seen


class WholeDocumentWindows:
    """For chats, where a cut would part a response from its prompt. Each window takes the next documents that fit.

    A longer chat is truncated or left out, as `long_chats` says. A longer document with no prompt is cut.
    `start` and `stop` are document boundaries.
    """

    def __init__(
        self, stream: TokenStream, start: int, stop: int, seq_len: int, long_chats: str, seen: np.ndarray | None = None
    ) -> None:
        """`seen` has the sorted spans to leave out."""
        self._stream, self._seen = stream, seen
        edges = stream.document_starts(stream.document_at(start), stream.document_at(stop - 1) + 2)
        firsts, lengths = (edges[:-1], np.diff(edges)) if seen is None else _unseen_pieces(edges, seen)
        documents = edges.searchsorted(firsts, side="right") - 1
        is_rest = firsts != edges[documents]
        # These would have a window that starts inside a chat.
        broken = [it for it in np.flatnonzero(is_rest | (lengths > seq_len + 1)) if self._is_chat(edges, documents[it])]
        self.long_chats = lengths[broken]
        """The tokens of each chat that does not fit."""
        is_whole_stream = seen is None and (long_chats == CUT_CHATS or not broken)
        if long_chats != CUT_CHATS:
            lengths[broken] = np.where(is_rest[broken], 0, seq_len + 1) if long_chats == "truncate" else 0
            firsts, lengths = (firsts, lengths) if is_whole_stream else (firsts[lengths > 0], lengths[lengths > 0])
        # The pieces are laid end to end, and windows are found in that line. Mostly it is the stream itself.
        line = np.concatenate([[0], lengths.cumsum()])
        self._firsts, self._line = (np.array([start]), line[[0, -1]]) if is_whole_stream else (firsts, line)
        self._edges, boundaries, at = array.array("q"), line.data, 0
        while at < line[-1]:
            end = boundaries[bisect.bisect_right(boundaries, at + seq_len + 1) - 1]
            is_cut = end <= at
            if is_cut:
                end = at + seq_len + 1
            if self._has_targets(at, end):  # not so in a long prompt
                self._edges.extend((at, end))
            at = end - is_cut
        self.count = len(self._edges) // 2

    def _is_chat(self, edges: np.ndarray, document: int) -> bool:
        assert self._stream.read_mask is not None
        return not self._stream.read_mask(int(edges[document]) + 1, int(edges[document + 1])).all()

    def _has_targets(self, start: int, stop: int) -> bool:
        assert self._stream.read_mask is not None
        return any(self._stream.read_mask(low + 1, high + 1).any() for low, high in self._in_stream(start, stop))

    def _in_stream(self, start: int, stop: int) -> list[Span]:
        spans, piece = [], int(self._line.searchsorted(start, side="right")) - 1
        while start < stop:
            end, shift = min(stop, int(self._line[piece + 1])), int(self._firsts[piece] - self._line[piece])
            spans.append((start + shift, end + shift - 1))
            start, piece = end, piece + 1
        return spans

    def _spans_of(self, window: int) -> list[Span]:
        return self._in_stream(self._edges[2 * window], self._edges[2 * window + 1])

    def spans(self, sample: int, seed: int) -> list[Span]:
        return self._spans_of(shuffled(sample, self.count, seed))

    def rest(self, taken: int, seed: int, stop: int, seq_len: int, long_chats: str) -> "WholeDocumentWindows":
        windows = np.flatnonzero(Unshuffle(self.count, seed)(np.arange(self.count)) < taken)
        seen = np.array([span for window in windows.tolist() for span in self._spans_of(window)], np.int64).reshape(
            -1, 2
        )
        seen = seen if self._seen is None else np.concatenate([self._seen, seen])
        return WholeDocumentWindows(self._stream, 0, stop, seq_len, long_chats, seen[seen[:, 0].argsort()])


def _unseen_pieces(edges: np.ndarray, seen: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The first token and the length of each document, or part of one, that `seen` leaves."""
    no_target = edges[1:] - 1  # the slot of a document's last token
    points = np.unique(np.concatenate([edges, no_target.clip(edges[0]), seen.ravel().clip(edges[0], edges[-1])]))
    lows, highs = points[:-1], points[1:]
    is_seen = seen[:, 0].searchsorted(lows, side="right") > np.sort(seen[:, 1]).searchsorted(lows, side="right")
    is_kept = ~is_seen & ~np.isin(lows, no_target)
    return lows[is_kept], (highs - lows + 1)[is_kept]


AnyWindows = Windows | WholeDocumentWindows


def windows_of(stream: TokenStream, start: int, stop: int, seq_len: int, long_chats: str) -> AnyWindows:
    if stream.has_chats and start < stop:
        return WholeDocumentWindows(stream, start, stop, seq_len, long_chats)
    return Windows(start, stop, seq_len)


def validation_start(stream: TokenStream, fraction: float) -> int:
    """At a document boundary, unless that would more than double the held-out share. A chat is never cut."""
    held_out = int(stream.num_tokens * fraction)
    if held_out < 2:
        return stream.num_tokens
    document = stream.document_at(stream.num_tokens - held_out)
    boundary = stream.document_start(document)
    if boundary > 1 and stream.num_tokens - boundary <= 2 * held_out:
        return boundary
    return stream.document_start(document + 1) if stream.has_chats else stream.num_tokens - held_out
