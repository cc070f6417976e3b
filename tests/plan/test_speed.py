"""The planner's step time, against FLOPs and bytes that are worked out here, and against a run on an H100."""

import math
import re

import pytest

from megatron_pp.plan.hardware import GPUS
from tests.plan.helpers import (
    FFN,
    H100,
    HIDDEN,
    KEY_VALUE,
    LAYERS,
    MEASURED_RUN,
    MEASURED_TOKENS_PER_SECOND,
    PARAMETERS,
    SEQ_LEN,
    VOCABULARY,
    plan,
    printed,
)

BF16_FLOPS = {"a100": 312e12, "h100": 989e12}  # dense, from NVIDIA's data sheets
ONE_SEQUENCE = "parallel.tp=1", "global_batch_size=1"

# A weight costs 6 FLOPs a token, but for the embedding's. Causal attention sees half of the sequence on average.
MATMUL_FLOPS = 6 * (PARAMETERS - VOCABULARY * HIDDEN) * SEQ_LEN
ATTENTION_FLOPS = 6 * LAYERS * 2 * HIDDEN * SEQ_LEN / 2 * SEQ_LEN

# The bytes that each of two ranks sends. ZeRO-1 sends them once a step, and the others for each sequence.
ZERO_1_BYTES = PARAMETERS / 2 * (4 + 2)  # half of the fp32 gradients, and half of the bf16 weights
ZERO_3_BYTES = PARAMETERS / 2 * (4 + 2 + 2)  # the weights are all-gathered again for the backward
TP_BYTES = LAYERS * SEQ_LEN / 2 * HIDDEN * 2 * 10  # four collectives each way, and two for weight gradients
CP_BYTES = LAYERS * SEQ_LEN / 2 * (HIDDEN + KEY_VALUE) * 2 * 2  # half of the queries, keys, values and outputs
SENT_SHARE = 1 - 32 / 64 * 31 / 63  # a token is sent once, unless both of its experts are among its rank's 32
EP_BYTES = LAYERS * SEQ_LEN * SENT_SHARE * HIDDEN * 2 * 4  # out and back, in both passes
EXPERTS = "model_cfg.moe={num_experts: 64, top_k: 2, ffn_hidden_size: 128}"
ZERO_1_BYTES_BESIDE_EXPERTS = (PARAMETERS - LAYERS * 3 * HIDDEN * FFN) / 2 * (4 + 2)

SENT_BYTES = {
    "dp": (ZERO_1_BYTES, ["global_batch_size=2"]),
    "tp": (TP_BYTES, ["global_batch_size=1", "parallel.tp=2"]),
    "cp": (ZERO_1_BYTES + 64 * CP_BYTES, ["global_batch_size=64", "parallel.cp=2"]),
    "ep": (ZERO_1_BYTES_BESIDE_EXPERTS + 64 * EP_BYTES, ["global_batch_size=128", "parallel.ep=2", EXPERTS]),
    "cp, one micro-batch": (ZERO_1_BYTES + CP_BYTES, ["global_batch_size=1", "parallel.cp=2"]),
    "ep, one micro-batch": (ZERO_1_BYTES_BESIDE_EXPERTS + EP_BYTES, ["global_batch_size=2", "parallel.ep=2", EXPERTS]),
    "fsdp and cp": (ZERO_3_BYTES + CP_BYTES, ["global_batch_size=1", "parallel.cp=2", "parallel.zero=3"]),
    "fsdp, never resharded": (ZERO_1_BYTES, ["global_batch_size=2", "parallel.zero=3", "parallel.memory_limit_gb=999"]),
    "fsdp": (4 * ZERO_3_BYTES, ["global_batch_size=8", "parallel.zero=3"]),
}


def compute_seconds(*overrides, gpu="h100", efficiency=1.0):
    """Returns the time for one sequence of Llama 3 8B, on a GPU whose memory takes no time to read."""
    hardware = GPUS[gpu]._replace(efficiency=efficiency, memory_bandwidth=math.inf)
    return plan("llama3_8b", 1, *ONE_SEQUENCE, *overrides, hardware=hardware).speed.step


@pytest.mark.parametrize(("gpu", "efficiency"), [("h100", 1.0), ("a100", 0.5)])
def test_a_wider_mlp_adds_the_time_of_its_flops(gpu, efficiency):
    narrow, wide = (
        compute_seconds(f"model_cfg.ffn_hidden_size={width}", gpu=gpu, efficiency=efficiency)
        for width in (FFN, 2 * FFN)
    )
    of_its_flops = 6 * LAYERS * 3 * HIDDEN * FFN * SEQ_LEN / (efficiency * BF16_FLOPS[gpu])
    assert of_its_flops <= wide - narrow <= 1.05 * of_its_flops  # the activation function comes on top


