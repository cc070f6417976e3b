"""A linear layer's three matrix products (forward, input gradient, weight gradient), bundled as one kernel."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Products:
    """Routed experts have `GroupedProducts`."""

    project: Callable[..., Tensor]
    """(x, weight, *converted) -> `x @ weight.T`"""
    input_gradient: Callable[..., Tensor]
    """(grad, weight, *converted) -> `grad @ weight`"""
    add_weight_gradient: Callable[..., None]
    """(total, grad, x): adds `grad.T @ x` to the fp32 total."""
    convert: Callable[[Tensor], tuple[Tensor, ...]] | None = None
    """(weight) -> `converted`, such as FP8 values and scales. The result is valid until the weight changes."""
