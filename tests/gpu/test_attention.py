"""Sinks, unequal widths and shared heads in each attention kernel that the GPU has, against a plain softmax."""

import contextlib

import pytest
import torch

from megatron_pp.autotune.shapes import shapes_of
from megatron_pp.autotune.table import TABLE
from megatron_pp.device.accelerator import HOST
from megatron_pp.device.tensor_memory import tensor_memory
from megatron_pp.distributed.mesh import Mesh
from megatron_pp.kernels.attention.packed_attention import AttentionKernel, Documents
from megatron_pp.kernels.attention.registry import GPU_BACKENDS
from megatron_pp.kernels.problem import BACKWARD, FORWARD, AttentionShape, Problem
from megatron_pp.model.mixers.attention_core import AttentionCore, Heads
from megatron_pp.model.modules.pack import Pack
from megatron_pp.parallel.model_parallel.context_parallel import SplitAttentionCore
from tests.gpu.compare import BF16_ERROR, assert_near, with_gradients
from tests.helpers import tiny_model
from tests.kernels.attention_cases import ThreadsAsRanks, attention_case, packed

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("name", [*GPU_BACKENDS, "masked"])]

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
        pytest.param(MIXED, Heads(4, 1, 256, 256), None, False, id="wide-heads"),
        pytest.param(MIXED, Heads(4, 2, 256, 256), 100, False, id="wide-heads-window"),
        pytest.param(packed([2101, *[1, 2] * 200, 59]), Heads(4, 1, 128, 128), None, True, id="long-and-many"),
    ],
)


@pytest.fixture
def kernel(device, name, heads, window, has_sinks):
    shapes = shapes_of(tiny_model(params_dtype="bfloat16").resolved(), None, Mesh.alone())
    name = "tiled" if device == HOST and name == "flash2" else name
    row, _, setting = name.partition(" ")
    names = []
    for direction in (FORWARD, BACKWARD):
        problem = Problem(shapes, device, None, AttentionShape(*heads, window, has_sinks), direction)
        if reason := TABLE["attention"].kernels[row].why_not(problem):
            pytest.skip(reason)
        listed = list(map(str, TABLE["attention"].candidates(row, problem)))
        names.append(name if name in listed or (setting == "operator" and not window) else listed[0])
    if name not in names:
        pytest.skip("the table does not list this setting here")
    return AttentionKernel(*names)


@contextlib.contextmanager
def never_waiting_for(device):
    if device != HOST:
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        if device != HOST:
            torch.cuda.set_sync_debug_mode("default")


def attend(core, kernel, pack, inputs, grad):
    core.kernel = kernel
    return with_gradients(lambda q, k, v, *sinks: core(q, k, v, pack, *sinks), inputs, grad, grad.device)


@CASES
def test_a_kernel_equals_a_plain_softmax(device, kernel, ids, heads, window, has_sinks):
    inputs, grad, expected = attention_case(ids, heads, window, has_sinks, torch.bfloat16)
    found = attend(
        AttentionCore(heads, window), kernel, Pack.of(ids, device), [x.to(device) for x in inputs], grad.to(device)
    )
    for each, exact in zip(found, expected, strict=True):
        assert_near(each, exact, BF16_ERROR)


@pytest.mark.parametrize("lengths", [[8192], [40] * 199 + [232], [4096] + [1] * 4096], ids=len)
@pytest.mark.parametrize(("heads", "window", "has_sinks"), [(Heads(32, 8, 128, 128), None, False)])
def test_no_pack_takes_over_a_gigabyte_of_workspace(device, name, kernel, lengths, heads, window, has_sinks):
    if device == HOST or name == "masked":
        pytest.skip("only the GPU libraries have a workspace")
    q, k, v = (torch.randn(1, 8192, count, 128, dtype=torch.bfloat16, device=device) for count in (32, 8, 8))
    out = kernel(*(each.requires_grad_() for each in (q, k, v)), Documents.find(packed(lengths), device), window)
    with tensor_memory(device) as memory:
        grads = torch.autograd.grad(out, (q, k, v), q.detach())
    assert memory.peak - 2 * sum(each.nbytes for each in grads) < 1e9  # those of the pieces, and joined


@CASES
def test_six_ranks_that_share_heads_equal_a_plain_softmax(device, kernel, monkeypatch, ids, heads, window, has_sinks):
    inputs, grad, expected = attention_case(ids, heads, window, has_sinks, torch.bfloat16)
    inputs, grad, pack = [x.to(device) for x in inputs], grad.to(device), Pack.of(ids, device)
    attend(AttentionCore(heads, window), kernel, pack, inputs, grad)  # a library's first call may load or compile

    def on_rank(peers):
        *runs, own_grad = (x.chunk(peers.size, dim=1)[peers.rank] for x in (*inputs[:3], grad))
        return attend(
            SplitAttentionCore(AttentionCore(heads, window), peers), kernel, pack, runs + inputs[3:], own_grad
        )

    with never_waiting_for(device):
        by_rank = ThreadsAsRanks(6, monkeypatch).run(on_rank)
    for parts, exact in zip(zip(*by_rank, strict=True), expected, strict=True):
        assert_near(
            torch.cat(parts, dim=1) if exact.ndim > 1 else sum(map(torch.Tensor.float, parts)), exact, BF16_ERROR
        )
