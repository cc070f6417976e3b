"""Inputs for attention, and what a plain masked softmax makes of them."""

import torch

from tests.gpu.compare import random, with_gradients


def packed(*rows):
    """Document ids of [batch, seq], from the lengths of each row's documents."""
    return torch.stack([torch.repeat_interleave(torch.tensor(lengths)) for lengths in rows])


def visible_pairs(ids, window):
    """[batch, query, key]"""
    distance = torch.arange(ids.shape[1])[:, None] - torch.arange(ids.shape[1])
    return (ids[:, :, None] == ids[:, None]) & (distance >= 0) & (distance < (window or ids.shape[1]))


def attention_case(ids, heads, window, has_sinks, dtype=torch.float32):
    """Returns q, k, v and any sinks; a gradient of the output; and the exact output and gradient of each input."""
    shapes = (heads.queries, heads.key_dim), (heads.groups, heads.key_dim), (heads.groups, heads.value_dim)
    inputs = [random(*ids.shape, *shape, dtype=dtype, seed=1000 * seed) for seed, shape in enumerate(shapes)]
    inputs += [1 + 2 * random(heads.queries, dtype=dtype)] * has_sinks
    grad = random(*ids.shape, heads.queries, heads.value_dim, dtype=dtype, seed=5000)

    def plain(q, k, v, sinks=None):
        k, v = (tensor.repeat_interleave(heads.queries // heads.groups, 2) for tensor in (k, v))
        scores = torch.einsum("bqhd,bkhd->bhqk", q, k) / heads.key_dim**0.5
        weights = scores.exp() * visible_pairs(ids, window)[:, None]
        total = weights.sum(-1, keepdim=True) + (0 if sinks is None else sinks.exp()[:, None, None])
        return torch.einsum("bhqk,bkhd->bqhd", weights / total, v)

    return inputs, grad, [each.detach() for each in with_gradients(plain, inputs, grad, "cpu", torch.float64)]
