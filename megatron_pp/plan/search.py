"""Searches the parallel layouts of an experiment for the fastest that fit in memory.

There are too many layouts to simulate them all, so the search is a branch and bound:

- A candidate fixes the degrees (pp, tp, cp and ep), the schedule, the micro-batch size and the level of activation
  checkpointing.
- Candidates are sorted by a lower bound on their step time, and get a rough estimate in that order. The search ends
  when the bound is no better than the results so far.
- ZeRO stages 2 and 3 and CPU offloading save memory and can only cost time. So they are tried only for a candidate that
  does not fit without them, the cheapest first.
- Only the best result for each set of degrees is kept, and the few winners get an exact estimate.
"""

import contextlib
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

from megatron_pp.autotune.fp8_widths import require_fp8_widths
from megatron_pp.config.auto import Settings, settings_of
from megatron_pp.config.model import Offloadable
from megatron_pp.config.parallel import ParallelConfig, ScheduleName
from megatron_pp.config.schema.keys import divisors
from megatron_pp.errors import ConfigError
from megatron_pp.experiment.experiment import Experiment
from megatron_pp.model.block import Block
from megatron_pp.model.parallel_support import require_parallel_support
from megatron_pp.outline import Outline
from megatron_pp.parallel.cost_model.parameter_inventory import Inventory
from megatron_pp.parallel.cost_model.state_memory import StateBytes
from megatron_pp.parallel.partition.pipeline_stages import Layout, choose_layout, workload_of
from megatron_pp.plan.estimate import Estimate
from megatron_pp.plan.hardware import Hardware
from megatron_pp.plan.throughput import stage_times
from megatron_pp.plan.weights import inventory_of
from megatron_pp.utils.garbage_collection import collector_paused

MICRO_BATCH_SIZES = (1, 2, 4, 8)
_RECOMPUTE: tuple[Literal["none", "selective", "full"], ...] = ("none", "selective", "full")
_OFFLOADS: tuple[list[Offloadable] | None, ...] = (None, ["activations"], ["optimizer"], ["optimizer", "activations"])
_SHARDED_LEVELS: tuple[Literal[2, 3], ...] = (2, 3)
MOST_PIPELINE_RANKS = 32
_SHORTEST_SHARD = 1024  # tokens of a context-parallel rank; below it, latencies that are not modelled take over


class Candidate(NamedTuple):
    """A candidate is a layout whose `zero` and `offload` are yet to be chosen."""

    exp: Experiment
    ranks: int


@collector_paused()  # simulations make millions of tuples, and no cycles
def search(exp: Experiment, ranks: int, hardware: Hardware, count: int, keeps_degrees: bool = False) -> list[Estimate]:
    """Returns the `count` fastest layouts that fit, each with other degrees. The global batch stays as it is.

    With `keeps_degrees`, only layouts with the experiment's own pp, tp, cp and ep are tried.
    """
    inventory = inventory_of(exp)
    candidates = [
        Candidate(each, ranks)
        for each in _candidates(exp, inventory.outline, ranks, hardware)
        if not keeps_degrees or _degrees_of(each) == _degrees_of(exp)
    ]
    fastest = fastest_that_fit(candidates, inventory, hardware, count, pins={})
    return sorted(map(_refined, fastest), key=lambda found: found.speed.step)


def fastest_that_fit(
    candidates: Sequence[Candidate],
    inventory: Inventory,
    hardware: Hardware,
    count: int,
    pins: Settings,
    slowest: float = math.inf,
) -> list[Estimate]:
    """Returns rough estimates of the `count` fastest candidates that fit, at most one for each set of degrees.

    A step must take less than `slowest` seconds. `pins` may fix `zero`, `zero_ranks` and `offload`.
    """
    best: dict[tuple[int, ...], Estimate] = {}
    for least_seconds, (exp, ranks) in _most_promising_first(candidates, inventory.outline, hardware):
        steps = sorted(found.speed.step for found in best.values())
        last_place = steps[count - 1] if len(steps) >= count else slowest
        if least_seconds >= last_place:
            break
        degrees = ranks, *_degrees_of(exp)
        to_beat = min(last_place, best[degrees].speed.step if degrees in best else math.inf)
        if least_seconds >= to_beat:
            continue
        if found := _with_best_zero_and_offload(exp, ranks, hardware, inventory, to_beat, pins):
            best[degrees] = found
    return sorted(best.values(), key=lambda found: found.speed.step)[:count]


