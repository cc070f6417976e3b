"""Implements attention over packed documents with plain matmuls and a mask, on any device.

It is used where the log-sum-exp is needed, which PyTorch's own masked attention does not return. `registry.Form`
describes the arguments of `forward` and `backward`.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

_MOST_SCORES = 1 << 26  # held in memory at a time
_MOST_QUERIES = 1024  # at a time; fewer of them waste less on keys that the mask hides


def document_numbers(starts: Tensor, tokens: int) -> Tensor:
    """Returns the number of each token's document."""
    return torch.searchsorted(starts, torch.arange(tokens, device=starts.device, dtype=starts.dtype), right=True)


def visible_keys(document: Tensor, queries: int, window: int) -> Tensor:
    """Returns the causal mask [..., query, key] for the keys' document numbers [..., key].

    The queries are the last `queries` of the keys' tokens.
    """
    position = torch.arange(document.shape[-1], device=document.device)
    distance = position[-queries:, None] - position
    visible = (document[..., -queries:, None] == document[..., None, :]) & (distance >= 0)
    return visible & (distance < window) if window else visible


def forward(q: Tensor, k: Tensor, v: Tensor, starts: Tensor, longest: int, window: int) -> tuple[Tensor, Tensor]:
    groups, dtype = k.shape[1], q.dtype
    q, k, v = (_by_group(tensor, groups) for tensor in (q, k, v))
    outs, lses = [], []
    for _, keys, scores in _scores(q, k, starts, longest, window):
        outs.append(scores.softmax(-1) @ v[:, :, keys])
        lses.append(scores.logsumexp(-1))
    return _by_token(torch.cat(outs, 2), dtype), torch.cat(lses, 2).flatten(0, 1).float()


def backward(
    grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, starts: Tensor, longest: int, window: int
) -> tuple[Tensor, Tensor, Tensor]:
    groups, dtype = k.shape[1], q.dtype
    grad, q, k, v, out, lse = (_by_group(tensor, groups) for tensor in (grad, q, k, v, out, lse.T[..., None]))
    dq, dk, dv = (torch.zeros_like(tensor) for tensor in (q, k, v))
    means = (grad * out).sum(-1, keepdim=True)  # of the probabilities' gradients, weighted by probability
    for queries, keys, scores in _scores(q, k, starts, longest, window):
        probs = (scores - lse[:, :, queries]).exp()
        grad_probs = grad[:, :, queries] @ v[:, :, keys].mT
        grad_scores = probs * (grad_probs - means[:, :, queries]) / q.shape[-1] ** 0.5
        dq[:, :, queries] = grad_scores @ k[:, :, keys]
        dk[:, :, keys] += (grad_scores.mT @ q[:, :, queries]).sum(1, keepdim=True)
        dv[:, :, keys] += (probs.mT @ grad[:, :, queries]).sum(1, keepdim=True)
    return _by_token(dq, dtype), _by_token(dk, dtype), _by_token(dv, dtype)


def _scores(q: Tensor, k: Tensor, starts: Tensor, longest: int, window: int) -> Iterator[tuple[slice, slice, Tensor]]:
    """Yields a block of queries, the keys that they may see, and the masked scores between them."""
    tokens = q.shape[2]
    reach = min(longest, window or longest)
    document = document_numbers(starts, tokens)
    step = max(1, min(_MOST_QUERIES, _MOST_SCORES // (q.shape[:2].numel() * (reach + _MOST_QUERIES))))
    for first in range(0, tokens, step):
        stop = min(first + step, tokens)
        queries = slice(first, stop)
        keys = slice(max(0, first - reach + 1), stop)
        scores = q[:, :, queries] @ k[:, :, keys].mT / q.shape[-1] ** 0.5
        yield queries, keys, scores.masked_fill_(~visible_keys(document[keys], stop - first, window), -torch.inf)


def _by_group(tensor: Tensor, groups: int) -> Tensor:
    """Reshapes [tokens, heads, width] to [groups, heads in a group, tokens, width], in fp32 or wider."""
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32)).transpose(0, 1).unflatten(0, (groups, -1))


def _by_token(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.flatten(0, 1).transpose(0, 1).to(dtype)
