"""The order of samples, computed on demand: any sample of any run is found with no index and no state."""

import heapq
import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from megatron_pp.utils.seeds import derive_seed

_TURNS = 4


def _half_bits(size: int) -> int:
    return max(1, ((size - 1).bit_length() + 1) // 2)


def shuffled(index: int, size: int, seed: int) -> int:
    """Element `index` of a seeded permutation of range(size): a Feistel network, repeated until in range."""
    half_bits = _half_bits(size)
    mask = (1 << half_bits) - 1
    while True:
        left, right = index >> half_bits, index & mask
        for turn in range(_TURNS):
            left, right = right, left ^ (derive_seed(seed, turn, right) & mask)
        index = left << half_bits | right
        if index < size:
            return index


class Unshuffle:
    """The inverse of `shuffled`, for many elements at once: when each comes."""

    def __init__(self, size: int, seed: int) -> None:
        self._size, self._half_bits = size, _half_bits(size)
        halves = range(1 << self._half_bits)
        hashes = [[derive_seed(seed, turn, half) & halves[-1] for half in halves] for turn in range(_TURNS)]
        self._tables = np.array(hashes, dtype=np.min_scalar_type(halves[-1]))

    def __call__(self, elements: np.ndarray) -> np.ndarray:
        indices, pending = elements.copy(), np.arange(len(elements))
        while len(pending):
            left, right = np.divmod(indices[pending], 1 << self._half_bits)
            for table in self._tables[::-1]:
                left, right = right ^ table[left], left
            indices[pending] = left << self._half_bits | right
            pending = pending[indices[pending] >= self._size]
        return indices


class Blend:
    """Sample j of a dataset is due at time (j + 1/2) / weight, and the blend is all samples by due time.

    So every stretch of it follows the weights closely. Integers keep ties the same wherever a stretch starts.
    A dataset of weight 0 gives nothing.
    """

    def __init__(self, weights: Sequence[float]) -> None:
        self.weights = weights
        scale = 2**32 / (sum(weights) or 1)
        self._shares = [max(1, round(weight * scale)) if weight else 0 for weight in weights]
        self._position = -1

    def taken(self, position: int) -> list[int]:
        """How many samples each dataset has among the first `position`."""
        self._seek(position)
        taken = [0] * len(self._shares)
        for _, dataset, sample in self._due:
            taken[dataset] = sample
        return taken

    def samples(self, start: int, stop: int) -> list[tuple[int, int]]:
        """(dataset, its sample number) for samples `start` to `stop` of the blend."""
        self._seek(start)
        return [self._next() for _ in range(start, stop)]

    def samples_within(self, stop: int, sizes: Sequence[int]) -> Iterator[tuple[int, int]]:
        """Returns the first `stop` samples. Those beyond their dataset's size are skipped without being computed."""

        def entries(dataset: int, count: int) -> Iterator[tuple[int, int, int]]:
            return (self._entry(dataset, sample) for sample in range(count))

        counts = map(min, self.taken(stop), sizes)
        return (entry[1:] for entry in heapq.merge(*itertools.starmap(entries, enumerate(counts))))

    def _seek(self, position: int) -> None:
        """It walks on from the last call if that is shorter, so a step does not cost a pass over all datasets."""
        shares = self._shares
        if self._position < 0 or not 0 <= position - self._position <= len(shares):
            time, total = max(0, position - len(shares)), sum(shares) or 1  # by when at most `position` are due
            taken = [(2 * time * share + total) // (2 * total) for share in shares]
            self._due = [self._entry(dataset, sample) for dataset, sample in enumerate(taken) if shares[dataset]]
            heapq.heapify(self._due)
            self._position = sum(taken)
        while self._position < position:
            self._next()

    def _entry(self, dataset: int, sample: int) -> tuple[int, int, int]:
        return ((2 * sample + 1) << 96) // self._shares[dataset], dataset, sample

    def _next(self) -> tuple[int, int]:
        _, dataset, sample = self._due[0]
        heapq.heapreplace(self._due, self._entry(dataset, sample + 1))
        self._position += 1
        return dataset, sample
