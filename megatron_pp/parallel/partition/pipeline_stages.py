"""Cuts the model into pipeline stages, by playing the schedules over a few promising cuts."""

import bisect
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from megatron_pp.config.model import MegatronPPModelConfig
from megatron_pp.config.parallel import V_SCHEDULES, layers_as_text
from megatron_pp.distributed.mesh import Mesh
from megatron_pp.errors import ConfigError
from megatron_pp.model.decoder import Decoder
from megatron_pp.outline import Outline
from megatron_pp.parallel.cost_model.headroom import GB
from megatron_pp.parallel.cost_model.memory import MemoryModel
from megatron_pp.parallel.cost_model.parameter_inventory import Inventory
from megatron_pp.parallel.cost_model.stage_costs import embedding_cost, head_cost, layer_costs, total_cost
from megatron_pp.parallel.cost_model.workload import Workload, guessed_workload, workload_of
from megatron_pp.parallel.partition.layout import WORTHWHILE, Layout
from megatron_pp.utils.garbage_collection import collector_paused

# Where to cut a row of parts into stages, so that the ranks get even work.
#
# A list of cuts holds where each stage starts among the parts, and then their end.

Cuts = tuple[int, ...]

_REACH = 3  # how many parts a cut may move in one round of `refined_cuts`


@functools.lru_cache(maxsize=64)
def balanced_cuts(costs: tuple[float, ...], ranks: tuple[int, ...]) -> Cuts:
    """Evens out ranks first, then stages."""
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
    while True:  # the dearest stage, or one of the busiest rank, hands a part to another while that helps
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
            return tuple(cuts)
        cuts = best


@functools.lru_cache(maxsize=64)
def refined_cuts(costs: tuple[float, ...], delays: tuple[float, ...], ranks: tuple[int, ...], near: Cuts) -> Cuts:
    """The best cuts close to `near`. Parts of unequal cost often need many cuts to move at once.

    A rank's load also counts the `delays` of all parts before its first stage, since it waits for those.
    Only one stage a rank, and a V, are solved exactly: there a rank shares cuts with its two neighbours alone.
    """
    pp, stages = max(ranks) + 1, len(ranks)
    is_v = ranks == (*range(pp), *reversed(range(pp)))
    if stages > pp and not is_v:
        return balanced_cuts(costs, ranks)
    before = [pp * total / sum(costs) for total in itertools.accumulate(costs, initial=0.0)]
    waits = [pp * total / sum(costs) for total in itertools.accumulate(delays, initial=0.0)]

    def places(index: int) -> Sequence[int]:
        if index in (0, stages):
            return [near[index]]
        return range(max(1, near[index] - _REACH), min(len(costs) - 1, near[index] + _REACH) + 1)

    # By where the next rank's way down starts and its way up ends: the least penalty so far, and the cuts behind it.
    best: dict[tuple[int, int], tuple[float, Cuts, Cuts]] = {(0, len(costs)): (0.0, (), ())}
    for rank in range(pp):
        ends = itertools.product(places(rank + 1), places(stages - 1 - rank) if is_v else [len(costs)])
        reached, best = best, {}
        for down_end, up_start in ends:
            if is_v and rank == pp - 1 and down_end != up_start:
                continue
            for (down_start, up_end), (penalty, downs, ups) in reached.items():
                if down_start < down_end and (up_start < up_end or not is_v):
                    down, up = before[down_end] - before[down_start], before[up_end] - before[up_start]
                    penalty += _steeply(waits[down_start] + down + up) + 0.1 * (down * down + up * up)
                    if (down_end, up_start) not in best or penalty < best[down_end, up_start][0]:
                        best[down_end, up_start] = penalty, (*downs, down_start), (up_end, *ups)
    (turn, _), (_, downs, ups) = min(best.items(), key=lambda item: item[1])
    return (*downs, turn, *ups) if is_v else (*downs, turn)


def _steeply(load: float) -> float:
    """Its 64th power, so that the largest leads a sum. Unlike `**`, a product is the same on any machine."""
    for _ in range(6):
        load *= load
    return load


def neighbours(cuts: Cuts) -> Iterator[Cuts]:
    """With one cut moved by one part, and no stage empty."""
    for index, step in itertools.product(range(1, len(cuts) - 1), (-1, 1)):
        if cuts[index - 1] < cuts[index] + step < cuts[index + 1]:
            yield (*cuts[:index], cuts[index] + step, *cuts[index + 1 :])


__all__ = ["Layout", "Workload", "build_stages", "choose_layout", "whole_layer_layout", "workload_of"]

_WORTH_A_HALF = 0.995  # half layers compile graphs of their own
_ONE_MORE_CALL = 1e7  # multiplications in the time that it takes to start a compiled graph and its backward
_ACTIONS_FOR_NEIGHBOURS = 2000  # few micro-batches make the best cuts depend on the order, and are quick to play


