"""Data that is scored and never trained on: the held-out ends of a blend, and named sets."""

import itertools
import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from torch import Tensor

from megatron_pp.config.data import DataConfig
from megatron_pp.data.datasets import Dataset, open_datasets, require_one_vocabulary
from megatron_pp.data.notes import warn_of
from megatron_pp.data.order import Blend
from megatron_pp.data.packing import Sample, micro_batches
from megatron_pp.data.token_stream import TokenStream
from megatron_pp.data.tokenizer import Tokenizer
from megatron_pp.data.windows import AnyWindows, windows_of
from megatron_pp.distributed.mesh import Mesh
from megatron_pp.errors import DataError
from megatron_pp.seeds import derive_seed

logger = logging.getLogger(__name__)


class Part(NamedTuple):
    """What one dataset gives to a validation set."""

    number: int
    """It orders the parts and seeds their shuffles, so that runs with different seeds are scored on the same text."""
    stream: TokenStream
    windows: AnyWindows
    weight: float


class ValidationSet:
    """Its sequences always come in the same order, whatever the layout."""

    def __init__(self, parts: Sequence[Part], seq_len: int, vocab_size: int, mesh: Mesh) -> None:
        self._parts = sorted((part for part in parts if part.windows.count), key=lambda part: part.number)
        self.seq_len, self._vocab_size, self._mesh = seq_len, vocab_size, mesh
        self.sequences = sum(part.windows.count for part in self._parts)

    def batches(self, limit: int | None, global_size: int, micro_size: int) -> Iterator[list[dict[str, Tensor]]]:
        """This data rank's micro-batches of each global batch, over up to `limit` sequences or all, and none twice."""
        chosen = self._chosen(limit)
        while batch := list(itertools.islice(chosen, global_size)):
            samples = [
                Sample(part.stream, part.windows.spans(sample, derive_seed(part.number, 0)))
                for part, sample in batch[self._mesh.dp_rank :: self._mesh.dp]
            ]
            yield micro_batches(samples, micro_size, self.seq_len, self._vocab_size)

    def _chosen(self, limit: int | None) -> Iterator[tuple[Part, int]]:
        if limit is None or not self._parts:
            return ((part, sample) for part in self._parts for sample in range(part.windows.count))
        order = Blend([part.weight for part in self._parts]).samples(0, limit)
        return ((self._parts[part], sample) for part, sample in order if sample < self._parts[part].windows.count)


def open_validation_set(
    key: str,
    paths: list[str],
    cfg: DataConfig,
    tokenizer: Tokenizer | None,
    vocab_size: int,
    mesh: Mesh,
    trained_on: Sequence[Dataset] = (),
) -> ValidationSet:
    """All of `paths`, which `key` names, read as `cfg` says and cut to its `seq_len`. Every rank calls it."""
    datasets = open_datasets(replace(cfg, paths=paths), key, tokenizer, [], True, mesh)
    with mesh.failing_together():
        require_one_vocabulary([*trained_on, *datasets], tokenizer)
        parts = []
        for dataset in datasets:
            stream = dataset.stream
            if dataset.was_text and tokenizer is None:
                raise DataError(
                    f"{key}: {stream.name} is text, and the run names no tokenizer to read it with; "
                    "set data_cfg.tokenizer, or give token files"
                )
            stream.require_within(vocab_size, dataset.highest_id)
            windows = windows_of(stream, 0, stream.num_tokens, cfg.seq_len)
            parts.append(Part(derive_seed(dataset.content_id), stream, windows, windows.count))
        opened = ValidationSet(parts, cfg.seq_len, vocab_size, mesh)
        if not opened.sequences:
            raise DataError(f"{key}: {', '.join(paths)} has too few tokens to score; add data")
    in_training = {dataset.content_id for dataset in trained_on}
    for dataset in datasets if mesh.rank == 0 else ():
        warn_of(dataset.stream.name, dataset.record.notes if dataset.record else {})
        if dataset.content_id in in_training:
            logger.warning("%s: %s is also trained on, so its loss will flatter the model", key, dataset.stream.name)
    return opened
