"""Cuts a stream of documents into windows, the sequences of `seq_len` tokens that become samples.

Windows are counted in slots. Slot i is token i as an input together with token i + 1 as its target. A window is a range
of slots, so neighbouring windows share one token and no target is lost between them. There are two kinds:

- `Windows` cuts pretraining text every `seq_len` slots, wherever documents begin. A window is found by arithmetic.
- `WholeDocumentWindows` packs whole chats for SFT, since a cut would part a response from its prompt.

Both return the spans of a sample with `spans`, in the shuffled order of a seed.

If `seq_len` changes in the middle of an epoch, `rest` returns new windows over just the slots that have not been
trained on, so that none is repeated or skipped. The inverse of the shuffle tells which old windows were used. The
remaining slots are then laid end to end and cut again, so one new window may consist of several spans of the stream.
"""

import array
import bisect
import functools
from collections.abc import Iterator

import numpy as np

from megatron_pp.data.formats.token_stream import TokenStream
from megatron_pp.data.loader.sample_order import Unshuffle, shuffled

Span = tuple[int, int]
"""A range of slots: the first, and the one after the last."""
_BLOCK_WINDOWS = 1024
CUT_CHATS = "cut"
"""The handling of long chats that cuts them like text. It is no value of `data_cfg.long_chats`: only runs that an
earlier release began use it."""


class Slots:
    """A subset of a stream's slots, numbered from 0 in the order of the file. This base class is the set of all."""

    def count_below(self, slot: int) -> int:
        """Returns how many slots of the subset come before the stream's slot number `slot`."""
        return slot

    def spans(self, start: int, stop: int) -> list[Span]:
        """Returns the spans of the stream that hold the subset's slots `start` to `stop`."""
        return [(start, stop)]


