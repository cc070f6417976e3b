"""Detects Triton, for the small helper kernels that replace PyTorch code on a GPU without being autotuned."""

import functools
import importlib.util

from torch import Tensor


@functools.cache
def _is_installed() -> bool:
    return importlib.util.find_spec("triton") is not None


def runs_triton(tensor: Tensor) -> bool:
    """Returns whether a Triton kernel can run on this tensor."""
    return not tensor.is_cpu and _is_installed()
