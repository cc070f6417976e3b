"""FSDP prefetching: plans when weights are all-gathered, gradients reduce-scattered, and activations offloaded.

Under `zero=3` a layer's weights must be gathered before it computes, and under `zero=2` or 3 its gradients must be
reduced afterwards. Started too late, a transfer stalls the GPU; started too early, it wastes memory. PyTorch's FSDP
decides this at run time. Here the whole order of a pass is known beforehand, so the ops are planned beforehand too.

A rank's *program* (programs.py) lists its *actions*, each of which is a forward or a backward of one stage on one
micro-batch. A stage's *parts* (fsdp_units.py) are its embedding, its layers and its head. The plan has four steps:

1. Each action is expanded into *layer steps*, one for each part of its stage, and an empty one that ends the action.
2. Activations that wait long enough for their backward are offloaded after the forward and prefetched before it.
3. Weights are all-gathered one long step before their use, and resharded after it unless the policy keeps them.
4. Gradients are reduce-scattered once their layer is done, and accumulated into the shard one long step later.

A long step is one that computes enough to overlap with a transfer. Each transfer overlaps with one, or with two where a
forward and a backward are overlapped, since those take turns.

For example, a stage with the layers X and Y gets these ops for one micro-batch under `zero=3`. They run before their
step computes. The waits for weights and the allocations of gradients are left out.

    index  layer step      is long  ops
    0      forward X       yes      all-gather X and Y
    1      forward Y       yes      reshard X
    2      forward ends    no
    3      backward Y      yes      all-gather X
    4      backward X      yes      reshard Y, reduce-scatter Y
    5      backward ends   no       reshard X, accumulate Y, reduce-scatter X

Nothing here depends on timing. So all ranks of a stage call their collectives in the same order, and the memory model
can count the bytes of that very order. `runtime/fsdp_executor.py` runs the ops.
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
"""The fewest long steps from a forward to its backward for which activations are offloaded.

With fewer, they would be fetched before they had left the device.
"""

StageNeeds = Mapping[int, Mapping[str, Sequence[Needs]]]
"""The needs of each stage's parts, by stage and then by kind of action."""


class ReshardPolicy(NamedTuple):
    """What a rank keeps on the device, rather than resharding or offloading it, when it has memory to spare."""

    kept: frozenset[FSDPUnit] = frozenset()
    """Under `zero=3`, these FSDP units stay gathered from their first use in a pass to their last."""
    offloaded_wait: float = math.inf
    """A layer's activations are offloaded if their backward is at least this many long steps away."""


def with_layer_steps(program: Program, needs: StageNeeds, parallel: ParallelConfig, policy: ReshardPolicy) -> Program:
    """Returns the program with the layer steps of each action, and with the FSDP and offload ops in those steps."""
    sequence = _StepSequence(program, needs)
    # In this order, each step frees what it can before it allocates, and first starts the transfer needed soonest.
    if policy.offloaded_wait < math.inf:
        _plan_offloads(sequence, policy.offloaded_wait)
    if parallel.zero == 3:
        _plan_all_gathers(sequence, policy.kept)
    if parallel.zero > 1:
        _plan_reduce_scatters(sequence, is_hsdp=parallel.zero_ranks is not None)
    if parallel.zero == 3:
        for step in sequence.steps:
            step.ops.extend(FSDPOp("wait_for_weights", unit) for unit in step.needs.reads)
    return sequence.program


def waits_of_activations(program: Program, needs: StageNeeds) -> set[int]:
    """Returns the values of `ReshardPolicy.offloaded_wait` at which the set of offloaded activations changes."""
    return {life.wait for life in _StepSequence(program, needs).lifetimes() if life.wait >= SHORTEST_WAIT}


class _Lifetime(NamedTuple):
    """The time for which one layer's activations of one micro-batch are kept."""

    forward: int
    """The index of the layer step that saves them."""
    backward: int
    """The index of the layer step that uses them."""
    wait: int
    """The number of long steps in between, where two overlapped steps count as one."""


