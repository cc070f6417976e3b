"""Lets a command go on quietly after the reader of its output has closed the pipe, as `head` does.

Python raises BrokenPipeError at the next `print`, and reports it again when it flushes the stream at exit. A `print` in
a user's callback would so end a training run between two checkpoints. Here, such output is discarded instead.
"""

import contextlib
import os
import stat
import sys
from collections.abc import Iterable, Iterator
from typing import Any, TextIO


class _PipeOutput:
    """A wrapper of a text stream, which redirects the stream to /dev/null once its reader has gone."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self.has_lost_reader = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def write(self, text: str) -> int:
        try:
            self._stream.write(text)
        except BrokenPipeError:
            self._redirect_to_null()
        return len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        for line in lines:
            self.write(line)

    def flush(self) -> None:
        try:
            self._stream.flush()
        except BrokenPipeError:
            self._redirect_to_null()

    def _redirect_to_null(self) -> None:
        self.has_lost_reader = True
        with open(os.devnull, "w") as null:
            os.dup2(null.fileno(), self._stream.fileno())


@contextlib.contextmanager
def ignoring_closed_pipes() -> Iterator[None]:
    """Discards what the body writes to standard output or standard error once the reader has closed that pipe."""
    with contextlib.ExitStack() as stack:
        for stream, redirect in ((sys.stdout, contextlib.redirect_stdout), (sys.stderr, contextlib.redirect_stderr)):
            if _is_pipe(stream) and not isinstance(stream, _PipeOutput):
                output: Any = _PipeOutput(stream)
                stack.enter_context(redirect(output))
                stack.callback(output.flush)  # otherwise the flush at exit could be the first write to fail
        yield


def stdout_has_lost_reader() -> bool:
    """Returns whether standard output is being discarded, so that work which only prints can stop."""
    return isinstance(sys.stdout, _PipeOutput) and sys.stdout.has_lost_reader


def _is_pipe(stream: TextIO) -> bool:
    try:
        mode = os.fstat(stream.fileno()).st_mode
    except (AttributeError, OSError, ValueError):  # the stream is missing, closed or in memory
        return False
    return stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode)  # some shells, and ssh, use a socket as a pipe
