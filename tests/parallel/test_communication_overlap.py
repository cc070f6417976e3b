"""Work runs between the start of each transfer and the wait for it, in an order that does not depend on timing."""

import itertools
import sys
import threading
import traceback
from contextlib import nullcontext
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st

from megatron_pp import PackedModel, ParallelConfig
from megatron_pp.autotune.table import TABLE
from megatron_pp.distributed import collectives
from megatron_pp.kernels import tensor_parallel
from megatron_pp.kernels.fp8 import linear
from megatron_pp.model.modules.layers import Linear
from megatron_pp.packed_model import internals_of
from megatron_pp.parallel.runtime.communication_overlap import OverlapThreads, where_it_runs
from megatron_pp.parallel.schedule.pipeline_schedules import Action, Cost, Overlapped, simulate, training_orders
from megatron_pp.parallel.schedule.programs import Receive, Send, rank_programs
from megatron_pp.utils.torch_internals import profiler_of_all_threads
from tests.helpers import OPTIM, random_batch, tiny_model, tiny_moe, weights_of
from tests.kernels.test_fp8 import in_fp8
from tests.parallel.nccl_replay import Call, Recording, Wait, replay

BATCHES = [random_batch(seed) for seed in range(4)]


def task(name, pieces, events, error=None):
    def run(hand_over):
        for piece in range(pieces):
            if piece:
                hand_over()
            events.append(f"{name}{piece}")
        if error:
            raise error

    return run


@pytest.mark.parametrize(
    ("forward", "backward", "expected"), [(2, 4, "B0 F0 B1 F1 B2 B3"), (4, 2, "B0 F0 B1 F1 F2 F3"), (1, 1, "B0 F0")]
)
def test_overlapped_threads_take_turns_until_one_ends(forward, backward, expected):
    events = []
    OverlapThreads(torch.device("cpu")).run(task("F", forward, events), task("B", backward, events))
    assert events == expected.split()


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
@pytest.mark.parametrize(("failing", "expected"), [("F", "B0 F0 B1 F1"), ("B", "B0 F0 B1")])
def test_a_failure_in_one_thread_stops_the_other_and_the_next_two_run(failing, expected, error):
    threads, events = OverlapThreads(torch.device("cpu")), []
    tasks = (task(name, 2, events, error) if name == failing else task(name, 9, events) for name in "FB")
    with pytest.raises(error):
        threads.run(*tasks)
    threads.run(task("f", 1, events), task("b", 1, events))
    assert events == [*expected.split(), "b0", "f0"]


def test_a_stack_shows_the_pass_that_runs_and_the_thread_ends_with_its_owner():
    threads, caller, seen = OverlapThreads(torch.device("cpu")), threading.get_ident(), []

    def note():
        frames = traceback.walk_stack(where_it_runs(caller, sys._current_frames()))
        seen.append(
            ({frame.f_code.co_name for frame, _ in frames} & {"forward", "backward"}, threading.current_thread())
        )

    def forward(hand_over):
        note()
        hand_over()

    def backward(hand_over):
        hand_over()
        note()

    threads.run(forward, backward)
    assert [names for names, _ in seen] == [{"forward"}, {"backward"}] and seen[0][1].ident == caller
    del threads
    seen[1][1].join(10)
    assert not seen[1][1].is_alive()


@given(st.integers(2, 6), st.integers(0, 9), st.randoms(use_true_random=False))
def test_the_overlapped_actions_of_dualpipe_v_have_their_inputs_and_no_message_in_between(pp, spare, random):
    ranks, count = (*range(pp), *reversed(range(pp))), 2 * pp + spare
    costs = [Cost(random.randint(0, 3), random.randint(0, 3), 1) for _ in ranks]
    programs = rank_programs(simulate(training_orders("dualpipe_v", ranks, count, overlap=True), costs), ranks)
    assert sum(isinstance(step, Overlapped) for step in programs[0]) == 2 * count - 3 * pp + 1
    for program in programs:
        for first, second in itertools.pairwise(program):
            if isinstance(first, Overlapped):
                assert type(second) is Action and {first.kind, second.kind} == {"F", "B"}
    # Run them as if every send and receive blocked until its peer arrived.
    held = [set() for _ in programs]
    while any(programs):
        before = sum(map(len, programs))
        for rank, program in enumerate(programs):
            step = program[0] if program else None
            if isinstance(step, Send) and programs[step.to_rank][:1] == [Receive(step.message, rank)]:
                held[rank].remove(program.pop(0).message)
                held[step.to_rank].add(programs[step.to_rank].pop(0).message)
            elif isinstance(step, Action):
                actions = [program.pop(0) for _ in range(2 if isinstance(step, Overlapped) else 1)]
                for each in actions:
                    assert each.kind == "W" or each.need in held[rank] or each.stage in (0, len(ranks) - 1)
                held[rank] |= {each.result for each in actions}
        assert sum(map(len, programs)) < before


