"""Bytes of tensors on a rank and on its host, found by replaying the program that the rank runs."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple, cast

from megatron_pp.config.model import MegatronPPModelConfig
from megatron_pp.config.parallel import ParallelConfig
from megatron_pp.parallel.cost_model.activation_memory import Activations, PartBytes
from megatron_pp.parallel.cost_model.parameter_inventory import Inventory, Kind
from megatron_pp.parallel.cost_model.state_memory import StateBytes
from megatron_pp.parallel.cost_model.workload import Workload
from megatron_pp.parallel.schedule.fsdp_prefetch import SHORTEST_WAIT, ReshardPolicy, StageNeeds, with_layer_steps
from megatron_pp.parallel.schedule.fsdp_units import FSDPUnit, HeadUse, needs_of, usual_head_use
from megatron_pp.parallel.schedule.pipeline_schedules import Action, Overlapped, Timeline
from megatron_pp.parallel.schedule.programs import FSDPOp, LayerStep, Program, Receive, Send, rank_programs
from megatron_pp.parallel.schedule.zero_bubble_search import Footprint

SENDS_HELD = 2
"""The sent tensors that the runner may still hold while an action runs."""

_ACTIONS_WITHOUT_A_PIPELINE = 6  # after three micro-batches it repeats itself
_HELD_IN_A_PAUSE = 0.5  # of a visit's peak, while the other action of its pair runs
_BACKLOG = 0.5  # of a layer's weight gradients, that still wait for a transfer when the next layer's backward peaks


class RankMemory(NamedTuple):
    """The device's bytes at the moment when their sum is highest, and the host's at their own."""

    weights: float = 0
    gradients: float = 0
    optimizer: float = 0
    activations: float = 0
    logits: float = 0
    host: float = 0

    @property
    def total(self) -> float:
        """On the device."""
        return sum(self[:5])

    def plus(self, other: Sequence[float], times: float = 1) -> "RankMemory":
        return RankMemory._make([mine + times * theirs for mine, theirs in zip(self, other, strict=True)])


class _Profile(NamedTuple):
    """What an action or a pair does to the memory that it starts with."""

    change: RankMemory
    peak: RankMemory


class MemoryModel:
    def __init__(
        self,
        cfg: MegatronPPModelConfig,
        inventory: Inventory,
        workload: Workload,
        sublayers: Sequence[range],
        ranks: Sequence[int],
        is_cpu: bool = False,
    ) -> None:
        """`sublayers` and `ranks` are each stage's."""
        self.cfg, self.workload, self._inventory, parallel = cfg, workload, inventory, cfg.parallel
        self._halves, self._ranks, self._is_cpu = sublayers, ranks, is_cpu
        self._stage_ranks = workload.data_ranks * parallel.tp * parallel.cp
        self.activations = Activations(cfg, inventory.outline, workload, is_cpu)
        self.stream = self.activations.stream
        self._lowest_trained_layer = inventory.outline.lowest_trained_layer
        self.needs = self._needs_of(usual_head_use(cfg), True, self._lowest_trained_layer)
        self.state = [self.state_of(*self.units_of(rank)) for rank in range(parallel.pp)]
        self.leanest = ReshardPolicy(offloaded_wait=SHORTEST_WAIT) if cfg.offloads("activations") else ReshardPolicy()
        self._effects: dict[tuple[str, FSDPUnit], RankMemory] = {}
        self._profiles: dict[object, _Profile] = {}

    def _needs_of(self, head_use: HeadUse, train: bool, lowest_trained_layer: int) -> StageNeeds:
        last = len(self._halves) - 1
        return {
            stage: needs_of(self.cfg, own, stage == 0, stage == last, head_use, train, lowest_trained_layer)
            for stage, own in enumerate(self._halves)
        }

    def with_layer_steps(
        self, program: Program, holding: ReshardPolicy, train: bool, head_use: HeadUse, lowest_trained_layer: int = -1
    ) -> Program:
        """The caller names the lowest trained layer, since an adapter over a shared base has the base's layout."""
        return with_layer_steps(
            program, self._needs_of(head_use, train, lowest_trained_layer), self.cfg.parallel, holding
        )

    def units_of_stage(self, stage: int) -> list[FSDPUnit]:
        return list(dict.fromkeys(unit for needs in self.needs[stage]["F"] for unit in needs.reads))

    def units_of(self, rank: int) -> list[FSDPUnit]:
        stages = (stage for stage, own in enumerate(self._ranks) if own == rank)
        return list(dict.fromkeys(unit for stage in stages for unit in self.units_of_stage(stage)))

    def state_of(self, *units: FSDPUnit) -> StateBytes:
        counts: Counter[Kind] = Counter()
        for unit in units:
            counts.update(self._inventory.of_unit(unit, self.cfg.parallel.tp))
        return StateBytes(self.cfg, self._stage_ranks, counts)

    def least(self, in_flight: int) -> float:
        """For the first rank, with this many micro-batches under way."""
        kept = 0 if self.cfg.offloads("activations") else self._alone("F", 0).change.total
        return self._at_rest(0).total + in_flight * kept

    def footprints(self) -> tuple[Footprint, ...]:
        """What `replay` counts, but for the streams that wait between stages and for what moves."""
        found = []
        for stage in range(len(self._ranks)):
            forward, whole, split = (self._alone(kind, stage) for kind in "FBI")
            kept = forward.change.total
            on_top = max(forward.peak.total - kept, whole.peak.total)
            found.append(Footprint(kept, kept + split.change.total, on_top, max(on_top, split.peak.total)))
        return tuple(found)

    def room(self, limit: float) -> tuple[float, ...]:
        """What a limit leaves each rank for its footprints."""
        return tuple(limit - self._at_rest(rank).total - SENDS_HELD * self.stream for rank in range(len(self.state)))

    def programs(self, timeline: Timeline) -> list[Program]:
        return rank_programs(timeline, self._ranks)

    def replay(self, timeline: Timeline) -> list[RankMemory]:
        """With the leanest holding."""
        return [self.of_rank(rank, program, self.leanest) for rank, program in enumerate(self.programs(timeline))]

    def shortened(self, program: Program) -> Program:
        """As much of a training program as shows its memory."""
        if len(self._ranks) > 1 or len(program) <= _ACTIONS_WITHOUT_A_PIPELINE:
            return program
        *first, last = program[:_ACTIONS_WITHOUT_A_PIPELINE]
        return [*first, Action(*cast(Action, last))]

    def of_rank(self, rank: int, program: Program, holding: ReshardPolicy) -> RankMemory:
        """Over a training step: its pass, and then the update."""
        now = rest = self._at_rest(rank)
        peak = rest.plus(RankMemory(optimizer=max(self.state[rank].updating, self._other_end_of_a_tie(rank))))
        most_on_host, streams, sending, last = rest.host, 0, 0, len(self._ranks) - 1
        turns = list(self._turns(self.shortened(program), holding))
        last_turns = {
            each.stage: index for index, (step, _) in enumerate(turns) if isinstance(step, list) for each in step
        }
        reducing = {index: stage for stage, index in last_turns.items() if self._is_cpu and self.cfg.parallel.zero == 1}
        for index, (step, profile) in enumerate(turns):
            if isinstance(step, Receive):
                streams += 1
            elif isinstance(step, Send):
                streams, sending = streams - 1, min(sending + 1, SENDS_HELD)
            else:
                streams -= sum(each.kind == "F" and each.stage > 0 for each in step)  # the first layer keeps it
                moments = [now.plus(profile.peak)]
                if index in reducing:
                    buffer, done = self._first_gloo_buffer(reducing[index])
                    moments.append(now.plus(profile.peak, done < 1).plus(profile.change, done).plus(buffer))
                    now = now.plus(buffer)
                moment = max(moments, key=_total).plus(RankMemory(activations=self.stream), streams + sending)
                peak, most_on_host = max(peak, moment, key=_total), max(most_on_host, moments[0].host)
                now = now.plus(profile.change)
                streams -= sum(each.kind in "BI" and each.stage < last for each in step)
                streams += sum(bool(each.result and 0 <= each.result.to_stage <= last) for each in step)
        return peak._replace(host=most_on_host)

    def _other_end_of_a_tie(self, rank: int) -> float:
        """The shard of the embedding's gradient that arrives from there before the update."""
        is_an_end = (rank == self._ranks[0]) != (rank == self._ranks[-1])
        shares = self.state_of("embedding").trained if is_an_end and self.cfg.embeds_at_both_ends else []
        return 4 * sum(share.own for share in shares)

    def _first_gloo_buffer(self, stage: int) -> tuple[RankMemory, float]:
        """What gloo takes to reduce a stage's first bucket, and the share of the last backward that is over by then."""
        shared = ["embedding"] * (stage > 0 and self._ranks[0] == self._ranks[stage])
        whole = self.state_of(*(unit for unit in self.units_of_stage(stage) if unit not in shared)).reduced
        bucket = min(whole, 4 * self.cfg.parallel.grad_bucket_size)
        return RankMemory(gradients=bucket), bucket / whole if whole else 1

    def _at_rest(self, rank: int) -> RankMemory:
        state, logits = self.state[rank], self.activations.logits_buffer * (rank == self._ranks[-1])
        if self.cfg.offloads("optimizer"):
            return RankMemory(state.weights, state.gradients, 0, 0, logits, state.optimizer + state.staging)
        return RankMemory(state.weights, state.gradients, state.optimizer, 0, logits)

    def _turns(
        self, program: Program, holding: ReshardPolicy
    ) -> Iterator[tuple[Send | Receive | list[Action], _Profile]]:
        """The program's steps, with each action or pair as a list."""
        steps = with_layer_steps(program, self.needs, self.cfg.parallel, holding) if self.cfg.has_fsdp_ops else program
        visits = (step for step in steps if isinstance(step, LayerStep))
        others = (step for step in steps if not isinstance(step, LayerStep))
        for step in others:
            if not isinstance(step, Action):
                yield step, _Profile(RankMemory(), RankMemory())
                continue
            turn = [step, cast(Action, next(others))] if isinstance(step, Overlapped) else [step]
            count = sum(len(self.needs[each.stage][each.kind]) for each in turn) * self.cfg.has_fsdp_ops
            yield turn, self._profile(turn, list(itertools.islice(visits, count)))

    def _alone(self, kind: str, stage: int) -> _Profile:
        return self._profile([Action(kind, stage, 0)], [])  # type: ignore[arg-type]

    def _profile(self, turn: list[Action], visits: list[LayerStep]) -> _Profile:
        """Without `visits`, nothing moves. Few of a step's turns differ in more than their micro-batch."""
        key = *(each[:2] for each in turn), *(tuple(move[:2] for move in visit.moves) for visit in visits)
        if key not in self._profiles:
            if not visits:
                unmoved = with_layer_steps(list(turn), self.needs, ParallelConfig(), ReshardPolicy())
                visits = [step for step in unmoved if isinstance(step, LayerStep)]
            self._profiles[key] = self._play(visits)
        return self._profiles[key]

    def _play(self, visits: Sequence[LayerStep]) -> _Profile:
        now = peak = RankMemory()
        most_on_host = 0.0
        under_way: dict[str, _Profile] = {}
        for visit in visits:
            if ended := under_way.pop(visit.action.kind, None):
                now = now.plus(ended.change)
            for move in visit.moves:
                now = now.plus(self._effect(move))
                most_on_host = max(most_on_host, now.host)
            under_way[visit.action.kind] = self._visiting(visit)
            for running in under_way.values():
                paused = [each.peak for each in under_way.values() if each is not running] or [RankMemory()]
                peak = max(peak, now.plus(running.peak).plus(paused[0], _HELD_IN_A_PAUSE), key=_total)
        for each in under_way.values():
            now = now.plus(each.change)
        return _Profile(now, peak._replace(host=most_on_host))

    def _visiting(self, visit: LayerStep) -> _Profile:
        (kind, stage, _), place, (part, *_), _ = visit
        own = self.activations.of(part)
        keeps_rotation = self._halves[stage] and self._halves[stage].stop > 2 * self._lowest_trained_layer
        if place == (0 if kind == "F" else len(self.needs[stage][kind]) - 1) and keeps_rotation:
            own = own._replace(kept=own.kept + self.activations.rotation)
        logits = self.activations.logits if part == "end" else PartBytes()
        (change, peak), (of_logits, peak_of_logits) = _change_and_peak(own, kind), _change_and_peak(logits, kind)
        if kind == "B" and max(self.cfg.parallel.tp, self.cfg.parallel.cp, self.cfg.parallel.ep) > 1 and place:
            peak += self.activations.of(self.needs[stage][kind][place - 1].part).pairs * _BACKLOG
        return _Profile(RankMemory(0, 0, 0, change, of_logits), RankMemory(0, 0, 0, peak, peak_of_logits))

    def _effect(self, move: FSDPOp) -> RankMemory:
        if move[:2] not in self._effects:
            state, kept = self.state_of(move.unit), self.activations.of(move.unit).kept
            arriving = state.reduced * self._is_cpu  # gloo receives every rank's part before it sums them
            self._effects[move[:2]] = {
                "gather": RankMemory(weights=state.gathered),
                "release": RankMemory(weights=-state.gathered),
                "open": RankMemory(gradients=state.reduced),
                "reduce": RankMemory(gradients=arriving),
                "add": RankMemory(gradients=-state.reduced - arriving),
                "offload": RankMemory(host=kept),
                "drop": RankMemory(activations=-kept),
                "fetch": RankMemory(activations=kept),
                "restore": RankMemory(host=-kept),
            }.get(move.kind, RankMemory())
        return self._effects[move[:2]]


def _change_and_peak(part: PartBytes, kind: str) -> tuple[float, float]:
    """Both above what was held when the visit began."""
    if kind == "F":
        return part.kept, part.kept + part.forward
    if kind == "W":
        return -part.pairs, 0
    return part.pairs * (kind == "I") - part.kept, part.backward


def _total(memory: RankMemory) -> float:
    return memory.total