class Windows:
    """One epoch's windows of `seq_len` slots over tokens `start` to `stop`. Only the last may be shorter."""

    def __init__(self, start: int, stop: int, seq_len: int, slots: Slots | None = None) -> None:
        self.slots = slots or Slots()
        self.seq_len = seq_len
        self._start = start
        self.end = max(start, self.slots.count_below(stop - 1))
        self.count = -(-(self.end - start) // seq_len)

    def spans(self, sample: int, seed: int) -> list[Span]:
        """Returns the spans of the window that comes as number `sample` in the shuffle of `seed`."""
        start = self._start + shuffled(sample, self.count, seed) * self.seq_len
        return self.slots.spans(start, min(start + self.seq_len, self.end))

    def rest(self, taken: int, seed: int, stop: int, seq_len: int, long_chats: str) -> "Windows":
        """Returns new windows over the slots that the first `taken` samples did not use. `stop` may have moved too."""
        return Windows(0, stop, seq_len, _Unseen(self, taken, seed))


class _Unseen(Slots):
    """The slots that the first `taken` samples of `windows` did not use.

    To save memory it keeps a count for each block of windows in place of a list, and computes those on first use.
    """

    def __init__(self, windows: Windows, taken: int, seed: int) -> None:
        self._windows = windows
        self._taken = taken
        self._seed = seed

    @functools.cached_property
    def _unshuffle(self) -> Unshuffle:
        return Unshuffle(self._windows.count, self._seed)

    def _sizes(self, block: int) -> np.ndarray:
        """Returns the number of unseen slots in each window of a block."""
        old = self._windows
        numbers = np.arange(block * _BLOCK_WINDOWS, min((block + 1) * _BLOCK_WINDOWS, old.count))
        lengths = np.minimum(old.seq_len, old.end - numbers * old.seq_len)
        return np.where(self._unshuffle(numbers) >= self._taken, lengths, 0)

    @functools.cached_property
    def _before_block(self) -> np.ndarray:
        """Returns the number of unseen slots before each block, and then their total."""
        blocks = -(-self._windows.count // _BLOCK_WINDOWS)
        return np.cumsum([0, *(self._sizes(block).sum() for block in range(blocks))])

    @functools.cached_property
    def _seen(self) -> int:
        """Returns the number of slots that were used. The last window, which may be among them, can be short."""
        old = self._windows
        has_last = self._unshuffle(np.array([old.count - 1]))[0] < self._taken
        missing_in_last = old.count * old.seq_len - old.end
        return self._taken * old.seq_len - (missing_in_last if has_last else 0)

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
        for old_start, old_stop in self._old_ranges(start, stop):
            for low, high in self._windows.slots.spans(old_start, old_stop):
                if spans and spans[-1][1] == low:  # join spans that touch
                    spans[-1] = (spans[-1][0], high)
                else:
                    spans.append((low, high))
        return spans

    def _old_ranges(self, start: int, stop: int) -> Iterator[Span]:
        """Yields the unseen slots `start` to `stop` as ranges in the numbering of the old windows."""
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
        if start < stop:  # these slots were held out when the old windows were cut
            yield start + self._seen, stop + self._seen


class WholeDocumentWindows:
    """One epoch's windows over chats. Each window takes as many whole documents, in order, as fit.

    A cut would part a response from its prompt, so a chat that is longer than a window is truncated or left out, as
    `long_chats` says. A long document with no prompt is cut like text. `start` and `stop` are document boundaries.
    """

    def __init__(
        self, stream: TokenStream, start: int, stop: int, seq_len: int, long_chats: str, seen: np.ndarray | None = None
    ) -> None:
        """Packs the windows. `seen` has the sorted spans that were already trained on, which are left out."""
        self._stream = stream
        self._seen = seen
        edges = stream.document_starts(stream.document_at(start), stream.document_at(stop - 1) + 2)
        # A piece is a document, or a part of one that `seen` leaves.
        firsts, lengths = (edges[:-1], np.diff(edges)) if seen is None else _unseen_pieces(edges, seen)
        documents = edges.searchsorted(firsts, side="right") - 1
        is_rest = firsts != edges[documents]
        # The broken pieces are those that would need a window which starts inside a chat.
        candidates = np.flatnonzero(is_rest | (lengths > seq_len + 1))
        broken = [piece for piece in candidates if self._is_chat(edges, documents[piece])]
        self.long_chats = lengths[broken]
        """The length in tokens of each chat that does not fit."""
        is_whole_stream = seen is None and (long_chats == CUT_CHATS or not broken)
        if long_chats != CUT_CHATS:
            lengths[broken] = np.where(is_rest[broken], 0, seq_len + 1) if long_chats == "truncate" else 0
            if not is_whole_stream:
                is_kept = lengths > 0
                firsts, lengths = firsts[is_kept], lengths[is_kept]
        # The pieces are laid end to end in a line, and the windows are ranges of that line. `_firsts` has the start of
        # each piece in the stream, and `_line` its start in the line. If nothing is left out, one piece stands for all.
        line = np.concatenate([[0], lengths.cumsum()])
        self._firsts = np.array([start]) if is_whole_stream else firsts
        self._line = line[[0, -1]] if is_whole_stream else line
        self._edges = array.array("q")
        """The start and the end of each window in the line, in turn."""
        boundaries = line.data
        at = 0
        while at < line[-1]:
            end = boundaries[bisect.bisect_right(boundaries, at + seq_len + 1) - 1]
            is_cut = end <= at
            if is_cut:
                end = at + seq_len + 1
            if self._has_targets(at, end):  # a window inside a long prompt has none
                self._edges.extend((at, end))
            at = end - 1 if is_cut else end  # the windows on both sides of a cut share a token
        self.count = len(self._edges) // 2

    def _is_chat(self, edges: np.ndarray, document: int) -> bool:
        """Returns whether a document has a prompt, that is, tokens that the loss mask excludes."""
        assert self._stream.read_mask is not None
        return not self._stream.read_mask(int(edges[document]) + 1, int(edges[document + 1])).all()

    def _has_targets(self, start: int, stop: int) -> bool:
        assert self._stream.read_mask is not None
        return any(self._stream.read_mask(low + 1, high + 1).any() for low, high in self._in_stream(start, stop))

    def _in_stream(self, start: int, stop: int) -> list[Span]:
        """Returns the spans of the stream that hold tokens `start` to `stop` of the line."""
        spans = []
        piece = int(self._line.searchsorted(start, side="right")) - 1
        while start < stop:
            end = min(stop, int(self._line[piece + 1]))
            shift = int(self._firsts[piece] - self._line[piece])
            spans.append((start + shift, end + shift - 1))
            start = end
            piece += 1
        return spans

    def _spans_of(self, window: int) -> list[Span]:
        return self._in_stream(self._edges[2 * window], self._edges[2 * window + 1])

    def spans(self, sample: int, seed: int) -> list[Span]:
        return self._spans_of(shuffled(sample, self.count, seed))

    def rest(self, taken: int, seed: int, stop: int, seq_len: int, long_chats: str) -> "WholeDocumentWindows":
        """Returns new windows over the tokens that the first `taken` samples did not use."""
        windows = np.flatnonzero(Unshuffle(self.count, seed)(np.arange(self.count)) < taken)
        spans = [span for window in windows.tolist() for span in self._spans_of(window)]
        seen = np.array(spans, np.int64).reshape(-1, 2)
        seen = seen if self._seen is None else np.concatenate([self._seen, seen])
        return WholeDocumentWindows(self._stream, 0, stop, seq_len, long_chats, seen[seen[:, 0].argsort()])


def _unseen_pieces(edges: np.ndarray, seen: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the first token and the length of each document, or part of one, that lies outside the `seen` spans."""
    no_target = edges[1:] - 1  # the slot of a document's last token
    points = np.unique(np.concatenate([edges, no_target.clip(edges[0]), seen.ravel().clip(edges[0], edges[-1])]))
    lows, highs = points[:-1], points[1:]
    is_seen = seen[:, 0].searchsorted(lows, side="right") > np.sort(seen[:, 1]).searchsorted(lows, side="right")
    is_kept = ~is_seen & ~np.isin(lows, no_target)
    return lows[is_kept], (highs - lows + 1)[is_kept]


AnyWindows = Windows | WholeDocumentWindows


def windows_of(stream: TokenStream, start: int, stop: int, seq_len: int, long_chats: str) -> AnyWindows:
    """Returns the windows over tokens `start` to `stop`, of the kind that suits the stream."""
    if stream.has_chats and start < stop:
        return WholeDocumentWindows(stream, start, stop, seq_len, long_chats)
    return Windows(start, stop, seq_len)


def validation_start(stream: TokenStream, fraction: float) -> int:
    """Returns the first token of the last `fraction` of a stream, which is held out for validation.

    It is at a document boundary, unless that would more than double the held-out share. A chat is never cut.
    """
    held_out = int(stream.num_tokens * fraction)
    if held_out < 2:
        return stream.num_tokens
    document = stream.document_at(stream.num_tokens - held_out)
    boundary = stream.document_start(document)
    if boundary > 1 and stream.num_tokens - boundary <= 2 * held_out:
        return boundary
    return stream.document_start(document + 1) if stream.has_chats else stream.num_tokens - held_out
