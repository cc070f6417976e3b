"""FSDP's planned all-gathers, reduce-scatters and offloads, checked step by step for every schedule."""

import math
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from megatron_pp import MTPConfig, ParallelConfig
from megatron_pp.experiment.model import resolve_model
from megatron_pp.parallel.partition.fsdp_reshard_policy import choose_reshard_policy
from megatron_pp.parallel.partition.pipeline_stages import Workload, choose_layout
from megatron_pp.parallel.schedule.fsdp_prefetch import SHORTEST_WAIT, ReshardPolicy
from megatron_pp.parallel.schedule.programs import LayerStep
from tests.helpers import tiny_model

SCHEDULES = ("gpipe", "1f1b", "interleaved", "zero_bubble", "zbv", "dualpipe_v", "searched")
NEXT_PLACE = {
    "all_gather": (None, "in flight"),
    "reshard": ("here", None),
    "allocate_gradients": (None, "allocated"),
    "reduce_scatter": ("allocated", "reducing"),
    "accumulate": ("reducing", None),
    "save": (None, "here"),
    "offload": ("here", "leaving"),
    "drop": ("leaving", "away"),
    "fetch": ("away", "returning"),
    "restore": ("returning", None),
}


def layout_of(workload, model=None, **parallel):
    cfg = tiny_model(**{"num_layers": 12} | (model or {}), parallel=ParallelConfig(zero=3, **parallel))
    return choose_layout(resolve_model(cfg), workload)


def layer_steps_of(layout, rank, count, policy, head_use="fused"):
    program = layout.memory.programs(layout.timeline(count, train=True))[rank]
    return [
        step for step in layout.memory.with_layer_steps(program, policy, True, head_use) if isinstance(step, LayerStep)
    ]


def check_ops(layer_steps):
    """Asserts that each op finds its tensors where they must be. Returns the most layers in each place at once."""
    weights, gradients, activations, summed, most = {}, {}, {}, set(), Counter()
    running = {}
    for step in layer_steps:
        for kind, unit, micro_batch in step.ops:
            if kind == "wait_for_weights":
                assert weights.get(unit)
                weights[unit] = "here"
            elif kind == "all_reduce":
                assert not gradients[unit] and unit not in summed
                summed.add(unit)
            else:
                places = weights if kind in ("all_gather", "reshard") else gradients
                places, key = (places, unit) if kind in list(NEXT_PLACE)[:5] else (activations, (unit, micro_batch))
                assert places.get(key) == NEXT_PLACE[kind][0], (step, kind, unit)
                places[key] = NEXT_PLACE[kind][1]
        running[step.action.kind] = step.needs
        for needs in running.values():
            assert all(weights[unit] == "here" for unit in needs.reads)
            assert all(gradients[unit] == "allocated" and unit not in summed for unit in needs.writes)
        assert step.action.kind in "FW" or not activations.get((step.needs.part, step.action.micro_batch))
        for name, places in (("weights", weights), ("gradients", gradients)):
            most[name] = max(most[name], sum(isinstance(unit, range) for unit, place in places.items() if place))
    assert not any([*weights.values(), *activations.values()]) and "allocated" not in gradients.values()
    return most


@given(
    schedule=st.sampled_from(SCHEDULES),
    pp=st.sampled_from([1, 2, 3]),
    cp=st.sampled_from([1, 2]),
    rounds=st.integers(2, 3),
    model=st.sampled_from([{}, {"tie_embeddings": True}, {"mtp": MTPConfig(num_layers=1)}]),
    head_use=st.sampled_from(["fused", "logits", "logprobs"]),
    wait=st.sampled_from([SHORTEST_WAIT, 9, math.inf]),
)
def test_all_that_a_layer_step_needs_is_there_and_little_else(schedule, pp, cp, rounds, model, head_use, wait):
    layout = layout_of(Workload(64, rounds * pp), model, pp=pp, cp=cp, schedule=schedule, zero_ranks=2)
    for rank in range(pp):
        most = check_ops(layer_steps_of(layout, rank, rounds * pp, ReshardPolicy(offloaded_wait=wait), head_use))
        assert most["weights"] <= (4 if layout.overlaps_forward_with_backward else 2)
        assert most["gradients"] <= (4 if layout.overlaps_forward_with_backward else 2) + ("mtp" in model)


def test_each_transfer_starts_a_whole_layer_before_it_is_needed():
    layer_steps = layer_steps_of(layout_of(Workload(64, 1)), 0, 1, ReshardPolicy(offloaded_wait=SHORTEST_WAIT))
    for start, end in (
        ("all_gather", "wait_for_weights"),
        ("reduce_scatter", "accumulate"),
        ("offload", "drop"),
        ("fetch", "restore"),
    ):
        layer = range(10, 12)
        first, last = (
            next(n for n, step in enumerate(layer_steps) if (kind, layer, 0) in step.ops) for kind in (start, end)
        )
        assert [step.needs.is_long for step in layer_steps[first:last]] == [True]


def gathers(layout, rank, count):
    policy = choose_reshard_policy(
        layout.memory, rank, lambda: layout.memory.programs(layout.timeline(count, True))[rank]
    )
    ops = [op for step in layer_steps_of(layout, rank, count, policy) for op in step.ops]
    planned = layout.memory.of_rank(rank, layout.memory.programs(layout.timeline(count, True))[rank], policy)
    return Counter(op.unit for op in ops if op.kind == "all_gather"), Counter(op.kind for op in ops), planned.total


@pytest.mark.parametrize(("schedule", "split"), [("1f1b", [6, 6]), ("zbv", [3, 3, 3, 3])])
def test_a_pipeline_gathers_once_a_pass_as_far_as_memory_allows(schedule, split):
    workload, layout = Workload(16, 8, data_ranks=4), {"pp": 2, "schedule": schedule, "layer_split": split}
    roomy, _, most = gathers(layout_of(workload, **layout), 0, 8)
    assert set(roomy.values()) == {1}
    cramped, _, least = gathers(layout_of(workload._replace(usable_memory=1), **layout), 0, 8)
    assert min(cramped.values()) >= 8 and least < most
    between, _, planned = gathers(layout_of(workload._replace(usable_memory=(least + most) / 2), **layout), 0, 8)
    assert roomy.total() < between.total() < cramped.total() and planned <= (least + most) / 2


def test_without_a_pipeline_only_a_limit_keeps_weights():
    workload = Workload(16, 4, data_ranks=4, usable_memory=1e9)
    assert min(gathers(layout_of(workload), 0, 4)[0].values()) > 1
    assert set(gathers(layout_of(workload, memory_limit_gb=1), 0, 4)[0].values()) == {1}


def test_a_limit_offloads_only_the_activations_that_wait_longest():
    workload, model = Workload(256, 1), {"offload": ["activations"]}
    _, every, least = gathers(layout_of(workload, model), 0, 1)
    _, none, most = gathers(layout_of(workload, model, memory_limit_gb=1), 0, 1)
    assert every["offload"] == 11 and none["offload"] == 0
    layout = layout_of(workload, model, memory_limit_gb=(least + most) / 2e9)
    policy = choose_reshard_policy(layout.memory, 0, lambda: layout.memory.programs(layout.timeline(1, True))[0])
    layers = [
        op.unit.start // 2 for step in layer_steps_of(layout, 0, 1, policy) for op in step.ops if op.kind == "drop"
    ]
    assert layers == list(range(len(layers))) and 3 < len(layers) < 7
    assert gathers(layout, 0, 1)[2] <= (least + most) / 2