def _degrees_of(exp: Experiment) -> tuple[int, ...]:
    parallel = exp.model_cfg.parallel
    return parallel.pp, parallel.tp, parallel.cp, parallel.ep


def _with_best_zero_and_offload(
    exp: Experiment, ranks: int, hardware: Hardware, inventory: Inventory, to_beat: float, pins: Settings
) -> Estimate | None:
    """Returns the fastest choice of `zero` and `offload` that fits, if its step takes under `to_beat` seconds."""
    stage_ranks = ranks // exp.model_cfg.parallel.pp
    room = min(hardware.memory, hardware.most_tensors)

    def is_hopeful(each: Experiment) -> bool:
        keeps_pins = all(value == pins.get(name, value) for name, value in settings_of(each).items())
        return keeps_pins and _state_of_a_mean_rank(each, inventory, stage_ranks) <= room

    plain = Estimate(exp, ranks, hardware, inventory, is_rough=True)
    if plain.least_seconds >= to_beat or plain.speed.step >= to_beat:
        return None
    if is_hopeful(exp) and plain.least_memory <= plain.usable_memory and plain.fits:
        return plain
    best = None
    for levels in _zero_levels(exp, stage_ranks, hardware.ranks_per_node, pins):
        estimates = (Estimate(each, ranks, hardware, inventory, is_rough=True) for each in filter(is_hopeful, levels))
        for each in estimates:
            if each.least_seconds >= to_beat:
                break
            if each.least_memory <= each.usable_memory and each.fits:
                if each.speed.step < to_beat:
                    best = each
                    to_beat = each.speed.step
                break
    return best


def _zero_levels(exp: Experiment, stage_ranks: int, node: int, pins: Settings) -> Iterator[list[Experiment]]:
    """Yields the ZeRO stages to try for each choice of offloading and of HSDP (`zero_ranks`).

    Within a list, each takes less memory and more time than the one before.
    """
    cfg = exp.model_cfg
    spans = [node, None] if stage_ranks > node and stage_ranks % node == 0 else [None]
    zeros = _SHARDED_LEVELS if stage_ranks > 1 or {"zero", "zero_ranks"} & pins.keys() else ()
    for offload, span in itertools.product(_OFFLOADS, [pins["zero_ranks"]] if "zero_ranks" in pins else spans):
        levels = [cfg.parallel] if offload and span is None else []
        levels += [replace(cfg.parallel, zero=zero, zero_ranks=span) for zero in zeros]
        yield [replace(exp, model_cfg=replace(cfg, parallel=parallel, offload=offload)) for parallel in levels]


def _state_of_a_mean_rank(exp: Experiment, inventory: Inventory, stage_ranks: int) -> float:
    """Returns the mean bytes of weights, gradients and optimizer state on a GPU: a bound that needs no partition."""
    state = StateBytes(exp.model_cfg, stage_ranks, inventory.everything)
    on_device = state.weights + state.gradients
    if not exp.model_cfg.offloads("optimizer"):
        on_device += state.optimizer
    return on_device / exp.model_cfg.parallel.pp


def _refined(rough: Estimate) -> Estimate:
    """Returns the exact estimate of a rough one, with a searched schedule if that is faster. It takes seconds."""
    exp = rough.exp
    cfg = exp.model_cfg
    searched = replace(exp, model_cfg=replace(cfg, parallel=replace(cfg.parallel, schedule="searched")))
    estimates = []
    for each in [exp, searched] if cfg.parallel.pp > 1 else []:
        with contextlib.suppress(ConfigError):  # it is just over model_cfg.parallel.memory_limit_gb
            estimates.append(Estimate(each, rough.ranks, rough.hardware, rough.inventory))
    fastest_first = sorted(estimates, key=lambda each: each.speed.step)
    return next((each for each in fastest_first if each.fits), rough)


