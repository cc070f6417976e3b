"""Runs a check once for each kind of GPU, in a process of its own.

QuACK and FlashAttention 4 compile for one kind of GPU in a process, which they read from the environment when they are
first used. The processes are forks, so that PyTorch is imported only once.
"""

import multiprocessing
import sys
from collections.abc import Callable, Iterable


def passes_on_each(targets: Iterable[int], check: Callable[[int], bool]) -> bool:
    """Returns whether `check(target)` returned true for every target. A crash counts as a failure."""
    exit_codes = []
    for target in targets:
        process = multiprocessing.get_context("fork").Process(target=_exit_with, args=(check, target))
        process.start()
        process.join()
        exit_codes.append(process.exitcode)
    return not any(exit_codes)


def _exit_with(check: Callable[[int], bool], target: int) -> None:
    sys.exit(not check(target))
