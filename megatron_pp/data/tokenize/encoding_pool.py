"""Tokenizes batches of documents in parallel and in order, while the next ones are read."""

import functools
import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import BrokenExecutor, Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from typing import Self

from megatron_pp.data.readers.documents import Document
from megatron_pp.data.tokenize.encoding import Encoded, encode
from megatron_pp.data.tokenize.tokenizer import Tokenizer
from megatron_pp.errors import DataError

_BATCH_CHARS = 1 << 18
_DOCUMENT_COST = 64
"""The characters that each document counts for beyond its own, so that a batch of tiny documents stays small too."""

_workers_tokenizer: Tokenizer


class EncodingPool:
    """A pool of tokenizing workers.

    With `processes`, it forks that many, each of which uses one core. Threads would stop scaling at about ten cores,
    since a share of the work is in Python. Without `processes`, the tokenizer's own threads do the work. That is for a
    training rank, which has threads and a device, and so must not fork.
    """

    def __init__(self, tokenizer: Tokenizer, processes: int | None = None) -> None:
        self.tokenizer = tokenizer
        self._executor: Executor
        self._encode: Callable[[list[Document]], Encoded]
        if processes is None:
            self._executor = ThreadPoolExecutor(2)
            self._encode = functools.partial(encode, tokenizer)
            self._batch_chars = 8 * _BATCH_CHARS
            self._most_in_flight = 3
            return
        # The workers are forked, since a fresh interpreter would spend seconds and hundreds of MB on importing torch.
        context = multiprocessing.get_context("fork")
        self._executor = ProcessPoolExecutor(processes, context, _start_worker, (tokenizer,))
        self._encode = _encode_in_worker
        self._batch_chars = _BATCH_CHARS
        self._most_in_flight = 2 * processes + 1
        self._executor.submit(int).result()  # forks now, before the caller has threads or locks

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._executor.shutdown(cancel_futures=True)

    def encode(self, documents: Iterable[Document]) -> Iterator[Encoded]:
        running: deque[Future[Encoded]] = deque()
        try:
            for batch in _batches(documents, self._batch_chars):
                running.append(self._executor.submit(self._encode, batch))
                if len(running) >= self._most_in_flight:
                    yield running.popleft().result()
            while running:
                yield running.popleft().result()
        except BrokenExecutor as error:
            raise DataError(
                "a tokenizing process was killed, perhaps for lack of memory", advice="lower --workers"
            ) from error


def _batches(documents: Iterable[Document], chars: int) -> Iterator[list[Document]]:
    batch = []
    size = 0
    for document in documents:
        batch.append(document)
        size += document.size() + _DOCUMENT_COST
        if size >= chars:
            yield batch
            batch = []
            size = 0
    if batch:
        yield batch


def _start_worker(tokenizer: Tokenizer) -> None:
    global _workers_tokenizer
    _workers_tokenizer = tokenizer
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent answers Ctrl-C
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    """Ends this worker when its parent ends. It would otherwise wait for ever on a parent that was killed."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _encode_in_worker(documents: list[Document]) -> Encoded:
    return encode(_workers_tokenizer, documents)
