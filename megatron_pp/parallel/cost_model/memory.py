"""The memory model: predicts a rank's peak bytes, on its device and on its host, by replaying its program.

A closed formula cannot cover every schedule, FSDP's prefetching and offloading. So this model walks through the very
program that the rank will run, and adds and subtracts bytes as it goes:

1. It starts from the memory at rest: weights, gradients and optimizer state (`state_memory.py`).
2. Each action gets a profile: its net change of memory, and its peak above where it started. The profile comes from the
   action's layer steps, with each part's activations (`activation_memory.py`) and each FSDP op's buffers. Most actions
   differ only in their micro-batch, so profiles are cached.
3. Between actions, it counts the hidden states that have been received, or wait to be sent, or are being sent.
4. The result is the highest of all these moments and of the optimizer's update.

Only tensors are counted; `headroom.py` adds what the allocator, NCCL and kernel workspaces take. The partitioner, the
schedule search, the reshard policy and the planner all rely on this model.
"""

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
from megatron_pp.parallel.schedule.fsdp_units import FSDPUnit, HeadUse, lags_weight_gradients, needs_of, usual_head_use
from megatron_pp.parallel.schedule.pipeline_schedules import Action, Overlapped, Timeline
from megatron_pp.parallel.schedule.programs import FSDPOp, LayerStep, Program, Receive, Send, rank_programs
from megatron_pp.parallel.schedule.zero_bubble_search import Footprint

SENDS_HELD = 2
"""The number of sent tensors that the runner may still hold while an action runs."""

_ACTIONS_WITHOUT_A_PIPELINE = 6
"""The number of actions that are replayed for a single stage, which repeats itself after three micro-batches."""
_HELD_IN_A_PAUSE = 0.5
"""The share of a layer step's peak that stays allocated while the other of two overlapped actions runs."""
_BACKLOG = 0.5
"""The share of a layer's deferred weight gradients that have not run yet when the next layer's backward peaks."""


class RankMemory(NamedTuple):
    """The bytes on a rank's device at the moment when their sum is highest, and those on its host at their own peak."""

    weights: float = 0
    gradients: float = 0
    optimizer: float = 0
    activations: float = 0
    logits: float = 0
    host: float = 0

    @property
    def total(self) -> float:
        """Returns the bytes on the device."""
        return sum(self[:5])

    def plus(self, other: Sequence[float], times: float = 1) -> "RankMemory":
        """Returns this plus `times` times `other`, field by field."""
        weights, gradients, optimizer, activations, logits, host = other  # a loop would slow a search down
        return RankMemory(
            self.weights + times * weights,
            self.gradients + times * gradients,
            self.optimizer + times * optimizer,
            self.activations + times * activations,
            self.logits + times * logits,
            self.host + times * host,
        )


class _Profile(NamedTuple):
    """The net change and the peak of memory over some work, both relative to its start."""

    change: RankMemory
    peak: RankMemory


_NO_CHANGE = _Profile(RankMemory(), RankMemory())

_ProfiledStep = tuple[Send | Receive | list[Action], _Profile]


