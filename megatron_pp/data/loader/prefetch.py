"""Data prefetching: reads the batches of the next steps in the background while this step trains."""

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
"""The steps that are prefetched from URLs. A sample takes several requests in a row, which may outlast a step."""


class Prefetcher:
    """Prefetches batches. A batch is a pure function of its sample numbers, so one that is never used changes nothing.

    Local data and plug-ins are read on one thread, so a plug-in need not be thread-safe. From URLs, several steps are
    read at once.
    """

    def __init__(self, corpus: Corpus | PlugInData, cfg: TrainerConfig, batch_schedule: BatchSchedule) -> None:
        self._corpus = corpus
        self._cfg = cfg
        self._batch_schedule = batch_schedule
        self._thread = ThreadPoolExecutor(1, "data")
        self._prefetched: dict[int, Future[Batch]] = {}
        phases = corpus.phases if isinstance(corpus, Corpus) else []
        from_urls = (phase for phase in phases if any(dataset.stream.is_remote for dataset in phase.datasets))
        self._url_cfg = next((phase.planned.cfg for phase in from_urls), None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)

    def train_batch(self, step: int) -> Batch:
        """Returns a step's batch, and prefetches the next. An error in a batch is raised at the step that needs it."""
        batch = self._future_of(step)
        if self._url_cfg:
            self._prefetch_after(step, _STEPS_AHEAD_FROM_URLS)
            # A batch needs its own deadline, since it can take too long even if each of its requests ends in time.
            seconds = self._url_cfg.longest_url_wait
            if not wait([batch], seconds).done:
                raise StoreDownError(
                    f"the data of step {step} has not come in {seconds:.0f} s",
                    advice="check the store and the network, or raise data_cfg.url_retry_minutes",
                )
        else:
            wait([batch])
            self._prefetch_after(step, 1)
        return batch.result()

    def held_out_batches(self, step: int) -> list[Batch]:
        """Returns the validation batches that are held out from the training data of this step's phase."""
        sizes = self._cfg.eval_iters, self._cfg.global_batch_size, self._cfg.micro_batch_size
        sample = self._batch_schedule.samples_of(step)[0]
        return self._submit(lambda: self._corpus.validation_batches(*sizes, sample)).result()

    def batches_of(self, named_set: ValidationSet) -> list[Batch]:
        cfg = self._cfg
        batches = named_set.batches(cfg.eval_iters * cfg.global_batch_size, cfg.global_batch_size, cfg.micro_batch_size)
        return list(batches)

    def _prefetch_after(self, step: int, count: int) -> None:
        following = (
            later for later in range(step + 1, self._cfg.last_step + 1) if later not in self._batch_schedule.skipped
        )
        self._prefetched = {later: self._future_of(later) for later in itertools.islice(following, count)}

    def _future_of(self, step: int) -> Future[Batch]:
        """Returns the future of a step's batch, and starts the read if it was not prefetched.

        A prefetch that gave up on its store is started again, since the store may have come back since.
        """
        batch = self._prefetched.get(step)
        if batch is None or (batch.done() and isinstance(batch.exception(), StoreError)):
            return self._submit(functools.partial(self._read, step))
        return batch

    def _submit(self, read: Callable[[], Result]) -> Future[Result]:
        return in_background(read) if self._url_cfg else self._thread.submit(read)

    def _read(self, step: int) -> Batch:
        samples = self._batch_schedule.samples_of(step)
        return self._corpus.train_batch(samples.start, len(samples), self._cfg.micro_batch_size)
