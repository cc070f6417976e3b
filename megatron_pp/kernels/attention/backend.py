"""Defines the forward and backward interface of every attention kernel, and the adapters that fit a kernel to it."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad


class Spans(NamedTuple):
    """The document boundaries and the sliding window of one call. No document is empty."""

    starts: Tensor
    """The index of each document's first token, and then the token count, as int32 on the device (`cu_seqlens`)."""
    bounds: Sequence[int]
    """The same numbers on the host, where reading them does not wait for a GPU."""
    window: int
    """The number of keys that a query sees, including its own, or 0 if it sees its whole document so far."""
    capacity: int
    """The number of tokens in the pack that the documents are from. Libraries plan for this size, as it is constant."""

    @property
    def documents(self) -> int:
        return len(self.bounds) - 1

    @property
    def longest(self) -> int:
        return max(end - start for start, end in itertools.pairwise(self.bounds))


class Backend(NamedTuple):
    """An attention kernel. Its tensors are [tokens, heads, width], and `sinks` is fp32 [heads] or None."""

    forward: Callable[..., tuple[Tensor, Tensor]]
    """Maps (q, k, v, sinks, spans) to the output and the natural log-sum-exp.

    The log-sum-exp is fp32 [heads, tokens], and includes any sink.
    """
    backward: Callable[..., Sequence[Tensor]]
    """Maps (grad, q, k, v, sinks, out, lse, spans) to the gradients of q, k, v and any sinks.

    `out` and `lse` may be those of a softmax over more than these keys, such as a sink or another rank's keys.
    """
    differentiates_sinks: bool = False
    """Whether `backward` takes sinks. If not, it is given None, and `gradient_of_sinks` does that part."""


def add_sinks(out: Tensor, lse: Tensor, sinks: Tensor | None) -> tuple[Tensor, Tensor]:
    """Adds attention sinks to the results of a forward that ran without them, in one more pass.

    A sink is one more term in the softmax's denominator.
    """
    if sinks is None:
        return out, lse
    with_sinks = torch.logaddexp(lse, sinks[:, None])
    return out.mul_((lse - with_sinks).exp().T[..., None]), with_sinks


def gradient_of_sinks(sinks: Tensor, grad: Tensor, out: Tensor, lse: Tensor) -> Tensor:
    """Returns the gradient of the attention sinks.

    Raising a sink shrinks each output of its head, in proportion to the probability that the sink has there.
    """
    probabilities = (sinks[:, None] - lse).exp()  # [heads, tokens]
    return -(probabilities * (grad.float() * out).sum(-1).T).sum(1)


def plain_backend(forward: Callable[..., tuple[Tensor, Tensor]], backward: Callable[..., Sequence[Tensor]]) -> Backend:
    """Adapts a kernel that takes no sinks, and whose last arguments are `starts`, `longest` and `window`."""

    def adapted_forward(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, spans: Spans) -> tuple[Tensor, Tensor]:
        return add_sinks(*forward(q, k, v, spans.starts, spans.longest, spans.window), sinks)

    def adapted_backward(
        grad: Tensor, q: Tensor, k: Tensor, v: Tensor, _sinks: None, out: Tensor, lse: Tensor, spans: Spans
    ) -> Sequence[Tensor]:
        return backward(grad, q, k, v, out, lse, spans.starts, spans.longest, spans.window)

    return Backend(adapted_forward, adapted_backward)


def equal_widths(key_dim: int, value_dim: int) -> tuple[int, int]:
    """Returns the larger head dimension twice, for a kernel that needs keys and values of the same width."""
    return max(key_dim, value_dim), max(key_dim, value_dim)


COMMON_WIDTHS = (64, 64), (96, 96), (128, 128), (192, 128), (256, 256)
"""The widths of keys and values for which the libraries have tuned kernels on both Hopper and Blackwell."""


def common_widths(key_dim: int, value_dim: int) -> tuple[int, int]:
    """Returns the narrowest of `COMMON_WIDTHS` that holds these."""
    return next((keys, values) for keys, values in COMMON_WIDTHS if keys >= key_dim and values >= value_dim)


def padded(backend: Backend, widths: Callable[[int, int], tuple[int, int]]) -> Backend:
    """Wraps a kernel so that heads are zero-padded to the `widths` that it supports.

    The padded copies exist only during a call, and are not saved for the backward.
    """

    def widened(q: Tensor, k: Tensor, *like_values: Tensor) -> list[Tensor]:
        key_dim, value_dim = widths(k.shape[-1], like_values[0].shape[-1])
        like_keys = _rescaled(q, key_dim / k.shape[-1]), k
        return [*(_widened(each, key_dim) for each in like_keys), *(_widened(each, value_dim) for each in like_values)]

    def forward(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
        out, lse = backend.forward(*widened(q, k, v), *rest)
        return _narrowed(out, v), lse

    def backward(
        grad: Tensor, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, out: Tensor, *rest: Any
    ) -> Sequence[Tensor]:
        *qkv, out, grad = widened(q, k, v, out, grad)
        dq, dk, dv, *grad_sinks = backend.backward(grad, *qkv, sinks, out, *rest)
        return _rescaled(_narrowed(dq, q), dq.shape[-1] / q.shape[-1]), _narrowed(dk, k), _narrowed(dv, v), *grad_sinks

    return backend._replace(forward=forward, backward=backward)


def _widened(tensor: Tensor, width: int) -> Tensor:
    return tensor if tensor.shape[-1] == width else pad(tensor, (0, width - tensor.shape[-1]))


def _narrowed(tensor: Tensor, like: Tensor) -> Tensor:
    return tensor if tensor.shape[-1] == like.shape[-1] else tensor[..., : like.shape[-1]]


def _rescaled(tensor: Tensor, widening: float) -> Tensor:
    """Compensates for a kernel that divides the scores by the square root of the padded width."""
    return tensor if widening == 1 else tensor * math.sqrt(widening)
