"""Where to cut a row of parts into stages, so that the ranks get even work.

A list of cuts holds where each stage starts among the parts, and then their end.
"""

import bisect
import functools
import itertools
from collections.abc import Iterator, Sequence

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
