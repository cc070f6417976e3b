"""What the planner counts of each split's traffic, against bytes that are worked out here."""

import math

import pytest

from megatron_pp.config.overrides import apply_overrides
from megatron_pp.launch.recipes import load_recipe
from megatron_pp.plan.estimate import Estimate
from megatron_pp.plan.hardware import CARDS

LAYERS, HIDDEN, KEYS, TOKENS, WEIGHTS = 32, 4096, 1024, 8192, 8.03e9
OF_WEIGHTS = WEIGHTS / 2 * (4 + 2)  # half of the fp32 gradients, and half of the bf16 weights
OF_TENSOR_RANKS = LAYERS * TOKENS / 2 * HIDDEN * 2 * 10  # four transfers each way, and two for weight gradients
OF_CONTEXT_RANKS = LAYERS * TOKENS / 2 * (HIDDEN + KEYS) * 2 * 2  # half of the queries, keys, values and outputs


def exposed_share(sent, bandwidth, *overrides):
    """On two cards, of the time that a rank needs to send `sent` bytes."""
    overrides = ("model_cfg.parallel={tp: 1, pp: 1}", "trainer_cfg.micro_batch_size=1", *overrides)
    exp = apply_overrides(load_recipe("llama3_8b"), overrides).resolved(2)
    slow, free = (
        Estimate(exp, 2, CARDS["h100"]._replace(within_node=each)).speed.step for each in (bandwidth, math.inf)
    )
    return (slow - free) / (sent / bandwidth)


@pytest.mark.parametrize(
    ("sent", "overrides"),
    [
        (OF_WEIGHTS, ["trainer_cfg.global_batch_size=2"]),
        (OF_TENSOR_RANKS, ["trainer_cfg.global_batch_size=1", "model_cfg.parallel.tp=2"]),
        (OF_WEIGHTS + 64 * OF_CONTEXT_RANKS, ["trainer_cfg.global_batch_size=64", "model_cfg.parallel.cp=2"]),
    ],
    ids=["dp", "tp", "cp"],
)
def test_traffic_is_mostly_hidden_unless_the_link_is_too_slow_for_any_work_to_hide_it(sent, overrides):
    assert exposed_share(sent, 400e9, *overrides) == pytest.approx(0.2, abs=0.02)
    assert exposed_share(sent, 1e6, *overrides) == pytest.approx(1, abs=0.02)


def test_a_forward_with_no_pair_hides_no_context_traffic():
    sent, overrides = OF_WEIGHTS + OF_CONTEXT_RANKS, ("trainer_cfg.global_batch_size=1", "model_cfg.parallel.cp=2")
    expected = 0.2 + 0.8 * OF_CONTEXT_RANKS / 2 / sent
    assert exposed_share(sent, 400e9, *overrides) == pytest.approx(expected, abs=0.005)