def test_attention_grows_with_the_square_of_the_length_and_is_slower_than_a_matmul():
    """FlashAttention reaches 30% to 75% of a GPU's peak."""
    quadratic_part = (compute_seconds(f"seq_len={2 * SEQ_LEN}") - 2 * compute_seconds()) / 2
    assert 0.3 < ATTENTION_FLOPS / quadratic_part / BF16_FLOPS["h100"] < 0.75


def test_full_activation_checkpointing_adds_nearly_one_forward_to_three():
    """The head and each layer's last projection are not recomputed."""
    assert 1.22 < compute_seconds("recompute=full") / compute_seconds() < 4 / 3


def test_the_printed_mfu_is_the_models_flops_over_the_gpus_peak(capsys):
    text = printed(capsys, "llama3_8b", "--gpus=8", "global_batch_size=8")
    throughput, mfu = re.search(r"([\d,]+) tokens/s, (\d+)% MFU", text).groups()
    flops_per_gpu = int(throughput.replace(",", "")) / SEQ_LEN * (MATMUL_FLOPS + ATTENTION_FLOPS) / 8
    assert int(mfu) == pytest.approx(100 * flops_per_gpu / BF16_FLOPS["h100"], abs=0.51)
    assert f"model: {PARAMETERS:,} parameters" in text


def test_the_planned_throughput_is_near_that_of_a_measured_run():
    """That run shared its GPU, and had an older attention kernel, so its throughput is a lower bound."""
    throughput = 8 * SEQ_LEN / plan("llama3_8b", 1, *MEASURED_RUN).speed.step
    assert MEASURED_TOKENS_PER_SECOND < throughput < 1.4 * MEASURED_TOKENS_PER_SECOND


def test_pipeline_stages_are_balanced_by_their_flops():
    """A layer has 218 million weights, and attention adds about a third. The head's 525 million equal two layers."""
    assert plan("llama3_8b", 2, "parallel={pp: 2, tp: 1, schedule: 1f1b}").layout.layer_counts == [17, 15]


def exposed_share(sent, bandwidth, *overrides, gpus=2):
    """Returns the time that communication adds in one node, over the time that it takes to send `sent` bytes."""
    slow, free = (
        plan("llama3_8b", gpus, "parallel.tp=1", *overrides, hardware=H100._replace(within_node=each)).speed.step
        for each in (bandwidth, math.inf)
    )
    return (slow - free) / (sent / bandwidth)


@pytest.mark.parametrize("name", SENT_BYTES)
def test_on_a_link_too_slow_for_any_overlap_a_step_takes_as_long_as_its_bytes(name):
    sent, overrides = SENT_BYTES[name]
    assert exposed_share(sent, 1e6, *overrides) == pytest.approx(1, abs=0.02)


def test_all_to_alls_do_not_overlap_with_tensor_parallel_communication_on_the_same_link():
    """Each GPU has half of the tokens that it has under either alone."""
    sent = ZERO_1_BYTES / 2 + 8 * (TP_BYTES + CP_BYTES) / 2
    overrides = "global_batch_size=8", "parallel.tp=2", "parallel.cp=2"
    assert exposed_share(sent, 1e6, *overrides, gpus=4) == pytest.approx(1, abs=0.02)


def test_pipeline_sends_take_turns_on_their_link():
    """For each sequence, each rank of a V sends hidden states once and their gradient once."""
    sent = 16 * 2 * SEQ_LEN * HIDDEN * 2
    overrides = "global_batch_size=16", "parallel.pp=2", "parallel.schedule=zbv"
    assert exposed_share(sent, 1e6, *overrides) == pytest.approx(1, abs=0.02)


# No measurement stands behind this share. It is the assumption that a plan prints, and the two tests below hold the
# planner to it.
NEVER_OVERLAPPED = 1 / 5


@pytest.mark.parametrize("name", ["dp", "tp", "cp"])
def test_on_a_fast_link_communication_overlaps_as_far_as_a_plan_says(name):
    sent, overrides = SENT_BYTES[name]
    assert exposed_share(sent, 400e9, *overrides) == pytest.approx(NEVER_OVERLAPPED, abs=0.02)


def test_a_forward_with_no_backward_beside_it_overlaps_no_context_parallel_communication():
    sent, of_the_forward = ZERO_1_BYTES + CP_BYTES, CP_BYTES / 2
    expected = (of_the_forward + NEVER_OVERLAPPED * (sent - of_the_forward)) / sent
    assert exposed_share(sent, 400e9, "global_batch_size=1", "parallel.cp=2") == pytest.approx(expected, abs=0.005)


def test_zero_overlaps_with_tensor_parallel_communication_on_another_link():
    """A node has two GPUs, so ZeRO has the network to itself, while the slow link between those is always busy."""
    hardware = H100._replace(ranks_per_node=2, within_node=1e6)
    slow, free = (
        plan("llama3_8b", 4, "global_batch_size=2", hardware=hardware._replace(between_nodes=each)).speed.step
        for each in (10e6, math.inf)
    )
    assert (slow - free) / (ZERO_1_BYTES / 2 / 10e6) == pytest.approx(NEVER_OVERLAPPED, abs=0.02)