def work_beside_transfers(cfg):
    """Returns, for each transfer of a pass, its kind and what happened between its start and its end."""
    with Recording().listening() as recording, pytest.MonkeyPatch.context() as patch:
        model, events = PackedModel(cfg, OPTIM), recording.events

        def note(owner, name, label):
            function = getattr(owner, name)
            patch.setattr(owner, name, lambda *args: events.append(label()) or function(*args))

        note(Linear, "add_weight_gradient", lambda: "weight gradient")
        note(tensor_parallel, "_multiply", lambda: "matmul")
        note(collectives.Transfer, "finish", threading.get_ident)
        model.forward_backward(BATCHES)
    starts, transfers = [at for at, event in enumerate(events) if isinstance(event, Call)], []
    for end, thread in ((at, event) for at, event in enumerate(events) if isinstance(event, int)):
        start = starts[events[end + 1].call]
        beside = [
            "other pass" if isinstance(each, int) and each != thread else each for each in events[start + 1 : end]
        ]
        transfers.append((events[start].parts[0].kind, beside))
    return transfers


@pytest.mark.parametrize(
    ("cfg", "parallel", "per_overlap"),
    [
        (tiny_model(num_layers=2), {"cp": 2}, 8),
        (tiny_model(), {"cp": 2, "pp": 2, "schedule": "dualpipe_v", "layer_split": [1] * 4}, 4),
        (tiny_moe(), {"ep": 2}, 8 + 6),  # with the labels and gates that are sent with the rows
    ],
    ids=["context", "dualpipe_v", "experts"],
)
def test_collectives_of_a_forward_overlap_with_a_backward_and_the_reverse(ranks, cfg, parallel, per_overlap):
    cfg = replace(cfg, parallel=ParallelConfig(**parallel))
    transfers = ranks.run(cfg.parallel.smallest_world_size, work_beside_transfers, cfg)[0]
    # Three forwards overlap with a backward. The other pass is seen only when one of its transfers ends, so it is not
    # seen during the first transfer of each overlap.
    assert sum("other pass" in beside for _, beside in transfers) == 3 * (per_overlap - 1)
    assert any("weight gradient" in beside for _, beside in transfers)


def test_tensor_parallel_collectives_overlap_with_matmuls(ranks):
    transfers = ranks.run(2, work_beside_transfers, tiny_model(num_layers=2, parallel=ParallelConfig(tp=2)))[0]
    of_matmuls = [beside for kind, beside in transfers if "to" in kind]  # all-to-all, under either of its names
    assert len(of_matmuls) == len(BATCHES) * 2 * 8 and all("matmul" in beside for beside in of_matmuls)
    assert sum("weight gradient" in beside for beside in of_matmuls) == len(BATCHES) * 3
    ahead = [beside for kind, beside in transfers if "to" not in kind and "weight gradient" in beside]
    assert len(ahead) >= len(BATCHES) * 2 * 2  # the gathers for weight gradients


def test_every_kernel_of_a_linear_can_run_in_parts():
    kernels = [*TABLE["linear"].kernels.values(), TABLE["fp8_linear"].kernels["transformer_engine"]]
    matmuls = [kernel.make(None) for kernel in kernels] + [linear.matmuls(recipe) for recipe in linear.RECIPES]
    assert None not in [tensor_parallel.kernel_number(each) for each in matmuls]


def loss_and_norm(cfg):
    model = PackedModel(cfg, OPTIM)
    return model.forward_backward(BATCHES[:2]).loss, model.optimizer_step().grad_norm


