"""Reads the next steps' batches while this step trains."""

import functools
import itertools
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Self

from torch import Tensor

from megatron_pp.config.trainer import TrainerConfig
from megatron_pp.data.loader.blended_dataset import Corpus
from megatron_pp.data.loader.plug_in_data import PlugInData
from megatron_pp.data.loader.validation import ValidationSet
from megatron_pp.errors import StoreDownError, StoreError
from megatron_pp.experiment.batch_schedule import BatchSchedule
from megatron_pp.utils.background import Result, in_background

Batch = list[dict[str, Tensor]]

_STEPS_AHEAD_FROM_URLS = 8
"""A sample takes a few requests in a row, which together may last longer than a step."""


class ReadAhead:
    """A batch is a pure function of the samples before it, so one that is read and never used changes nothing.

    A plug-in is read on one thread, so it need not be thread-safe. From URLs, several steps are read at once.
    """

    def __init__(self, corpus: Corpus | PlugInData, cfg: TrainerConfig, batch_schedule: BatchSchedule) -> None:
        self._corpus, self._cfg, self._batch_schedule = corpus, cfg, batch_schedule
        self._thread = ThreadPoolExecutor(1, "data")
        self._ahead: dict[int, Future[Batch]] = {}
        phases = corpus.phases if isinstance(corpus, Corpus) else []
        from_urls = (phase for phase in phases if any(it.stream.is_remote for it in phase.datasets))
        self._url_cfg = next((phase.planned.cfg for phase in from_urls), None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)

    def train_batch(self, step: int) -> Batch:
        """A fault in a batch is raised here, at the step that needs it."""
        batch = self._under_way(step)
        if self._url_cfg:
            self._begin_after(step, _STEPS_AHEAD_FROM_URLS)
            if not wait([batch], seconds := self._url_cfg.longest_url_wait).done:  # its requests may each end in time
                raise StoreDownError(
                    f"the data of step {step} has not come in {seconds:.0f} s",
                    advice="check the store and the network, or raise data_cfg.url_retry_minutes",
                )
        else:
            wait([batch])
            self._begin_after(step, 1)
        return batch.result()

    def held_out_batches(self, step: int) -> list[Batch]:
        sizes = self._cfg.eval_iters, self._cfg.global_batch_size, self._cfg.micro_batch_size
        sample = self._batch_schedule.samples_of(step)[0]
        return self._begin(lambda: self._corpus.validation_batches(*sizes, sample)).result()

    def batches_of(self, named_set: ValidationSet) -> list[Batch]:
        cfg = self._cfg
        batches = named_set.batches(cfg.eval_iters * cfg.global_batch_size, cfg.global_batch_size, cfg.micro_batch_size)
        return list(batches)

    def _begin_after(self, step: int, count: int) -> None:
        following = (
            later for later in range(step + 1, self._cfg.last_step + 1) if later not in self._batch_schedule.skipped
        )
        self._ahead = {later: self._under_way(later) for later in itertools.islice(following, count)}

    def _under_way(self, step: int) -> Future[Batch]:
        """A read that gave up on its store starts again, since the store may have come back before the step's turn."""
        batch = self._ahead.get(step)
        if batch is None or (batch.done() and isinstance(batch.exception(), StoreError)):
            return self._begin(functools.partial(self._read, step))
        return batch

    def _begin(self, read: Callable[[], Result]) -> Future[Result]:
        return in_background(read) if self._url_cfg else self._thread.submit(read)

    def _read(self, step: int) -> Batch:
        samples = self._batch_schedule.samples_of(step)
        return self._corpus.train_batch(samples.start, len(samples), self._cfg.micro_batch_size)