def choose_layout(
    cfg: MegatronPPModelConfig, workload: Workload | None, outline: Outline | None = None, mesh: Mesh | None = None
) -> Layout:
    """Without a workload, `auto` keeps the fewest stages and ends on the last rank, where callers look for outputs."""
    parallel, asked = cfg.parallel, cfg.parallel.memory_limit_gb
    choices = parallel.stage_choices(cfg.num_layers)
    if workload is None:
        if asked is not None:
            raise ConfigError(
                "model_cfg.parallel.memory_limit_gb needs the size of a batch, which only the trainer knows",
                advice="unset it, and name a schedule that fits",
            )
        choices = choices[:1] if parallel.schedule == "auto" else choices[-1:]
    inventory = Inventory(outline or Outline(cfg))
    cutter = _Cutter(cfg, workload or guessed_workload(cfg, mesh), inventory, may_choose_v=workload is not None)
    if parallel.pp == 1 and asked is None:
        return next(cutter.candidates(1))
    with collector_paused():
        best = cutter.best(choices)
    if asked is not None and best.excess:
        raise ConfigError(
            f"model_cfg.parallel.memory_limit_gb={asked:g} is less than the {asked + best.excess / GB:.3g} GB that "
            f"schedule={parallel.schedule} needs on a rank",
            advice="raise it, or use more recompute, zero or offload, or a smaller trainer_cfg.micro_batch_size. "
            "`megatron-pp plan --search` lists layouts that fit",
        )
    return best.layout


def whole_layer_layout(cfg: MegatronPPModelConfig, workload: Workload, inventory: Inventory) -> Layout:
    """A quick stand-in for `choose_layout` under a stock schedule. It plays nothing, and minds no limit."""
    return next(_Cutter(cfg, workload, inventory).candidates(cfg.parallel.stage_choices(cfg.num_layers)[-1]))


def build_stages(outline: Outline, layout: Layout, pp_rank: int) -> dict[int, Decoder]:
    """One rank's stages by number, on the meta device."""
    last = len(layout.sublayers) - 1
    with torch.device("meta"):
        stages = {
            stage: outline.stage_of_sublayers(layout.sublayers[stage], is_first=stage == 0, is_last=stage == last)
            for stage in layout.stages_of(pp_rank)
        }
    if outline.cfg.embeds_at_both_ends and {0, last} <= stages.keys():  # a V begins and ends on one rank: one copy
        stages[last].embedding.weight = stages[0].embedding.weight
        if outline.cfg.tie_embeddings:
            stages[last].head.weight = stages[0].embedding.weight
    return stages


class _Trial(NamedTuple):
    excess: float
    """The bytes by which it misses the limit."""
    time: float
    """Of a step, with its handicap."""
    layout: Layout

    def beats(self, other: "_Trial") -> bool:
        return (self.excess, self.time) < (other.excess, other.time)


