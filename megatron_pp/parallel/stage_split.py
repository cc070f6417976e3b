"""Cuts the model into pipeline stages of even cost, and picks the schedule that runs them fastest."""

import bisect
import functools
import itertools
from typing import NamedTuple

import torch

from megatron_pp.config.model import MegatronPPModelConfig
from megatron_pp.config.parallel import V_SCHEDULES, can_run
from megatron_pp.experiment.experiment import Experiment
from megatron_pp.model.decoder import Decoder
from megatron_pp.outline import Outline
from megatron_pp.parallel.costs import embedding_cost, head_cost, layer_costs, total_cost
from megatron_pp.parallel.schedules import Cost, Timeline, duration, simulate, training_orders

_WORTHWHILE = 0.999  # a later candidate, with more traffic or memory, must be faster by this much


class Workload(NamedTuple):
    """What a step will be like. Stages are cut before any batch is seen, and cut for this."""

    seq_len: int
    micro_batches: int
    micro_batch_size: int = 1


def workload_of(exp: Experiment, dp: int) -> Workload:
    size = exp.trainer_cfg.micro_batch_size
    return Workload(exp.data_cfg.seq_len, exp.trainer_cfg.global_batch_size // (dp * size), size)


class Layout(NamedTuple):
    """For each stage, its layers, rank and cost; and the schedules that can run such stages."""

    layers: list[range]
    ranks: tuple[int, ...]
    costs: list[Cost]
    schedules: tuple[str, ...]

    def stages_of(self, pp_rank: int) -> list[int]:
        return [stage for stage, rank in enumerate(self.ranks) if rank == pp_rank]

    def runnable_micro_batches(self, wanted: int) -> int:
        return next(count for count in itertools.count(wanted) if self._able(count))

    def _able(self, micro_batches: int) -> list[str]:
        return [name for name in self.schedules if can_run(name, max(self.ranks) + 1, micro_batches)]

    def fastest(self, micro_batches: int) -> tuple[str, Timeline]:
        timelines = {
            name: simulate(training_orders(name, self.ranks, micro_batches), self.costs)
            for name in self._able(micro_batches)
        }
        best = min(map(duration, timelines.values()))
        return next(found for found in timelines.items() if duration(found[1]) * _WORTHWHILE <= best)


def choose_layout(cfg: MegatronPPModelConfig, workload: Workload | None, outline: Outline | None = None) -> Layout:
    """Without a workload, `auto` keeps the fewest stages and ends on the last rank, where callers look for outputs."""
    choices, outline = cfg.parallel.stage_choices(cfg.num_layers), outline or Outline(cfg)
    layers = layer_costs(outline, cfg, workload.seq_len if workload else cfg.hidden_size)
    parts = [embedding_cost(cfg), *layers, head_cost(outline)]
    if workload is None:
        return _layout(cfg, parts, choices[0], cfg.parallel.schedules_for(choices[0], may_choose_v=False))
    layouts = [_layout(cfg, parts, count, cfg.parallel.schedules_for(count)) for count in choices]
    if len(layouts) == 1:
        return layouts[0]
    times = [duration(each.fastest(each.runnable_micro_batches(workload.micro_batches))[1]) for each in layouts]
    return next(each for each, time in zip(layouts, times, strict=True) if time * _WORTHWHILE <= min(times))


def build_stages(outline: Outline, layout: Layout, pp_rank: int) -> dict[int, Decoder]:
    """One rank's stages by number, on the meta device."""
    last = len(layout.layers) - 1
    with torch.device("meta"):
        stages = {
            stage: outline.stage(layout.layers[stage], is_first=stage == 0, is_last=stage == last)
            for stage in layout.stages_of(pp_rank)
        }
    if (
        outline.cfg.tie_embeddings and {0, last} <= stages.keys()
    ):  # a V begins and ends on one rank, which needs one copy
        stages[last].head.weight = stages[last].embedding.weight = stages[0].embedding.weight
    return stages


def _layout(cfg: MegatronPPModelConfig, parts: list[Cost], per_rank: int, schedules: tuple[str, ...]) -> Layout:
    """`parts` are the costs of the embedding, of each layer, and of the head."""
    once = tuple(range(cfg.parallel.pp))
    ranks = once + once[::-1] if per_rank == 2 and schedules[0] in V_SCHEDULES else once * per_rank
    if cfg.parallel.layer_split:
        cuts = [0, *(1 + end for end in itertools.accumulate(cfg.parallel.layer_split[:-1])), len(parts)]
    else:
        cuts = _balanced_cuts(tuple(map(sum, parts)), ranks)
    spans = list(itertools.pairwise(cuts))
    layers = [range(max(start, 1) - 1, min(end, len(parts) - 1) - 1) for start, end in spans]
    return Layout(layers, ranks, [total_cost(parts[start:end]) for start, end in spans], schedules)


@functools.lru_cache(maxsize=64)
def _balanced_cuts(costs: tuple[float, ...], ranks: tuple[int, ...]) -> list[int]:
    """Where each stage starts among embedding, layers and head, then the end. Evens out ranks first, then stages."""
    before, stages = list(itertools.accumulate(costs, initial=0.0)), len(ranks)

    def loads(cuts: list[int]) -> tuple[list[float], list[float]]:
        of_stages = [before[end] - before[start] for start, end in itertools.pairwise(cuts)]
        of_ranks = [0.0] * (max(ranks) + 1)
        for rank, cost in zip(ranks, of_stages, strict=True):
            of_ranks[rank] += cost
        return of_ranks, of_stages

    def unevenness(cuts: list[int]) -> tuple[float, ...]:
        of_ranks, of_stages = loads(cuts)
        return max(of_ranks), sum(cost**2 for cost in of_ranks), sum(cost**2 for cost in of_stages)

    cuts = [0]
    for stage in range(1, stages):
        even = bisect.bisect(before, before[-1] * stage / stages) - 1
        cuts.append(min(max(even, cuts[-1] + 1), len(costs) - (stages - stage)))
    cuts.append(len(costs))
    while True:  # the dearest stage, or one of the busiest rank, hands a layer to another while that helps
        of_ranks, of_stages = loads(cuts)
        busiest, dearest = of_ranks.index(max(of_ranks)), of_stages.index(max(of_stages))
        givers = [s for s in range(stages) if (ranks[s] == busiest or s == dearest) and cuts[s + 1] - cuts[s] > 1]
        moves = (
            [cut + (taker < index) - (giver < index) for index, cut in enumerate(cuts)]
            for giver in givers
            for taker in range(stages)
        )
        best = min([cuts, *moves], key=unevenness)
        if best is cuts:
            return cuts
        cuts = best
