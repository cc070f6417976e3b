"""Pipeline schedules, the partition into stages, and the choice between schedules."""

from collections import Counter
from dataclasses import replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from megatron_pp import CompileConfig, ConfigError, LoRAConfig, MoEConfig, PackedModel, ParallelConfig
from megatron_pp.model.modules.layers import Linear
from megatron_pp.parallel.partition.pipeline_stages import Workload, choose_layout
from megatron_pp.parallel.schedule.pipeline_schedules import (
    Action,
    Cost,
    duration,
    idle_share,
    simulate,
    training_orders,
)
from megatron_pp.parallel.schedule.programs import Receive, Send, rank_programs
from tests.helpers import OPTIM, gradients_of, random_batch, tiny_model, tiny_moe, wake_adapters
from tests.long import long_case

SCHEDULES = ["gpipe", "1f1b", "interleaved", "zero_bubble", "zbv", "dualpipe_v", "searched"]
BATCHES = [random_batch(seed) for seed in range(4)]


def layout_of(cfg, micro_batches=8, seq_len=1):
    return choose_layout(cfg.resolved(), Workload(seq_len, micro_batches))


def order_of_passes(schedule):
    model, order = PackedModel(tiny_model(parallel=ParallelConfig(pp=2, schedule=schedule)), OPTIM), []

    def note(_module, _args, output):
        order.append("F")
        output.register_hook(lambda _: order.append("B"))

    for stage in model.stages.values():
        stage.register_forward_hook(note)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Linear, "add_weight_gradient", lambda *_: order.append("w"))
        model.forward_backward(BATCHES)
    return list(model.stages), "".join(order)


@pytest.mark.parametrize(
    ("schedule", "stages", "order"),
    [("gpipe", [0], "FFFFBBBB"), ("1f1b", [0], "FFBFBFBB"), ("interleaved", [0, 2], "FFFFFBFBFBFBBBBB")],
)
def test_the_chosen_schedule_is_the_one_that_runs(ranks, schedule, stages, order):
    found_stages, found_order = ranks.run(2, order_of_passes, schedule)[0]
    assert (found_stages, found_order.replace("w", "")) == (stages, order)
    assert all(backward.startswith("w") for backward in found_order.split("B")[1:])


@pytest.mark.parametrize(("schedule", "stages"), [("zero_bubble", [1, 3]), ("zbv", [1, 2]), ("dualpipe_v", [1, 2])])
def test_zero_bubble_schedules_defer_weight_gradients(ranks, schedule, stages):
    found_stages, order = ranks.run(2, order_of_passes, schedule)[1]
    assert found_stages == stages
    assert not all(backward.startswith("w") for backward in order.split("B")[1:])
    assert order.count("w") == 2 * 4 * len(BATCHES)  # layers, linears, micro-batches


def compiled_steps(cfg, schedules):
    """Returns each schedule's losses, last gradients, graphs after each step, and backward runs of each block."""
    results = {}
    for schedule in schedules:
        parallel = ParallelConfig(pp=2, schedule=schedule) if schedule else ParallelConfig()
        if schedule == "sublayers":
            parallel = ParallelConfig(pp=2, schedule="searched", layer_split=[0.5, 2, 1, 0.5])
        model = wake_adapters(PackedModel(replace(cfg, parallel=parallel), OPTIM))
        backwards, losses, graphs = Counter(), [], []
        for stage in model.stages.values():
            for _, block in stage.module.blocks():

                def count(block, _args, output, backwards=backwards):
                    output.grad_fn.register_hook(lambda *_: backwards.update([block]))

                block.register_forward_hook(count)
        for _ in range(3):
            losses.append(model.forward_backward(BATCHES).loss)
            gradients = gradients_of(model)
            losses.append(model.optimizer_step().grad_norm)
            graphs.append(model.compiled_graphs)
        results[schedule] = losses, gradients, graphs, set(backwards.values())
    return results


@pytest.mark.parametrize(
    "cfg",
    [
        tiny_model(),
        long_case(replace(tiny_moe(), num_layers=4)),
        long_case(tiny_model(lora=LoRAConfig(rank=4, target_modules=["v_proj", "down_proj"]))),
        long_case(replace(tiny_moe(LoRAConfig(rank=4, target_modules=["experts"])), num_layers=4)),
    ],
    ids=["dense", "moe", "lora", "expert-lora"],
)
def test_every_schedule_compiled_matches_one_process_and_runs_each_backward_once(ranks, cfg):
    expected, expected_gradients, *_ = compiled_steps(cfg, [None])[None]
    traced = replace(cfg, compile=CompileConfig(backend="aot_eager", fullgraph=True))
    for results in ranks.run(2, compiled_steps, traced, [*SCHEDULES[:-1], "sublayers"]):
        for losses, gradients, graphs, backwards in results.values():
            assert losses == pytest.approx(expected, rel=1e-4)
            wanted = {name: expected_gradients[name] for name in gradients}
            torch.testing.assert_close(gradients, wanted, atol=1e-4, rtol=1e-3)
            assert graphs[0] == graphs[-1] > 0 and backwards == {3 * len(BATCHES)}


