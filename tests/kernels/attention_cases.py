"""Inputs for attention, what a plain masked softmax makes of them, and context ranks that share one device."""

import queue
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import torch
import torch.distributed as dist

from megatron_pp.distributed.collectives import Peers
from megatron_pp.utils import torch_internals
from tests.gpu.compare import random, with_gradients

_QUERIES_AT_A_TIME = 200  # the reference skips the keys that none of them sees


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
    if has_sinks:
        inputs.append(1 + 2 * random(heads.queries, dtype=dtype))
    grad = random(*ids.shape, heads.queries, heads.value_dim, dtype=dtype, seed=5000)

    def plain(q, k, v, sinks=None):
        k, v = (tensor.repeat_interleave(heads.queries // heads.groups, 2) for tensor in (k, v))
        visible, outputs = visible_pairs(ids, window), []
        for start in range(0, ids.shape[1], _QUERIES_AT_A_TIME):
            queries = slice(start, start + _QUERIES_AT_A_TIME)
            seen = visible[:, queries].flatten(0, 1).any(0).nonzero()
            keys = slice(int(seen.min()), int(seen.max()) + 1)
            scores = torch.einsum("bqhd,bkhd->bhqk", q[:, queries], k[:, keys]) / heads.key_dim**0.5
            weights = scores.exp() * visible[:, None, queries, keys]
            total = weights.sum(-1, keepdim=True) + (0 if sinks is None else sinks.exp()[:, None, None])
            outputs.append(torch.einsum("bhqk,bkhd->bqhd", weights / total, v[:, keys]))
        return torch.cat(outputs, dim=1)

    return inputs, grad, [each.detach() for each in with_gradients(plain, inputs, grad, "cpu", torch.float64)]


class ThreadsAsRanks:
    """NCCL refuses two ranks on one GPU. These share a stream, so the GPU runs a send before its receive."""

    def __init__(self, size, monkeypatch):
        self._size, self._own = size, threading.local()
        self._mail = [[queue.SimpleQueue() for _ in range(size)] for _ in range(size)]  # by sender and receiver
        monkeypatch.setattr(torch_internals, "group_named", lambda _name: None)
        monkeypatch.setattr(dist, "get_rank", lambda _group: self._own.rank)
        monkeypatch.setattr(dist, "get_world_size", lambda _group: size)
        monkeypatch.setattr(dist, "all_to_all_single", self._all_to_all)

    def run(self, function):
        def as_rank(rank):
            self._own.rank = rank
            with torch.autograd.set_multithreading_enabled(False):  # or one thread would run every rank's backward
                return function(Peers(self._size, rank))

        with ThreadPoolExecutor(self._size) as pool:
            results = [pool.submit(as_rank, rank) for rank in range(self._size)]
        for result in results:  # the first failure, and not a peer's wait for it
            if not isinstance(result.exception(), queue.Empty):
                result.result()
        return [result.result() for result in results]

    def _all_to_all(self, arriving, rows, received, sent, **_):
        for box, part in zip(self._mail[self._own.rank], rows.split(sent), strict=True):
            box.put(part.clone())
        for boxes, part in zip(self._mail, arriving.split(received), strict=True):
            part.copy_(boxes[self._own.rank].get(timeout=120))
        return SimpleNamespace(wait=lambda: None)
