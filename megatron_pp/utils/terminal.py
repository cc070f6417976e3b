"""Prints the package's log to the terminal."""

import contextlib
import io
import logging
import os
import sys
from collections.abc import Iterator
from typing import TextIO

from megatron_pp.utils.urls import redacted


def print_safely(text: str, stream: TextIO) -> None:
    """Prints `text` without the credentials of its URLs. A stream that fails does not end the run."""
    print_verbatim(redacted(text), stream)


def print_verbatim(text: str, stream: TextIO) -> None:
    """Prints `text` as it is. A stream that fails does not end the run."""
    try:
        print(text, file=stream, flush=True)
    except BrokenPipeError:  # Ctrl-C also ends a `| tee`, and the run has yet to save
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), stream.fileno())
    except OSError:  # a log on a disk that is full or failing must not end the run
        pass


class _TerminalHandler(logging.Handler):
    """Prints log records. It looks stdout and stderr up at each line, since the progress bar swaps them."""

    def __init__(self, rank: int) -> None:
        super().__init__(logging.INFO if rank == 0 else logging.WARNING)
        if rank:  # all ranks read the same overrides
            self.addFilter(lambda record: not record.name.startswith("megatron_pp.config"))
        self._warning = "warning: " if rank == 0 else f"warning on rank {rank}: "

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.WARNING:
            print_safely(self._warning + record.getMessage(), sys.stderr)
        else:
            print_safely(record.getMessage(), sys.stdout)


@contextlib.contextmanager
def log_to_terminal(rank: int) -> Iterator[None]:
    """Prints the package's log while the body runs: all of it on rank 0, and only warnings on the other ranks."""
    logger = logging.getLogger("megatron_pp")
    handler = _TerminalHandler(rank)
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="backslashreplace")  # batch jobs often run in an ASCII locale
    level, propagate, handlers = logger.level, logger.propagate, logger.handlers
    # `megatron-pp train` comes here twice, and knows its rank only the second time.
    logger.handlers = [*(other for other in handlers if not isinstance(other, _TerminalHandler)), handler]
    logger.setLevel(logging.INFO)
    logger.propagate = False
    try:
        yield
    finally:
        logger.handlers = handlers
        logger.setLevel(level)
        logger.propagate = propagate