@given(st.sampled_from(SCHEDULES), st.integers(2, 5), st.integers(1, 13), st.randoms(use_true_random=False))
def test_ranks_agree_on_the_order_of_their_messages(schedule, pp, wanted, random):
    layout = layout_of(tiny_model(num_layers=12, parallel=ParallelConfig(pp=pp, schedule=schedule)))
    layout = layout._replace(costs=[Cost(*(random.randint(0, 3) for _ in range(2)), 1) for _ in layout.ranks])
    count = layout.runnable_micro_batches(wanted)
    timeline, queues = layout.fastest(count)[1], []
    done = Counter(kind for row in timeline for span in row for kind in span.action.kind.replace("B", "IW"))
    assert done == dict.fromkeys("FIW", count * len(layout.ranks))
    for program in rank_programs(timeline, layout.ranks):
        queues.append([step.message for step in program if isinstance(step, Send | Receive)])
        places = {(type(step), step.message): at for at, step in enumerate(program) if isinstance(step, Send | Receive)}
        for at, action in ((at, step) for at, step in enumerate(program) if isinstance(step, Action)):
            assert places.get((Receive, action.need), -1) < at < places.get((Send, action.result), len(program))
    # As if every send and receive blocked until its peer arrived, which is the most that NCCL can ask.
    while heads := Counter(queue[0] for queue in queues if queue):
        message, ends = heads.most_common(1)[0]
        assert ends == 2
        queues = [queue[1:] if queue[:1] == [message] else queue for queue in queues]


def test_simulated_bubbles_equal_the_textbook_ones():
    even = [Cost(1, 1, 1)] * 8
    assert idle_share(simulate(training_orders("1f1b", (0, 1, 2, 3), 8), even[:4])) == pytest.approx(3 / 11)
    assert idle_share(simulate(training_orders("interleaved", (0, 1, 2, 3) * 2, 8), even)) == pytest.approx(3 / 19)
    assert idle_share(simulate(training_orders("zbv", (0, 1, 2, 3, 3, 2, 1, 0), 8), even)) == pytest.approx(3 / 51)


@pytest.mark.parametrize(
    ("layers", "head_in_layers", "parallel", "expected"),
    [
        (8, 0, ParallelConfig(pp=2, schedule="1f1b"), [4, 4]),
        (12, 4, ParallelConfig(pp=2, schedule="1f1b"), [8, 4]),
        (12, 4, ParallelConfig(pp=2, schedule="interleaved"), [4, 4, 4, 0]),
        (8, 4, ParallelConfig(pp=2, schedule="zbv"), [2, 3, 3, 0]),
        (127, 1, ParallelConfig(pp=16, schedule="zbv"), [4] * 31 + [3]),
        (4, 0, ParallelConfig(pp=2, layer_split=[1, 3]), [1, 3]),
    ],
)
def test_stages_are_balanced_by_cost(layers, head_in_layers, parallel, expected):
    # In so wide a model nearly all time goes to matmuls, so a part costs in proportion to its weights.
    hidden = 2**17
    attention = hidden * (hidden + hidden // 2 + hidden // 2) + hidden * hidden  # with half as many keys as queries
    mlp = 3 * hidden * (2 * hidden)
    vocab = max(1, head_in_layers * (attention + mlp) // hidden)
    cfg = tiny_model(
        num_layers=layers, hidden_size=hidden, ffn_hidden_size=2 * hidden, vocab_size=vocab, parallel=parallel
    )
    layout = layout_of(cfg, micro_batches=10**4 * parallel.pp)
    assert layout.layer_counts == expected


def test_the_split_counts_experts_and_attention():
    parallel = ParallelConfig(pp=2, schedule="1f1b")
    moe = tiny_model(
        num_layers=8,
        hidden_size=4096,
        ffn_hidden_size=11008,
        moe=MoEConfig(top_k=6, num_dense_layers=4),
        parallel=parallel,
    )
    assert [len(stage) for stage in layout_of(moe).layers] == [6, 2]
    wide_head = tiny_model(num_layers=8, vocab_size=1000, parallel=parallel)
    assert [len(layout_of(wide_head, seq_len=length).layers[-1]) for length in (1, 10**5)] == [3, 4]


@pytest.mark.parametrize(("layers", "micro_batches"), [(16, 8), (4, 8), (4, 9), (4, 1)])
def test_auto_is_as_fast_as_any_schedule_that_the_layout_allows(layers, micro_batches):
    def time_of(schedule):
        cfg = tiny_model(
            num_layers=layers, hidden_size=4096, vocab_size=1, parallel=ParallelConfig(pp=4, schedule=schedule)
        )
        layout = layout_of(cfg, micro_batches)
        return duration(layout.fastest(layout.runnable_micro_batches(micro_batches))[1])

    allowed = SCHEDULES if layers >= 8 else ["gpipe", "1f1b", "zero_bubble", "searched"]
    assert time_of("auto") <= 1.01 * min(map(time_of, allowed))


def test_a_v_with_another_number_of_stages_is_refused():
    with pytest.raises(ConfigError, match="zbv runs two stages a rank, but virtual_stages=3"):
        tiny_model(num_layers=6, parallel=ParallelConfig(pp=2, schedule="zbv", virtual_stages=3)).resolved()