class _StepSequence:
    """A program with its layer steps, which start without ops. The methods name a step by its index in `steps`."""

    def __init__(self, program: Program, needs: StageNeeds) -> None:
        def progress(step: LayerStep) -> float:
            return step.position / (len(needs[step.action.stage][step.action.kind]) - 1)

        self.program: Program = []
        self.steps: list[LayerStep] = []
        self._running_actions: list[int] = []
        """For each step, 2 if it is in an overlapped forward and backward, and otherwise 1."""
        entries = iter(program)
        for entry in entries:
            group = [entry, next(entries)] if isinstance(entry, Overlapped) else [entry]
            actions = [member for member in group if isinstance(member, Action)]
            steps = [
                LayerStep(action, position, part_needs, [])
                for action in actions
                for position, part_needs in enumerate(needs[action.stage][action.kind])
            ]
            steps.sort(key=progress)  # two overlapped actions advance through their stages side by side
            self.program += [*group, *steps]
            self.steps += steps
            self._running_actions += [len(actions)] * len(steps)
        self._long_steps = [index for index, step in enumerate(self.steps) if step.needs.is_long]
        """The indices of the long steps. In the module's example, they are [0, 1, 3, 4]."""
        self._long_so_far = list(itertools.accumulate(int(step.needs.is_long) for step in self.steps))
        """For each step, the number of long steps up to and including it. In the example, [1, 2, 2, 3, 4, 4]."""

    def with_current_needs(self) -> Iterator[tuple[int, LayerStep, list[Needs]]]:
        """Yields each step with its index, and with its own needs and those of any step that it overlaps with."""
        current: dict[bool, Needs] = {}  # the latest needs of a forward (True), and of a backward (False)
        for index, step in enumerate(self.steps):
            current[step.action.kind == "F"] = step.needs
            yield index, step, list(current.values())

    def prefetch_horizon(self, index: int) -> int:
        """Returns the last step whose weights and activations must be prefetched at this one.

        That is the next long step, or the one after it if two actions take turns there. In the example, 1 gives 3.
        """
        target = self._long_so_far[index]  # the next long step, as an index into `_long_steps`
        if target < len(self._long_steps):
            target += self._running_actions[self._long_steps[target]] - 1
        return self._long_steps[target] if target < len(self._long_steps) else len(self.steps) - 1

    def upcoming_needs(self, index: int) -> Iterator[Needs]:
        """Yields the needs of the steps after this one, up to its prefetch horizon."""
        return (step.needs for step in self.steps[index + 1 : self.prefetch_horizon(index) + 1])

    def end_of_overlap(self, index: int) -> int:
        """Returns the first step by which a transfer that starts at this one has overlapped with enough compute.

        That is the step after the first long one from here, or after the second if two actions take turns. In the
        example, 4 gives 5.
        """
        long_before = self._long_so_far[index] - int(self.steps[index].needs.is_long)
        last_overlapped = long_before + self._running_actions[index] - 1
        return self._long_steps[last_overlapped] + 1 if last_overlapped < len(self._long_steps) else len(self.steps)

    def lifetimes(self) -> Iterator[_Lifetime]:
        """Yields the lifetime of the activations of each layer and micro-batch that has a backward."""
        forwards = {}
        for index, step in enumerate(self.steps):
            if not isinstance(step.needs.part, range):  # only a layer is a range (of sublayers); other parts are names
                continue
            key = step.needs.part, step.action.micro_batch
            if step.action.kind == "F":
                forwards[key] = index
            elif step.action.kind != "W":
                forward = forwards.pop(key)
                long_between = self._long_so_far[index] - self._long_so_far[forward]
                yield _Lifetime(forward, index, long_between // self._running_actions[index])


# The functions below use dicts as ordered sets, because all ranks must get their ops in the same order.


def _plan_all_gathers(sequence: _StepSequence, kept: frozenset[FSDPUnit]) -> None:
    """Adds the ops that keep just the current, the upcoming and the `kept` FSDP units gathered."""
    last_read = {unit: index for index, step in enumerate(sequence.steps) for unit in step.needs.reads}
    gathered: dict[FSDPUnit, None] = {}
    for index, step, current in sequence.with_current_needs():
        wanted = dict.fromkeys(unit for needs in (*current, *sequence.upcoming_needs(index)) for unit in needs.reads)
        wanted |= {unit: None for unit in gathered if unit in kept and last_read[unit] > index}
        step.ops.extend(FSDPOp("reshard", unit) for unit in gathered if unit not in wanted)
        step.ops.extend(FSDPOp("all_gather", unit) for unit in wanted if unit not in gathered)
        gathered = wanted


def _plan_reduce_scatters(sequence: _StepSequence, is_hsdp: bool) -> None:
    """Adds the ops that give an FSDP unit an unsharded gradient while it is written, and then reduce that."""
    last_write = {unit: index for index, step in enumerate(sequence.steps) for unit in step.needs.writes}
    allocated: dict[FSDPUnit, None] = {}
    due: dict[FSDPUnit, int] = {}  # for each reduce-scatter in flight, the step that waits for it
    for index, step, current in sequence.with_current_needs():
        wanted = dict.fromkeys(unit for needs in current for unit in needs.writes)
        # A gradient that will soon be written again stays as it is.
        wanted |= {unit: None for needs in sequence.upcoming_needs(index) for unit in needs.writes if unit in allocated}
        for unit, due_index in list(due.items()):
            if due_index <= index or unit in wanted:
                del due[unit]
                step.ops.append(FSDPOp("accumulate", unit))
                if is_hsdp and last_write[unit] < index:
                    step.ops.append(FSDPOp("all_reduce", unit))
        for unit in allocated:
            if unit not in wanted:
                due[unit] = sequence.end_of_overlap(index)
                step.ops.append(FSDPOp("reduce_scatter", unit))
        step.ops.extend(FSDPOp("allocate_gradients", unit) for unit in wanted if unit not in allocated)
        allocated = wanted


def _plan_offloads(sequence: _StepSequence, shortest_wait: float) -> None:
    """Adds the ops that offload and fetch the activations that wait at least `shortest_wait` long steps."""
    steps = sequence.steps
    for forward, backward, wait in sequence.lifetimes():
        if wait < shortest_wait:
            continue
        action = steps[forward].action
        unit = steps[forward].needs.part
        assert unit is not None
        after_forward = next(index for index in itertools.count(forward + 1) if steps[index].action == action)
        fetch = backward
        while fetch > after_forward and sequence.prefetch_horizon(fetch - 1) >= backward:
            fetch -= 1
        drop = min(sequence.end_of_overlap(after_forward), fetch)
        steps[forward].ops.append(FSDPOp("save", unit, action.micro_batch))
        steps[after_forward].ops.append(FSDPOp("offload", unit, action.micro_batch))
        steps[drop].ops.append(FSDPOp("drop", unit, action.micro_batch))
        steps[fetch].ops.append(FSDPOp("fetch", unit, action.micro_batch))
        steps[backward].ops.append(FSDPOp("restore", unit, action.micro_batch))
