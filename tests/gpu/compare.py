"""Comparisons whose tolerance follows the precision."""

import pytest
import torch

from tests.helpers import read_metrics, tiny_experiment, train

BF16_ERROR, FP32_ERROR = 0.02, 1e-4
ERRORS = {torch.bfloat16: BF16_ERROR, torch.float32: FP32_ERROR}
MOE = (
    "model_cfg.num_layers=4",
    "model_cfg.moe.num_experts=4",
    "model_cfg.moe.top_k=2",
    "model_cfg.moe.ffn_hidden_size=20",
)
LORA = ("model_cfg.lora.rank=4",)
COMPILED = "model_cfg.compile.fullgraph=true"

_cpu_curves = {}


def random(*shape, dtype=torch.bfloat16, seed=0):
    """On the host. bf16 values are exact in fp32 and fp64, so a reference sees the same inputs."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed + sum(shape))).to(dtype)


def assert_near(found, exact, error):
    """Relative to the whole tensor's norm: single elements that nearly cancel say nothing."""
    found, exact = found.detach().cpu().double(), exact.detach().cpu().double()
    assert found.shape == exact.shape
    assert (found - exact).norm() <= error * exact.norm()


def with_gradients(function, inputs, grad, device, dtype=None):
    """The result, and the gradient of each input."""
    leaves = [tensor.to(device, dtype).detach().requires_grad_() for tensor in inputs]
    result = function(*leaves)
    return [result, *torch.autograd.grad(result, leaves, grad.to(result))]


def gpu_experiment(dataset, folder, *overrides):
    """Returns the tiny experiment with eight micro-batches in a step, which every layout of four GPUs can divide."""
    return tiny_experiment(dataset, folder, "micro_batch_size=1", "eval_iters=2", *overrides)


def cpu_curve(ranks, dataset, folder, *overrides):
    """Returns the metrics of one eager process on the CPU."""
    if overrides not in _cpu_curves:
        ranks.run(1, train, gpu_experiment(dataset, folder / "cpu", *overrides))
        _cpu_curves[overrides] = read_metrics(folder / "cpu")
    return _cpu_curves[overrides]


def assert_similar_curve(found, expected, error=BF16_ERROR):
    """For another precision. The loss must also fall as far, which a run with wrong gradients would not."""
    losses, exact = ([line["loss"] for line in lines] for lines in (found, expected))
    assert losses == pytest.approx(exact, rel=error)
    assert losses[0] - losses[-1] == pytest.approx(exact[0] - exact[-1], rel=10 * error)
    assert found[0]["grad_norm"] == pytest.approx(expected[0]["grad_norm"], rel=2 * error)
