import re

import pytest
import torch

from megatron_pp.utils import torch_internals
from tests.helpers import ROOT


def test_private_torch_names_are_used_in_one_file_only():
    private = re.compile(r"\btorch(\.\w+)*\._[a-zA-Z]")
    package = ROOT / "megatron_pp"
    users = [str(path.relative_to(package)) for path in package.rglob("*.py") if private.search(path.read_text())]
    assert users == ["utils/torch_internals.py"]


def test_cuda_flash_attention_still_takes_our_arguments():
    q, kv = (torch.empty(24, heads, 16, device="meta", dtype=torch.bfloat16) for heads in (4, 2))
    starts = torch.empty(4, device="meta", dtype=torch.int32)
    out, lse = torch_internals.cuda_flash_forward(q, kv, kv, starts, 10, window=5)
    grads = torch_internals.cuda_flash_backward(out, q, kv, kv, out, lse, starts, 10, window=5)
    assert [tensor.shape for tensor in (out, *grads)] == [q.shape, q.shape, kv.shape, kv.shape]


def test_cpu_flash_attention_is_still_causal_attention():
    q = torch.randn(1, 2, 5, 8, requires_grad=True)
    expected = torch.nn.functional.scaled_dot_product_attention(q, q, q, is_causal=True)
    out, lse = torch_internals.cpu_flash_forward(q, q, q, None)
    grads = torch_internals.cpu_flash_backward(torch.ones_like(q), q, q, q, out, lse, None)
    torch.testing.assert_close((out, sum(grads)), (expected, torch.autograd.grad(expected.sum(), q)[0]))


def test_dynamo_still_compiles_graphs_and_explains_recompiles():
    def double(x):
        return 2 * x

    compiled = torch.compile(double, backend=lambda *traced: torch_internals.compile_graph("eager", "default", *traced))
    assert compiled(torch.ones(2)).sum() == 4 and compiled(torch.ones(2, dtype=torch.int32)).sum() == 4
    assert "dtype" in torch_internals.last_guard_failure(double.__code__)


def test_a_write_in_place_still_shows():
    assert not torch_internals.was_written(torch.ones(2).clone()) and torch_internals.was_written(torch.ones(2).mul_(1))


def test_a_recording_profiler_still_shows():
    with torch.profiler.profile():
        assert torch_internals.a_profiler_records()
    assert not torch_internals.a_profiler_records()


def test_the_bf16_probe_still_answers():
    assert isinstance(torch_internals.cpu_multiplies_bf16(), bool)


def test_cpus_of_different_vector_widths_compile_under_different_settings(monkeypatch):
    settings = []
    monkeypatch.setattr("torch._dynamo.lookup_backend", lambda _: lambda *_, config_patches: config_patches)
    for capability in ("AVX2", "AVX512"):
        monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda capability=capability: capability)
        with torch._inductor.config.patch(torch_internals.compile_graph("inductor", "default", None, [])):
            settings.append(torch._inductor.config.save_config_portable())  # what a cache key holds
    assert settings[0] != settings[1]


@pytest.mark.skipif(torch.__version__ < "2.13", reason="earlier releases free and allocate instead")
def test_a_storage_can_still_hand_its_memory_to_an_empty_one():
    view, other = torch.arange(4.0)[2:], torch.UntypedStorage(0)
    assert torch_internals.CAN_SWAP_MEMORY
    torch_internals.swap_memory(view.untyped_storage(), other)
    assert (view.untyped_storage().nbytes(), other.nbytes()) == (0, 16)
    torch_internals.swap_memory(view.untyped_storage(), other)
    assert view.tolist() == [2, 3]
