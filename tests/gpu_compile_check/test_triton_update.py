"""The optimizer's Triton kernels in the interpreter, against PyTorch's AdamW."""

import os

import pytest
import torch

from megatron_pp.autotune.measure import try_kernel
from megatron_pp.autotune.shapes import shapes_of
from megatron_pp.autotune.table import update as table_entry
from megatron_pp.device.accelerator import HOST
from megatron_pp.distributed.mesh import Mesh
from megatron_pp.kernels.optimizer.triton_update import UPDATE
from megatron_pp.kernels.optimizer.update import Flats, Settings, Span
from megatron_pp.kernels.problem import Problem
from tests.helpers import tiny_model

pytestmark = pytest.mark.skipif(not os.environ.get("TRITON_INTERPRET"), reason="needs TRITON_INTERPRET=1")


def test_the_update_equals_pytorchs_adamw():
    torch.manual_seed(0)
    count, settings = 9001, {"lr": 0.1, "betas": (0.8, 0.9), "eps": 0.01}
    state = torch.zeros(4, count + -count % 128)
    flats = Flats(*state, state[0].half())  # the interpreter rounds to bf16 in a way of its own
    exact = flats.master[:count].normal_().double()
    optimizer = torch.optim.AdamW([exact], weight_decay=0.3, **settings)
    for update in (1, 2):
        exact.grad = flats.grads[:count].normal_().relu_().double() / update
        squares, nonzeros = UPDATE.measure(flats.grads).tolist()
        UPDATE.step(flats, [Span(slice(0, count), 0.3)], Settings(update, divisor=update, **settings))
        optimizer.step()
        assert squares == pytest.approx(exact.grad.square().sum().item() * update**2, rel=1e-7)
        assert nonzeros == exact.grad.count_nonzero() and not flats.grads.any()
        torch.testing.assert_close(flats.master[:count], exact.float())
        assert torch.equal(flats.weights, flats.master.half()) and not state[:, count:].any()


def test_it_passes_its_check_in_the_table(monkeypatch):
    monkeypatch.setattr(table_entry, "_UPDATED_ELEMENTS", 1 << 13)
    shapes = shapes_of(tiny_model(params_dtype="float32").resolved(), None, Mesh.alone())
    assert try_kernel("update", "triton", Problem(shapes, HOST, None)).fault is None
