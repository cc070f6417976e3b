"""Estimates throughput: the seconds that each pipeline stage takes, and from those the time of a step.

A stage's time is that of its GEMMs at the hardware's efficiency, plus the reading of its weights, plus its exposed
communication. Communication is exposed as far as it does not overlap with computation (see `exposed`). This module
covers tensor, context and expert parallelism, and `state_communication` covers ZeRO, FSDP and offloading.

`simulate_step` then runs those times through the real pipeline schedule, which gives the bubble. A `Cost` has three
parts: the forward, the input gradient and the weight gradient.
"""

from typing import NamedTuple

from megatron_pp.config.schema.dtypes import to_dtype
from megatron_pp.experiment.experiment import Experiment
from megatron_pp.model.modules.described import CostSetting, ModuleCost
from megatron_pp.outline import Outline
from megatron_pp.parallel.cost_model.stage_costs import attention_cost, total_cost, without_skipped_backwards
from megatron_pp.parallel.partition.pipeline_stages import Layout
from megatron_pp.parallel.schedule.pipeline_schedules import Cost, Orders, Timeline, duration, simulate
from megatron_pp.plan.hardware import Hardware

_ALWAYS_EXPOSED = 0.2
"""This share of any transfer never overlaps: it takes processors from the work beside it, and that work is uneven."""


class Speed(NamedTuple):
    """This is the estimated time of one step."""

    timeline: Timeline
    """The timeline of the micro-batches that were simulated."""
    pipeline: float
    """The seconds of all forward and backward passes."""
    idle_share: float
    """The pipeline bubble, as a share of those seconds."""
    update: float
    """The seconds of the optimizer's update."""

    @property
    def step(self) -> float:
        return self.pipeline + self.update


def stage_seconds(
    exp: Experiment, outline: Outline, layout: Layout, hardware: Hardware, micro_batches: int | None = None
) -> list[Cost]:
    """Returns the seconds that each stage takes for one micro-batch.

    Without `micro_batches` it is a lower bound, in which every forward overlaps with a backward.
    """
    cfg = exp.model_cfg
    parallel = cfg.parallel
    seq_len = exp.heaviest_batching().seq_len
    rows = exp.trainer_cfg.micro_batch_size * seq_len / parallel.cp
    flops = hardware.flops[cfg.params_dtype]
    reading_a_weight = to_dtype(cfg.params_dtype).itemsize / hardware.memory_bandwidth / rows
    per_multiplication = 2 / (flops * hardware.efficiency) + reading_a_weight
    fp32_attention_extra = 0.0
    if hardware.attends_in_fp32:
        fp32_attention_extra = 2 * (1 / hardware.flops["float32"] - 1 / flops) / hardware.efficiency

    def beside_matmuls(layer: ModuleCost) -> Cost:
        attention = Cost(*(fp32_attention_extra * part for part in attention_cost(layer, cfg, seq_len)))
        waiting = _exposed_tensor_parallel(layer, exp, hardware, per_multiplication)
        return total_cost([attention, waiting, _reading_experts(layer, exp, hardware)])

    setting = CostSetting.of(cfg, seq_len)
    extras = without_skipped_backwards(outline.by_sublayer.per_layer(setting, beside_matmuls), outline.by_sublayer)
    all_to_alls = outline.by_sublayer.per_layer(setting, lambda layer: _all_to_all_seconds(layer, exp, hardware))
    overlapped = 1.0 if micro_batches is None else overlapped_share(layout, micro_batches)
    # Each sublayer has an all-gather and a reduce-scatter under tp. Attention has two all-to-alls under cp, and
    # experts have two under ep, which is one for each sublayer on average.
    latency = hardware.latency * (2 * (parallel.tp > 1) + (parallel.cp > 1) + (parallel.ep > 1))
    # The last stage also has the layers of multi-token prediction.
    sublayers_of_stages = [*layout.sublayers[:-1], range(layout.sublayers[-1].start, len(extras))]
    stages = []
    for sublayers, cost in zip(sublayers_of_stages, layout.costs, strict=True):
        own = slice(sublayers.start, sublayers.stop)
        matmuls = Cost(*(per_multiplication * part for part in cost))
        per_token = total_cost([matmuls, *extras[own]])
        per_token = total_cost([per_token, _exposed_all_to_alls(sum(all_to_alls[own]), per_token, overlapped, exp)])
        waits = Cost(len(sublayers) * latency, len(sublayers) * latency, 0)
        stages.append(total_cost([Cost(*(rows / parallel.tp * part for part in per_token)), waits]))
    return stages


def overlapped_share(layout: Layout, micro_batches: int) -> float:
    """Returns the share of passes in which a forward overlaps a backward, on the first rank, which has the fewest."""
    pp = max(layout.ranks) + 1
    if pp == 1:
        return 1 - 1 / micro_batches
    return max(0, 1 - (3 * pp - 1) / (2 * micro_batches)) if layout.schedules == ("dualpipe_v",) else 0


