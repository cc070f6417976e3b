"""Traces the CUDA branches with tensors that hold no values, for their shapes, dtypes and operators.

Fake CUDA tensors also check devices, but need a CUDA build of PyTorch and have no backward without a GPU. So each
test also runs on meta tensors that claim to be on a GPU, which work on any build, forward and backward.
"""

import contextlib
from datetime import timedelta

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from megatron_pp.autotune.shapes import shapes_of
from megatron_pp.autotune.table import TABLE
from megatron_pp.distributed.collectives import nccl_options_with_few_sms
from megatron_pp.distributed.mesh import Mesh
from megatron_pp.kernels.attention.packed_attention import Documents
from megatron_pp.kernels.dropout import dropout
from megatron_pp.kernels.fp8 import casts, linear, transformer_engine
from megatron_pp.kernels.linear import matmul
from megatron_pp.kernels.loss.cross_entropy import ChunkedCrossEntropy
from megatron_pp.kernels.loss.softmax import EAGER
from megatron_pp.kernels.moe.grouped_linear import ExpertLinear, Matrices, grouped_linear
from megatron_pp.kernels.moe.routes import Groups
from megatron_pp.kernels.problem import AttentionShape, Problem
from megatron_pp.utils import torch_internals
from tests.helpers import tiny_model

BF16, FP32 = torch.bfloat16, torch.float32
SHAPES = shapes_of(tiny_model().resolved(), None, Mesh.alone())
traces_addmm_into_fp32 = pytest.mark.xfail(
    torch.__version__ < "2.13", reason="the meta function of addmm mistakes out_dtype for beta", raises=TypeError
)


class FakeGPU(TorchDispatchMode):
    """Makes tensors, and notes the operators that run. Reading a value on the host would raise."""

    def __init__(self, device):
        super().__init__()
        self.device, self.ops, self.capability = device, [], (9, 0)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.ops.append(str(op))
        return op(*args, **kwargs or {})

    def empty(self, *shape, dtype=BF16):
        return torch.empty(shape, dtype=dtype, device=self.device)

    def documents(self, tokens):
        starts = self.empty(tokens + 1, dtype=torch.int32)
        return Documents(starts, torch.empty(2, dtype=torch.int64), torch.empty(tokens + 1, dtype=torch.int32))

    def trace(self, function, *inputs):
        """Describes the result, having checked that each input's gradient is like that input."""
        has_backward = self.device.type == "meta"
        result = function(*(tensor.requires_grad_(has_backward) for tensor in inputs))
        if has_backward:
            assert described(*torch.autograd.grad(result, inputs, torch.empty_like(result))) == described(*inputs)
        return described(result)


@pytest.fixture(params=["meta", "cuda:0"])
def gpu(request, monkeypatch):
    gpu = FakeGPU(torch.device(request.param))
    if request.param == "meta":
        monkeypatch.setattr(torch.Tensor, "is_cuda", property(lambda tensor: tensor.is_meta))
    elif not torch.backends.cuda.is_built():
        pytest.skip("fake CUDA tensors need a CUDA build of PyTorch")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _device=None: gpu.capability)
    monkeypatch.setattr(matmul, "CPU_MULTIPLIES_BF16", False)  # so that a CPU's branch would show as fp32
    with contextlib.nullcontext() if request.param == "meta" else FakeTensorMode(), gpu:
        yield gpu


def described(*tensors):
    return [(tuple(tensor.shape), tensor.dtype, tensor.device) for tensor in tensors]


@pytest.mark.parametrize("window", [0, 7])
def test_the_flash_kernels_return_what_the_attention_ops_promise(gpu, window):
    q, k, v = gpu.empty(48, 8, 64).split([4, 2, 2], dim=1)
    starts, documents = gpu.empty(4, dtype=torch.int32), gpu.documents(48)
    out, lse = torch_internals.cuda_flash_forward(q, k, v, starts, 20, window)
    promised = torch.ops.megatron_pp.attention(q, k, v, None, *documents, window, "flash2", "flash2", None, 1)
    assert described(out, lse) == described(*promised) == described(q, gpu.empty(4, 48, dtype=FP32))
    grads = torch_internals.cuda_flash_backward(out, q, k, v, out, lse, starts, 20, window)
    saved = [q, k, v, out, lse, *documents]
    promised = torch.ops.megatron_pp.attention_backward(out, saved, None, window, "flash2", None, 1)
    assert described(*grads) == described(*promised) == described(q, k, v)


@pytest.mark.parametrize(
    ("dtype", "head_dim", "generation", "is_flash"),
    [(BF16, 64, 9, True), (FP32, 64, 9, False), (BF16, 12, 9, False), (BF16, 264, 9, False), (BF16, 64, 7, False)],
)
def test_attention_falls_back_only_where_flash_cannot_run(gpu, dtype, head_dim, generation, is_flash):
    gpu.capability = generation, 0
    if gpu.device.type == "meta" and generation != 9:
        pytest.skip("the meta device is an H100")
    problem = Problem(SHAPES._replace(dtype=dtype), gpu.device, None, AttentionShape(4, 2, head_dim, head_dim))
    kernels = (TABLE["attention"].kernels[name] for name in ("flash2", "tiled", "masked"))
    attend = next(kernel for kernel in kernels if not kernel.why_not(problem)).make(problem)
    q, k, v = (gpu.empty(2, 24, heads, head_dim, dtype=dtype) for heads in (4, 2, 2))
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):  # choosing another asks the GPU
        assert gpu.trace(lambda *qkv: attend(*qkv, gpu.documents(48), 7), q, k, v) == described(q)
    assert ("megatron_pp.attention.default" in gpu.ops) == is_flash


