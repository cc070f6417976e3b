"""The kernels of the gated delta rule, against a loop over each document's tokens."""

import itertools

import pytest
import torch

from megatron_pp.autotune.choice import advice_on_libraries
from megatron_pp.autotune.measure import try_candidate
from megatron_pp.autotune.shapes import shapes_of
from megatron_pp.autotune.table import TABLE, libraries
from megatron_pp.autotune.table.delta_rule import plain_rule
from megatron_pp.autotune.tasks import find_tasks
from megatron_pp.device.accelerator import HOST
from megatron_pp.distributed.mesh import Mesh
from megatron_pp.kernels.attention.packed_attention import Documents
from megatron_pp.kernels.delta_rule import chunked, flash_linear_attention, gated_delta_rule
from megatron_pp.kernels.delta_rule.flash_linear_attention import chunking
from megatron_pp.kernels.delta_rule.gated_delta_rule import DeltaKernel
from megatron_pp.kernels.native import library
from megatron_pp.kernels.problem import BACKWARD, FORWARD, DeltaSizes, Problem
from megatron_pp.kernels.selection import Candidate
from tests.helpers import tiny_model
from tests.kernels.test_native import threads

LENGTHS = [[70, 1, 2, 17, 41], [3, 64, 64]]  # documents end inside chunks of 16 and 64, and on their edges
DOCUMENTS = Documents.find(torch.stack([torch.repeat_interleave(torch.tensor(row)) for row in LENGTHS]), HOST)
NAMES = ["output", "q", "k", "v", "log_decay", "beta", "filters"]


@pytest.fixture(params=["chunked", "native"])
def kernel(request):
    if request.param == "native" and (reason := library.why_unavailable()):
        pytest.skip(reason)
    return TABLE["delta_rule"].kernels[request.param].make(None)


def random_inputs(key_heads=2, value_heads=4, key_dim=19, value_dim=10, conv_width=4, dtype=torch.float32, seed=0):
    """Ends with the gradient of the output. The heads go from a long memory to decays that underflow at once."""
    torch.manual_seed(seed)
    rows, widths = (len(LENGTHS), sum(LENGTHS[0])), [key_heads * key_dim] * 2 + [value_heads * value_dim]
    q, k, v = torch.randn(*rows, sum(widths)).to(dtype).split(widths, dim=2)
    q, k, v = q.unflatten(2, (key_heads, -1)), k.unflatten(2, (key_heads, -1)), v.unflatten(2, (value_heads, -1))
    log_decay = -torch.logspace(-2, 4, value_heads) * torch.rand(*rows, value_heads) ** 8
    filters = torch.randn(sum(widths), conv_width).to(dtype)
    return [q, k, v, log_decay, torch.rand_like(log_decay), filters, torch.randn_like(v)]


def results_of(rule, inputs):
    leaves = [tensor.detach().requires_grad_() for tensor in inputs[:-1]]
    output = rule(*leaves)
    return dict(zip(NAMES, [output, *torch.autograd.grad(output, leaves, inputs[-1])], strict=True))


def packed(kernel):
    return lambda *tensors: kernel(*tensors, DOCUMENTS)


def each_alone(*tensors):
    *by_token, filters = tensors
    documents = zip(*(x.flatten(0, 1)[None].split(list(itertools.chain(*LENGTHS)), 1) for x in by_token), strict=True)
    return torch.cat([plain_rule(filters, *document) for document in documents], dim=1).view(by_token[2].shape)


@pytest.mark.parametrize(
    ("sizes", "dtype", "tolerance"),
    [((2, 4, 19, 10, 4), torch.float32, 5e-6), ((3, 3, 32, 40, 1), torch.float32, 5e-6), ((), torch.bfloat16, 1e-2)],
)
def test_a_kernel_equals_the_token_loop(kernel, sizes, dtype, tolerance):
    inputs = random_inputs(*sizes, dtype=dtype)
    found, exact = results_of(packed(kernel), inputs), results_of(each_alone, [x.double() for x in inputs])
    for name in NAMES:
        assert (found[name] - exact[name]).norm() < tolerance * exact[name].norm(), name


def test_not_even_rounding_passes_between_documents(kernel):
    inputs, others, document = random_inputs(), random_inputs(seed=1), (0, slice(73, 90))
    others[5] = inputs[5]
    for own, other in zip(inputs, others, strict=True):
        if own is not other:
            other[document] = own[document]
    first, second = results_of(packed(kernel), inputs), results_of(packed(kernel), others)
    for name in NAMES[:-1]:
        assert torch.equal(first[name][document], second[name][document]), name


