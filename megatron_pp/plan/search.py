"""Ranks the layouts that fit."""

import contextlib
import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Literal

from megatron_pp.config.model import Offloadable
from megatron_pp.config.parallel import ParallelConfig
from megatron_pp.config.schema import divisors
from megatron_pp.errors import ConfigError
from megatron_pp.experiment.experiment import Experiment
from megatron_pp.model.block import Block
from megatron_pp.model.splits import require_splits
from megatron_pp.outline import Outline
from megatron_pp.parallel.inventory import Inventory
from megatron_pp.parallel.stage_split import choose_layout, workload_of
from megatron_pp.parallel.state_bytes import StateBytes
from megatron_pp.plan.estimate import Estimate
from megatron_pp.plan.hardware import Hardware
from megatron_pp.plan.speed import stage_seconds
from megatron_pp.plan.weights import inventory_of

_MICRO_BATCH_SIZES = (1, 2, 4, 8)
_RECOMPUTE: tuple[Literal["none", "selective", "full"], ...] = ("none", "selective", "full")
_OFFLOADS: tuple[list[Offloadable] | None, ...] = (None, ["activations"], ["optimizer"], ["optimizer", "activations"])
_SHARDED_LEVELS: tuple[Literal[2, 3], ...] = (2, 3)
_MOST_PIPELINE_RANKS = 32
_SHORTEST_RUN = 1024  # tokens of a context rank; below it, latencies that are not modelled take over


def search(exp: Experiment, ranks: int, hardware: Hardware, count: int, only_its_split: bool = False) -> list[Estimate]:
    """The fastest `count`, each the best for its split of the ranks. The global batch stays as it is."""
    inventory = inventory_of(exp)
    best: dict[tuple[int, ...], Estimate] = {}
    for least_seconds, each in _most_promising_first(exp, inventory.outline, ranks, hardware):
        steps = sorted(found.speed.step for found in best.values())
        last_place = steps[count - 1] if len(steps) >= count else math.inf
        if least_seconds >= last_place:
            break
        split = _split_of(each)
        to_beat = min(last_place, best[split].speed.step if split in best else math.inf)
        if least_seconds >= to_beat or (only_its_split and split != _split_of(exp)):
            continue
        if found := _with_the_least_moving(each, ranks, hardware, inventory, to_beat):
            best[split] = found
    fastest = sorted(best.values(), key=lambda found: found.speed.step)[:count]
    return sorted(map(_refined, fastest), key=lambda found: found.speed.step)


def _split_of(exp: Experiment) -> tuple[int, ...]:
    parallel = exp.model_cfg.parallel
    return parallel.pp, parallel.tp, parallel.cp, parallel.ep


def _with_the_least_moving(
    exp: Experiment, ranks: int, hardware: Hardware, inventory: Inventory, to_beat: float
) -> Estimate | None:
    """The fastest choice of `zero` and `offload` that fits, if it beats `to_beat`. Either can only cost time."""
    plain = Estimate(exp, ranks, hardware, inventory, is_rough=True)
    if plain.least_seconds >= to_beat or plain.speed.step >= to_beat:
        return None
    if plain.least_memory <= plain.usable_memory and plain.fits:
        return plain
    best, stage_ranks = None, ranks // exp.model_cfg.parallel.pp
    for ladder in _ladders(exp, stage_ranks, hardware.ranks_per_node):
        hopeful = (each for each in ladder if _state_of_a_mean_rank(each, inventory, stage_ranks) <= hardware.memory)
        estimates = (Estimate(each, ranks, hardware, inventory, is_rough=True) for each in hopeful)
        for each in estimates:
            if each.least_seconds >= to_beat:
                break
            if each.least_memory <= each.usable_memory and each.fits:
                if each.speed.step < to_beat:
                    best, to_beat = each, each.speed.step
                break
    return best


def _ladders(exp: Experiment, stage_ranks: int, node: int) -> Iterator[list[Experiment]]:
    """Runs of settings in which each takes less memory, and more time, than the one before."""
    cfg = exp.model_cfg
    spans = [node, None] if stage_ranks > node and stage_ranks % node == 0 else [None]
    for offload, span in itertools.product(_OFFLOADS, spans):
        levels = [cfg.parallel] * bool(offload and span is None)
        levels += [replace(cfg.parallel, zero=zero, zero_ranks=span) for zero in _SHARDED_LEVELS if stage_ranks > 1]
        yield [replace(exp, model_cfg=replace(cfg, parallel=parallel, offload=offload)) for parallel in levels]


def _state_of_a_mean_rank(exp: Experiment, inventory: Inventory, stage_ranks: int) -> float:
    """A bound on its memory that takes no layout."""
    state = StateBytes(exp.model_cfg, stage_ranks, inventory.everything)
    on_device = state.weights + state.gradients + state.optimizer * (not exp.model_cfg.offloads("optimizer"))
    return on_device / exp.model_cfg.parallel.pp


