"""The three products of a linear layer, as one value that a layer is given."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Products:
    """For routed experts, each function also takes the groups' `ends`, after the first two operands."""

    project: Callable[..., Tensor]
    """(x, weight, *converted) -> `x @ weight.T`"""
    input_gradient: Callable[..., Tensor]
    """(grad, weight, *converted) -> `grad @ weight`"""
    add_weight_gradient: Callable[..., None]
    """(total, grad, x): adds `grad.T @ x` to the fp32 total."""
    convert: Callable[[Tensor], tuple[Tensor, ...]] | None = None
    """Makes `converted`: the weight as the products want it, which lasts until the weight changes."""
