"""Seconds for a step: the stages' multiplications and traffic, played through the real schedule."""

from collections import Counter
from typing import NamedTuple

from megatron_pp.config.dtypes import to_dtype
from megatron_pp.experiment.experiment import Experiment
from megatron_pp.model.costs import CostSetting, ModuleCost
from megatron_pp.outline import Outline
from megatron_pp.parallel.costs import attention_cost, total_cost
from megatron_pp.parallel.schedules import Cost, Timeline, duration, simulate, training_orders
from megatron_pp.parallel.stage_split import Layout
from megatron_pp.plan.hardware import Hardware
from megatron_pp.plan.weights import Kind

_OPTIMIZER_TRAFFIC = 46  # bytes a parameter: the norm, the update, the copy to the weights, and clearing


class Speed(NamedTuple):
    timeline: Timeline
    """Of the micro-batches that were played."""
    pipeline: float
    idle_share: float
    update: float

    @property
    def step(self) -> float:
        return self.pipeline + self.update


def stage_seconds(exp: Experiment, outline: Outline, layout: Layout, hardware: Hardware) -> list[Cost]:
    """For one micro-batch."""
    cfg, parallel = exp.model_cfg, exp.model_cfg.parallel
    rows = exp.trainer_cfg.micro_batch_size * exp.data_cfg.seq_len / parallel.cp
    flops = hardware.flops[cfg.params_dtype]
    reading_a_weight = to_dtype(cfg.params_dtype).itemsize / hardware.memory_bandwidth / rows
    per_multiplication = 2 / (flops * hardware.efficiency) + reading_a_weight
    slower = 2 * (1 / hardware.flops["float32"] - 1 / flops) / hardware.efficiency * hardware.attends_in_fp32

    def beside_matmuls(layer: ModuleCost) -> Cost:
        attention = Cost(*(slower * part for part in attention_cost(layer, cfg, exp.data_cfg.seq_len)))
        return total_cost([attention, _traffic(layer, exp, hardware)])

    extras, stages = outline.per_layer(CostSetting.of(cfg, exp.data_cfg.seq_len), beside_matmuls), []
    for layers, cost in zip(layout.layers, layout.costs, strict=True):
        seconds = total_cost([Cost(*(per_multiplication * part for part in cost)), *extras[layers.start : layers.stop]])
        stages.append(Cost(*(rows / parallel.tp * part for part in seconds)))
    return stages


def _traffic(layer: ModuleCost, exp: Experiment, hardware: Hardware) -> Cost:
    """Seconds of one layer in moving data, for each token that a rank has. None of it overlaps with compute."""
    cfg, parallel = exp.model_cfg, exp.model_cfg.parallel
    tp, cp, ep, element = parallel.tp, parallel.cp, parallel.ep, to_dtype(cfg.params_dtype).itemsize
    per_feature = (tp - 1) * element / hardware.bandwidth(tp)
    context = layer.context_traffic * element * (cp - 1) / cp / hardware.bandwidth(tp * cp)
    experts = layer.expert_traffic * element * (ep - 1) / ep / hardware.bandwidth(ep)
    # Every expert of the rank is read in each pass, however few tokens it gets; its fp32 gradient is rewritten too.
    tokens = exp.trainer_cfg.micro_batch_size * exp.data_cfg.seq_len / (tp * cp)
    reading = layer.expert_weights / ep / tokens / hardware.memory_bandwidth
    once = (layer.gathered + layer.scattered) * per_feature + context + experts + reading * element
    again = {"none": 0, "selective": layer.selective_gathered * per_feature, "full": once}[cfg.recompute]
    return Cost(once, once + again, 0 if cfg.lora else layer.gathered * per_feature + reading * (2 * element + 8))


def busiest_rank(layout: Layout, seconds: list[Cost]) -> float:
    return max(sum(sum(seconds[stage]) for stage in layout.stages_of(rank)) for rank in set(layout.ranks))


def update_seconds(exp: Experiment, weights: Counter[Kind], stage_ranks: int, hardware: Hardware) -> float:
    """Half of the gradient reduction is taken to hide behind the backward; the gather of weights does not."""
    cfg, seconds = exp.model_cfg, 0.0
    for kind, count in weights.items():
        if kind.is_trained:
            held, replicas = count / kind.parts(cfg.parallel), stage_ranks // kind.parts(cfg.parallel)
            sent = held * (4 / 2 + to_dtype(cfg.params_dtype).itemsize) * (replicas - 1) / replicas
            # A ring crosses between nodes through the adapters of all replicas in a node at once.
            adapters = max(1, hardware.ranks_per_node // kind.parts(cfg.parallel))
            bandwidth = min(hardware.within_node, adapters * hardware.bandwidth(stage_ranks))
            seconds += sent / bandwidth + held / replicas * _OPTIMIZER_TRAFFIC / hardware.memory_bandwidth
    return seconds


def play(
    layout: Layout, schedule: str, seconds: list[Cost], transfer: float, played: int, count: int, update: float
) -> Speed:
    """Micro-batches beyond those `played` each add the time of the busiest rank."""
    timeline = simulate(training_orders(schedule, layout.ranks, played), seconds, transfer)
    pipeline = duration(timeline) + (count - played) * busiest_rank(layout, seconds)
    return Speed(timeline, pipeline, max(0, 1 - count * sum(map(sum, seconds)) / (len(timeline) * pipeline)), update)