class _Cutter:
    """Its parts are the embedding, each half layer or layer that cannot be cut, and the head."""

    def __init__(
        self, cfg: MegatronPPModelConfig, workload: Workload, inventory: Inventory, may_choose_v: bool = True
    ) -> None:
        self._cfg, self._inventory, self._workload, self._may_choose_v = cfg, inventory, workload, may_choose_v
        outline, end = inventory.outline, 2 * cfg.num_layers
        of_halves = layer_costs(outline.halved, cfg, workload.seq_len)
        starts = [half for half in range(end) if half % 2 == 0 or outline.can_cut(half // 2)]
        after_layers = total_cost([head_cost(outline), *of_halves[end:]])  # with any prediction layers
        self._parts = [embedding_cost(cfg), *(of_halves[half] for half in starts), after_layers]
        self._starts = [0, *starts, end, end]
        """The half layer at which each part starts, and then the end."""
        self._transfer = cfg.parallel.send_time * total_cost(of_halves[:end]).forward / cfg.num_layers
        asked = cfg.parallel.memory_limit_gb
        self._limit = asked * GB if asked else workload.usable_memory or math.inf

    def best(self, choices: list[int]) -> _Trial:
        """`choices` are the numbers of stages that a rank may have."""
        found = [list(self.candidates(count)) for count in choices]
        search_limit = self._search_limit(found[-1][0])
        best, count = None, self._workload.micro_batches
        # The most promising goes first, so that few of the others need to be played.
        for layout in sorted(itertools.chain.from_iterable(found), key=lambda each: each.least_duration(count)):
            best = self._better(best, layout._replace(search_limit=search_limit))
        assert best is not None
        affordable = _ACTIONS_FOR_NEIGHBOURS // (3 * len(best.layout.ranks) * count)
        while affordable > 0 and not self._cfg.parallel.layer_split:
            start = best
            for layout in itertools.islice(self._around(start.layout), affordable):
                best, affordable = self._better(best, layout._replace(search_limit=search_limit)), affordable - 1
            if best is start:
                break
        return best

    def candidates(self, per_rank: int) -> Iterator[Layout]:
        """The one with whole layers first."""
        parallel = self._cfg.parallel
        schedules, once = parallel.schedules_for(per_rank, self._may_choose_v), tuple(range(parallel.pp))
        is_v = per_rank == 2 and schedules[0] in (*V_SCHEDULES, "searched")
        ranks = once + once[::-1] if is_v else once * per_rank
        seen = set()
        for cuts in self._promising_cuts(ranks):
            if cuts not in seen:
                seen.add(cuts)
                yield self._layout(cuts, ranks, schedules)

    def _promising_cuts(self, ranks: tuple[int, ...]) -> Iterator[Cuts]:
        if split := self._cfg.parallel.layer_split:
            yield self._cuts_at([round(2 * end) for end in itertools.accumulate(split[:-1])])
            return
        costs = tuple(map(sum, self._parts))
        between_layers = [part for part, half in enumerate(self._starts) if half % 2 == 0]
        of_layers = tuple(sum(costs[start:end]) for start, end in itertools.pairwise(between_layers))
        yield (whole := tuple(between_layers[cut] for cut in balanced_cuts(of_layers, ranks)))
        if len(ranks) > 1:
            yield refined_cuts(costs, (0.0,) * len(costs), ranks, whole)
            delays = tuple(part.forward / self._workload.micro_batches for part in self._parts)
            yield refined_cuts(costs, delays, ranks, whole)

    def _around(self, layout: Layout) -> Iterator[Layout]:
        cuts = self._cuts_at([sublayers.start for sublayers in layout.sublayers[1:]])
        return (self._layout(moved, layout.ranks, layout.schedules) for moved in neighbours(cuts))

    def _cuts_at(self, sublayers: list[int]) -> Cuts:
        """From the half layer at which each stage but the first starts."""
        for half in set(sublayers).difference(self._starts):
            raise ConfigError(
                f"model_cfg.parallel.layer_split={layers_as_text(self._cfg.parallel.layer_split or [])} cuts layer "
                f"{half // 2} in half, and it is one whole module",
                advice="end that stage before or after it",
            )
        return 0, *(self._starts.index(half, 1) for half in sublayers), len(self._parts)

    def _layout(self, cuts: Cuts, ranks: tuple[int, ...], schedules: tuple[str, ...]) -> Layout:
        sublayers = [range(self._starts[start], self._starts[end]) for start, end in itertools.pairwise(cuts)]
        layers = [range(own.start // 2, own.stop // 2) for own in sublayers]
        costs = [total_cost(self._parts[start:end]) for start, end in itertools.pairwise(cuts)]
        memory = MemoryModel(self._cfg, self._inventory, self._workload, sublayers, ranks)
        overlaps_forward_with_backward = max(self._cfg.parallel.cp, self._cfg.parallel.ep) > 1
        return Layout(
            sublayers,
            layers,
            ranks,
            costs,
            schedules,
            self._transfer,
            memory,
            overlaps_forward_with_backward,
            self._limit,
        )

    def _search_limit(self, whole: Layout) -> float:
        """Unless the user gives it more, the search gets what a stock zero-bubble schedule takes over whole layers."""
        if self._cfg.parallel.memory_limit_gb or "searched" not in whole.schedules:
            return self._limit
        stock = whole._replace(schedules=("zbv" if whole.ranks[-1] == 0 else "zero_bubble",))
        return min(self._limit, stock.sampled(stock.runnable_micro_batches(self._workload.micro_batches)).peak_memory)

    def _better(self, best: _Trial | None, layout: Layout) -> _Trial:
        count = layout.runnable_micro_batches(self._workload.micro_batches)
        if best and not _Trial(0, self._handicapped(layout, layout.least_duration(count)), layout).beats(best):
            return best
        played = layout.sampled(count)
        time = played.duration + (count - layout.sample_of(count)) * max(layout.loads())
        trial = _Trial(
            0.0 if played.fits else max(0.0, played.peak_memory - self._limit), self._handicapped(layout, time), layout
        )
        return trial if best is None or trial.beats(best) else best

    def _handicapped(self, layout: Layout, time: float) -> float:
        """More stages, and half layers, must gain enough to be worth what a timeline does not show."""
        time /= WORTHWHILE ** (len(layout.ranks) // self._cfg.parallel.pp)
        if not any(sublayers.start % 2 for sublayers in layout.sublayers):
            return time
        seq_len, count, rows, *_ = self._workload
        return time / _WORTH_A_HALF + count * _ONE_MORE_CALL / (rows * seq_len)
