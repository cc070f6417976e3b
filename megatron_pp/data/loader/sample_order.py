"""Shuffling and weighted blending, computed on demand: any sample of a run is found without a stored index."""

import heapq
from collections.abc import Iterator, Sequence

import numpy as np

from megatron_pp.utils.seeds import derive_seed

_FEISTEL_ROUNDS = 4


def _half_bits(size: int) -> int:
    return max(1, ((size - 1).bit_length() + 1) // 2)


def shuffled(index: int, size: int, seed: int) -> int:
    """Returns element `index` of a seeded permutation of range(size).

    The permutation is a Feistel network over a power of 4, applied again until the result is in range (cycle walking).
    """
    half_bits = _half_bits(size)
    mask = (1 << half_bits) - 1
    while True:
        left, right = index >> half_bits, index & mask
        for round_ in range(_FEISTEL_ROUNDS):
            left, right = right, left ^ (derive_seed(seed, round_, right) & mask)
        index = left << half_bits | right
        if index < size:
            return index


class Unshuffle:
    """The inverse of `shuffled` for an array of elements: it returns the index at which each one comes."""

    def __init__(self, size: int, seed: int) -> None:
        self._size = size
        self._half_bits = _half_bits(size)
        mask = (1 << self._half_bits) - 1
        hashes = [
            [derive_seed(seed, round_, half) & mask for half in range(mask + 1)] for round_ in range(_FEISTEL_ROUNDS)
        ]
        self._tables = np.array(hashes, dtype=np.min_scalar_type(mask))

    def __call__(self, elements: np.ndarray) -> np.ndarray:
        indices = elements.copy()
        pending = np.arange(len(elements))
        while len(pending):
            left, right = np.divmod(indices[pending], 1 << self._half_bits)
            for table in self._tables[::-1]:
                left, right = right ^ table[left], left
            indices[pending] = left << self._half_bits | right
            pending = pending[indices[pending] >= self._size]
        return indices


class Blend:
    """A deterministic interleaving of datasets by weight.

    Sample j of a dataset is due at time (j + 1/2) / weight, and the blend is all samples in the order of their due
    times. So every stretch of the blend follows the weights closely. A heap holds the next due sample of each dataset.
    Times are integers, so that ties break the same way wherever a stretch starts. A dataset of weight 0 supplies
    nothing.
    """

    def __init__(self, weights: Sequence[float]) -> None:
        self.weights = weights
        scale = 2**32 / (sum(weights) or 1)
        self._shares = [max(1, round(weight * scale)) if weight else 0 for weight in weights]
        self._position = -1

    def taken(self, position: int) -> list[int]:
        """Returns how many of the first `position` samples each dataset supplies."""
        self._seek(position)
        taken = [0] * len(self._shares)
        for _, dataset, sample in self._due:
            taken[dataset] = sample
        return taken

    def samples(self, start: int, stop: int) -> list[tuple[int, int]]:
        """Returns the dataset, and the sample's number in it, for each of the blend's samples `start` to `stop`."""
        self._seek(start)
        return [self._next() for _ in range(start, stop)]

    def samples_within(self, stop: int, sizes: Sequence[int]) -> Iterator[tuple[int, int]]:
        """Returns the first `stop` samples. Those beyond their dataset's size are skipped without being computed."""

        def entries(dataset: int, count: int) -> Iterator[tuple[int, int, int]]:
            return (self._entry(dataset, sample) for sample in range(count))

        counts = map(min, self.taken(stop), sizes)
        merged = heapq.merge(*(entries(dataset, count) for dataset, count in enumerate(counts)))
        return ((dataset, sample) for _, dataset, sample in merged)

    def _seek(self, position: int) -> None:
        """Advances the heap to sample `position`.

        If that is shortly after the last call, it steps forward from there, so that a training step does not cost a
        pass over all datasets. Otherwise it first rebuilds the heap at a time just before that sample.
        """
        shares = self._shares
        if self._position < 0 or not 0 <= position - self._position <= len(shares):
            time = max(0, position - len(shares))  # by this time, at most `position` samples are due
            total = sum(shares) or 1
            taken = [(2 * time * share + total) // (2 * total) for share in shares]
            self._due = [self._entry(dataset, sample) for dataset, sample in enumerate(taken) if shares[dataset]]
            heapq.heapify(self._due)
            self._position = sum(taken)
        while self._position < position:
            self._next()

    def _entry(self, dataset: int, sample: int) -> tuple[int, int, int]:
        """Returns a sample's entry in the heap: its due time, its dataset and its number."""
        return ((2 * sample + 1) << 96) // self._shares[dataset], dataset, sample

    def _next(self) -> tuple[int, int]:
        _, dataset, sample = self._due[0]
        heapq.heapreplace(self._due, self._entry(dataset, sample + 1))
        self._position += 1
        return dataset, sample
