"""Whole runs, recorded over gloo, would not hang under NCCL, and make no connection after start-up."""

import functools
import itertools

import pytest
import torch
import torch.distributed as dist

from megatron_pp import Callback, lm_trainer, load_recipe
from megatron_pp.parallel.partition.pipeline_stages import choose_layout, workload_of
from megatron_pp.parallel.schedule.pipeline_schedules import Action
from megatron_pp.parallel.schedule.programs import Receive, Send, rank_programs
from tests.helpers import assert_same_curve, read_metrics, run, tiny_experiment
from tests.long import long_except
from tests.parallel.nccl_replay import Call, Hang, Recording, connections, replay

SCHEDULES = ["gpipe", "1f1b", "interleaved", "zero_bubble", "zbv", "dualpipe_v", "searched"]
SPLITS = {"dp": (), **{split: (f"parallel.{split}=2",) for split in ("tp", "cp", "ep")}}
# All that communicates: experts, tied ends, dropout's row numbers, several buckets, an evaluation and a save.
MODEL = (
    *("moe.num_experts=4", "moe.ffn_hidden_size=8", "tie_embeddings=true"),
    *("hidden_dropout=0.1", "grad_bucket_size=5000", "train_iters=1"),
)
# By pp: a layer for each of a rank's two stages, both dense and with experts.
DEPTHS = {
    1: ("num_layers=2", "num_dense_layers=1"),
    2: ("num_layers=4", "num_dense_layers=2"),
    4: ("num_layers=8", "num_dense_layers=5"),
}
MUON = ("optim_cfg.name=muon",)
LAYOUTS = {
    **{f"{name}-pp4": ("pp=4", f"schedule={name}") for name in SCHEDULES},
    **{f"{name}-{split}": ("pp=2", f"schedule={name}", *SPLITS[split]) for name in SCHEDULES for split in SPLITS},
    **{f"{a}-{b}": SPLITS[a] + SPLITS[b] for a, b in itertools.combinations(SPLITS, 2)},
    "recompute": ("pp=2", "schedule=zbv", "ep=2", "tp=2", "recompute=full"),
    "compiled": ("pp=2", "schedule=1f1b", "ep=2", "cp=2", "compile.backend=eager"),
    "muon": ("pp=2", *MUON),
}
# DualPipeV needs more micro-batches, and so does a steady state of the others.
for name in (*(name for name in LAYOUTS if name.startswith("dualpipe_v")), "1f1b-pp4", "1f1b-dp", "zbv-dp"):
    LAYOUTS[name] += ("micro_batch_size=1",)
LAYOUTS["gpipe-dp"] += ("heartbeat_timeout=600",)  # the watchdog has collectives of its own at start-up
# Of the schedules beside another split, zbv is in the sample with every split, and the rest with one.
SAMPLE = ["gpipe-dp", "1f1b-tp", "interleaved-cp", "zero_bubble-tp", "dualpipe_v-ep", "searched-ep"]
SAMPLE += [name for name in LAYOUTS if name.endswith("-pp4") or name.split("-")[0] not in set(SCHEDULES) - {"zbv"}]


class MarkTheStart(Callback):
    def __init__(self, recording):
        self.recording, self.calls_before = recording, None

    def on_start(self, run):
        self.calls_before = len(self.recording.calls)


def recorded_run(exp):
    with Recording().listening() as recording:
        start = MarkTheStart(recording)
        lm_trainer.train(exp, callbacks=[start])
    return recording.events, connections(recording.calls) - connections(recording.calls[: start.calls_before])


def assert_runs_under_nccl_rules(ranks, exp):
    events, late_connections = zip(*ranks.run(4, recorded_run, exp), strict=True)
    replay(events, hosts_block=False)
    replay(events, hosts_block=True)
    assert late_connections == (set(),) * 4


@pytest.fixture(scope="module")
def one_process(dataset, tmp_path_factory):
    return functools.cache(
        lambda depth: run(tiny_experiment(dataset, tmp_path_factory.mktemp("alone"), *MODEL, *depth))
    )


