"""Defines the interface of the optimizer's kernels, which measure a shard's gradient norm and then apply AdamW."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

ROW = 128
"""The number of squares that are summed in fp32 at a time. It is fixed, so that sharding cannot change the rounding."""


class Flats(NamedTuple):
    """The flat buffers of one shard: master weights, gradients, Adam's two moments, and the model's weights.

    All are fp32 but the model's weights, which are None if the model uses the master weights directly.
    """

    master: Tensor
    grads: Tensor
    mean: Tensor
    square: Tensor
    weights: Tensor | None


class Span(NamedTuple):
    """The elements of one parameter in the flat buffers. The padding between spans is zero in every buffer."""

    elements: slice
    weight_decay: float


class Settings(NamedTuple):
    """The hyperparameters of one AdamW step."""

    update: int
    """The number of this step, counted from 1."""
    lr: float
    betas: tuple[float, float]
    eps: float
    divisor: float | None
    """The number by which the gradients are divided, if any."""


Step = Callable[[Flats, Sequence[Span], Settings], None]


class Update(NamedTuple):
    """An optimizer kernel, which has one function for the gradient norm and one for the step."""

    measure: Callable[[Tensor], Tensor]
    """Maps gradients, in multiples of `ROW`, to fp64 [2]: the sum of their squares, and how many are not zero."""
    step: Step
    """Updates the master weights and both moments, rounds the former into the weights, and zeroes the gradients."""


def measure(grads: Tensor) -> Tensor:
    squares = torch.linalg.vector_norm(grads.view(-1, ROW), dim=1).double().square().sum()
    return torch.stack([squares, grads.count_nonzero().double()])


def in_passes(adamw: Callable[..., None]) -> Update:
    """Wraps a function like those of adamw.py. Copying the weights and zeroing the gradients are separate passes."""

    def step(flats: Flats, spans: Sequence[Span], settings: Settings) -> None:
        for decay in dict.fromkeys(span.weight_decay for span in spans):
            slices = [span.elements for span in spans if span.weight_decay == decay]
            lists = []
            for flat in (flats.master, flats.grads, flats.mean, flats.square):
                lists.append([flat[elements] for elements in slices])
            adamw(*lists, weight_decay=decay, **settings._asdict())
        if flats.weights is not None:
            flats.weights.copy_(flats.master)
        flats.grads.zero_()

    return Update(measure, step)


class Factors(NamedTuple):
    """AdamW's hyperparameters, as the numbers that a fused kernel multiplies and adds."""

    grad_scale: float
    mean_rate: float
    square_rate: float
    spread_scale: float
    """The bias correction of the square root of the second moment."""
    eps: float
    kept: float
    """The fraction of a weight that is left after weight decay."""
    step_size: float


def span_by_span(kernel: Callable[[Flats, Factors], None]) -> Step:
    """Wraps a fused kernel, which does a whole step in one pass, so that it is called once for each parameter."""
    return functools.partial(_step_each_span, kernel)


def _step_each_span(
    kernel: Callable[[Flats, Factors], None], flats: Flats, spans: Sequence[Span], settings: Settings
) -> None:
    beta1, beta2 = settings.betas
    for span in spans:
        factors = Factors(
            grad_scale=1 / (settings.divisor or 1),
            mean_rate=1 - beta1,
            square_rate=1 - beta2,
            spread_scale=(1 - beta2**settings.update) ** -0.5,
            eps=settings.eps,
            kept=1 - settings.lr * span.weight_decay,
            step_size=settings.lr / (1 - beta1**settings.update),
        )
        kernel(Flats._make(None if flat is None else flat[span.elements] for flat in flats), factors)
