"""Whether a small kernel of ours can stand in for PyTorch inside a row of the table."""

import functools
import importlib.util

from torch import Tensor


@functools.cache
def _is_installed() -> bool:
    return importlib.util.find_spec("triton") is not None


def runs_triton(tensor: Tensor) -> bool:
    return not tensor.is_cpu and _is_installed()
