"""Reads the next step's batch while this step trains."""

from concurrent.futures import Future, ThreadPoolExecutor
from typing import Self

from torch import Tensor

from megatron_pp.config.trainer import TrainerConfig
from megatron_pp.data.corpus import Corpus
from megatron_pp.data.plug_in_data import PlugInData

Batch = list[dict[str, Tensor]]


class ReadAhead:
    """A batch is a pure function of the samples before it, so one that is read and never used changes nothing.

    All reading is on one thread, so the corpus need not be thread-safe.
    """

    def __init__(self, corpus: Corpus | PlugInData, cfg: TrainerConfig) -> None:
        self._corpus, self._cfg, self._batch_size = corpus, cfg, cfg.global_batch_size
        self._thread = ThreadPoolExecutor(1, "data")
        self._ahead: dict[int, Future[Batch]] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)

    def train_batch(self, consumed: int) -> Batch:
        """A fault in a batch is raised here, at the step that needs it."""
        batch = (self._ahead.get(consumed) or self._read(consumed)).result()
        following = consumed + self._batch_size
        self._ahead = {following: self._read(following)}
        return batch

    def validation_batches(self) -> list[Batch]:
        sizes = self._cfg.eval_iters, self._batch_size, self._cfg.micro_batch_size
        return self._thread.submit(self._corpus.validation_batches, *sizes).result()

    def _read(self, consumed: int) -> Future[Batch]:
        sizes = self._batch_size, self._cfg.micro_batch_size
        return self._thread.submit(self._corpus.train_batch, consumed, *sizes)