def test_the_native_kernel_gives_the_same_bits_on_any_number_of_threads():
    if reason := library.why_unavailable():
        pytest.skip(reason)
    inputs = random_inputs()
    alone = results_of(packed(DeltaKernel("native", "native")), inputs)
    with threads(3):
        torch.testing.assert_close(results_of(packed(DeltaKernel("native", "native")), inputs), alone, rtol=0, atol=0)


def test_fla_is_told_each_chunk_of_each_document():
    real = [[0, 0], [0, 1], *([document, 0] for document in range(1, 8))]
    assert chunking(DOCUMENTS.spans(window=0))["chunk_indices"].tolist() == real


def test_each_direction_runs_its_own_kernel_and_fla_gets_few_documents_at_a_time(monkeypatch):
    calls = []

    def documents_of(chunks, direction):
        lengths = chunks["cu_seqlens"].diff()
        calls.append((direction, lengths.tolist()))
        return Documents.find(torch.repeat_interleave(lengths)[None], HOST)

    def forward(tensors, scale, chunks):
        """Computes with `chunked` what the library is asked for."""
        return scale * chunked.forward(tensors, documents_of(chunks, FORWARD))

    def backward(grad, tensors, scale, chunks):
        return chunked.backward(scale * grad, tensors, documents_of(chunks, BACKWARD))

    for name, value in {"_rule_forward": forward, "_rule_backward": backward, "MOST_DOCUMENTS": 3}.items():
        monkeypatch.setattr(flash_linear_attention, name, value)
    inputs = random_inputs()
    exact = results_of(each_alone, [x.double() for x in inputs])
    for kernel, direction in (DeltaKernel("fla", "chunked"), FORWARD), (DeltaKernel("chunked", "fla"), BACKWARD):
        calls.clear()
        found = results_of(packed(kernel), inputs)
        assert calls == [(direction, lengths) for lengths in ([70, 1, 2], [17, 41, 3], [64, 64])]
        for name in NAMES:
            assert (found[name] - exact[name]).norm() < 5e-6 * exact[name].norm(), name


SHAPES = shapes_of(tiny_model(params_dtype="bfloat16").resolved(), None, Mesh.alone())._replace(
    batch=2, seq_len=48, delta_rules=(DeltaSizes(1, 2, 16, 16, 4),)
)


@pytest.mark.parametrize("direction", [FORWARD, BACKWARD])
def test_the_check_fails_only_the_direction_that_is_wrong_among_many_documents(monkeypatch, direction):
    def forward(inputs, documents):
        return chunked.forward(inputs, documents) * (direction != FORWARD or documents.extent[0] < 20)

    def backward(grad, inputs, documents):
        return chunked.backward(grad * (direction != BACKWARD or documents.extent[0] < 20), inputs, documents)

    monkeypatch.setitem(gated_delta_rule._FORWARD_AND_BACKWARD, "chunked", (forward, backward))
    for problem in TABLE["delta_rule"].problems(Problem(SHAPES, HOST, None)):
        fault = try_candidate("delta_rule", Candidate("chunked"), problem).fault
        assert "is off by" in fault if problem.direction == direction else fault is None


@pytest.mark.parametrize(
    ("capability", "triton", "is_refused"),
    [
        ((9, 0), "3.6.0", True),
        ((9, 0), "3.7.0+git1234", True),
        ((9, 0), "3.7.1", False),
        ((9, 0), "3.10.0", False),
        ((10, 0), "3.6.0", False),
        ((8, 0), "3.6.0", False),
    ],
)
def test_flas_backward_is_refused_on_hopper_with_a_faulty_triton(monkeypatch, capability, triton, is_refused):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(libraries.Library, "why_missing", lambda _: None)
    monkeypatch.setattr(libraries, "library_versions", lambda: {"triton": triton})
    mesh = Mesh.alone(torch.device("cuda", 0))
    forward, backward = tasks = find_tasks(["delta_rule"], Problem(SHAPES, mesh.device, None), {}, True, mesh)
    assert Candidate("fla") in forward.tiers[0] and (Candidate("fla") not in backward.tiers[0]) == is_refused
    advice = advice_on_libraries(tasks)
    assert f"Triton {triton}" in advice and "install a torch" in advice if is_refused else advice is None


def test_the_chunked_kernel_reads_no_value_on_the_host():
    """Meta tensors have none. They also take a GPU's path, which multiplies in bf16."""
    *inputs, _, grad = (tensor.to("meta") for tensor in random_inputs(dtype=torch.bfloat16))
    documents = DOCUMENTS._replace(starts=DOCUMENTS.starts.to("meta"))
    found = [*chunked.backward(grad, inputs, documents), chunked.forward(inputs, documents)]
    assert [(x.shape, x.dtype) for x in found] == [(x.shape, x.dtype) for x in (*inputs, grad)]
