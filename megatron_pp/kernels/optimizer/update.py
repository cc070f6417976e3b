"""What an optimizer step asks of a kernel: to measure a shard's gradient, and then to update the shard with AdamW."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

ROW = 128
"""Squares are summed in fp32 over this many elements alone, so no way of sharding changes how they round."""


class Flats(NamedTuple):
    """One shard. All are fp32 but the weights, which are None where the master weights are the model's own."""

    master: Tensor
    grads: Tensor
    mean: Tensor
    square: Tensor
    weights: Tensor | None


class Span(NamedTuple):
    """The elements of one parameter. What lies between spans is zero in every tensor."""

    elements: slice
    weight_decay: float


class Settings(NamedTuple):
    update: int
    """Counts steps from 1."""
    lr: float
    betas: tuple[float, float]
    eps: float
    divisor: float | None
    """Of the gradients."""


Step = Callable[[Flats, Sequence[Span], Settings], None]


class Update(NamedTuple):
    measure: Callable[[Tensor], Tensor]
    """(gradients, in whole rows) -> fp64 [2]: the sum of their squares, and how many are not zero."""
    step: Step
    """Updates the master weights and both moments, rounds the former into the weights, and zeroes the gradients."""


def measure(grads: Tensor) -> Tensor:
    squares = torch.linalg.vector_norm(grads.view(-1, ROW), dim=1).double().square().sum()
    return torch.stack([squares, grads.count_nonzero().double()])


def in_passes(adamw: Callable[..., None]) -> Update:
    """For a function like those of adamw.py, which does nothing but AdamW."""

    def step(flats: Flats, spans: Sequence[Span], settings: Settings) -> None:
        for decay in dict.fromkeys(span.weight_decay for span in spans):
            lists = ([flat[span.elements] for span in spans if span.weight_decay == decay] for flat in flats[:4])
            adamw(*lists, weight_decay=decay, **settings._asdict())
        if flats.weights is not None:
            flats.weights.copy_(flats.master)
        flats.grads.zero_()

    return Update(measure, step)


class Factors(NamedTuple):
    """AdamW's settings as the numbers that a kernel multiplies and adds."""

    grad_scale: float
    mean_rate: float
    square_rate: float
    spread_scale: float
    eps: float
    kept: float
    step_size: float


def span_by_span(kernel: Callable[[Flats, Factors], None]) -> Step:
    """For a kernel that does all of a step in one pass."""
    return functools.partial(_step_each_span, kernel)


def _step_each_span(
    kernel: Callable[[Flats, Factors], None], flats: Flats, spans: Sequence[Span], settings: Settings
) -> None:
    update, lr, (first, second), eps, divisor = settings
    for elements, weight_decay in spans:
        factors = Factors(
            grad_scale=1 / (divisor or 1),
            mean_rate=1 - first,
            square_rate=1 - second,
            spread_scale=(1 - second**update) ** -0.5,
            eps=eps,
            kept=1 - lr * weight_decay,
            step_size=lr / (1 - first**update),
        )
        kernel(Flats._make(None if flat is None else flat[elements] for flat in flats), factors)