def _most_promising_first(
    candidates: Sequence[Candidate], outline: Outline, hardware: Hardware
) -> list[tuple[float, Candidate]]:
    """Returns the candidates sorted by, and with, the step time that they would have with even stages and no bubble."""
    whole: dict[str, Layout] = {}
    of_all_layers: dict[tuple[object, ...], float] = {}

    def least_seconds(exp: Experiment, ranks: int) -> float:
        cfg = exp.model_cfg
        parallel = cfg.parallel
        if cfg.recompute not in whole:
            whole[cfg.recompute] = choose_layout(replace(cfg, parallel=ParallelConfig()), workload_of(exp, 1), outline)
        key = parallel.pp == 1, parallel.tp, parallel.cp, parallel.ep, cfg.recompute, exp.trainer_cfg.micro_batch_size
        if key not in of_all_layers:
            of_all_layers[key] = sum(stage_times(exp, outline, whole[cfg.recompute], hardware)[0].seconds)
        return workload_of(exp, parallel.data_parallel_size(ranks)).micro_batches * of_all_layers[key] / parallel.pp

    return sorted(((least_seconds(*each), each) for each in candidates), key=lambda pair: pair[0])


def overrides_for(estimate: Estimate, recipe: Experiment) -> list[str]:
    """Returns the overrides that turn the recipe into the estimate's experiment."""

    def settings(exp: Experiment) -> dict[str, object]:
        return {
            **{f"model_cfg.parallel.{key}": value for key, value in vars(exp.model_cfg.parallel).items()},
            "model_cfg.recompute": exp.model_cfg.recompute,
            "model_cfg.offload": ",".join(exp.model_cfg.offload or ()) or None,
            "trainer_cfg.micro_batch_size": exp.trainer_cfg.micro_batch_size,
        }

    before = settings(recipe)
    return [f"{key}={value}" for key, value in settings(estimate.exp).items() if value != before[key]]


def schedules_to_try(pp: int, num_layers: int) -> list[ScheduleName]:
    return ["auto"] if pp == 1 else ["1f1b", "zbv" if num_layers >= 2 * pp else "zero_bubble"]


def recompute_levels(outline: Outline) -> list[Literal["none", "selective", "full"]]:
    """Returns the levels of activation checkpointing that the model supports. Selective needs a standard block."""
    has_mlps = any(isinstance(layer, Block) for layer in outline.distinct_layers.values())
    return [level for level in _RECOMPUTE if has_mlps or level != "selective"]


def most_context_ranks(exp: Experiment) -> int:
    """Returns the largest context-parallel degree that is worth trying."""
    return max(1, exp.heaviest_batching().seq_len // _SHORTEST_SHARD)


def _candidates(exp: Experiment, outline: Outline, ranks: int, hardware: Hardware) -> Iterator[Experiment]:
    """Yields the experiment in each layout on `ranks` that training would accept, without ZeRO or offloading."""
    cfg = exp.model_cfg
    batch_schedule = exp.batch_schedule()
    for pp, tp, cp, ep in _degrees_to_try(exp, ranks, hardware):
        for schedule in schedules_to_try(pp, cfg.num_layers):
            changes = {"pp": pp, "tp": tp, "cp": cp, "ep": ep, "virtual_stages": None, "layer_split": None}
            changes |= {"zero": 1, "zero_ranks": None}
            parallel = replace(cfg.parallel, schedule=schedule, **changes)  # type: ignore[arg-type]
            try:
                replace(cfg, parallel=parallel).validate_layout()
                require_parallel_support(outline.distinct_layers, parallel)
                require_fp8_widths(replace(cfg, parallel=parallel), outline.distinct_layers)
            except ConfigError:
                continue
            for size, recompute in itertools.product(MICRO_BATCH_SIZES, recompute_levels(outline)):
                model = replace(cfg, parallel=parallel, recompute=recompute, offload=None)
                each = replace(exp, model_cfg=model, trainer_cfg=replace(exp.trainer_cfg, micro_batch_size=size))
                try:
                    each.validate_shapes(ranks, batch_schedule)
                except ConfigError:
                    continue
                yield each


def _degrees_to_try(exp: Experiment, ranks: int, hardware: Hardware) -> Iterator[tuple[int, ...]]:
    """Yields each (pp, tp, cp, ep) that divides `ranks`, with tensor parallelism inside a node."""
    cfg = exp.model_cfg
    most_cp = most_context_ranks(exp)
    for pp in (pp for pp in divisors(ranks) if pp <= min(cfg.num_layers, MOST_PIPELINE_RANKS)):
        stage = ranks // pp
        ep_choices = [ep for ep in divisors(cfg.moe.num_experts) if stage % ep == 0] if cfg.moe else [1]
        for tp in (tp for tp in divisors(stage) if tp <= hardware.ranks_per_node):
            cp_choices = [cp for cp in divisors(stage // tp) if cp <= most_cp]
            yield from itertools.product([pp], [tp], cp_choices, ep_choices)