def exposed(wire: float, beside: float) -> float:
    """Returns the seconds that a transfer of `wire` seconds adds to independent work that takes `beside` seconds."""
    return max(wire - beside, _ALWAYS_EXPOSED * wire)


def _exposed_tensor_parallel(layer: ModuleCost, exp: Experiment, hardware: Hardware, per_multiplication: float) -> Cost:
    """Returns the exposed seconds of tensor-parallel communication, for each token that a rank has.

    A GEMM runs in `tp` chunks, and all of them but one overlap with its all-gather or reduce-scatter.
    """
    cfg = exp.model_cfg
    tp = cfg.parallel.tp
    per_feature = (tp - 1) * to_dtype(cfg.params_dtype).itemsize / hardware.bandwidth(tp)
    sharded = layer.multiplications
    if layer.expert_weights:  # tp does not shard routed experts, two thirds of whose multiplications are selective
        sharded -= 1.5 * layer.selective_multiplications
    matmuls = sharded * per_multiplication
    wire = (layer.gathered + layer.scattered) * per_feature
    once = exposed(wire, matmuls * (tp - 1) / tp)
    repeated = {"none": 0, "selective": layer.selective_gathered * per_feature, "full": wire}[cfg.recompute]
    again = once * repeated / wire if wire else 0
    return Cost(once, once + again, 0 if cfg.lora else exposed(layer.gathered * per_feature, matmuls))


def _all_to_all_seconds(layer: ModuleCost, exp: Experiment, hardware: Hardware) -> float:
    """Returns the seconds of a forward's context- and expert-parallel all-to-alls, for each token that a rank has."""
    parallel = exp.model_cfg.parallel
    element = to_dtype(exp.model_cfg.params_dtype).itemsize
    tp, cp, ep = parallel.tp, parallel.cp, parallel.ep
    context = layer.context_communication * element * (cp - 1) / cp / hardware.bandwidth(tp * cp)
    return context + layer.expert_communication * element * (ep - 1) / ep / hardware.bandwidth(ep)


def _exposed_all_to_alls(wire: float, work: Cost, overlapped: float, exp: Experiment) -> Cost:
    """Returns the exposed part of all-to-alls that take `wire` seconds in a forward.

    In the share `overlapped` of the passes, a forward's all-to-alls overlap with a backward, and the other way round.
    A backward's also overlap with its own weight gradients. In the remaining passes that is counted only at pp=1,
    since pipeline schedules may defer the weight gradients.
    """
    back = wire * (2 if exp.model_cfg.recompute == "full" else 1)
    has_weight_gradients = exp.model_cfg.parallel.pp == 1 and not exp.model_cfg.lora
    alone = exposed(back, work.weight_gradient) if has_weight_gradients else back
    forward = overlapped * exposed(wire, work.input_gradient) + (1 - overlapped) * wire
    backward = overlapped * exposed(back, work.forward + work.weight_gradient) + (1 - overlapped) * alone
    return Cost(forward, backward, 0)


def _reading_experts(layer: ModuleCost, exp: Experiment, hardware: Hardware) -> Cost:
    """Returns the seconds of the experts' memory accesses, for each token that a rank has.

    Every expert of the rank is read in each pass, however few tokens it gets, and its fp32 gradient is rewritten.
    """
    cfg = exp.model_cfg
    parallel = cfg.parallel
    tokens = exp.trainer_cfg.micro_batch_size * exp.heaviest_batching().seq_len / (parallel.tp * parallel.cp)
    reading = layer.expert_weights / parallel.ep / tokens / hardware.memory_bandwidth
    once = reading * to_dtype(cfg.params_dtype).itemsize
    return Cost(once, once * (2 if cfg.recompute == "full" else 1), 0 if cfg.lora else 2 * once + 8 * reading)


def busiest_rank(layout: Layout, seconds: list[Cost]) -> float:
    """Returns the seconds that the busiest pipeline rank spends on one micro-batch."""
    return max(sum(sum(seconds[stage]) for stage in layout.stages_of(rank)) for rank in set(layout.ranks))


def simulate_step(
    layout: Layout, orders: Orders, seconds: list[Cost], transfer: float, unsimulated: int, update: float
) -> Speed:
    """Simulates the schedule `orders`. Each of `unsimulated` further micro-batches adds the busiest rank's time."""
    timeline = simulate(orders, seconds, transfer)
    pipeline = duration(timeline) + unsimulated * busiest_rank(layout, seconds)
    busy = sum(span.end - span.start for row in timeline for span in row) + unsimulated * sum(map(sum, seconds))
    return Speed(timeline, pipeline, max(0, 1 - busy / (len(timeline) * pipeline)), update)
