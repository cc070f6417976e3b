"""Writes into a rank's program when each unit's weights, gradients and activations come and go.

Every transfer gets one long visit to hide behind, or two in a pair. Nothing here depends on timing, so all ranks of a
stage call their collectives in one order, and the planner can count the memory of that same order.
"""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from megatron_pp.config.parallel import ParallelConfig
from megatron_pp.parallel.schedule.fsdp_units import FSDPUnit, Needs
from megatron_pp.parallel.schedule.pipeline_schedules import Action, Overlapped
from megatron_pp.parallel.schedule.programs import FSDPOp, LayerStep, Program

SHORTEST_WAIT = 4
"""In long visits from a forward to its backward. Any sooner, activations would be fetched before they had left."""

StageNeeds = Mapping[int, Mapping[str, Sequence[Needs]]]
"""By stage, and then by kind of action."""


class ReshardPolicy(NamedTuple):
    """What a rank does with the memory that it has to spare."""

    kept: frozenset[FSDPUnit] = frozenset()
    """Under `zero=3`, the units that stay gathered from their first use in a pass to their last."""
    offloaded_wait: float = math.inf
    """A layer's activations go to the host if their backward is at least this many long visits away."""


def with_layer_steps(program: Program, needs: StageNeeds, parallel: ParallelConfig, holding: ReshardPolicy) -> Program:
    route = _Route(program, needs)
    # Each visit frees what it can before it takes more, and first starts the transfer that is needed soonest.
    if holding.offloaded_wait < math.inf:
        _move_activations(route, holding.offloaded_wait)
    if parallel.zero == 3:
        _move_weights(route, holding.kept)
    if parallel.zero > 1:
        _move_gradients(route, has_copies=parallel.zero_ranks is not None)
    for visit in route.visits if parallel.zero == 3 else ():
        visit.moves.extend(FSDPOp("ready", unit) for unit in visit.needs.reads)
    return route.program


def waits_of_activations(program: Program, needs: StageNeeds) -> set[int]:
    """The values of `offloaded_wait` that make a difference."""
    return {wait for _, _, wait in _Route(program, needs).waits() if wait >= SHORTEST_WAIT}


class _Route:
    """A program with its visits, which have no moves yet. Visits go by their index in `visits`."""

    def __init__(self, program: Program, needs: StageNeeds) -> None:
        self.program: Program = []
        self.visits: list[LayerStep] = []
        self._strands: list[int] = []
        steps = iter(program)
        for step in steps:
            turn = [step, next(steps)] if isinstance(step, Overlapped) else [step]
            actions = [each for each in turn if isinstance(each, Action)]
            visits = [
                LayerStep(action, place, each, [])
                for action in actions
                for place, each in enumerate(needs[action.stage][action.kind])
            ]
            # The two actions of a pair go through their stages side by side.
            visits.sort(key=lambda visit: visit.place / (len(needs[visit.action.stage][visit.action.kind]) - 1))
            self.program += [*turn, *visits]
            self.visits += visits
            self._strands += [len(actions)] * len(visits)
        self._long = [index for index, visit in enumerate(self.visits) if visit.needs.is_long]
        self._long_so_far = list(itertools.accumulate(int(visit.needs.is_long) for visit in self.visits))

    def under_way(self) -> Iterator[tuple[int, LayerStep, list[Needs]]]:
        """Each visit, with its needs and those of the paired visit that goes on beside it."""
        current: dict[bool, Needs] = {}
        for index, visit in enumerate(self.visits):
            current[visit.action.kind == "F"] = visit.needs
            yield index, visit, list(current.values())

    def horizon(self, index: int) -> int:
        """The last visit whose inputs must set out at this one."""
        ahead = self._long_so_far[index]
        ahead += ahead < len(self._long) and self._strands[self._long[ahead]] - 1
        return self._long[ahead] if ahead < len(self._long) else len(self.visits) - 1

    def soon(self, index: int) -> Iterator[Needs]:
        return (visit.needs for visit in self.visits[index + 1 : self.horizon(index) + 1])

    def hidden_by(self, index: int) -> int:
        """The first visit at which a transfer that starts at this one has had a long visit beside it."""
        beside = self._long_so_far[index] - self.visits[index].needs.is_long + self._strands[index] - 1
        return self._long[beside] + 1 if beside < len(self._long) else len(self.visits)

    def waits(self) -> Iterator[tuple[int, int, int]]:
        """For each forward of a layer: its visit, that of its backward, and the long visits from one to the other."""
        forwards = {}
        for index, (action, _, needs, _) in enumerate(self.visits):
            if isinstance(needs.part, range) and action.kind == "F":
                forwards[needs.part, action.micro_batch] = index
            elif isinstance(needs.part, range) and action.kind != "W":
                start = forwards.pop((needs.part, action.micro_batch))
                yield start, index, (self._long_so_far[index] - self._long_so_far[start]) // self._strands[index]


def _move_weights(route: _Route, kept: frozenset[FSDPUnit]) -> None:
    last_read = {unit: index for index, visit in enumerate(route.visits) for unit in visit.needs.reads}
    present: dict[FSDPUnit, None] = {}
    for index, visit, current in route.under_way():
        wanted = dict.fromkeys(unit for needs in (*current, *route.soon(index)) for unit in needs.reads)
        wanted |= {unit: None for unit in present if unit in kept and last_read[unit] > index}
        visit.moves.extend(FSDPOp("release", unit) for unit in present if unit not in wanted)
        visit.moves.extend(FSDPOp("gather", unit) for unit in wanted if unit not in present)
        present = wanted


def _move_gradients(route: _Route, has_copies: bool) -> None:
    last_write = {unit: index for index, visit in enumerate(route.visits) for unit in visit.needs.writes}
    opened: dict[FSDPUnit, None] = {}
    due: dict[FSDPUnit, int] = {}  # of each reduction that is under way, the visit that waits for it
    for index, visit, current in route.under_way():
        wanted = dict.fromkeys(unit for needs in current for unit in needs.writes)
        wanted |= {unit: None for needs in route.soon(index) for unit in needs.writes if unit in opened}
        for unit in [unit for unit, at in due.items() if at <= index or unit in wanted]:
            del due[unit]
            visit.moves.extend(
                [FSDPOp("add", unit), *[FSDPOp("sum_copies", unit)] * (has_copies and last_write[unit] < index)]
            )
        for unit in (unit for unit in opened if unit not in wanted):
            due[unit] = route.hidden_by(index)
            visit.moves.append(FSDPOp("reduce", unit))
        visit.moves.extend(FSDPOp("open", unit) for unit in wanted if unit not in opened)
        opened = wanted


def _move_activations(route: _Route, least_wait: float) -> None:
    visits = route.visits
    for forward, backward, wait in route.waits():
        if wait < least_wait:
            continue
        action, _, needs, _ = visits[forward]
        over = next(index for index in itertools.count(forward + 1) if visits[index].action == action)
        fetch = backward
        while fetch > over and route.horizon(fetch - 1) >= backward:
            fetch -= 1
        drop = min(route.hidden_by(over), fetch)
        assert needs.part is not None
        moves = {"save": forward, "offload": over, "drop": drop, "fetch": fetch, "restore": backward}
        for kind, index in moves.items():
            visits[index].moves.append(FSDPOp(kind, needs.part, action.micro_batch))  # type: ignore[arg-type]