class MemoryModel:
    """The memory of every pipeline rank, for one partition into stages and one workload."""

    def __init__(
        self,
        cfg: MegatronPPModelConfig,
        inventory: Inventory,
        workload: Workload,
        sublayers: Sequence[range],
        ranks: Sequence[int],
        is_cpu: bool = False,
    ) -> None:
        """Takes the sublayers and the pipeline rank of each stage."""
        parallel = cfg.parallel
        self.cfg = cfg
        self.workload = workload
        self._inventory = inventory
        self._sublayers = sublayers
        self._ranks = ranks
        self._is_cpu = is_cpu
        self._stage_ranks = workload.data_ranks * parallel.tp * parallel.cp
        self.activations = Activations(cfg, inventory.outline, workload, is_cpu)
        self.hidden_state_bytes = self.activations.hidden_states
        """The bytes of the hidden states that one stage sends to the next."""
        self._lowest_trained_layer = inventory.outline.lowest_trained_layer
        self.needs = self._needs_of(usual_head_use(cfg), True, self._lowest_trained_layer)
        self.state = [self.state_of(*self.units_of(rank)) for rank in range(parallel.pp)]
        """The weights, gradients and optimizer state of each pipeline rank."""
        self.leanest = ReshardPolicy(offloaded_wait=SHORTEST_WAIT) if cfg.offloads("activations") else ReshardPolicy()
        """The reshard policy that takes the least device memory."""
        self._effects: dict[tuple[str, FSDPUnit], RankMemory] = {}
        self._profiles: dict[object, _Profile] = {}
        self._compute_profiles: dict[tuple[str, int, int], _Profile] = {}

    def _needs_of(self, head_use: HeadUse, train: bool, lowest_trained_layer: int) -> StageNeeds:
        last = len(self._sublayers) - 1
        return {
            stage: needs_of(self.cfg, own, stage == 0, stage == last, head_use, train, lowest_trained_layer)
            for stage, own in enumerate(self._sublayers)
        }

    def with_layer_steps(
        self, program: Program, policy: ReshardPolicy, train: bool, head_use: HeadUse, lowest_trained_layer: int = -1
    ) -> Program:
        """Returns the program with its layer steps and FSDP ops.

        The caller names the lowest trained layer, since an adapter over a shared base uses the base's layout.
        """
        return with_layer_steps(
            program, self._needs_of(head_use, train, lowest_trained_layer), self.cfg.parallel, policy
        )

    def units_of_stage(self, stage: int) -> list[FSDPUnit]:
        """Returns the FSDP units that a stage uses, in the order of its forward."""
        return list(dict.fromkeys(unit for needs in self.needs[stage]["F"] for unit in needs.reads))

    def units_of(self, rank: int) -> list[FSDPUnit]:
        """Returns the FSDP units of all stages of a pipeline rank."""
        stages = (stage for stage, own in enumerate(self._ranks) if own == rank)
        return list(dict.fromkeys(unit for stage in stages for unit in self.units_of_stage(stage)))

    def state_of(self, *units: FSDPUnit) -> StateBytes:
        """Returns the bytes that these FSDP units' parameters take on one rank."""
        counts: Counter[Kind] = Counter()
        for unit in units:
            counts.update(self._inventory.of_unit(unit, self.cfg.parallel.tp))
        return StateBytes(self.cfg, self._stage_ranks, counts)

    def least(self, in_flight: int) -> float:
        """Returns a lower bound on the first rank's bytes with this many micro-batches in flight."""
        kept = 0 if self.cfg.offloads("activations") else self._alone("F", 0).change.total
        return self._at_rest(0).total + in_flight * kept

    def footprints(self) -> tuple[Footprint, ...]:
        """Returns each stage's footprint, which leaves out FSDP's buffers and the hidden states between stages."""
        found = []
        for stage in range(len(self._ranks)):
            forward, backward, input_gradient = (self._alone(kind, stage) for kind in "FBI")
            kept = forward.change.total
            on_top = max(forward.peak.total - kept, backward.peak.total)
            deferred = kept + input_gradient.change.total
            found.append(Footprint(kept, deferred, on_top, max(on_top, input_gradient.peak.total)))
        return tuple(found)

    def room(self, limit: float) -> tuple[float, ...]:
        """Returns the bytes that a limit leaves each rank for its footprints."""
        return tuple(
            limit - self._at_rest(rank).total - SENDS_HELD * self.hidden_state_bytes for rank in range(len(self.state))
        )

    def programs(self, timeline: Timeline) -> list[Program]:
        """Returns each pipeline rank's program, without layer steps."""
        return rank_programs(timeline, self._ranks)

    def replay(self, timeline: Timeline) -> list[RankMemory]:
        """Returns each pipeline rank's peak memory under the leanest reshard policy."""
        return [self.of_rank(rank, program, self.leanest) for rank, program in enumerate(self.programs(timeline))]

    def shortened(self, program: Program) -> Program:
        """Returns as much of a training program as is needed to find its peak memory."""
        if len(self._ranks) > 1 or len(program) <= _ACTIONS_WITHOUT_A_PIPELINE:
            return program
        *first, last = program[:_ACTIONS_WITHOUT_A_PIPELINE]
        return [*first, Action(*cast(Action, last))]

    def of_rank(self, rank: int, program: Program, policy: ReshardPolicy) -> RankMemory:
        """Returns a rank's peak memory over a training step: its pass, and then the optimizer's update."""
        now = self._at_rest(rank)
        peak = now.plus(RankMemory(optimizer=max(self.state[rank].updating, self._tied_gradient_bytes(rank))))
        most_on_host = now.host
        hidden_states = RankMemory(activations=self.hidden_state_bytes)
        waiting = 0  # the hidden states and gradients that wait to be used or sent
        sending = 0  # those that were sent, and that the runner still holds
        last_stage = len(self._ranks) - 1
        steps = list(self._profiled_steps(self.shortened(program), policy))
        reducing = self._last_steps_of_stages(steps) if self._is_cpu and self.cfg.parallel.zero == 1 else {}
        for index, (step, profile) in enumerate(steps):
            if isinstance(step, Receive):
                waiting += 1
            elif isinstance(step, Send):
                waiting -= 1
                sending = min(sending + 1, SENDS_HELD)
            else:
                # From here on, a forward's input counts among its first layer's activations.
                for action in step:
                    if action.kind == "F" and action.stage > 0:
                        waiting -= 1
                highest = now.plus(profile.peak)
                most_on_host = max(most_on_host, highest.host)
                if index in reducing:
                    buffer, share_done = self._first_gloo_buffer(reducing[index])
                    during = highest if share_done < 1 else now
                    highest = _higher(highest, during.plus(profile.change, share_done).plus(buffer))
                    now = now.plus(buffer)
                peak = _higher(peak, highest.plus(hidden_states, waiting + sending))
                now = now.plus(profile.change)
                for action in step:
                    if action.kind in "BI" and action.stage < last_stage:
                        waiting -= 1
                    if (result := action.result) and 0 <= result.to_stage <= last_stage:
                        waiting += 1
        return peak._replace(host=most_on_host)

    def _last_steps_of_stages(self, steps: Sequence[_ProfiledStep]) -> dict[int, int]:
        """Returns each stage by the index of its last step, in which `zero=1` starts to reduce its gradients."""
        last_index = {}
        for index, (step, _) in enumerate(steps):
            if isinstance(step, list):
                for action in step:
                    last_index[action.stage] = index
        return {index: stage for stage, index in last_index.items()}

    def _tied_gradient_bytes(self, rank: int) -> float:
        """Returns the bytes of the tied embedding's gradient that arrive from the pipeline's other end."""
        is_an_end = (rank == self._ranks[0]) != (rank == self._ranks[-1])
        shares = self.state_of("embedding").trained if is_an_end and self.cfg.embeds_at_both_ends else []
        return 4 * sum(share.own for share in shares)

    def _first_gloo_buffer(self, stage: int) -> tuple[RankMemory, float]:
        """Returns gloo's buffer for a stage's first bucket, and the share of the last backward that precedes it."""
        shared = ["embedding"] if stage > 0 and self._ranks[0] == self._ranks[stage] else []
        reduced = self.state_of(*(unit for unit in self.units_of_stage(stage) if unit not in shared)).reduced
        bucket = min(reduced, 4 * self.cfg.parallel.grad_bucket_size)
        return RankMemory(gradients=bucket), bucket / reduced if reduced else 1

    def _at_rest(self, rank: int) -> RankMemory:
        """Returns a rank's memory between steps."""
        state = self.state[rank]
        logits = self.activations.logits_buffer if rank == self._ranks[-1] else 0
        if self.cfg.offloads("optimizer"):
            return RankMemory(state.weights, state.gradients, logits=logits, host=state.optimizer + state.staging)
        return RankMemory(state.weights, state.gradients, state.optimizer, logits=logits)

    def _profiled_steps(self, program: Program, policy: ReshardPolicy) -> Iterator[_ProfiledStep]:
        """Yields each send, receive and list of actions that run together, with its profile."""
        has_fsdp_ops = self.cfg.has_fsdp_ops
        steps = with_layer_steps(program, self.needs, self.cfg.parallel, policy) if has_fsdp_ops else program
        layer_steps = (step for step in steps if isinstance(step, LayerStep))
        others = (step for step in steps if not isinstance(step, LayerStep))
        for step in others:
            if not isinstance(step, Action):
                yield step, _NO_CHANGE
                continue
            actions = [step, cast(Action, next(others))] if isinstance(step, Overlapped) else [step]
            count = sum(len(self.needs[action.stage][action.kind]) for action in actions) if has_fsdp_ops else 0
            yield actions, self._profile(actions, list(itertools.islice(layer_steps, count)))

    def _alone(self, kind: str, stage: int) -> _Profile:
        """Returns the profile of one action that is not overlapped and has no FSDP ops."""
        return self._profile([Action(kind, stage, 0)], [])  # type: ignore[arg-type]

    def _profile(self, actions: list[Action], layer_steps: list[LayerStep]) -> _Profile:
        """Returns the profile of actions that run together. If `layer_steps` is empty, they have no FSDP ops."""
        # The key leaves out the micro-batch, which is all that most actions differ in.
        key = (
            tuple([(action.kind, action.stage) for action in actions]),
            tuple([(index, op.kind, op.unit) for index, step in enumerate(layer_steps) for op in step.ops]),
        )
        if key not in self._profiles:
            if not layer_steps:
                without_ops = with_layer_steps(list(actions), self.needs, ParallelConfig(), ReshardPolicy())
                layer_steps = [step for step in without_ops if isinstance(step, LayerStep)]
            self._profiles[key] = self._replay_layer_steps(layer_steps)
        return self._profiles[key]

    def _replay_layer_steps(self, layer_steps: Sequence[LayerStep]) -> _Profile:
        """Returns the profile of these layer steps, which belong to one action or to two overlapped ones."""
        now = peak = RankMemory()
        most_on_host = 0.0
        current: dict[str, _Profile] = {}  # the layer step that each action is in, by the action's kind
        for step in layer_steps:
            if ended := current.pop(step.action.kind, None):
                now = now.plus(ended.change)
            for op in step.ops:
                now = now.plus(self._effect(op))
                most_on_host = max(most_on_host, now.host)
            key = step.action.kind, step.action.stage, step.position
            if key not in self._compute_profiles:
                self._compute_profiles[key] = self._compute_profile(step)
            current[step.action.kind] = self._compute_profiles[key]
            for running in current.values():
                moment = now.plus(running.peak)
                for paused in current.values():
                    if paused is not running:
                        moment = moment.plus(paused.peak, _HELD_IN_A_PAUSE)
                peak = _higher(peak, moment)
        for profile in current.values():
            now = now.plus(profile.change)
        return _Profile(now, peak._replace(host=most_on_host))

    def _compute_profile(self, step: LayerStep) -> _Profile:
        """Returns the profile of the compute in one layer step, without its FSDP ops."""
        kind = step.action.kind
        stage_needs = self.needs[step.action.stage][kind]
        sublayers = self._sublayers[step.action.stage]
        own = self.activations.of(step.needs.part)
        # A stage with a backward keeps its RoPE tables from the start of its forward to the end of its backward.
        keeps_rope_tables = sublayers and sublayers.stop > 2 * self._lowest_trained_layer
        if keeps_rope_tables and step.position == (0 if kind == "F" else len(stage_needs) - 1):
            own = own._replace(kept=own.kept + self.activations.rotation)
        change, peak = _change_and_peak(own, kind)
        logits = self.activations.logits if step.needs.part == "end" else PartBytes()
        logits_change, logits_peak = _change_and_peak(logits, kind)
        if kind == "B" and step.position > 0 and lags_weight_gradients(self.cfg.parallel):
            peak += self.activations.of(stage_needs[step.position - 1].part).deferred * _BACKLOG
        return _Profile(
            RankMemory(activations=change, logits=logits_change), RankMemory(activations=peak, logits=logits_peak)
        )

    def _effect(self, op: FSDPOp) -> RankMemory:
        """Returns the change of memory that an FSDP op makes."""
        key = op.kind, op.unit
        if key not in self._effects:
            state = self.state_of(op.unit)
            kept = self.activations.of(op.unit).kept
            arriving = state.reduced if self._is_cpu else 0  # gloo receives every rank's part before it sums them
            self._effects[key] = {
                "all_gather": RankMemory(weights=state.gathered),
                "reshard": RankMemory(weights=-state.gathered),
                "allocate_gradients": RankMemory(gradients=state.reduced),
                "reduce_scatter": RankMemory(gradients=arriving),
                "accumulate": RankMemory(gradients=-state.reduced - arriving),
                "offload": RankMemory(host=kept),
                "drop": RankMemory(activations=-kept),
                "fetch": RankMemory(activations=kept),
                "restore": RankMemory(host=-kept),
            }.get(op.kind, RankMemory())
        return self._effects[key]


def _change_and_peak(part: PartBytes, kind: str) -> tuple[float, float]:
    """Returns the net change and the peak of a part's bytes in an action of this kind, both relative to its start."""
    if kind == "F":
        return part.kept, part.kept + part.forward
    if kind == "W":
        return -part.deferred, 0
    if kind == "I":
        return part.deferred - part.kept, part.backward
    return -part.kept, part.backward


def _higher(first: RankMemory, second: RankMemory) -> RankMemory:
    """Returns the one with more bytes on the device, or the first if they tie."""
    return second if second.total > first.total else first
