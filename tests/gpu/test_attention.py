"""Sinks, unequal widths and shared heads in each attention kernel that the card has, against a plain softmax."""

import contextlib
import queue
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from megatron_pp import torch_internals
from megatron_pp.distributed.mesh import Mesh
from megatron_pp.kernels.collectives import Peers
from megatron_pp.kernels.device import HOST
from megatron_pp.kernels.problem import AttentionShape, Problem
from megatron_pp.kernels.table import TABLE
from megatron_pp.model.attention_core import AttentionCore, Heads
from megatron_pp.model.pack import Pack
from megatron_pp.parallel.split_attention import SplitAttentionCore
from megatron_pp.tuning.shapes import shapes_of
from tests.gpu.compare import BF16_ERROR, assert_near, with_gradients
from tests.helpers import tiny_model
from tests.kernels.attention_cases import attention_case, packed

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("name", ["flash2", "flash3", "flash4", "cudnn", "masked"])]

MIXED, SINGLE_TOKENS = packed([1, 1, 130, 2, 257, 29], [420]), packed([1] * 36)
CASES = pytest.mark.parametrize(
    ("ids", "heads", "window", "has_sinks"),
    [
        pytest.param(MIXED, Heads(4, 2, 64, 64), None, True, id="sinks"),
        pytest.param(MIXED, Heads(4, 1, 64, 64), 128, True, id="sinks-window"),
        pytest.param(MIXED, Heads(2, 1, 64, 64), 5, False, id="short-window"),
        pytest.param(SINGLE_TOKENS, Heads(4, 1, 64, 64), None, True, id="sinks-single-tokens"),
        pytest.param(MIXED, Heads(2, 2, 192, 128), None, False, id="narrow-values"),
        pytest.param(MIXED, Heads(2, 1, 64, 128), None, True, id="wide-values"),
    ],
)


@pytest.fixture
def kernel(card, name, heads, window):
    shapes = shapes_of(tiny_model(params_dtype="bfloat16").resolved(), None, Mesh.alone())
    problem = Problem(shapes, card, None, AttentionShape(*heads, window))
    row = TABLE["attention"].kernels["tiled" if card == HOST and name == "flash2" else name]
    if reason := row.why_not(problem):
        pytest.skip(reason)
    return row.make(problem)


@contextlib.contextmanager
def never_waiting_for(card):
    if card != HOST:
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        if card != HOST:
            torch.cuda.set_sync_debug_mode("default")


def attend(core, kernel, pack, inputs, grad):
    core.kernel = kernel
    return with_gradients(lambda q, k, v, *sinks: core(q, k, v, pack, *sinks), inputs, grad, grad.device)


@CASES
def test_a_kernel_equals_a_plain_softmax(card, kernel, ids, heads, window, has_sinks):
    inputs, grad, expected = attention_case(ids, heads, window, has_sinks, torch.bfloat16)
    found = attend(
        AttentionCore(heads, window), kernel, Pack.of(ids, card), [x.to(card) for x in inputs], grad.to(card)
    )
    for each, exact in zip(found, expected, strict=True):
        assert_near(each, exact, BF16_ERROR)


class ThreadsAsRanks:
    """NCCL refuses two ranks on one card. These share a stream, so the card runs a send before its receive."""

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


@CASES
def test_six_ranks_that_share_heads_equal_a_plain_softmax(card, kernel, monkeypatch, ids, heads, window, has_sinks):
    inputs, grad, expected = attention_case(ids, heads, window, has_sinks, torch.bfloat16)
    inputs, grad, pack = [x.to(card) for x in inputs], grad.to(card), Pack.of(ids, card)
    attend(AttentionCore(heads, window), kernel, pack, inputs, grad)  # a library's first call may load or compile

    def on_rank(peers):
        *runs, own_grad = (x.chunk(peers.size, dim=1)[peers.rank] for x in (*inputs[:3], grad))
        return attend(
            SplitAttentionCore(AttentionCore(heads, window), peers), kernel, pack, runs + inputs[3:], own_grad
        )

    with never_waiting_for(card):
        by_rank = ThreadsAsRanks(6, monkeypatch).run(on_rank)
    for parts, exact in zip(zip(*by_rank, strict=True), expected, strict=True):
        assert_near(
            torch.cat(parts, dim=1) if exact.ndim > 1 else sum(map(torch.Tensor.float, parts)), exact, BF16_ERROR
        )
