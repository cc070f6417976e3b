"""Each CUDA branch of kernels/ against plain PyTorch on the CPU."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from torch.nn.functional import cross_entropy

from megatron_pp.device.accelerator import HOST, Stopwatch, host_buffer_like, to_device
from megatron_pp.device.tensor_memory import tensor_memory
from megatron_pp.kernels.attention.packed_attention import Documents, fused_attention, masked_attention
from megatron_pp.kernels.dropout import dropout, mix
from megatron_pp.kernels.linear import matmul
from megatron_pp.kernels.linear.peak_flops import peak_flops
from megatron_pp.kernels.loss.cross_entropy import NO_TARGET, ChunkedCrossEntropy, rows_with_targets
from megatron_pp.kernels.loss.softmax import EAGER, Softmax
from megatron_pp.kernels.moe.grouped_gemm import gathering
from megatron_pp.kernels.moe.grouped_linear import ExpertLinear, Matrices, grouped_linear
from megatron_pp.kernels.moe.router import router_logits
from megatron_pp.kernels.moe.routes import Groups
from tests.gpu.compare import BF16_ERROR, ERRORS, FP32_ERROR, assert_near, random, with_gradients
from tests.kernels.expert_cases import SIDES, found_and_exact, random_choices

pytestmark = pytest.mark.gpu


def attention_and_reference(attention, device, lengths, window, dtype, head_dim):
    ids = torch.repeat_interleave(torch.tensor(lengths))
    ids = torch.stack([ids, ids.flip(0)])
    qkv, grad = random(*ids.shape, 8, head_dim, dtype=dtype), random(*ids.shape, 4, head_dim, dtype=dtype)

    def attending(attention, device):  # to strided parts of one projection, as in a block
        return lambda qkv: attention(*qkv.split([4, 2, 2], dim=2), Documents.find(ids, device), window)

    return zip(
        with_gradients(attending(attention, device), [qkv], grad, device),
        with_gradients(attending(masked_attention, HOST), [qkv], grad, HOST, torch.float64),
        strict=True,
    )


@pytest.mark.parametrize("window", [None, 1, 7, 150])
@pytest.mark.parametrize("lengths", [[300], [1, 130, 2, 257, 40], [1] * 33], ids=["one", "mixed", "single-tokens"])
def test_variable_length_flash_attention_equals_masked_attention(device, lengths, window):
    if device != HOST and torch.cuda.get_device_capability(device) < (8, 0):
        pytest.skip("flash attention needs an Ampere GPU or newer")
    attention = partial(fused_attention, "tiled" if device == HOST else "flash2")
    for found, exact in attention_and_reference(attention, device, lengths, window, torch.bfloat16, 64):
        assert_near(found, exact, BF16_ERROR)


@pytest.mark.parametrize("window", [None, 7])
@pytest.mark.parametrize(("dtype", "head_dim"), [(torch.float32, 64), (torch.bfloat16, 12), (torch.bfloat16, 264)])
def test_what_flash_attention_does_not_take_is_right_too(device, dtype, head_dim, window):
    for found, exact in attention_and_reference(masked_attention, device, [1, 70, 2, 28], window, dtype, head_dim):
        assert_near(found, exact, ERRORS[dtype])


@pytest.mark.parametrize("shape", [(256, 128, 64), (37, 50, 21)])
def test_a_bf16_weight_gradient_is_added_without_rounding_to_bf16(device, shape, monkeypatch):
    monkeypatch.setattr(matmul, "CPU_MULTIPLIES_BF16", False)  # for a dry run: a CPU's own bf16 matmul does round
    tokens, outputs, inputs = shape
    before, grad, x = random(outputs, inputs, dtype=torch.float32), random(tokens, outputs), random(tokens, inputs)
    total = before.to(device, copy=True)
    matmul.add_weight_gradient(total, grad.to(device), x.to(device))
    assert_near(total, before + grad.double().T @ x.double(), FP32_ERROR)


def test_repeated_rows_are_added_the_same_way_each_time(device):
    index, rows = torch.arange(4096) % 7, random(4096, 64)
    totals = [torch.zeros(9, 64, device=device) for _ in range(2)]
    for total in totals:
        matmul.add_rows(total, index.to(device), rows.to(device))
    assert torch.equal(*totals)
    assert_near(totals[0], torch.zeros(9, 64).index_add(0, index, rows.float()), FP32_ERROR)


@pytest.mark.parametrize("dtype", ERRORS)
@pytest.mark.parametrize("widths", [(128, 64), (20, 36)])
@pytest.mark.parametrize("counts", [[64, 64, 64, 64], [0, 37, 0, 1, 130, 0], [0, 1]], ids=["even", "ragged", "one-row"])
def test_grouped_matmuls_equal_one_matmul_an_expert(device, counts, widths, dtype):
    inputs = random(sum(counts), widths[1], dtype=dtype), random(len(counts), *widths, dtype=dtype)
    grad, ends = random(sum(counts), widths[0], dtype=dtype), torch.tensor(counts).cumsum(0).to(device, torch.int32)

    def one_by_one(rows, weight):
        return torch.cat([part @ matrix.T for part, matrix in zip(rows.split(counts), weight, strict=True)])

    # Freed at once: the allocator hands this memory to the matmuls, so a block that is never written shows.
    [torch.full((1 << 17,), torch.nan, device=device) for _ in range(8)]
    found = with_gradients(
        lambda rows, weight: grouped_linear(rows, ExpertLinear(Matrices(weight)), Groups(ends)), inputs, grad, device
    )
    for tensor, exact in zip(found, with_gradients(one_by_one, inputs, grad, HOST, torch.float64), strict=True):
        assert_near(tensor, exact, ERRORS[dtype])


@pytest.mark.parametrize("sides", SIDES)
@pytest.mark.parametrize("widths", [(512, 128), (270, 20), (4, 200)], ids=["whole-tiles", "ragged", "thin"])
def test_our_grouped_matmuls_gather_and_sum_their_rows(gpu, widths, sides):
    from megatron_pp.kernels.moe import triton_experts

    matmuls = replace(
        gathering(triton_experts.multiply_groups), add_weight_gradient=triton_experts.add_grouped_weight_gradient
    )
    pairs = found_and_exact(matmuls, random_choices(300, 3, 5), 5, widths, sides, torch.bfloat16, gpu)
    for (found, exact), error in zip(pairs, (BF16_ERROR, BF16_ERROR, FP32_ERROR), strict=True):
        assert_near(found, exact, error)


def test_the_routers_logits_are_not_rounded(device):
    inputs, grad = (random(2, 37, 64), random(6, 64)), random(2, 37, 6, dtype=torch.float32)
    found = with_gradients(router_logits, inputs, grad, device)
    exact = with_gradients(lambda x, weight: x @ weight.T, inputs, grad, HOST, torch.float64)
    for *pair, error in zip(found, exact, (FP32_ERROR, BF16_ERROR, BF16_ERROR), strict=True):
        assert_near(*pair, error)


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("skips_masked_tokens", [False, True])
def test_the_chunked_head_and_loss_equal_cross_entropy(device, compiled, skips_masked_tokens):
    tokens, vocab = 2500, 1003  # two chunks, the second short
    inputs, scale = (random(1, tokens, 64), random(vocab, 64) / 4), torch.tensor(1 / tokens, device=device)
    targets = (torch.arange(tokens) * 7 % vocab).masked_fill(torch.arange(tokens) % 5 == 0, NO_TARGET)
    loss = ChunkedCrossEntropy()
    loss.softmax = Softmax(*(torch.compile(each, fullgraph=True) for each in EAGER[:2])) if compiled else EAGER

    def plain(hidden, weight):
        return cross_entropy(hidden[0] @ weight.T, targets, reduction="sum") / tokens

    def fused(hidden, weight):
        rows = rows_with_targets(targets, device) if skips_masked_tokens else None
        return loss.from_hidden(hidden, weight, targets.to(device), scale, rows=rows)

    found = with_gradients(fused, inputs, torch.ones(()), device)
    for tensor, exact in zip(found, with_gradients(plain, inputs, torch.ones(()), HOST, torch.float64), strict=True):
        assert_near(tensor, exact, BF16_ERROR)


def test_dropout_masks_are_the_cpus(device):
    seeds, ones = mix(torch.tensor(5), torch.arange(4)), torch.ones(4, 32, 64)
    assert torch.equal(dropout(ones.to(device), 0.25, seeds.to(device)).cpu() == 0, dropout(ones, 0.25, seeds) == 0)


def test_pinned_copies_do_not_wait_for_the_gpu_and_outlive_their_source(gpu):
    source, matrix = torch.arange(1 << 16), torch.ones(4096, 4096, device=gpu)
    for _ in range(2):  # the first round fills the allocators' caches
        torch.cuda.synchronize()
        for _ in range(50):
            torch.mm(matrix, matrix)
        copies = [to_device(source + shift, gpu) for shift in range(4)]
    assert not torch.cuda.current_stream().query()
    assert all(torch.equal(copy.cpu(), source + shift) for shift, copy in enumerate(copies))
    assert host_buffer_like(matrix, gpu).is_pinned()


def test_the_stopwatch_times_the_work_and_not_its_launch(device):
    matrix = torch.ones(2 * [512 if device == HOST else 4096], device=device)
    torch.mm(matrix, matrix)
    stopwatch = Stopwatch(device)
    with stopwatch.timing("matmuls"):
        for _ in range(20):
            torch.mm(matrix, matrix)
    ((_, start, end),) = stopwatch.laps()
    assert end - start > 20 * 2 * len(matrix) ** 3 / (4 * peak_flops(device, torch.float32))


def test_tensor_memory_is_the_peak_above_what_existed(device):
    existing = torch.zeros(1 << 20, device=device)
    with tensor_memory(device) as memory:
        for _ in range(3):
            existing.clone()
    assert memory.peak == pytest.approx(existing.nbytes, rel=0.25)  # the GPU's allocator rounds up