def _refined(rough: Estimate) -> Estimate:
    """As training would cut it, and with a searched order if that is faster. It takes seconds, so few get it."""
    exp, cfg = rough.exp, rough.exp.model_cfg
    searched = replace(exp, model_cfg=replace(cfg, parallel=replace(cfg.parallel, schedule="searched")))
    estimates = []
    for each in [exp, searched] if cfg.parallel.pp > 1 else []:
        with contextlib.suppress(ConfigError):  # it is just over model_cfg.parallel.memory_limit_gb
            estimates.append(Estimate(each, rough.ranks, rough.hardware, rough.inventory))
    return min((each for each in estimates if each.fits), key=lambda each: each.speed.step, default=rough)


def _most_promising_first(
    exp: Experiment, outline: Outline, ranks: int, hardware: Hardware
) -> list[tuple[float, Experiment]]:
    """With the seconds that a step would take if its stages were even and never waited."""
    unsplit = replace(exp.model_cfg, parallel=ParallelConfig(), offload=None)
    whole = {
        level: choose_layout(replace(unsplit, recompute=level), workload_of(exp, 1), outline) for level in _RECOMPUTE
    }

    def least_seconds(each: Experiment) -> float:
        parallel = each.model_cfg.parallel
        micro_batches = workload_of(each, parallel.data_parallel_size(ranks)).micro_batches
        return (
            micro_batches
            * sum(stage_seconds(each, outline, whole[each.model_cfg.recompute], hardware)[0])
            / parallel.pp
        )

    return sorted(
        ((least_seconds(each), each) for each in _candidates(exp, outline, ranks, hardware)), key=lambda pair: pair[0]
    )


def overrides_for(estimate: Estimate, recipe: Experiment) -> list[str]:
    """What turns the recipe into the estimate's experiment."""

    def settings(exp: Experiment) -> dict[str, object]:
        return {
            **{f"model_cfg.parallel.{key}": value for key, value in vars(exp.model_cfg.parallel).items()},
            "model_cfg.recompute": exp.model_cfg.recompute,
            "model_cfg.offload": ",".join(exp.model_cfg.offload or ()) or None,
            "trainer_cfg.micro_batch_size": exp.trainer_cfg.micro_batch_size,
        }

    before = settings(recipe)
    return [f"{key}={value}" for key, value in settings(estimate.exp).items() if value != before[key]]


def _candidates(exp: Experiment, outline: Outline, ranks: int, hardware: Hardware) -> Iterator[Experiment]:
    cfg, timetable = exp.model_cfg, exp.timetable()
    has_mlps = any(isinstance(layer, Block) for layer in outline.distinct_layers.values())
    levels = [level for level in _RECOMPUTE if has_mlps or level != "selective"]
    for pp, tp, cp, ep in _splits(exp, ranks, hardware):
        for schedule in ["auto"] if pp == 1 else ["1f1b", "zbv" if cfg.num_layers >= 2 * pp else "zero_bubble"]:
            changes = {"pp": pp, "tp": tp, "cp": cp, "ep": ep, "virtual_stages": None, "layer_split": None}
            changes |= {"zero": 1, "zero_ranks": None}
            parallel = replace(cfg.parallel, schedule=schedule, **changes)  # type: ignore[arg-type]
            try:
                replace(cfg, parallel=parallel).validate_layout()
                require_splits(outline.distinct_layers, parallel)
            except ConfigError:
                continue
            for size, recompute in itertools.product(_MICRO_BATCH_SIZES, levels):
                model = replace(cfg, parallel=parallel, recompute=recompute, offload=None)
                each = replace(exp, model_cfg=model, trainer_cfg=replace(exp.trainer_cfg, micro_batch_size=size))
                try:
                    each.validate_shapes(ranks, timetable)
                except ConfigError:
                    continue
                yield each


def _splits(exp: Experiment, ranks: int, hardware: Hardware) -> Iterator[tuple[int, ...]]:
    cfg, most_context_ranks = exp.model_cfg, max(1, exp.heaviest_batching().seq_len // _SHORTEST_RUN)
    for pp in (pp for pp in divisors(ranks) if pp <= min(cfg.num_layers, _MOST_PIPELINE_RANKS)):
        stage = ranks // pp
        expert_splits = [ep for ep in divisors(cfg.moe.num_experts) if stage % ep == 0] if cfg.moe else [1]
        for tp in (tp for tp in divisors(stage) if tp <= hardware.ranks_per_node):
            context_splits = [cp for cp in divisors(stage // tp) if cp <= most_context_ranks]
            yield from itertools.product([pp], [tp], context_splits, expert_splits)
