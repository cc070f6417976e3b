"""The searched zero-bubble schedule, and the partition into stages that goes with it."""

import itertools
import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from megatron_pp import ConfigError, PackedModel, ParallelConfig
from megatron_pp.parallel.cost_model import memory
from megatron_pp.parallel.partition.layout import stock_schedules
from megatron_pp.parallel.partition.pipeline_stages import Workload, choose_layout, refined_boundaries
from megatron_pp.parallel.runtime import pipeline_parallel
from megatron_pp.parallel.schedule.pipeline_schedules import Cost, duration, simulate, training_orders
from megatron_pp.parallel.schedule.zero_bubble_search import Footprint, Stages, searched_orders
from tests.helpers import tiny_model


def layout_of(workload, layers=12, **parallel):
    cfg = tiny_model(num_layers=layers, hidden_size=512, ffn_hidden_size=2048, parallel=ParallelConfig(**parallel))
    return choose_layout(cfg.resolved(), workload)


@settings(max_examples=150)
@given(
    st.integers(2, 4),
    st.sampled_from(["line", "v", "loop"]),
    st.integers(1, 9),
    st.integers(-9, 40),
    st.randoms(use_true_random=True),
)
def test_any_stages_get_an_order_that_finishes_in_turn_and_within_their_room(pp, shape, count, spare, random):
    once = tuple(range(pp))
    ranks = {"line": once, "v": once + once[::-1], "loop": once * 3}[shape]
    costs = tuple(Cost(random.randint(1, 4), random.randint(0, 4), random.randint(0, 3)) for _ in ranks)
    sizes = [(random.randint(1, 5), random.randint(1, 9)) for _ in ranks]
    footprints = tuple(Footprint(kept, deferred, 2, 2 + max(0, deferred - kept)) for kept, deferred in sizes)
    # One micro-batch at a time needs this much.
    room = tuple(
        2 + spare + sum(kept for (kept, _), at in zip(sizes, ranks, strict=True) if at == rank) for rank in once
    )
    orders = searched_orders(Stages(ranks, costs, random.choice([0, 1]), footprints, room), count, count)
    simulate(orders, costs)  # it fails if the ranks wait for each other
    for stage, kind in itertools.product(range(len(ranks)), "FIW"):
        own = [each for each in orders[ranks[stage]] if each.stage == stage and kind in each.kind.replace("B", "IW")]
        assert [each.micro_batch for each in own] == list(range(count))
    for order, most in zip(orders, room, strict=True):
        held = 0
        for kind, stage, _ in order:
            kept, deferred, whole, split = footprints[stage]
            assert held + {"F": kept, "B": whole, "I": split, "W": 0}[kind] <= most or spare < 0
            held += {"F": kept, "B": -kept, "I": deferred - kept, "W": -deferred}[kind]


@pytest.mark.parametrize(("pp", "per_rank", "count"), [(2, 2, 4), (4, 1, 12), (3, 2, 7), (2, 3, 6), (3, 2, 402)])
def test_the_searched_order_is_no_slower_than_a_stock_one_with_as_much_memory(pp, per_rank, count):
    layout = layout_of(
        Workload(512, count), 13, pp=pp, schedule="searched", virtual_stages=per_rank, memory_limit_gb=99
    )
    name, timeline = layout.fastest(count)
    assert name == "searched"
    for stock in stock_schedules(layout.ranks):
        theirs = simulate(training_orders(stock, layout.ranks, count), layout.costs, layout.transfer)
        assert duration(timeline) <= 1.001 * duration(theirs)


def test_less_memory_gives_a_slower_order_that_fits():
    workload = Workload(4096, 16)
    roomy = layout_of(workload, pp=4, schedule="searched").sampled(16)
    limit = 0.7 * roomy.peak_memory
    tight = layout_of(workload, pp=4, schedule="searched", memory_limit_gb=limit / 1e9).sampled(16)
    assert tight.peak_memory <= limit and roomy.duration < tight.duration < 2 * roomy.duration


def test_slow_sends_get_fewer_stages():
    assert [len(layout_of(Workload(512, 8), pp=2, send_time=time).ranks) for time in (0, 30)] == [4, 2]


def test_a_limit_is_refused_where_the_batch_is_not_known():
    with pytest.raises(ConfigError, match="memory_limit_gb needs the size of a batch"):
        PackedModel(tiny_model(parallel=ParallelConfig(memory_limit_gb=1)))


def test_1f1b_sends_its_last_gradients_early_unless_that_takes_more_memory():
    def kinds(recompute):
        cfg = tiny_model(num_layers=8, recompute=recompute, parallel=ParallelConfig(pp=2, schedule="1f1b"))
        timeline = choose_layout(cfg.resolved(), Workload(64, 3)).fastest(3)[1]
        return ["".join(span.action.kind for span in row) for row in timeline]

    assert kinds("none") == ["FFBFBB", "FBFBFIW"]
    assert kinds("full") == ["FFBFBB", "FBFBFB"]


def test_refined_boundaries_of_a_v_are_as_even_as_any():
    costs, ranks = (0.1, *(3, 7) * 7, 11), (0, 1, 2, 2, 1, 0)

    def busiest(boundaries):
        stages = [math.fsum(costs[start:end]) for start, end in itertools.pairwise(boundaries)]
        return max(stages[rank] + stages[-1 - rank] for rank in range(3))

    least = min(busiest((0, *inner, 16)) for inner in itertools.combinations(range(1, 16), 5))
    near = (0, 3, 5, 9, 11, 13, 16)
    assert busiest(refined_boundaries(costs, (0,) * 16, ranks, near)) == pytest.approx(least) != busiest(near)


def test_the_memory_model_holds_as_many_sends_as_the_runner():
    assert memory.SENDS_HELD == pipeline_parallel.SENDS_IN_FLIGHT - 1
