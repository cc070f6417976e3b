"""Our calls of fla, with its kernels in Triton's interpreter, against a loop over each document's tokens."""

import os

import pytest

from megatron_pp.kernels.delta_rule import flash_linear_attention
from megatron_pp.kernels.delta_rule.gated_delta_rule import DeltaKernel
from tests.kernels.test_delta_rule import NAMES, each_alone, packed, random_inputs, results_of

pytestmark = pytest.mark.skipif(not os.environ.get("TRITON_INTERPRET"), reason="needs TRITON_INTERPRET=1")


class Counter(int):
    """A kernel converts its loop's counter as a tensor, and the interpreter gives it a plain number."""

    def to(self, _dtype):
        return int(self)


@pytest.mark.filterwarnings("ignore:Triton is not supported", "ignore::RuntimeWarning:triton")
@pytest.mark.parametrize(
    ("forward", "backward", "most_documents"),
    [("fla", "fla", 8), ("fla", "fla", 3), ("chunked", "fla", 8), ("fla", "chunked", 8)],
    ids=["whole", "in-pieces", "after-the-compilers-convolution", "only-the-forward"],
)
def test_fla_equals_the_token_loop(monkeypatch, forward, backward, most_documents):
    from fla.ops.common import chunk_delta_h
    from triton.runtime.autotuner import Autotuner

    monkeypatch.setattr(chunk_delta_h, "range", lambda *bounds: map(Counter, range(*bounds)), raising=False)
    # It would time each of its settings, which needs a GPU.
    monkeypatch.setattr(Autotuner, "_bench", lambda *_, **__: [0.0])
    monkeypatch.setattr(flash_linear_attention, "MOST_DOCUMENTS", most_documents)
    inputs = random_inputs(key_heads=1, value_heads=2, key_dim=32, value_dim=16)
    inputs[3].clamp_(min=-16)  # fla subtracts running sums of these, so larger ones cost it digits
    found = results_of(packed(DeltaKernel(forward, backward)), inputs)
    exact = results_of(each_alone, [x.double() for x in inputs])
    for name in NAMES:
        assert (found[name] - exact[name]).norm() < 1e-5 * exact[name].norm(), name