@pytest.mark.parametrize("name", long_except(LAYOUTS, *SAMPLE))
def test_a_run_passes_the_replay(name, ranks, dataset, tmp_path, one_process):
    pp = next((pp for pp in DEPTHS if f"pp={pp}" in LAYOUTS[name]), 1)
    exp = tiny_experiment(dataset, tmp_path, *MODEL, *DEPTHS[pp], *LAYOUTS[name])
    assert_runs_under_nccl_rules(ranks, exp)
    if name != "muon":  # NCCL's forms of the collectives give the right values, too
        assert_same_curve(read_metrics(tmp_path), one_process(DEPTHS[pp]))


def test_any_swap_of_two_unlike_collectives_in_a_run_is_found(ranks, dataset, tmp_path):
    exp = tiny_experiment(dataset, tmp_path, *MODEL, *DEPTHS[1], "global_batch_size=2", "tp=2", "cp=2")
    events = [events for events, _ in ranks.run(4, recorded_run, exp)]
    places = [at for at, event in enumerate(events[0]) if isinstance(event, Call)]
    # Collectives in two groups that share only this rank may well be swapped, so those are left out.
    pairs = [(a, b) for a, b in itertools.pairwise(places) if events[0][a] != events[0][b]]
    pairs = [(a, b) for a, b in pairs if len({*events[0][a].members} & {*events[0][b].members}) > 1]
    assert len({events[0][a].communicator == events[0][b].communicator for a, b in pairs}) == 2
    for a, b in pairs[::7]:
        swapped = list(events[0])
        swapped[a], swapped[b] = swapped[b], swapped[a]
        with pytest.raises(Hang):
            replay([swapped, *events[1:]], hosts_block=True)


def crossed(kind, is_planted):
    """Two ranks do two things. Planted, rank 1 does them in the other order."""
    groups, peer, tensors = (dist.new_group(), dist.new_group()), 1 - dist.get_rank(), torch.zeros(2, 1)
    swaps = is_planted and dist.get_rank() == 1
    with Recording().listening() as recording:
        if kind == "first uses":
            calls = [lambda i=i: dist.all_reduce(tensors[i], group=groups[i], async_op=True) for i in (0, 1)]
        else:
            calls = [lambda: dist.isend(tensors[0], peer), lambda: dist.irecv(tensors[1], peer)][:: 1 if peer else -1]
        for work in [call() for call in calls[:: -1 if swaps else 1]]:
            work.wait()
    return recording.events


@pytest.mark.parametrize("kind", ["first uses", "sends"])
def test_an_order_that_gloo_forgives_is_found(ranks, kind):
    replay(ranks.run(2, crossed, kind, False), hosts_block=False)
    with pytest.raises(Hang, match="rank 1 is stuck"):
        replay(ranks.run(2, crossed, kind, True), hosts_block=False)


def shares_beside_compute(timeline, stage_ranks):
    """Returns the shares of compute during which a receive waits for its send, and a send for its receive."""
    ends, posted = {span.action: span.end for row in timeline for span in row}, {}
    for rank, program in enumerate(rank_programs(timeline, stage_ranks)):
        now = 0
        for step in program:
            if isinstance(step, Action):
                now = ends[step]
            else:
                posted[type(step), step.message] = rank, now
    waits = dict.fromkeys((Receive, Send), 0)
    for (kind, message), (rank, since) in posted.items():
        until = posted[Send if kind is Receive else Receive, message][1]
        waits[kind] += sum(max(0, min(span.end, until) - max(span.start, since)) for span in timeline[rank])
    compute = sum(span.end - span.start for row in timeline for span in row)
    return waits[Receive] / compute, waits[Send] / compute


@pytest.mark.parametrize(("recipe", "gpus"), [("llama3_70b", 512), ("llama3_405b", 16_384), ("qwen3_30b_a3b", 256)])
def test_no_receive_of_a_large_recipe_waits_beside_compute(recipe, gpus):
    exp = load_recipe(recipe).resolved(gpus)
    workload = workload_of(exp, exp.model_cfg.parallel.data_parallel_size(gpus))
    layout = choose_layout(exp.model_cfg, workload)
    receives, sends = shares_beside_compute(layout.fastest(workload.micro_batches)[1], layout.ranks)
    print(f"{recipe}: receives {receives:.1%}, sends {sends:.1%}")
    assert receives == 0
    assert sends < 0.2
