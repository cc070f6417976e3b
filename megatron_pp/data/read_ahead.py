"""Reads the next step's batch while this step trains."""

import itertools
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Self

from torch import Tensor

from megatron_pp.config.trainer import TrainerConfig
from megatron_pp.data.corpus import Corpus
from megatron_pp.data.plug_in_data import PlugInData
from megatron_pp.data.validation import ValidationSet
from megatron_pp.experiment.timetable import Timetable

Batch = list[dict[str, Tensor]]


class ReadAhead:
    """A batch is a pure function of the samples before it, so one that is read and never used changes nothing.

    All reading is on one thread, so the corpus need not be thread-safe.
    """

    def __init__(self, corpus: Corpus | PlugInData, cfg: TrainerConfig, timetable: Timetable) -> None:
        self._corpus, self._cfg, self._timetable = corpus, cfg, timetable
        self._thread = ThreadPoolExecutor(1, "data")
        self._ahead: dict[int, Future[Batch]] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)

    def train_batch(self, step: int) -> Batch:
        """A fault in a batch is raised here, at the step that needs it."""
        batch = (self._ahead.get(step) or self._thread.submit(self._read, step)).result()
        following = next(later for later in itertools.count(step + 1) if later not in self._timetable.skipped)
        self._ahead = {following: self._thread.submit(self._read, following)}
        return batch

    def held_out_batches(self, step: int) -> list[Batch]:
        sizes = self._cfg.eval_iters, self._cfg.global_batch_size, self._cfg.micro_batch_size
        return self._thread.submit(
            self._corpus.validation_batches, *sizes, self._timetable.samples_of(step)[0]
        ).result()

    def batches_of(self, named_set: ValidationSet) -> list[Batch]:
        cfg = self._cfg
        batches = named_set.batches(cfg.eval_iters * cfg.global_batch_size, cfg.global_batch_size, cfg.micro_batch_size)
        return self._thread.submit(lambda: list(batches)).result()

    def _read(self, step: int) -> Batch:
        samples = self._timetable.samples_of(step)
        return self._corpus.train_batch(samples.start, len(samples), self._cfg.micro_batch_size)