@traces_addmm_into_fp32
def test_matmuls_stay_in_bf16_and_add_straight_into_fp32(gpu):
    x, weight, grad = gpu.empty(37, 48), gpu.empty(5000, 48), gpu.empty(37, 5000)
    assert described(matmul.project(x, weight), matmul.input_gradient(grad, weight)) == described(grad, x)
    matmul.add_weight_gradient(gpu.empty(5000, 48, dtype=FP32), grad, x)
    assert (gpu.ops.count("aten.mm.default"), gpu.ops.count("aten.addmm.dtype_out")) == (2, 1)
    assert "aten._to_copy.default" not in gpu.ops


def test_embedding_rows_are_added_by_the_deterministic_kernel(gpu):
    matmul.add_rows(gpu.empty(50, 48, dtype=FP32), gpu.empty(37, dtype=torch.int64), gpu.empty(37, 48))
    assert "aten.index_put_.default" in gpu.ops


@pytest.mark.parametrize("widths", [(128, 64), (20, 36)])
def test_grouped_matmuls_get_strides_that_the_kernel_takes(gpu, widths):
    rows, weight, ends = gpu.empty(37, widths[1]), gpu.empty(4, *widths), Groups(gpu.empty(4, dtype=torch.int32))
    assert gpu.trace(lambda x, each: grouped_linear(x, ExpertLinear(Matrices(each)), ends), rows, weight) == described(
        gpu.empty(37, widths[0])
    )


@traces_addmm_into_fp32
@pytest.mark.parametrize("softmax", [EAGER, EAGER._replace(unsplit=None)])
def test_the_chunked_loss_is_an_fp32_scalar_that_stays_on_the_gpu(gpu, softmax):
    loss = ChunkedCrossEntropy()
    loss.softmax = softmax
    targets, scale = gpu.empty(1, 2500, dtype=torch.int64), gpu.empty(dtype=FP32)
    hidden, weight, logits = gpu.empty(1, 2500, 64), gpu.empty(1003, 64), gpu.empty(1, 2500, 1003)
    assert gpu.trace(lambda *both: loss.from_hidden(*both, targets, scale), hidden, weight) == described(scale)
    assert gpu.trace(lambda logits: loss.from_logits(logits, targets, scale), logits) == described(scale)


def test_dropout_keeps_its_dtype(gpu):
    x, seeds = gpu.empty(2, 9, 32), gpu.empty(2, dtype=torch.int64)
    assert gpu.trace(lambda x: dropout(x, 0.1, seeds), x) == described(x)


def test_fp8_matmuls_have_the_shapes_and_dtypes_of_the_plain_ones(gpu):
    x, weight, grad = gpu.empty(37, 48), gpu.empty(80, 48), gpu.empty(37, 80)
    for operation, factor in (("project", x), ("input_gradient", grad)):
        found, plain = (getattr(kernels, operation)(factor, weight) for kernels in (transformer_engine, matmul))
        assert (described(found), found.stride()) == (described(plain), plain.stride())


def test_pytorchs_fp8_matmuls_get_the_layouts_and_scales_that_they_take(gpu, monkeypatch):
    monkeypatch.setattr(casts, "runs_triton", lambda _: False)
    x, weight, grad = gpu.empty(37, 48), gpu.empty(80, 48), gpu.empty(37, 80)
    converted = linear.Convert("row")(weight)
    found = linear.project(x, weight, *converted), linear.input_gradient(grad, weight, *converted)
    assert described(*found) == described(grad, x)


@pytest.mark.skipif(not torch.distributed.is_nccl_available(), reason="needs a CUDA build of PyTorch")
def test_nccl_and_the_allocator_take_our_settings():
    options = nccl_options_with_few_sms(torch.device("cuda", 0), timedelta(hours=2))
    assert (options.config.max_ctas, options._timeout) == (2, timedelta(hours=2))
    torch_internals.set_allocator_settings("garbage_collection_threshold:0.8,expandable_segments:True")
    with pytest.raises(ValueError, match="Maybe"):
        torch_internals.set_allocator_settings("expandable_segments:Maybe")


def test_cudnns_operator_returns_what_its_inputs_promise(gpu):
    q, k, v = (gpu.empty(1, 256, *sizes).transpose(1, 2) for sizes in ((4, 192), (2, 192), (2, 128)))
    out, lse = torch_internals.cudnn_attention_forward(q, k, v)
    assert described(out, lse) == described(gpu.empty(1, 4, 256, 128), gpu.empty(1, 4, 256, 1, dtype=FP32))
    assert described(*torch_internals.cudnn_attention_backward(out, q, k, v, out, lse)) == described(q, k, v)
