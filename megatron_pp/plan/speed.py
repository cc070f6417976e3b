"""Seconds for a step: the stages' multiplications and traffic, played through the real schedule."""

import math
from collections import Counter
from typing import NamedTuple

from megatron_pp.config.dtypes import to_dtype
from megatron_pp.experiment.experiment import Experiment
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


def stage_seconds(exp: Experiment, layout: Layout, hardware: Hardware) -> list[Cost]:
    """For one micro-batch."""
    cfg, parallel = exp.model_cfg, exp.model_cfg.parallel
    rows = exp.trainer_cfg.micro_batch_size * exp.data_cfg.seq_len / parallel.cp
    flops = hardware.flops[cfg.params_dtype]
    reading_a_weight = to_dtype(cfg.params_dtype).itemsize / hardware.memory_bandwidth / rows
    per_multiplication = 2 / (flops * hardware.efficiency) + reading_a_weight
    slower = 2 * (1 / hardware.flops["float32"] - 1 / flops) / hardware.efficiency * hardware.attends_in_fp32
    attention = Cost(*(slower * part for part in attention_cost(cfg, exp.data_cfg.seq_len)))
    dense, moe = (total_cost([attention, _traffic(exp, hardware, has_experts)]) for has_experts in (False, True))
    first_moe = cfg.moe.num_dense_layers if cfg.moe else cfg.num_layers
    stages = []
    for layers, cost in zip(layout.layers, layout.costs, strict=True):
        with_experts = len(range(max(layers.start, first_moe), layers.stop))
        parts = zip(cost, dense, moe, strict=True)
        seconds = (
            per_multiplication * own + (len(layers) - with_experts) * d + with_experts * m for own, d, m in parts
        )
        stages.append(Cost(*(rows / parallel.tp * part for part in seconds)))
    return stages


def _traffic(exp: Experiment, hardware: Hardware, has_experts: bool) -> Cost:
    """Seconds of one layer in moving data, for each token that a rank has. None of it overlaps with compute."""
    cfg, sizes, parallel = exp.model_cfg, exp.model_cfg.sizes, exp.model_cfg.parallel
    tp, cp, ep, element = parallel.tp, parallel.cp, parallel.ep, to_dtype(cfg.params_dtype).itemsize
    gather = (tp - 1) * sizes.hidden * element / hardware.bandwidth(tp)
    mlp_gather = gather if not has_experts or (cfg.moe and cfg.moe.num_shared_experts) else 0
    key_heads = tp * math.lcm(sizes.groups // tp, cp)
    heads = 2 * (sizes.heads + key_heads) * sizes.head_dim * element * (cp - 1) / cp / hardware.bandwidth(tp * cp)
    rows = cfg.moe.top_k if cfg.moe and has_experts else 0
    experts = 2 * rows * sizes.hidden * element * (ep - 1) / ep / hardware.bandwidth(ep)
    # Every expert of the rank is read in each pass, however few tokens it gets; its fp32 gradient is rewritten too.
    tokens = exp.trainer_cfg.micro_batch_size * exp.data_cfg.seq_len / (tp * cp)
    expert_weights = cfg.mlp_weights(cfg.num_layers - 1, only_active=False) / ep * has_experts
    reading = expert_weights / tokens / hardware.memory_bandwidth
    once = 2 * gather + 2 * mlp_gather + heads + experts + reading * element
    again = {"none": 0, "selective": mlp_gather, "full": once}[cfg.recompute]
    return Cost(once, once + again, 0 if cfg.lora else gather + mlp_gather + reading * (2 * element + 8))


def busiest_rank(layout: Layout, seconds: list[Cost]) -> float:
    return max(sum(sum(seconds[stage]) for stage in layout.stages_of(rank)) for rank in set(layout.ranks))


def update_seconds(exp: Experiment, weights: Counter[Kind], stage_ranks: int, hardware: Hardware) -> float:
    """Half of the gradient reduction is taken to hide behind the backward; the gather of weights does not."""
    cfg, seconds = exp.model_cfg, 0.0
    for kind, count in weights.items():
        if kind.moments:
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
