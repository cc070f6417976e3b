"""Partitions a model into pipeline stages, so that a step is as short as possible and fits in memory.

The model is a row of parts: the embedding, each sublayer (or each layer that cannot be divided), and the head. A
partition is a tuple of boundaries: the part at which each stage starts, and then the number of parts. For each allowed
number of stages per rank, `choose_layout` considers up to three partitions:

1. whole layers, balanced over the ranks by a local search (`balanced_boundaries`);
2. the most even partition into sublayers near that one, by dynamic programming (`refined_boundaries`);
3. the same, but also counting the time for which each rank waits for its first input.

It simulates the schedules of each, skipping those whose lower bound cannot win. If a step has few micro-batches, it
then tries to shift single boundaries of the winner. A `layer_split` from the user fixes the partition instead.
"""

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

__all__ = ["Layout", "Workload", "build_stages", "choose_layout", "whole_layer_layout", "workload_of"]


Boundaries = tuple[int, ...]
"""The part at which each stage starts, and then the number of parts."""

_REACH = 3
"""The most parts by which `refined_boundaries` shifts a boundary."""
_WORTH_DIVIDING_A_LAYER = 0.995
"""A partition that divides a layer wins only if its time is below this share, as it compiles more graphs."""
_ONE_MORE_CALL = 1e7
"""The time that it takes to launch one more compiled graph and its backward, in multiplications."""
_ACTIONS_FOR_NEIGHBOURS = 2000
"""The number of actions that may be simulated to try shifted boundaries.

With few micro-batches the best partition depends on the schedule's order, and a step is quick to simulate.
"""


def choose_layout(
    cfg: MegatronPPModelConfig, workload: Workload | None, outline: Outline | None = None, mesh: Mesh | None = None
) -> Layout:
    """Returns the fastest layout that fits. Raises `ConfigError` if none fits `memory_limit_gb`.

    Without a workload, `schedule=auto` takes the fewest stages and puts the last one on the last rank, where callers
    look for outputs.
    """
    parallel = cfg.parallel
    asked = parallel.memory_limit_gb
    choices = parallel.stage_choices(cfg.num_layers)
    if workload is None:
        if asked is not None:
            raise ConfigError(
                "model_cfg.parallel.memory_limit_gb needs the size of a batch, which only the trainer knows",
                advice="unset it, and name a schedule that fits",
            )
        choices = choices[:1] if parallel.schedule == "auto" else choices[-1:]
    inventory = Inventory(outline or Outline(cfg))
    partitioner = _Partitioner(
        cfg, workload or guessed_workload(cfg, mesh), inventory, may_choose_v=workload is not None
    )
    if parallel.pp == 1 and asked is None:
        return next(partitioner.candidates(1))
    with collector_paused():
        best = partitioner.best(choices)
    if asked is not None and best.excess:
        raise ConfigError(
            f"model_cfg.parallel.memory_limit_gb={asked:g} is less than the {asked + best.excess / GB:.3g} GB that "
            f"schedule={parallel.schedule} needs on a rank",
            advice="raise it, or use more recompute, zero or offload, or a smaller trainer_cfg.micro_batch_size. "
            "`megatron-pp plan --search` lists layouts that fit",
        )
    return best.layout


def whole_layer_layout(cfg: MegatronPPModelConfig, workload: Workload, inventory: Inventory) -> Layout:
    """Returns a layout of whole layers for a stock schedule, quickly: it simulates nothing and ignores any limit."""
    return next(_Partitioner(cfg, workload, inventory).candidates(cfg.parallel.stage_choices(cfg.num_layers)[-1]))


def build_stages(outline: Outline, layout: Layout, pp_rank: int) -> dict[int, Decoder]:
    """Returns one rank's stages by number, on the meta device."""
    last = len(layout.sublayers) - 1
    with torch.device("meta"):
        stages = {
            stage: outline.stage_of_sublayers(layout.sublayers[stage], is_first=stage == 0, is_last=stage == last)
            for stage in layout.stages_of(pp_rank)
        }
    # A V begins and ends on the same rank, which needs only one copy of the embedding.
    if outline.cfg.embeds_at_both_ends and {0, last} <= stages.keys():
        stages[last].embedding.weight = stages[0].embedding.weight
        if outline.cfg.tie_embeddings:
            stages[last].head.weight = stages[0].embedding.weight
    return stages