@pytest.mark.parametrize(
    ("cfg", "tolerance"),
    [
        (tiny_model(num_layers=2, num_query_groups=4), 1e-4),
        (in_fp8(tiny_model(num_layers=2, num_query_groups=4, hidden_size=64, ffn_hidden_size=64)), 0.02),
    ],
    ids=["fp32", "fp8"],
)
def test_matmuls_in_four_parts_match_one_process(ranks, cfg, tolerance):
    found = ranks.run(4, loss_and_norm, replace(cfg, parallel=ParallelConfig(tp=4)))
    assert found == [pytest.approx(loss_and_norm(cfg), rel=tolerance)] * 4


def pass_with_uneven_lists():
    with Recording().listening() as recording:
        model = PackedModel(replace(tiny_moe(), parallel=ParallelConfig(tp=2, ep=4, grad_bucket_size=500)), OPTIM)
        model.forward_backward(BATCHES[: 3 - 2 * model.mesh.dp_rank], loss_fn=lambda logits, _: logits.square().sum())
        model.optimizer_step()
    return recording.events


def test_ranks_whose_lists_were_padded_keep_the_order_of_the_others(ranks):
    replay(ranks.run(4, pass_with_uneven_lists), hosts_block=True)


def gathers_in_flight(recording):
    waited = {event.call for event in recording.events if isinstance(event, Wait)}
    return sum("gather" in call.parts[0].kind for at, call in enumerate(recording.calls) if at not in waited)


def gathers_over_two_steps(folder):
    with Recording().listening() as recording:
        model, counts = PackedModel(tiny_model(parallel=ParallelConfig(grad_bucket_size=3000)), OPTIM), []
        for layer in next(iter(internals_of(model).rank_model.stages.values())).module.layers.values():
            layer.register_forward_hook(lambda *_: counts.append(gathers_in_flight(recording)))

        def left_by_a_step():
            model.forward_backward([BATCHES[dist.get_rank()]])
            model.optimizer_step()
            return gathers_in_flight(recording)

        left = [left_by_a_step(), left_by_a_step()]
        in_forward = counts[4:]
        for reader in (model.offload_model, lambda: model.save_checkpoint(folder / "saved"), model.named_parameters):
            model.backload_model()
            left_by_a_step()
            reader()
            left.append(gathers_in_flight(recording))
        held = dict(model.named_parameters())
        left.append(left_by_a_step())
        return left, in_forward, {name: tensor.detach().clone() for name, tensor in held.items()}


def test_weights_arrive_during_the_next_forward_unless_someone_reads_them(ranks, tmp_path):
    alone = PackedModel(tiny_model(), OPTIM)
    for _ in range(6):
        alone.forward_backward(BATCHES[:2])
        alone.optimizer_step()
    for left, in_forward, held in ranks.run(2, gathers_over_two_steps, tmp_path):
        assert left[0] == left[1] > in_forward[0] > in_forward[1] > in_forward[2] > 0 and left[2:] == [0] * 4
        torch.testing.assert_close(held, weights_of(alone), atol=1e-4, rtol=1e-3)


def gathers_left_by_profiled_steps(folder):
    with Recording().listening() as recording:
        model, left = PackedModel(tiny_model(num_layers=1), OPTIM), []
        for profiler in (model.profile(folder), torch.profiler.profile(), profiler_of_all_threads(), nullcontext()):
            with profiler:
                model.forward_backward([BATCHES[dist.get_rank()]])
                model.optimizer_step()
                left.append(gathers_in_flight(recording))
        model.named_parameters()
        return left


def test_no_transfer_is_under_way_when_a_profiler_stops(ranks, tmp_path):
    """A gloo thread would write into the profiler's freed events, which crashes the process now and then."""
    first, second = ranks.run(2, gathers_left_by_profiled_steps, tmp_path)
    assert first == [0, 0, 0, 1] and second == [1, 0, 0, 1]  # `profile` records only a stage's first rank


def profiled_pass(folder):
    model = PackedModel(tiny_model(num_layers=1, parallel=ParallelConfig(cp=2)), OPTIM)
    with model.profile(folder):
        model.forward_backward(BATCHES[:2])


def test_a_profile_has_both_overlapped_passes(ranks, tmp_path):
    ranks.run(2, profiled_pass, tmp_path)
    trace, picture = ((tmp_path / name).read_text() for name in ("rank_0.json", "timeline.svg"))
    assert "B stage 0 with F stage 0" in trace and trace.count('"_GradientHooksBackward"') == 2
    assert picture.count('height="15"') == 2
