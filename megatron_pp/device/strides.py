"""Prepares tensors for the C++ and Triton kernels, which take any stride between rows but need dense rows."""

from torch import Tensor


def has_dense_rows(tensor: Tensor) -> bool:
    """Returns whether the elements of each row are adjacent in memory."""
    return tensor.stride(-1) == 1 or tensor.shape[-1] == 1 or not tensor.numel()


def with_dense_rows(tensor: Tensor) -> Tensor:
    """Returns the tensor itself if its rows are dense, and otherwise a contiguous copy."""
    return tensor if has_dense_rows(tensor) else tensor.contiguous()