class _Candidate(NamedTuple):
    """A layout with the figures by which it is compared."""

    excess: float
    """The bytes by which it exceeds the memory limit."""
    time: float
    """The time of a step, with the penalty of `_with_penalty`."""
    layout: Layout

    def beats(self, other: "_Candidate") -> bool:
        return (self.excess, self.time) < (other.excess, other.time)


class _Partitioner:
    """Makes and compares the layouts of one model for one workload."""

    def __init__(
        self, cfg: MegatronPPModelConfig, workload: Workload, inventory: Inventory, may_choose_v: bool = True
    ) -> None:
        self._cfg = cfg
        self._inventory = inventory
        self._workload = workload
        self._may_choose_v = may_choose_v
        outline = inventory.outline
        end = 2 * cfg.num_layers
        sublayer_costs = layer_costs(outline.by_sublayer, cfg, workload.seq_len)
        starts = [
            sublayer for sublayer in range(end) if sublayer % 2 == 0 or outline.can_end_stage_inside(sublayer // 2)
        ]
        after_layers = total_cost([head_cost(outline), *sublayer_costs[end:]])  # with any MTP layers
        self._parts = [embedding_cost(cfg), *(sublayer_costs[sublayer] for sublayer in starts), after_layers]
        self._starts = [0, *starts, end, end]
        """The sublayer at which each part starts, and then the number of sublayers."""
        self._transfer = cfg.parallel.send_time * total_cost(sublayer_costs[:end]).forward / cfg.num_layers
        asked = cfg.parallel.memory_limit_gb
        self._limit = asked * GB if asked else workload.usable_memory or math.inf

    def best(self, choices: list[int]) -> _Candidate:
        """Returns the best candidate. `choices` are the numbers of stages that a rank may have."""
        found = [list(self.candidates(count)) for count in choices]
        search_limit = self._search_limit(found[-1][0])
        best = None
        count = self._workload.micro_batches
        # The most promising goes first, so that few of the others need to be simulated.
        for layout in sorted(itertools.chain.from_iterable(found), key=lambda each: each.least_duration(count)):
            best = self._better(best, layout._replace(search_limit=search_limit))
        assert best is not None
        affordable = _ACTIONS_FOR_NEIGHBOURS // (3 * len(best.layout.ranks) * count)
        while affordable > 0 and not self._cfg.parallel.layer_split:
            start = best
            for layout in itertools.islice(self._around(start.layout), affordable):
                best = self._better(best, layout._replace(search_limit=search_limit))
                affordable -= 1
            if best is start:
                break
        return best

    def candidates(self, per_rank: int) -> Iterator[Layout]:
        """Yields the promising layouts with `per_rank` stages on each rank, starting with the one of whole layers."""
        parallel = self._cfg.parallel
        schedules = parallel.schedules_for(per_rank, self._may_choose_v)
        once = tuple(range(parallel.pp))
        is_v = per_rank == 2 and schedules[0] in (*V_SCHEDULES, "searched")
        ranks = once + once[::-1] if is_v else once * per_rank
        seen = set()
        for boundaries in self._promising_boundaries(ranks):
            if boundaries not in seen:
                seen.add(boundaries)
                yield self._layout(boundaries, ranks, schedules)

    def _promising_boundaries(self, ranks: tuple[int, ...]) -> Iterator[Boundaries]:
        if split := self._cfg.parallel.layer_split:
            yield self._boundaries_at([round(2 * end) for end in itertools.accumulate(split[:-1])])
            return
        costs = tuple(map(sum, self._parts))
        between_layers = [part for part, sublayer in enumerate(self._starts) if sublayer % 2 == 0]
        of_layers = tuple(sum(costs[start:end]) for start, end in itertools.pairwise(between_layers))
        whole = tuple(between_layers[boundary] for boundary in balanced_boundaries(of_layers, ranks))
        yield whole
        if len(ranks) > 1:
            yield refined_boundaries(costs, (0.0,) * len(costs), ranks, whole)
            delays = tuple(part.forward / self._workload.micro_batches for part in self._parts)
            yield refined_boundaries(costs, delays, ranks, whole)

    def _around(self, layout: Layout) -> Iterator[Layout]:
        """Yields the layouts that differ from this one by one shifted boundary."""
        boundaries = self._boundaries_at([sublayers.start for sublayers in layout.sublayers[1:]])
        return (self._layout(shifted, layout.ranks, layout.schedules) for shifted in neighbours(boundaries))

    def _boundaries_at(self, sublayers: list[int]) -> Boundaries:
        """Returns the boundaries, given the sublayer at which each stage but the first starts."""
        for sublayer in set(sublayers).difference(self._starts):
            raise ConfigError(
                f"model_cfg.parallel.layer_split={layers_as_text(self._cfg.parallel.layer_split or [])} cuts layer "
                f"{sublayer // 2} in half, and it is one whole module",
                advice="end that stage before or after it",
            )
        return 0, *(self._starts.index(sublayer, 1) for sublayer in sublayers), len(self._parts)

    def _layout(self, boundaries: Boundaries, ranks: tuple[int, ...], schedules: tuple[str, ...]) -> Layout:
        sublayers = [range(self._starts[start], self._starts[end]) for start, end in itertools.pairwise(boundaries)]
        layers = [range(own.start // 2, own.stop // 2) for own in sublayers]
        costs = [total_cost(self._parts[start:end]) for start, end in itertools.pairwise(boundaries)]
        memory = MemoryModel(self._cfg, self._inventory, self._workload, sublayers, ranks)
        # Under tensor parallelism alone, there is too little compute between two collectives to gain from it.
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
        """Returns the bytes that the searched schedule may take.

        Unless the user sets a limit, that is what a stock zero-bubble schedule takes on the layout of whole layers.
        """
        if self._cfg.parallel.memory_limit_gb or "searched" not in whole.schedules:
            return self._limit
        stock = whole._replace(schedules=("zbv" if whole.ranks[-1] == 0 else "zero_bubble",))
        return min(self._limit, stock.sampled(stock.runnable_micro_batches(self._workload.micro_batches)).peak_memory)

    def _better(self, best: _Candidate | None, layout: Layout) -> _Candidate:
        """Returns the better of `best` and `layout`. It simulates the layout only if its lower bound could win."""
        count = layout.runnable_micro_batches(self._workload.micro_batches)
        if best and not _Candidate(0, self._with_penalty(layout, layout.least_duration(count)), layout).beats(best):
            return best
        simulated = layout.sampled(count)
        time = simulated.duration + (count - layout.sample_of(count)) * max(layout.loads())
        excess = 0.0 if simulated.fits else max(0.0, simulated.peak_memory - self._limit)
        candidate = _Candidate(excess, self._with_penalty(layout, time), layout)
        return candidate if best is None or candidate.beats(best) else best

    def _with_penalty(self, layout: Layout, time: float) -> float:
        """Returns `time` with a penalty for more stages and divided layers, whose cost a timeline does not show."""
        time /= WORTHWHILE ** (len(layout.ranks) // self._cfg.parallel.pp)
        if not any(sublayers.start % 2 for sublayers in layout.sublayers):
            return time
        workload = self._workload
        tokens = workload.micro_batch_size * workload.seq_len
        return time / _WORTH_DIVIDING_A_LAYER + workload.micro_batches * _ONE_MORE_CALL / tokens


@functools.lru_cache(maxsize=64)
def balanced_boundaries(costs: tuple[float, ...], ranks: tuple[int, ...]) -> Boundaries:
    """Returns boundaries that even out the ranks' costs first, and then the stages'. `ranks` has each stage's rank."""
    before = list(itertools.accumulate(costs, initial=0.0))
    stages = len(ranks)

    def loads(boundaries: list[int]) -> tuple[list[float], list[float]]:
        of_stages = [before[end] - before[start] for start, end in itertools.pairwise(boundaries)]
        of_ranks = [0.0] * (max(ranks) + 1)
        for rank, cost in zip(ranks, of_stages, strict=True):
            of_ranks[rank] += cost
        return of_ranks, of_stages

    def unevenness(boundaries: list[int]) -> tuple[float, ...]:
        of_ranks, of_stages = loads(boundaries)
        return max(of_ranks), sum(cost**2 for cost in of_ranks), sum(cost**2 for cost in of_stages)

    boundaries = [0]
    for stage in range(1, stages):
        even = bisect.bisect(before, before[-1] * stage / stages) - 1
        boundaries.append(min(max(even, boundaries[-1] + 1), len(costs) - (stages - stage)))
    boundaries.append(len(costs))
    # The costliest stage, or a stage of the busiest rank, gives a part to another stage for as long as that helps.
    while True:
        of_ranks, of_stages = loads(boundaries)
        busiest = of_ranks.index(max(of_ranks))
        costliest = of_stages.index(max(of_stages))
        givers = [
            stage
            for stage in range(stages)
            if (ranks[stage] == busiest or stage == costliest) and boundaries[stage + 1] - boundaries[stage] > 1
        ]
        shifted = (_with_a_part_given(boundaries, giver, taker) for giver in givers for taker in range(stages))
        best = min([boundaries, *shifted], key=unevenness)
        if best is boundaries:
            return tuple(boundaries)
        boundaries = best


def _with_a_part_given(boundaries: list[int], giver: int, taker: int) -> list[int]:
    """Returns boundaries at which stage `giver` has one part fewer, and stage `taker` one more."""
    return [boundary + int(taker < index) - int(giver < index) for index, boundary in enumerate(boundaries)]


@functools.lru_cache(maxsize=64)
def refined_boundaries(
    costs: tuple[float, ...], delays: tuple[float, ...], ranks: tuple[int, ...], near: Boundaries
) -> Boundaries:
    """Returns the best boundaries close to `near`. With parts of unequal cost, many must often shift at once.

    A rank's load also counts the `delays` of all parts before its first stage, since it waits for those. Only two
    placements are solved exactly: one stage per rank, and a V, in which the stages go down the ranks and back up. In
    those, a rank shares boundaries only with its two neighbours, so dynamic programming can go rank by rank.
    """
    pp = max(ranks) + 1
    stages = len(ranks)
    is_v = ranks == (*range(pp), *reversed(range(pp)))
    if stages > pp and not is_v:
        return balanced_boundaries(costs, ranks)
    before = [pp * total / sum(costs) for total in itertools.accumulate(costs, initial=0.0)]
    waits = [pp * total / sum(costs) for total in itertools.accumulate(delays, initial=0.0)]

    def places(index: int) -> Sequence[int]:
        if index in (0, stages):
            return [near[index]]
        return range(max(1, near[index] - _REACH), min(len(costs) - 1, near[index] + _REACH) + 1)

    # The key is where the next rank's stage on the way down starts, and where its stage on the way up ends. The value
    # is the least penalty so far, with the boundaries on the way down and on the way up that give it.
    best: dict[tuple[int, int], tuple[float, Boundaries, Boundaries]] = {(0, len(costs)): (0.0, (), ())}
    for rank in range(pp):
        ends = itertools.product(places(rank + 1), places(stages - 1 - rank) if is_v else [len(costs)])
        reached, best = best, {}
        for down_end, up_start in ends:
            if is_v and rank == pp - 1 and down_end != up_start:
                continue
            for (down_start, up_end), (penalty, downs, ups) in reached.items():
                if down_start < down_end and (up_start < up_end or not is_v):
                    down, up = before[down_end] - before[down_start], before[up_end] - before[up_start]
                    penalty += _to_the_64th(waits[down_start] + down + up) + 0.1 * (down * down + up * up)
                    if (down_end, up_start) not in best or penalty < best[down_end, up_start][0]:
                        best[down_end, up_start] = penalty, (*downs, down_start), (up_end, *ups)
    last_key = min(best, key=best.__getitem__)
    turn, _ = last_key
    _, downs, ups = best[last_key]
    return (*downs, turn, *ups) if is_v else (*downs, turn)


def _to_the_64th(load: float) -> float:
    """Returns the 64th power, so that the largest load dominates a sum. Unlike `**`, it rounds alike on any machine."""
    for _ in range(6):
        load *= load
    return load


def neighbours(boundaries: Boundaries) -> Iterator[Boundaries]:
    """Yields each partition that has one boundary shifted by one part, and no empty stage."""
    for index, step in itertools.product(range(1, len(boundaries) - 1), (-1, 1)):
        if boundaries[index - 1] < boundaries[index] + step < boundaries[index + 1]:
            yield (*boundaries[:index], boundaries[index] + step, *boundaries[index + 1 :])
